"""From a target and the settings that a user gave, to a run's whole config."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.parts.anchor import fading_anchor
from hotlap.algos.registry import config_class
from hotlap.config.branching import branch_stage, find_origin, inherited_inputs
from hotlap.config.changes import changed_keys
from hotlap.config.idle import require_run_settings_used, require_task_settings_used
from hotlap.config.imports import with_functions_named
from hotlap.config.modules import Modules, algorithm_in, named_settings, shares_tuning, take_eval_env, take_modules
from hotlap.config.overrides import SettingsFile, as_tree, merge, own_fields, yaml_path
from hotlap.config.recorded import with_data_settled
from hotlap.config.run_config import LEAGUE, PREVIOUS, WHOLE_RUN_KEYS, RunConfig
from hotlap.config.stages import LAST_STAGE_KEYS, LEARNING_KEYS, StageSettings, Tree, naming_stage, settings_by_stage
from hotlap.config.targets import RecipeTarget, Target, resolve_target
from hotlap.errors import ConfigError
from hotlap.settings import validate
from hotlap.store.folder import CONFIG, MARKER, RunFolder
from hotlap.store.migration import FORMER_DEFAULTS, migrate_settings

# Every config.yaml has these keys, and a file that was written by hand has hardly ever all of them.
ALWAYS_SAVED = {"seed", "env", "device", "precision", "compile", "threads", "learners", "cluster", "checkpoint_seconds"}


class _Stage(NamedTuple):
    config: RunConfig
    modules: Modules


def configure(target: object, settings: Mapping[str, Any]) -> tuple[RunConfig, Target, Modules, str | None]:
    """Return a new run's checked config, its target, the user's code that it needs, and the folder to write to."""
    call, file, path = as_tree(settings), Tree(), None
    if "target" in call:
        raise ConfigError("The target is the first argument, not a key.")
    if path := yaml_path(target):
        target = SettingsFile.read(path)
    if isinstance(target, SettingsFile):
        file = migrate_settings(merge(target)) if _was_saved(path, target) else merge(target)
        target = file.pop("target")
    source = resolve_target(target)
    out = call.pop("out", file.pop("out", None))
    if not isinstance(out, str | None):
        raise ConfigError(f"Bad value {out!r} for 'out': expected a path, in quotes if it looks like a number.")

    written = settings_by_stage(source.settings, file, call)
    if (branch := call.get("branch", file.get("branch"))) is not None:
        origin, (*_, final) = find_origin(branch, path), written.values()
        source.inputs = inherited_inputs(origin, source, final.given)
        written = {None: branch_stage(origin, source, final, call if "branch" in call else merge(file, call))}
    *_, last = written
    stages: list[_Stage] = []
    for name, settings_of_stage in written.items():
        previous = stages[-1] if stages else None
        with naming_stage(name):
            recorded = _recorded(path, file, None if name == last else name)
            stages.append(_configure_stage(source, name, settings_of_stage, written[last], recorded, previous))
    return *_joined(_needed(stages, written), source), out


def with_checked_changes(config: RunConfig, given: Mapping[str, Any], beneath: Mapping[str, Any]) -> RunConfig:
    """Note which of the `given` settings differ from those `beneath`, and refuse any that are sure to be idle."""
    config = config.with_changes({key: key for key in changed_keys(config, given, beneath)})
    require_run_settings_used(config)
    return config


def _configure_stage(
    source: Target, name: str | None, own: StageSettings, last: StageSettings, recorded: Tree, previous: _Stage | None
) -> _Stage:
    """Lay the user's settings over the defaults, and check them. No value in `recorded` counts as a change."""
    given = merge(own.given, {key: last.given[key] for key in WHOLE_RUN_KEYS if key in last.given})
    _make_runs_absolute(given, has_previous=previous is not None)
    algorithm = algorithm_in(source.settings, own.tuned, given)
    defaults = _defaults(source, algorithm, own.tuned, given, previous)
    if own is not last:
        defaults = {key: value for key, value in defaults.items() if key not in LAST_STAGE_KEYS}
        # An override that reaches several stages needs to take effect only in the last.
        recorded = merge(recorded, {k: v for k, v in last.given.items() if k == "env" or k not in LEARNING_KEYS})
    if not (given.get("branch") and algorithm is algorithm_in(own.tuned)):  # An old run's values outrank these.
        given = merge(_declared_defaults(algorithm), given)

    values = merge(defaults, given, {"stage": name})
    if isinstance(source, RecipeTarget) and "env" in values:
        values["env"] = with_functions_named(values["env"])
    code, eval_env = take_modules(values), take_eval_env(values)
    values = merge(values, named_settings(code))
    if "imitate" in defaults and (values.get("init") or _checked_algo(values, algorithm).needs.teacher):
        values["imitate"] = merge(given).get("imitate")  # The recipe's imitation makes way.
    if teacher := take_modules(_section(values, "imitate"), ["teacher"]):
        values = merge(values, {"imitate": named_settings(teacher)})
    modules = replace(Modules.given(code | teacher), eval_env=eval_env)
    config = validate(RunConfig, values).checked(algorithm)

    _require_one_start(config)
    config = with_data_settled(config, source, given)
    if "anchor" not in _section(values, "algo") and _bounds_a_clone(config, previous):
        slots = config.algo.default_num_envs if config.num_envs == "auto" else config.num_envs
        anchor = fading_anchor(config.steps / slots * config.algo.updates(slots)[0])
        config = config.model_copy(update={"algo": config.algo.model_copy(update={"anchor": anchor})})
    beneath = merge(defaults, recorded)
    config = with_checked_changes(config, given, beneath)
    if isinstance(source, RecipeTarget):
        require_task_settings_used(source.env_config, config, _section(given, "env"), _section(beneath, "env"))
    if config.algo.needs.anchored and not config.has_start:  # It was a recipe's or a saved run's.
        config = config.model_copy(update={"algo": config.algo.model_copy(update={"anchor": 0.0})})
    return _Stage(config, modules)


def _bounds_a_clone(config: RunConfig, previous: _Stage | None) -> bool:
    """Tell whether an actor such as SAC's starts from a Gaussian policy, and so with critics that are new."""
    if not (config.algo.networks.is_bounded and hasattr(config.algo, "anchor")):
        return False
    if config.init == PREVIOUS and previous is not None:
        return not previous.config.algo.networks.is_bounded
    if config.init is not None:
        return not RunFolder.open(config.init).checkpoints.load().networks.is_bounded
    return config.imitate is not None


def _needed(stages: list[_Stage], written: Mapping[str | None, StageSettings]) -> list[_Stage]:
    """Leave out a recipe's stages whose result nothing uses, as when the user gives a teacher of their own."""
    first = max(number for number, stage in enumerate(stages) if not (number and stage.config.uses_previous))
    for stage in stages[:first]:
        if written[stage.config.stage].wanted:
            raise ConfigError(
                f"The stage '{stage.config.stage}' has no effect, as '{stages[first].config.stage}' doesn't use the "
                f"one before it. Give that init={PREVIOUS}, or algo=bc with algo.teacher={PREVIOUS}."
            )
    return stages[first:]


def _joined(stages: list[_Stage], source: Target) -> tuple[RunConfig, Target, Modules]:
    *earlier, (config, modules) = stages
    changes = dict(config.changes)
    for stage in earlier:
        config = config.with_earlier(stage.config, only_chosen=True)
        changes |= {f"earlier.{stage.config.stage}.{key}": key for key in stage.config.changes}
    by_name = {str(stage.config.stage): stage.modules for stage in earlier}
    return config.with_changes(changes), source, replace(modules, earlier=by_name)


def _was_saved(path: Path | None, file: Tree) -> bool:
    """Tell whether a file is a run's config.yaml, or a copy of one."""
    return _is_in_a_run(path) or file.keys() >= ALWAYS_SAVED


def _is_in_a_run(path: Path | None) -> bool:
    return path is not None and path.resolve().name == CONFIG and path.resolve().with_name(MARKER).is_file()


def _recorded(path: Path | None, file: Tree, earlier: str | None) -> Tree:
    """Return what a file says of the last stage or an `earlier` one, as far as a run wrote it and the user did not."""
    written = file if earlier is None else _section(_section(file, "earlier"), earlier)
    if _is_in_a_run(path):
        return written
    if not file.keys() >= ALWAYS_SAVED:
        return {}
    # A copy of a config.yaml may have been edited. These are the values that the run itself filled in.
    algo, model = _section(written, "algo"), _section(written, "model")
    filled: Tree = {key: {"groups": _section(model, key).get("groups")} for key in ("cnn", "sets")}
    filled |= {"shared": model.get("shared")}
    filled["sets"]["types"] = _section(model, "sets").get("types")
    return merge(FORMER_DEFAULTS, {"algo": {"epsilon_steps": algo.get("epsilon_steps")}, "model": filled})


def _checked_algo(values: Mapping[str, Any], algorithm: type) -> AlgorithmConfig:
    return validate(RunConfig, {"algo": values.get("algo", {})}).checked(algorithm).algo


def _require_one_start(config: RunConfig) -> None:
    if config.imitate and (config.init or config.algo.needs.teacher):
        other = "init" if config.init else f"algo={config.algo.name}"
        raise ConfigError(f"imitate gives a run its first weights, and can't go with {other}. Set imitate=off.")


def _declared_defaults(algorithm: type) -> Tree:
    """Return the inherited settings to which a user's `Config` gives other defaults. These outrank a recipe's."""
    kind = config_class(algorithm)
    base: Any = next(each for each in kind.__mro__ if each.__module__.startswith("hotlap."))
    fields = {name: kind.model_fields[name] for name in own_fields(kind) & base.model_fields.keys() - {"name"}}
    defaults = {
        name: each.get_default(call_default_factory=True) for name, each in fields.items() if not each.is_required()
    }
    return as_tree({"algo": defaults}) if defaults else {}


def _defaults(source: Target, algorithm: type, tuned: Tree, given: Tree, previous: _Stage | None) -> Tree:
    """Return what lies beneath the user's settings: the algorithm's, the recipe's, and the model of `init`."""
    defaults, workers = source.defaults(algorithm), given.get("workers")
    defaults.pop("stages", None)
    if not shares_tuning(algorithm, algorithm_in(source.settings, tuned)):
        tuned = tuned | {"algo": {}}
    defaults = merge(defaults, tuned)
    if source.envs_per_worker and isinstance(workers, int) and workers > 0 and "num_envs" not in given:
        defaults = _resized(defaults, workers * source.envs_per_worker)
    if isinstance(num_envs := given.get("num_envs"), int) and 0 < num_envs < defaults.get("workers", 0):
        defaults["workers"] = num_envs
    if previous is not None and (defaults | given).get("init") == PREVIOUS:
        model = previous.config.model.model_dump() | {"encoder": previous.modules.encoder}
        defaults["model"] = merge(model, _section(tuned, "model"))
    elif isinstance(init := given.get("init"), str):
        start = RunFolder.open(init).checkpoints.load()
        defaults["model"] = start.model.resolved(start.spec).model_dump(exclude={"encoder"})
    return defaults


def _resized(settings: Tree, num_envs: int) -> Tree:
    """Change the number of environments, and keep the rows of a rollout and the updates per row as they were."""
    algo, before = dict(settings.get("algo", {})), settings.get("num_envs", num_envs)
    if isinstance(algo.get("horizon"), int):
        algo["horizon"] = max(1, round(algo["horizon"] * before / num_envs))
    if "updates_per_step" in algo:
        algo["updates_per_step"] *= num_envs / before
    return settings | {"num_envs": num_envs, "algo": algo}


def _make_runs_absolute(values: Tree, has_previous: bool) -> None:
    """Let the run find other runs from any working folder. The same keys may name a bot or the previous stage."""
    if values.get("init") == PREVIOUS and not has_previous:
        values["init"] = str(Path(PREVIOUS).absolute())
    for stage in (values, _section(values, "imitate")):
        for section, key in ((stage, "opponent"), (_section(stage, "algo"), "teacher")):
            name = section.get(key)
            if (name == PREVIOUS and has_previous) or (key, name) == ("opponent", LEAGUE):
                continue
            if isinstance(name, str) and (Path(name).expanduser() / MARKER).is_file():
                section[key] = str(Path(name).expanduser().absolute())


def _section(values: Tree, key: str) -> Tree:
    return values[key] if isinstance(values.get(key), dict) else {}
