"""From a target and the settings that a user gave, to a run's whole config."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotlap.errors import ConfigError
from hotlap.run.config import RunConfig
from hotlap.run.folder import MARKER, RunFolder
from hotlap.run.modules import Modules, named_settings, take_modules
from hotlap.run.overrides import as_tree, merge, read_yaml
from hotlap.run.targets import Target, resolve_target
from hotlap.settings import validate

logger = logging.getLogger(__name__)


def configure(target: object, settings: Mapping[str, Any]) -> tuple[RunConfig, Target, Modules, str | None]:
    """What a target and its settings ask for, and the folder to write to."""
    values = as_tree(settings)
    if "target" in values:
        raise ConfigError("The target is the first argument, not a key.")
    if isinstance(target, os.PathLike) or (isinstance(target, str) and target.lower().endswith((".yaml", ".yml"))):
        file, values = target, merge(read_yaml(Path(target).expanduser()), values)
        target = values.pop("target", None)
        if target is None:
            raise ConfigError(f"{file} names no target. Add a line such as 'target: gym:CartPole-v1'.")
    source = resolve_target(target)
    out = values.pop("out", None)
    if not isinstance(out, str | None):
        raise ConfigError(f"Bad value {out!r} for 'out': expected a path, in quotes if it looks like a number.")
    _make_runs_absolute(values)
    values = merge(_defaults(source, values), values)
    own, staged = take_modules(values), take_modules(_section(values, "imitate"), ("teacher",))
    names = named_settings(own) | ({"imitate": named_settings(staged)} if staged else {})
    config = validate(RunConfig, merge(values, names))
    if config.algo.anchored and config.init is None and config.imitate is None:
        logger.warning("algo.anchor is turned off, as it holds to the weights that init or imitate start from.")
        config = config.model_copy(update={"algo": config.algo.model_copy(update={"anchor": 0.0})})
    return config, source, Modules.given(own | staged), out


def _defaults(source: Target, values: dict[str, Any]) -> dict[str, Any]:
    algorithm, workers = _section(values, "algo").get("name"), values.get("workers")
    defaults = source.defaults(algorithm)
    if source.envs_per_worker and isinstance(workers, int) and workers > 0 and "num_envs" not in values:
        defaults = _resized(defaults, workers * source.envs_per_worker)
    if isinstance(num_envs := values.get("num_envs"), int) and 0 < num_envs < defaults.get("workers", 0):
        defaults["workers"] = num_envs
    if algorithm == "bc" or values.get("init"):
        defaults.pop("imitate", None)
    if isinstance(init := values.get("init"), str):
        model = RunFolder.open(init).checkpoints.load().model
        defaults["model"] = model.model_dump(exclude={"encoder"})
    return defaults


def _resized(settings: dict[str, Any], num_envs: int) -> dict[str, Any]:
    """With rollouts and the update ratio as they were."""
    algo, before = dict(settings.get("algo", {})), settings.get("num_envs", num_envs)
    if "horizon" in algo:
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
