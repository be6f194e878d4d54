"""Refusing wrappers that learn statistics, such as Gymnasium's NormalizeObservation.

Their statistics would be neither saved nor exported, so the policy would later get other inputs than it trained on.
A name doesn't prove that a wrapper learns: it may be frozen, start afresh with each episode, or only keep a log. So
copies of it play made-up episodes, without the environment, and it learns if one episode changes what it makes of the
next.
"""

import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import ObservationWrapper, RewardWrapper, spaces
from gymnasium.vector import VectorObservationWrapper, VectorRewardWrapper

from hotlap.envs.adapters.made_up import play
from hotlap.envs.adapters.wrappers import in_each_copy, layers
from hotlap.errors import ConfigError

MEAN = {"mean", "means", "mu", "avg", "average"}
SPREAD = {"var", "variance", "std", "sigma", "m2"}
COUNT = {"count", "n", "samples"}
SCALING = {"rms", "norm", "normalizer", "normaliser", "scaler", "filter"}
EXTREMES = {"min", "max", "mins", "maxs", "minimum", "maximum", "peak", "largest"}
HINTS = MEAN | SPREAD | SCALING | EXTREMES | {"ema", "running", "moments", "stats", "scale", "center", "sum"}
SWITCHES = ("_update_running_mean", "update_running_mean", "training", "update_stats")  # false once it is frozen
SEARCH_DEPTH = 3
TRANSFORMS = (ObservationWrapper, RewardWrapper, VectorObservationWrapper, VectorRewardWrapper)
HISTORIES = ((1, 1), (1, 1), (2, 2), (1, 2))  # the numbers of the episodes whose observations and rewards each has
LONG_HISTORY, MAX_CHEAP_SIZE = 16, 4096  # in episodes, and in numbers of an observation
FORGOTTEN = 1e-4


def refuse_learned_statistics(env: Any) -> None:
    """Raise if the environment, or a copy inside a vector environment, has a wrapper that learns statistics."""
    find = partial(_learning_layer, set())
    if name := find(env) or next(filter(None, in_each_copy(env, find)), None):
        raise ConfigError(
            f"{name} learns statistics as it runs. They would not be saved or exported, so evaluation and the exported "
            "policy would differ from training. Leave that out of the factory: hotlap normalises observations and "
            "rewards itself (model.normalize_obs, algo.normalize_reward), and keeps the statistics with the policy. "
            "Or load fixed statistics into it and freeze them, as with update_running_mean = False. If it is a filter, "
            "clear it in reset."
        )


def _learning_layer(tried: set[type], env: Any) -> str | None:
    """Name the outermost layer that learns statistics, if one does. Classes in `tried` get only a short history."""
    chain = layers(env)
    for depth, layer in enumerate(chain):
        name, inner = type(layer).__name__, chain[depth + 1 :]
        if type(layer).__module__.startswith("gymnasium.") and not _words(name) & {"normalize", "transform"}:
            continue
        held = list(_holders(layer, "", {id(each) for each in inner}))
        normalises = re.search("normali|standardi|whiten", name, re.IGNORECASE) is not None
        words = {word for _, values in held for key in values for word in _words(key)}
        if not (normalises or words & HINTS or _may_keep_statistics(layer, held)):
            continue
        # This is read first, as playing may add to statistics that the copies share with the original.
        looks_so = any(_is_unfrozen(values, held[0][1]) for path, values in held if inner or _words(path) & SCALING)
        if not inner:
            return f"A normaliser in {name}" if looks_so else None
        means = _means(layer, inner)
        try:
            # Some start to apply their statistics only after a while, or renew them only now and then.
            long = (normalises or words & (MEAN | SPREAD | SCALING)) and type(layer) not in tried
            episodes = LONG_HISTORY if long and _is_cheap(layer, held) else 1
            tried.add(type(layer))
            first, again, other, paid_more = (play(layer, inner, *history, episodes) for history in HISTORIES)
            if all(map(np.array_equal, first, again)):
                # Rewards that depend only on the observations before them are a bonus, as for exploring.
                learns = _lasts(first.observations - other.observations) or _lasts(first.rewards - paid_more.rewards)
            else:  # it has unseeded noise, or statistics that a copy shares, as in a closure
                learns = normalises or means != _means(layer, inner)
        except Exception:  # it needs more of its environment than made-up episodes have
            learns = looks_so
        if learns:
            return f"The wrapper {name}"
    return None


def _may_keep_statistics(layer: Any, held: list[tuple[str, dict[Any, Any]]]) -> bool:
    """Return whether a wrapper holds values that could be statistics, whatever they are called.

    Other wrappers are played only if their names hint at statistics, since they may write logs or drive hardware.
    """
    if isinstance(layer, TRANSFORMS):
        kinds = float | np.floating | np.ndarray | torch.Tensor | list | deque | dict
        return any(isinstance(each, kinds) for _, values in held for each in values.values())
    shape = getattr(getattr(layer, "observation_space", None), "shape", None)
    return any(isinstance(each, np.ndarray) and each.shape == shape for each in held[0][1].values())


def _is_cheap(layer: Any, held: list[tuple[str, dict[Any, Any]]]) -> bool:
    runs_a_network = any(isinstance(each, torch.nn.Module) for _, values in held for each in values.values())
    return not runs_a_network and math.prod(getattr(layer.observation_space, "shape", None) or ()) <= MAX_CHEAP_SIZE


def _lasts(difference: np.ndarray) -> bool:
    """Return whether a difference [2, numbers] outlasts an episode. A frame stack, a delay or a filter forgets it."""
    early, late = np.abs(difference).max(1)
    return bool(late > FORGOTTEN * early)


def _means(layer: Any, inner: list[Any]) -> list[str]:
    held = _holders(layer, "", {id(each) for each in inner})
    return [repr(each) for _, values in held for key, each in values.items() if _words(key) & MEAN]


def _words(name: Any) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+", str(name))}


def _holders(value: Any, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield the path and the attributes of `value`, and then those of the objects, dicts and closures in it."""
    if id(value) in seen or depth > SEARCH_DEPTH or isinstance(value, spaces.Space | type | ModuleType):
        return
    seen.add(id(value))
    values: dict[Any, Any] = {}
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # a cell may be empty
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            values = dict(zip(value.__code__.co_freevars, cells, strict=True))
        values |= {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
    elif isinstance(value, dict | list):  # a long one holds data, and its first few entries stand for the rest
        values = dict(zip(value if isinstance(value, dict) else range(len(value)), range(16), strict=False))
        values = {key: value[key] for key in values}
    else:
        owner = value.__self__ if isinstance(value, MethodType) else value
        shared = {} if depth else vars(type(owner))  # by all the copies of an environment
        values = {key: each for key, each in shared.items() if not (callable(each) or key.startswith("__"))}
        values |= getattr(owner, "__dict__", {})
        if isinstance(value, torch.nn.Module):
            values |= values.pop("_buffers")
    if values or not depth:
        yield path, values
    for key, inner in values.items():
        yield from _holders(inner, f"{path}.{key}", seen, depth + 1)


def _is_unfrozen(values: Mapping[Any, Any], owner: Mapping[Any, Any]) -> bool:
    """Judge by names alone whether these are running moments that are switched on, or else have yet to see data."""
    counts = [
        each for key, each in values.items() if _words(key) & COUNT and isinstance(each, float | int | torch.Tensor)
    ]
    words = {word for key in values for word in _words(key)}
    if not (counts and words & MEAN and words & SPREAD):
        return False
    switches = [each[key] for each in (values, owner) for key in SWITCHES if isinstance(each.get(key), bool)]
    return all(switches) if switches else any(bool((torch.as_tensor(count) < 2).all()) for count in counts)
