"""Playing made-up episodes through a copy of a wrapper, which leaves the wrapper and its environment untouched."""

import copy
import itertools
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from hotlap.envs.spec import UNBOUNDED

EPISODE_STEPS = 64
COMPARED_STEPS = 8  # at each end of the last episode
DIFFERENT_OBSERVATIONS = 16  # in an episode, since sampling a space is slow
REACH = (0.25, 0.5, 1.0)  # the share of a range that each number of episode covers, so that extremes differ too


class Results(NamedTuple):
    """What a wrapper gave in the first and in the last steps of an episode. Both are [2, numbers]."""

    observations: np.ndarray
    rewards: np.ndarray


def play(wrapper: Any, inner: list[Any], observed: int, rewarded: int, episodes: int) -> Results:
    """Play some episodes of history through a copy, and then episode 0, whose results are returned.

    `inner` are the layers that it wraps. The history has the observations of episode number `observed`, and the
    rewards of number `rewarded`.
    """
    made_up, twin = _MadeUp(inner), object.__new__(type(wrapper))
    # Neither the environment nor the objects in it, such as a connection to a simulator, may be copied or used.
    parts = [part for each in inner for part in getattr(each, "__dict__", {}).values() if hasattr(part, "__dict__")]
    replaced = {id(each): made_up for each in (*inner, *parts) if not isinstance(each, spaces.Space)}
    replaced[id(wrapper)] = twin
    vars(twin).update(copy.deepcopy(vars(wrapper), replaced))
    with _global_generators_kept(), warnings.catch_warnings(action="ignore"):
        actions = _samples(made_up.space_of(twin, "action_space"), 0)
        for numbers in [(observed, rewarded)] * episodes + [(0, 0)]:
            made_up.choose(*numbers)
            twin.reset(seed=0)
            kept = []
            for step in range(EPISODE_STEPS):
                given = twin.step(next(actions))
                if numbers == (0, 0) and not COMPARED_STEPS <= step < EPISODE_STEPS - COMPARED_STEPS:
                    kept.append([_numbers(each) for each in given[:2]])
    return Results(*(np.concatenate(each).reshape(2, -1) for each in zip(*kept, strict=True)))


class _MadeUp:
    """Stands in for a single, vector or parallel environment. Episodes are random, and follow from their number."""

    def __init__(self, inner: list[Any]) -> None:
        self._inner, self._real, self.unwrapped, self._observed = inner, (real := inner[0]), self, -1
        self.np_random = np.random.default_rng(0)
        parallel = callable(real.observation_space)
        self.agents = list(real.possible_agents) if parallel else None

    def __getattr__(self, name: str) -> Any:
        """Lend the real environment's spaces and copies of its numbers, but nothing through which it could change."""
        for value in (getattr(each, name) for each in self._inner if hasattr(each, name)):
            if name.endswith("_space"):
                return value
            if isinstance(value, int | float | str | np.generic | np.ndarray) or name == "possible_agents":
                return copy.copy(value)
        raise AttributeError(name)

    def space_of(self, env: Any, name: str) -> spaces.Space:
        space = getattr(env, name)
        return space if self.agents is None else spaces.Dict({agent: space(agent) for agent in self.agents})

    def choose(self, observed: int, rewarded: int) -> None:
        """Set the numbers of the episodes whose observations and rewards come next."""
        if observed != self._observed:
            self._observations = _samples(self.space_of(self._real, "observation_space"), observed)
        self._observed, self._rewarded, self._rewards = observed, rewarded, np.random.default_rng(rewarded)

    def reset(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        self._age = 0
        return next(self._observations), self._each(dict)

    def step(self, action: Any) -> tuple[Any, ...]:
        self._age += 1
        shape = (self._real.num_envs,) if isinstance(self._real, VectorEnv) else ()
        reward = self._each(lambda: (1 + self._rewarded) * self._rewards.random(shape or None))
        over = self._each(lambda: np.full(shape, self._age == EPISODE_STEPS)[()])
        return next(self._observations), reward, over, self._each(lambda: np.zeros(shape, bool)[()]), self._each(dict)

    def _each(self, make: Any) -> Any:
        return make() if self.agents is None else {agent: make() for agent in self.agents}


def _samples(space: spaces.Space, number: int) -> Iterator[Any]:
    """Yield that episode's samples for ever. Huge bounds count as small ones, since their samples would overflow."""

    def moderate(each: spaces.Space) -> spaces.Space:
        if isinstance(each, spaces.Dict):
            return spaces.Dict({key: moderate(part) for key, part in each.items()})
        if isinstance(each, spaces.Box) and each.low.dtype.kind == "f":
            start = np.clip(0, each.low, each.high)
            reaches = (np.where(abs(end) < UNBOUNDED, end - start, np.sign(end)) for end in (each.low, each.high))
            low, high = (np.asarray(start + REACH[number] * reach) for reach in reaches)
            return spaces.Box(low, high, dtype=each.low.dtype.type)
        return copy.deepcopy(each)

    copied = moderate(space)
    copied.seed(number)
    return map(copy.deepcopy, itertools.cycle([copied.sample() for _ in range(DIFFERENT_OBSERVATIONS)]))


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, Mapping | tuple | list):
        return np.concatenate([[], *map(_numbers, value.values() if isinstance(value, Mapping) else value)])
    return np.nan_to_num(np.asarray(value, float).ravel())


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """Restore the global generators, so that a noisy wrapper draws the same in each play, and none from the run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
