"""From a saved run and what `resume` was given, to the config, target and code to go on with."""

from dataclasses import dataclass
from typing import Any

from hotlap.config.configuring import with_checked_changes
from hotlap.config.imports import importable_name
from hotlap.config.modules import SETTINGS, Modules, by_role, importable_names, take_modules
from hotlap.config.overrides import merge
from hotlap.config.pinning import follow_moves
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.config.trust import record
from hotlap.config.trust.reopening import Reopening, entries_of
from hotlap.distributed.group import LearnerGroup
from hotlap.errors import ConfigError, suggest
from hotlap.settings import validate
from hotlap.store.checkpoints import Checkpoint
from hotlap.store.folder import RunFolder

# Any other key would make the saved state mean something else.
RESUME_KEYS = (
    *("steps", "checkpoint_seconds", "eval_every", "eval_episodes"),
    *("compile", "device", "precision", "threads", "subprocesses"),
    *("workers", "worker_cores", "worker_gpus", "worker_device", "worker_timeout", "learners", "learner_timeout"),
    *("cluster", "cluster_learners", "cluster_timeout", "max_restarts"),
)


@dataclass(frozen=True)
class Finished:
    """A run that has no steps left to take, and so needs only its encoder, to be loaded."""

    modules: Modules
    vouched: list[record.Entry]  # as in `Resumption`


@dataclass(frozen=True)
class Resumption:
    config: RunConfig  # to train with
    stored: RunConfig  # for config.yaml, which keeps its target and `env.*` when the call gives another function
    target: Target
    modules: Modules
    vouched: list[record.Entry]  # what config.yaml names, as far as the call has named the same


def plan_resumption(
    folder: RunFolder,
    checkpoint: Checkpoint,
    make_env: object,
    changes: dict[str, Any],
    given: Any,
    group: LearnerGroup,
) -> Resumption | Finished:
    """Writes nothing. `changes` are the call's settings, and `given` its `modules`."""
    stage = changes["imitate"] if isinstance(changes.get("imitate"), dict) else {}
    named = by_role(given) | take_modules(changes) | take_modules(stage, ["teacher"])
    name, env, stage_env = changes.pop("target", None), _take_group(changes, "env"), _take_group(stage, "env")
    if changes.get("imitate") == {}:
        del changes["imitate"]
    step, modules = checkpoint.training["progress"]["step"], Modules.given(named)

    reopening = Reopening(folder, "resume", group)
    saved = reopening.saved
    config = _changed(saved, changes | ({"learners": group.world_size} if group.world_size > 1 else {}))
    if config.steps < min(step, saved.steps):
        raise ConfigError(f"steps={config.steps} is the run's total, and it has already taken {step:,}.")
    # After the imitation stage, nothing calls its teacher.
    roles = [role for role in SETTINGS if make_env is None and not (role == "teacher" and saved.imitate and step)]
    # Naming a finished run's target is the way to record it without training any further.
    naming = saved.target is not None and saved.target in (name, make_env)
    if config.steps <= step:
        roles = [role for role in roles if role == "encoder"]
        if naming:
            reopening.ask_target(saved.target, env)
    else:
        reopening.ask_target(name if make_env is None else make_env, env)
        if step == 0:
            reopening.ask_imitation(stage_env)
        if "cluster" not in changes:
            reopening.ask_cluster()
    reopening.ask_modules(modules, roles)
    reopening.require_trust()
    modules = modules.or_named_in(saved, *roles)
    names = {role: code if isinstance(code, str) else importable_name(code) for role, code in named.items()}
    if config.steps <= step:
        vouched: list[record.Entry] = [
            each for each in importable_names(saved, SETTINGS).items() if each in names.items()
        ]
        if naming and merge(saved.env, env) == saved.env:
            vouched.append(("target", saved.target, saved.env))
        return Finished(modules, vouched)

    checkpoint.require_encoder(modules.encoder)
    config = config.checked(modules.algorithm(config.algo))
    if "num_envs" in changes and not config.algo.needs.divides_envs:
        raise ConfigError("A resumed run can't change 'num_envs', as this algorithm's learners share one set of them.")
    model = checkpoint.model.resolved(checkpoint.spec)  # by the spec of its day, which may have had no images
    if saved.model.resolved(checkpoint.spec) != model:
        raise ConfigError("model.* in config.yaml differs from the checkpoint's. Change it back.")
    target = reopening.target
    stored = follow_moves(config, target, env, stage_env)
    used = merge(reopening.inherited, {key: stored.env[key] for key in env if key in stored.env})
    config = stored.model_copy(update={"env": used, "model": model})

    same_call = target.name == saved.target and used == stored.env
    vouched = [entry for entry in entries_of(stored, target) if entry[0] == "cluster" or entry in names.items()]
    if same_call:
        stages = stored if step == 0 else stored.model_copy(update={"imitate": None})  # no other was asked about
        vouched += [entry for entry in entries_of(stages, target) if entry[0] == "target"]
    return Resumption(config, stored, target, modules, vouched)


def _take_group(settings: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(group := settings.pop(key, {}), dict):
        raise ConfigError(f"Bad value {group!r} for '{key}': expected a group of settings, such as {key}.KEY=VALUE.")
    return group


def _changed(saved: RunConfig, changes: dict[str, Any]) -> RunConfig:
    regrouped = changes.get("learners", saved.learners) != saved.learners
    # A factory that returns a batch is called once by each learner, so their number decides num_envs.
    allowed = (*RESUME_KEYS, *["num_envs"] * regrouped)
    for key in changes:
        if key not in allowed:
            raise ConfigError(f"A resumed run can't change '{key}'. {suggest(key, RESUME_KEYS)}")
    if regrouped or changes.get("workers", saved.workers) != saved.workers:
        changes = {"threads": "auto"} | changes  # the cores are divided anew
    values = saved.model_dump(warnings=False)
    return with_checked_changes(validate(RunConfig, values | changes), changes, values)
