"""Deciding whether an evaluation may spread its episodes over copies of an environment.

A user's environment may go through a list of scenarios, of which every copy would play the same first few. No trial can
rule that out, so it is scored in one copy. The exception is a factory that makes each copy differently, such as with
another mass or level: there one copy would stand for only one task.
"""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from hotlap.envs.adapters.wrappers import layers

# Libraries whose environments and wrappers draw each episode from the seed, so that their copies are independent.
DRAW_EACH_EPISODE = ("gymnasium.", "pettingzoo.", "mpe2.", "ale_py.")
MAX_DEPTH = 4  # of the lists, dicts and objects in an environment's attributes that are compared


def is_from_a_library(env: Any) -> bool:
    return all(type(layer).__module__.startswith(DRAW_EACH_EPISODE) for layer in layers(env))


def were_made_alike(first: Any, second: Any) -> bool:
    """Tell whether two new copies hold the same numbers and text. Their random generators are not compared."""
    ours, theirs = (dict(_data([vars(layer) for layer in layers(env)], MAX_DEPTH + 2)) for env in (first, second))
    return ours.keys() == theirs.keys() and all(_same(ours[path], theirs[path]) for path in ours)


def _data(value: Any, depth: int, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each number, text and array within `value`, with the path that leads to it."""
    if isinstance(value, Number | str | np.ndarray | Tensor):
        yield path, value
    elif depth and not callable(value):
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        elif not isinstance(value, Mapping):
            is_own = not type(value).__module__.startswith((*DRAW_EACH_EPISODE, "logging", "threading"))
            value = getattr(value, "__dict__", {}) if is_own else {}
        for key, each in value.items():
            yield from _data(each, depth - 1, (*path, key))


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    first, second = (
        each.numpy(force=True) if isinstance(each, Tensor) else np.asarray(each) for each in (first, second)
    )
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
