"""Playing made-up episodes through a copy of a wrapper, which leaves the wrapper and its environment untouched."""

import copy
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from hotlap.envs.spec import UNBOUNDED

EPISODE_STEPS = 16


def play(wrapper: Any, inner: list[Any], history: int) -> bytes:
    """Play episode number `history` and then episode 0 through a copy, and return the second half of its results.

    `inner` are the layers that it wraps. The first half is left out, so that a frame stack or a delay is forgotten.
    """
    made_up, twin = _MadeUp(inner), object.__new__(type(wrapper))
    # Neither the environment nor the objects in it, such as a connection to a simulator, may be copied or used.
    parts = [part for each in inner for part in getattr(each, "__dict__", {}).values() if hasattr(part, "__dict__")]
    replaced = {id(each): made_up for each in (*inner, *parts) if not isinstance(each, spaces.Space)}
    replaced[id(wrapper)] = twin
    vars(twin).update(copy.deepcopy(vars(wrapper), replaced))
    with _global_generators_kept(), warnings.catch_warnings(action="ignore"):
        actions = _sampled(made_up.space_of(twin, "action_space"), 0)
        for made_up.episode in (history, 0):
            twin.reset(seed=0)
            results = [twin.step(actions.sample())[:2] for _ in range(EPISODE_STEPS)]
    return _as_bytes(results[EPISODE_STEPS // 2 :])


class _MadeUp:
    """Stands in for a single, vector or parallel environment. Episodes are random, and follow from their number."""

    def __init__(self, inner: list[Any]) -> None:
        self._inner, self._real, self.unwrapped, self.episode = inner, (real := inner[0]), self, 0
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

    def reset(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        self._observations = _sampled(self.space_of(self._real, "observation_space"), self.episode)
        self._rewards = np.random.default_rng(self.episode)
        return self._observations.sample(), self._each(dict)

    def step(self, action: Any) -> tuple[Any, ...]:
        shape = (self._real.num_envs,) if isinstance(self._real, VectorEnv) else ()
        reward = self._each(lambda: (1 + self.episode) * self._rewards.random(shape or None))
        never = partial(self._each, lambda: np.zeros(shape, bool)[()])
        return self._observations.sample(), reward, never(), never(), self._each(dict)

    def _each(self, make: Any) -> Any:
        return make() if self.agents is None else {agent: make() for agent in self.agents}


def _sampled(space: spaces.Space, seed: int) -> spaces.Space:
    """Return a seeded copy to sample from. Huge bounds count as none, since their samples would overflow."""

    def moderate(each: spaces.Space) -> spaces.Space:
        if isinstance(each, spaces.Dict):
            return spaces.Dict({key: moderate(part) for key, part in each.items()})
        if isinstance(each, spaces.Box) and each.low.dtype.kind == "f":
            low = np.where(each.low > -UNBOUNDED, each.low, -np.inf)
            return spaces.Box(low, np.where(each.high < UNBOUNDED, each.high, np.inf), dtype=each.low.dtype.type)
        return copy.deepcopy(each)

    copied = moderate(space)
    copied.seed(seed)
    return copied


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, Mapping | tuple | list):
        return b"".join(map(_as_bytes, value.values() if isinstance(value, Mapping) else value))
    return np.asarray(value, float).tobytes()


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """A wrapper that draws noise from these then draws the same in each play, and takes none from the run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
