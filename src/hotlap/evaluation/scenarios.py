"""The episodes that a user chooses: a seed, and perhaps reset options, for each."""

import json
from collections.abc import Iterable, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from hotlap.config.overrides import as_tree, parse_yaml, read_limited
from hotlap.errors import ConfigError
from hotlap.ops.randomness import derive_seed
from hotlap.settings import Integer, Listed, Settings, counted, validate

DEFAULT_EPISODES = 100
MAX_SCENARIOS = 10_000
FILE_TYPES = (".json", ".yaml", ".yml")
OPTIONS = "a list with a dict of reset options for each episode, such as [{level: 1}, {level: 2}]"


class Scenario(NamedTuple):
    """One episode, which begins with `env.reset(seed=seed, options=options)`."""

    seed: int
    options: Mapping[Any, Any] | None = None


class _Seeds(Settings):
    seeds: Annotated[list[Annotated[Integer, Field(ge=0, lt=2**63)]], Listed]


def read_seeds(given: Any) -> list[int]:
    """Return the seeds in any sequence, or in text such as `1,2,3` or `1..3`."""
    if isinstance(given := counted(given), Iterable) and not isinstance(given, str | Mapping):
        given = [each.item() if hasattr(each, "item") and np.ndim(each) == 0 else each for each in _limited(given)]
    return _not_empty(_limited(validate(_Seeds, {"seeds": given}).seeds), "seeds")


def read_options(given: Any) -> list[Mapping[Any, Any] | None]:
    """Return the options in a sequence, or in the file that `given` names. Their values are left just as they are."""
    source = "options"
    if isinstance(given, str | PathLike):
        source, given = str(given), _read_file(Path(given).expanduser())
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise ConfigError(f"{source} must be {OPTIONS}.")
    options = _not_empty(_limited(given), source)
    for number, each in enumerate(options):
        if not isinstance(each, Mapping | None):
            raise ConfigError(
                f"{source} must be {OPTIONS}, but episode {number} has one of type {type(each).__name__}."
            )
    return options


def parse_options(text: str) -> Any:
    """Read the value of `options=` on the command line, which is a list or the name of a file."""
    return _within_limits(parse_yaml(text, "the value of 'options'")) if text.lstrip()[:1] in "[{" else text


def list_scenarios(
    seeds: list[int] | None, options: list[Mapping[Any, Any] | None] | None, episodes: int, seed: int
) -> list[Scenario]:
    """Return `episodes` scenarios. Without `seeds`, each has one that follows from `seed`, unlike any of training."""
    for name, given in (("seeds", seeds), ("options", options)):
        if given is not None and len(given) != episodes:
            raise ConfigError(f"There are {episodes} episodes, but {name} has {len(given)}. It needs one for each.")
    if episodes > MAX_SCENARIOS:
        raise _too_many()
    seeds = seeds or [derive_seed(seed, "evaluation", number) for number in range(episodes)]
    return list(map(Scenario, seeds, options or [None] * episodes))


def _read_file(path: Path) -> Any:
    if path.suffix.lower() not in FILE_TYPES:
        raise ConfigError(f"options must be {OPTIONS}, or a .json or .yaml file that holds one, unlike '{path}'.")
    content = read_limited(path)
    if path.suffix.lower() != ".json":
        return _within_limits(parse_yaml(content, str(path)))
    try:
        return _within_limits(json.loads(content, object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"Can't read {path}: {str(error).rstrip('.')}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"'{key}' is given twice")
        values[key] = value
    return values


def _within_limits(options: Any) -> Any:
    as_tree({"options": options})  # This refuses more nesting or more values than settings may have.
    return options


def _limited(items: Iterable[Any]) -> list[Any]:
    if len(listed := list(islice(items, MAX_SCENARIOS + 1))) > MAX_SCENARIOS:
        raise _too_many()
    return listed


def _not_empty(items: list[Any], name: str) -> list[Any]:
    if not items:
        raise ConfigError(f"{name} is an empty list, so there is no episode to play.")
    return items


def _too_many() -> ConfigError:
    return ConfigError(f"A list of episodes, or a comparison, may have {MAX_SCENARIOS:,} at most.")
