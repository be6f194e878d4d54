"""From a saved run and what `resume` was given, to the config, target and code to go on with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hotlap.config.configuring import with_checked_changes
from hotlap.config.modules import SETTINGS, Modules, by_role, name_of, saved_names, take_eval_env, take_modules
from hotlap.config.overrides import merge
from hotlap.config.pinning import follow_data, follow_moves
from hotlap.config.run_config import PREVIOUS, WHOLE_RUN_KEYS, RunConfig
from hotlap.config.stages import LEARNING_KEYS, require_earlier_stage, take_addressed, where_alike
from hotlap.config.targets import Target, names_no_code
from hotlap.config.trust import record
from hotlap.config.trust.reopening import Reopening, entries_of
from hotlap.distributed.group import LearnerGroup
from hotlap.errors import ConfigError, suggest
from hotlap.settings import validate
from hotlap.store.checkpoints import Checkpoint
from hotlap.store.folder import RunFolder

# Any other key would make the saved state mean something else.
RESUME_KEYS = (
    *("steps", "checkpoint_seconds", "keep_checkpoints", "tracker", "eval_every", "eval_episodes", "eval_env"),
    *("compile", "device", "precision", "threads", "subprocesses"),
    *("workers", "worker_cores", "worker_gpus", "worker_device", "worker_timeout", "learners", "learner_timeout"),
    *("cluster", "cluster_learners", "cluster_timeout", "max_restarts"),
)


@dataclass(frozen=True)
class Finished:
    """A run that has no steps left to take, and so needs only its encoder, to be loaded."""

    modules: Modules
    vouched: list[record.Entry]


@dataclass(frozen=True)
class Resumption:
    """A run that goes on.

    `config` is what it trains with, and `stored` is for config.yaml, which keeps its target and `env.*` settings when
    the call gives another function. `vouched` has what config.yaml names, as far as the call has named the same.
    """

    config: RunConfig
    stored: RunConfig
    target: Target
    modules: Modules
    vouched: list[record.Entry]


@dataclass(frozen=True)
class _Named:
    """What the call names for one stage: the user's code by role, and `env.*` settings."""

    code: dict[str, Any]
    env: dict[str, Any]


def plan_resumption(
    folder: RunFolder,
    checkpoint: Checkpoint,
    make_env: object,
    changes: dict[str, Any],
    given: Any,
    group: LearnerGroup,
) -> Resumption | Finished:
    """Check what the call asks for, and write nothing. `changes` are its settings, and `given` is its `modules`."""
    reopening, step = Reopening(folder, "resume", group), checkpoint.training["progress"]["step"]
    saved = reopening.saved
    imitate = changes["imitate"] if isinstance(changes.get("imitate"), dict) else {}
    last = _Named(by_role(given) | take_modules(changes) | take_modules(imitate, ["teacher"]), _take_env(changes))
    name, imitation_env, earlier = changes.pop("target", None), _take_env(imitate), _take_earlier(changes, saved, last)
    if changes.get("imitate") == {}:
        del changes["imitate"]
    modules = replace(Modules.given(last.code), eval_env=take_eval_env(changes))
    config = _changed(saved, changes | ({"learners": group.world_size} if group.world_size > 1 else {}))
    if config.steps < min(step, saved.steps):
        raise ConfigError(f"steps={config.steps} is the run's total, and it has already taken {step:,}.")
    named = {(role, name_of(code)) for each in (last, *earlier.values()) for role, code in each.code.items()}
    if config.steps <= step:
        return _finished(reopening, modules, last.env, named, name if make_env is None else make_env, make_env is None)
    if saved.uses_previous and not saved.earlier:
        raise ConfigError(f"This stage needs the one before it, so resume the whole run, {folder.whole_run}.")

    # With a function in the call, nothing is imported by name. Once the imitation is over, nothing calls its teacher.
    roles = list(SETTINGS) if make_env is None else []
    own_roles = [role for role in roles if not (role == "teacher" and saved.imitate and step)]
    earlier_roles = _roles_of_earlier_stages(saved, roles, step)
    stages, code = saved.earlier_stages(), {name: Modules.given(each.code) for name, each in earlier.items()}
    reopening.ask_target(name if make_env is None else make_env, last.env)
    if step == 0:
        reopening.ask_imitation(imitation_env)
        for each, stage in stages.items():
            reopening.ask_earlier_env(stage, merge(where_alike(last.env, stage.env, saved.env), earlier[each].env))
    if "cluster" not in changes:
        reopening.ask_cluster()
    if config.eval_env is not None and "eval_env" not in changes:
        reopening.ask_eval_env()
    reopening.ask_modules(modules, own_roles)
    for each, stage in stages.items():
        reopening.ask_modules(code[each], earlier_roles[each], stage)
    reopening.require_trust()
    code = {each: code[each].or_named_in(stage, *earlier_roles[each]) for each, stage in stages.items()}
    modules = replace(modules.or_named_in(saved, *own_roles), earlier=code)

    checkpoint.require_encoder(modules.encoder)
    config = config.checked(modules.algorithm(config.algo))
    if "num_envs" in changes and not config.algo.needs.divides_envs:
        raise ConfigError("A resumed run can't change 'num_envs', as this algorithm's learners share one set of them.")
    model = checkpoint.model.resolved(checkpoint.spec)
    if saved.model.resolved(checkpoint.spec) != model:
        raise ConfigError("model.* in config.yaml differs from the checkpoint's. Change it back.")
    target = reopening.target
    config = follow_data(config, target, saved.data)
    stored = follow_moves(config, target, last.env, imitation_env, {each: earlier[each].env for each in earlier})
    used = merge(reopening.inherited, {key: stored.env[key] for key in last.env if key in stored.env})
    config = stored.model_copy(update={"env": used, "model": model})

    vouched = [entry for entry in entries_of(stored, target) if entry[0] != "target" and _is_settled(entry, named)]
    if target.name == saved.target and used == stored.env:
        asked = stored if step == 0 else stored.model_copy(update={"imitate": None, "earlier": {}})
        vouched += [entry for entry in entries_of(asked, target) if entry[0] == "target"]
    return Resumption(config, stored, target, modules, vouched)


def _finished(
    reopening: Reopening,
    modules: Modules,
    env: Mapping[str, Any],
    named: set[tuple[str, str]],
    target: object,
    importing: bool,
) -> Finished:
    """Naming a finished run's target and code is the way to record them without training any further."""
    saved, roles = reopening.saved, ["encoder"] * importing
    # A recipe's terms are named by `env` alone.
    by_env = target is None and bool(env) and names_no_code(str(saved.target))
    if naming := saved.target is not None and (saved.target == target or by_env):
        reopening.ask_target(saved.target, env)
    reopening.ask_modules(modules, roles)
    reopening.require_trust()
    stages = [saved, *saved.earlier_stages().values()]
    vouched: list[record.Entry] = [each for stage in stages for each in saved_names(stage).items() if each in named]
    if naming and merge(saved.env, env) == saved.env:
        vouched.append(("target", saved.target, saved.env))
    return Finished(modules.or_named_in(saved, *roles), vouched)


def _is_settled(entry: record.Entry, named: set[tuple[str, str]]) -> bool:
    """By now, a cluster and an `eval_env` were either on record or in the call. Code may have gone unasked."""
    return entry[0] in ("cluster", "eval_env") or entry in named


def _roles_of_earlier_stages(saved: RunConfig, roles: list[str], step: int) -> dict[str, list[str]]:
    """Once the last stage has begun, it needs at most the encoder of the stage before, to load that as its teacher."""
    needed = dict.fromkeys(saved.earlier, roles if step == 0 else [])
    if step and needed and saved.teacher == PREVIOUS and not saved.imitate:
        needed[list(needed)[-1]] = [role for role in roles if role == "encoder"]
    return needed


def _take_earlier(changes: dict[str, Any], saved: RunConfig, last: _Named) -> dict[str, _Named]:
    """Remove `earlier.*` from the call's settings. A stage that saved the same name as the last shares its code."""
    addressed, named, names = take_addressed(changes), {}, saved_names(saved)
    for name in addressed:
        require_earlier_stage(name, list(saved.earlier))
    for name, stage in saved.earlier_stages().items():
        values = addressed.get(name, {})
        shared = {role: code for role, code in last.code.items() if saved_names(stage).get(role, "") == names.get(role)}
        named[name] = _Named(shared | take_modules(values), _take_env(values))
        if values:
            raise ConfigError(f"A resumed run can't change 'earlier.{name}.{next(iter(values))}'.")
    return named


def _take_env(settings: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(env := settings.pop("env", {}), dict):
        raise ConfigError(f"Bad value {env!r} for 'env': expected a group of settings, such as env.KEY=VALUE.")
    return env


def _changed(saved: RunConfig, changes: dict[str, Any]) -> RunConfig:
    """Return the saved config with the call's settings, or refuse one that a resumed run can't change."""
    regrouped = changes.get("learners", saved.learners) != saved.learners
    # A factory that returns a batch is called once by each learner, so their number decides num_envs.
    allowed = (*RESUME_KEYS, "data", *["num_envs"] * regrouped)
    for key in changes:
        if key not in allowed:
            raise ConfigError(f"A resumed run can't change '{key}'. {suggest(key, RESUME_KEYS)}")
    if regrouped or changes.get("workers", saved.workers) != saved.workers:
        changes = {"threads": "auto"} | changes  # The cores are divided anew.
    if "eval_every" in changes and changes["eval_every"] is None:
        changes = {"eval_env": None} | changes  # Otherwise, it would turn evaluation on again.
    values = saved.model_dump(warnings=False)
    for_all = {key: value for key, value in changes.items() if key not in (*LEARNING_KEYS, *WHOLE_RUN_KEYS)}
    earlier = {name: stage | for_all for name, stage in saved.earlier.items()}
    return with_checked_changes(validate(RunConfig, values | changes | {"earlier": earlier}), changes, values)
