"""A run's stages, each of which is trained like a run of its own.

People write them as a list, `stages`. A run's config is that of its last stage, and it holds the others by name, under
`earlier`. The stage that `imitate` describes comes between those and the last.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hotlap.config.overrides import as_tree, merge
from hotlap.config.run_config import STAGE_NAME, WHOLE_RUN_KEYS
from hotlap.errors import ConfigError, suggest
from hotlap.store.folder import IMITATION

MAX_STAGES = 32
LAST_STAGE_KEYS = ("imitate", "eval_env")
# These say what a stage learns. An override of one is for the last stage, and an override of any other key is for all.
LEARNING_KEYS = (
    *("steps", "num_envs", "algo", "model", "env", "data", "held_out", "opponent", "league", "init"),
    *("eval_every", "eval_episodes"),
    *LAST_STAGE_KEYS,
)

Tree = dict[str, Any]


@dataclass
class StageSettings:
    """The settings of one stage as they were written, before any is checked."""

    tuned: Tree = field(default_factory=dict)  # What the recipe's list says of this stage.
    given: Tree = field(default_factory=dict)  # What the user says of it.
    wanted: bool = False  # Whether the user listed or addressed it, so that it may not be left out in silence.


def settings_by_stage(recipe: Mapping[str, Any], file: Tree, call: Tree) -> dict[str | None, StageSettings]:
    """Share out the settings of a YAML file and of the call among the stages, which are returned in order.

    The keys beside a list of stages are common to all of those. The keys of a later source are overrides. A run that
    lists no stages has one, whose name is None.
    """
    stages: dict[str | None, StageSettings] = {None: StageSettings()}
    if "stages" in recipe:
        stages = {name: StageSettings(tuned=entry) for name, entry in _entries(recipe["stages"]).items()}
    if "stage" in call:
        raise ConfigError("`stage` is only for a run's config.yaml. To name stages, list them as `stages`.")
    for layer in map(dict, (file, call)):
        addressed, saved_name = take_addressed(layer), layer.pop("stage", None)
        if "stages" in layer:
            entries = _entries(layer.pop("stages"))
            common = merge(_last(stages).given, layer)
            shared = {key: value for key, value in common.items() if key not in LAST_STAGE_KEYS}
            stages = {name: StageSettings({}, merge(shared, entry), True) for name, entry in entries.items()}
            _last(stages).given = merge(common, _last(stages).given)
        elif saved_name is not None:  # It is a run's config.yaml, which has every stage in full.
            saved, addressed = addressed | {str(saved_name): layer}, {}
            stages = {name: StageSettings(stages.get(name, StageSettings()).tuned, saved[name]) for name in saved}
        else:
            _override(stages, layer, recipe)
        for name, values in addressed.items():
            require_earlier_stage(name, [str(each) for each in stages][:-1])
            stages[name].given, stages[name].wanted = merge(stages[name].given, _own_keys(name, values, False)), True
    return stages


def take_addressed(settings: Tree) -> dict[str, Tree]:
    """Remove the `earlier.NAME.*` settings from a tree, and return them by the stage's name."""
    addressed = settings.pop("earlier", {})
    if not (isinstance(addressed, dict) and all(isinstance(each, dict) for each in addressed.values())):
        raise ConfigError("`earlier` has the settings of earlier stages by name, such as earlier.teacher.steps=1e6.")
    return {name: as_tree(values) for name, values in addressed.items()}


def require_earlier_stage(name: str, names: list[str]) -> None:
    if name not in names:
        hint = suggest(name, names) if names else "This run has none."
        raise ConfigError(f"Unknown stage '{name}' in `earlier`. {hint}")


def where_alike(changes: Mapping[str, Any], first: Mapping[str, Any], second: Mapping[str, Any]) -> Tree:
    """Return those of the `changes` at whose keys the two trees have the same value, or both have none."""
    kept: Tree = {}
    for key, value in changes.items():
        pair = first.get(key), second.get(key)
        if isinstance(value, Mapping) and all(isinstance(each, Mapping | None) for each in pair):
            if inner := where_alike(value, pair[0] or {}, pair[1] or {}):
                kept[key] = inner
        elif pair[0] == pair[1]:
            kept[key] = value
    return kept


@contextmanager
def naming_stage(name: str | None) -> Iterator[None]:
    """Say which stage a mistake is in. The messages about `imitate` already name their keys in full."""
    try:
        yield
    except ConfigError as error:
        if name in (None, IMITATION):
            raise
        raise ConfigError(f"In stage '{name}': {error}") from None


def _last(stages: Mapping[str | None, StageSettings]) -> StageSettings:
    return list(stages.values())[-1]


def _override(stages: Mapping[str | None, StageSettings], overrides: Tree, recipe: Mapping[str, Any]) -> None:
    """A change of the task also reaches each earlier stage that agreed with the last on that `env.*` key."""
    *earlier, last = stages.values()
    for stage in earlier:
        reaching = {key: value for key, value in overrides.items() if key not in LEARNING_KEYS}
        if isinstance(overrides.get("env"), dict):
            trees = (merge(recipe, each.tuned, each.given) for each in (stage, last))
            reaching |= where_alike({"env": overrides["env"]}, *trees)
        stage.given = merge(stage.given, reaching)
    last.given = merge(last.given, overrides)


def _entries(listed: Any) -> dict[str, Tree]:
    """Check a list of stages, and return their settings by name."""
    if not (isinstance(listed, list) and listed and all(isinstance(each, Mapping) for each in listed)):
        raise ConfigError(
            "`stages` is a list, in which each stage has a `name` and its settings. To change an earlier stage of a "
            "recipe, give earlier.NAME.KEY=VALUE."
        )
    if len(listed) > MAX_STAGES:
        raise ConfigError(f"A run may have {MAX_STAGES} stages at most, not {len(listed)}.")
    entries: dict[str, Tree] = {}
    for number, entry in enumerate(map(as_tree, listed), 1):
        name = entry.pop("name", None)
        if not (isinstance(name, str) and re.fullmatch(STAGE_NAME, name)):
            raise ConfigError(f"Stage {number} needs a `name` of up to 40 of a-z, 0-9, _ and -, not {name!r}.")
        if name in entries or name == IMITATION:
            raise ConfigError(f"The name '{name}' is taken, by another stage or by that of `imitate`.")
        entries[name] = _own_keys(name, entry, number == len(listed))
    return entries


def _own_keys(name: str, values: Tree, is_last: bool) -> Tree:
    for key in values:
        if key in (*WHOLE_RUN_KEYS, "out", "stages", "stage", "earlier"):
            raise ConfigError(f"'{key}' is a setting of the whole run, so give it outside the stage '{name}'.")
        if key in LAST_STAGE_KEYS and not is_last:
            raise ConfigError(f"Only the last stage can have '{key}', and '{name}' is not the last.")
    return values
