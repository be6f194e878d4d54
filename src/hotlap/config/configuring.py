"""From a target and the settings that a user gave, to a run's whole config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.registry import config_class
from hotlap.config.changes import changed_keys
from hotlap.config.idle import require_run_settings_used, require_task_settings_used
from hotlap.config.modules import Modules, algorithm_in, named_settings, take_modules
from hotlap.config.overrides import as_tree, merge, own_fields, read_yaml
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import RecipeTarget, Target, resolve_target
from hotlap.errors import ConfigError
from hotlap.settings import validate
from hotlap.store.folder import CONFIG, MARKER, RunFolder
from hotlap.store.migration import FORMER_DEFAULTS

# Every config.yaml has these keys, and a file that was written by hand has hardly ever all of them.
ALWAYS_SAVED = {"seed", "env", "device", "precision", "compile", "threads", "learners", "cluster", "checkpoint_seconds"}


def configure(target: object, settings: Mapping[str, Any]) -> tuple[RunConfig, Target, Modules, str | None]:
    """What a target and its settings ask for, and the folder to write to."""
    values, recorded = as_tree(settings), dict[str, Any]()
    if "target" in values:
        raise ConfigError("The target is the first argument, not a key.")
    if isinstance(target, os.PathLike) or (isinstance(target, str) and target.lower().endswith((".yaml", ".yml"))):
        file, written = target, read_yaml(Path(target).expanduser())
        values, recorded = merge(written, values), _recorded(Path(target).expanduser(), written)
        target = values.pop("target", None)
        if target is None:
            raise ConfigError(f"{file} names no target. Add a line such as 'target: gym:CartPole-v1'.")
    source = resolve_target(target)
    out = values.pop("out", None)
    if not isinstance(out, str | None):
        raise ConfigError(f"Bad value {out!r} for 'out': expected a path, in quotes if it looks like a number.")
    _make_runs_absolute(values)
    algorithm = algorithm_in(source.settings, values)
    defaults, given = _defaults(source, algorithm, values), merge(_declared_defaults(algorithm), values)
    values = merge(defaults, given)
    own = take_modules(values)
    values = merge(values, named_settings(own))
    if "imitate" in defaults and (values.get("init") or _checked_algo(values, algorithm).needs.teacher):
        values = merge(values | {"imitate": None}, {key: given[key] for key in given.keys() & {"imitate"}})
    staged = take_modules(_section(values, "imitate"), ("teacher",))
    modules = Modules.given(own | staged)
    config = validate(RunConfig, merge(values, {"imitate": named_settings(staged)} if staged else {}))
    config = config.checked(algorithm)
    _require_one_start(config)
    beneath = merge(defaults, recorded)
    config = with_checked_changes(config, given, beneath)
    if isinstance(source, RecipeTarget):
        require_task_settings_used(source._recipe.env_config, config, _section(given, "env"), _section(beneath, "env"))
    if config.algo.needs.anchored and not (config.init or config.imitate):  # it was a recipe's or a saved run's
        config = config.model_copy(update={"algo": config.algo.model_copy(update={"anchor": 0.0})})
    return config, source, modules, out


def with_checked_changes(config: RunConfig, given: Mapping[str, Any], beneath: Mapping[str, Any]) -> RunConfig:
    """Notes which of the `given` settings differ from those `beneath`, and refuses any that are sure to be idle."""
    config = config.with_changes({key: key for key in changed_keys(config, given, beneath)})
    require_run_settings_used(config)
    return config


def _recorded(file: Path, written: dict[str, Any]) -> dict[str, Any]:
    """The part of a file that is a run's record, and so is none of the user's changes."""
    if file.resolve().name == CONFIG and file.resolve().with_name(MARKER).is_file():
        return written
    if not written.keys() >= ALWAYS_SAVED:
        return {}
    # A copy of a config.yaml may have been edited. These are the values that the run itself filled in.
    algo, model = _section(written, "algo"), _section(written, "model")
    filled: dict[str, Any] = {key: {"groups": _section(model, key).get("groups")} for key in ("cnn", "sets")}
    filled |= {"shared": model.get("shared")}
    filled["sets"]["types"] = _section(model, "sets").get("types")
    return merge(FORMER_DEFAULTS, {"algo": {"epsilon_steps": algo.get("epsilon_steps")}, "model": filled})


def _checked_algo(values: Mapping[str, Any], algorithm: type) -> AlgorithmConfig:
    return validate(RunConfig, {"algo": values.get("algo", {})}).checked(algorithm).algo


def _require_one_start(config: RunConfig) -> None:
    if config.imitate and (config.init or config.algo.needs.teacher or config.algo.networks.is_bounded):
        other = "init" if config.init else f"algo={config.algo.name}"
        raise ConfigError(f"imitate gives PPO or DQN its first weights, and can't go with {other}. Set imitate=off.")


def _declared_defaults(algorithm: type) -> dict[str, Any]:
    """Return the inherited settings to which a user's `Config` gives other defaults. These outrank a recipe's."""
    kind = config_class(algorithm)
    base: Any = next(each for each in kind.__mro__ if each.__module__.startswith("hotlap."))
    fields = {name: kind.model_fields[name] for name in own_fields(kind) & base.model_fields.keys() - {"name"}}
    defaults = {
        name: each.get_default(call_default_factory=True) for name, each in fields.items() if not each.is_required()
    }
    return as_tree({"algo": defaults}) if defaults else {}


def _defaults(source: Target, algorithm: type, values: dict[str, Any]) -> dict[str, Any]:
    defaults, workers = source.defaults(algorithm), values.get("workers")
    if source.envs_per_worker and isinstance(workers, int) and workers > 0 and "num_envs" not in values:
        defaults = _resized(defaults, workers * source.envs_per_worker)
    if isinstance(num_envs := values.get("num_envs"), int) and 0 < num_envs < defaults.get("workers", 0):
        defaults["workers"] = num_envs
    if isinstance(init := values.get("init"), str):
        model = RunFolder.open(init).checkpoints.load().model
        defaults["model"] = model.model_dump(exclude={"encoder"})
    return defaults


def _resized(settings: dict[str, Any], num_envs: int) -> dict[str, Any]:
    """With rollouts and the update ratio as they were."""
    algo, before = dict(settings.get("algo", {})), settings.get("num_envs", num_envs)
    if isinstance(algo.get("horizon"), int):
        algo["horizon"] = max(1, round(algo["horizon"] * before / num_envs))
    if "updates_per_step" in algo:
        algo["updates_per_step"] *= num_envs / before
    return settings | {"num_envs": num_envs, "algo": algo}


def _make_runs_absolute(values: dict[str, Any]) -> None:
    """So that the run can be resumed from any folder. The same keys may name a bot instead."""
    for stage in (values, _section(values, "imitate")):
        for section, key in ((stage, "opponent"), (_section(stage, "algo"), "teacher")):
            if isinstance(name := section.get(key), str) and (Path(name).expanduser() / MARKER).is_file():
                section[key] = str(Path(name).expanduser().absolute())


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    return values[key] if isinstance(values.get(key), dict) else {}
