"""Finding the inputs of a run that starts, and following those of a resumed run to a new place."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hotlap.config.inputs import Inputs, value_at
from hotlap.config.overrides import as_tree, merge
from hotlap.config.run_config import RunConfig
from hotlap.config.stages import where_alike
from hotlap.config.targets import RecipeTarget, Target
from hotlap.data.recorded.reading import naming_data, readable_files
from hotlap.errors import ConfigError
from hotlap.store.folder import CONFIG, IMITATION, MARKER, RunFolder


def repeated_inputs(target: object, settings: Mapping[str, Any]) -> Inputs:
    """If the target is a run's config.yaml, return that run's inputs, except those that the call gives anew."""
    file = Path(target) if isinstance(target, str | os.PathLike) else Path()
    if file.name == CONFIG and ((folder := file.expanduser().parent) / MARKER).is_file():
        return Inputs.of(RunFolder(folder)).without(as_tree(settings))
    return Inputs()


def pin_inputs(config: RunConfig, target: Target, known: Inputs) -> RunConfig:
    """Set `target.inputs` to what all stages read. Return the config, with the imitation's paths made absolute."""
    inputs = known = known if known.entries else target.inputs  # A branch has those of its origin.
    used: set[tuple[str, str | None]] = set()
    for stage in (config, *config.stages_before()):
        complete, target.inputs = target.complete(stage.env), inputs
        for key, files in target.input_files(target.located(stage.env)).items():
            value = value_at(complete, key)
            if inputs.find(f"env.{key}", value) is None:
                inputs = inputs.adding(f"env.{key}", value, files)
            used.add((f"env.{key}", str(value)))
            if (
                stage is not config
                and stage.stage == IMITATION
                and config.imitate
                and value_at(config.imitate.env, key) is not None
            ):
                config = _with_stage_env(config, merge(config.imitate.env, as_tree({key: value})))
        for key, name in (("opponent", stage.opponent), ("algo.teacher", getattr(stage.algo, "teacher", None))):
            if name and Path(name).is_absolute() and not inputs.find(key, name) and Path(name, MARKER).is_file():
                inputs = inputs.adding_run(key, name)
            used.add((key, name))
        if stage.data and not inputs.find("data", stage.data):
            with naming_data(stage.data):  # Logs are often large, and shared by many runs, so they are not copied.
                inputs = inputs.adding("data", stage.data, readable_files(stage.data), copied=False)
        used.add(("data", stage.data))
    target.inputs = Inputs(tuple(each for each in inputs.entries if (each.key, str(each.value)) in used), known.copies)
    return config


def follow_moves(
    config: RunConfig,
    target: Target,
    env: Mapping[str, Any],
    stage_env: Mapping[str, Any],
    earlier_envs: Mapping[str, Mapping[str, Any]],
) -> RunConfig:
    """Take the `env.*`, `imitate.env.*` and `earlier.NAME.env.*` that `resume` was given.

    Only the place of the run's files, or the module of a term's function, may differ. What the last stage shares with
    others moves for them all.
    """
    moved = _moves(target, config.env, env, "env.")
    for name, stage in config.earlier_stages().items():
        own = _moves(target, stage.env, earlier_envs.get(name, {}), f"earlier.{name}.env.")
        there = merge(stage.env, where_alike(moved, stage.env, config.env), own)
        config = config.model_copy(update={"earlier": config.earlier | {name: config.earlier[name] | {"env": there}}})
    config = config.model_copy(update={"env": merge(config.env, moved)})
    if stage_env:
        if config.imitate is None:
            raise ConfigError("A resumed run can't change 'imitate', and this one has no imitation stage.")
        moves = _moves(target, config.imitation_env, stage_env, "imitate.env.")
        config = _with_stage_env(config, merge(config.imitate.env, moves))
    return config


def follow_data(config: RunConfig, target: Target, before: str | None) -> RunConfig:
    """Expect the same files at the place that `resume` was given as `data`, in every stage that read them `before`."""
    if config.data == before:
        return config
    if config.data is None or (entry := target.inputs.find("data", before)) is None:
        raise ConfigError("A resumed run can't change 'data', but only say where it has moved. Use branch=RUN.")
    target.inputs = target.inputs.moved(entry, config.data)
    moved = {name: each | {"data": config.data} for name, each in config.earlier.items() if each.get("data") == before}
    return config.model_copy(update={"earlier": config.earlier | moved})


def _moves(target: Target, saved: Mapping[str, Any], given: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    if merge(saved, given) == saved:
        return {}
    before, after, moves = target.complete(saved), target.complete(merge(saved, given)), {}
    for entry in target.inputs.entries:
        key = entry.key.removeprefix("env.")
        value = value_at(after, key)
        if entry.key.startswith("env.") and value_at(before, key) == entry.value and value not in (None, entry.value):
            target.inputs, moves[key] = target.inputs.moved(entry, value), value
    if isinstance(target, RecipeTarget):
        moves |= dict(_moved_functions(target.needing_trust(before), after))
    expected = merge(before, as_tree(moves))
    for key in after:
        if key not in expected or after[key] != expected[key]:
            raise ConfigError(f"A resumed run can't change '{prefix}{key}'.")
    return as_tree(moves)


def _moved_functions(before: Mapping[str, Any], after: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the key and the new name of each function that is now in another module, as when it has left a script."""
    for key, old in before.items():
        new = after.get(key) if isinstance(after, Mapping) else None
        if isinstance(old, Mapping):
            yield from _moved_functions(old, new, f"{prefix}{key}.")
        elif key == "function" and new and new != old and new.partition(":")[2] == old.partition(":")[2]:
            yield prefix + key, new


def _with_stage_env(config: RunConfig, env: dict[str, Any]) -> RunConfig:
    assert config.imitate is not None
    return config.model_copy(update={"imitate": config.imitate.model_copy(update={"env": env})})
