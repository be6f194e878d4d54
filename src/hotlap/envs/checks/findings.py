"""What can be wrong with an environment, and how to fix it."""

import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hotlap.envs.adapters.envpool import SeededPool
from hotlap.envs.adapters.gym import GymEnvs
from hotlap.envs.adapters.rsl_rl import RslRlEnv
from hotlap.envs.protocol import Env
from hotlap.envs.spec import UNBOUNDED, ContinuousAction
from hotlap.envs.tensor.env import TensorEnv
from hotlap.errors import HotlapError

Recording = Sequence[bytes]  # a digest of each step


class Finding(NamedTuple):
    problem: str
    fix: str


class Findings:
    """The problems found so far, of which only the first of each kind is kept."""

    def __init__(self) -> None:
        self._by_kind: dict[object, Finding] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._by_kind.values())

    def __len__(self) -> int:
        return len(self._by_kind)

    def add(self, kind: object, problem: str, fix: str) -> None:
        self._by_kind.setdefault(kind, Finding(problem, fix))

    def failure(self, error: Exception, step: int) -> None:
        """Add the finding for an error that was raised after that many steps."""
        if isinstance(error, HotlapError):
            self.add("failure", f"After {step} steps: {error}", "Make what it returns agree with what it declares.")
            return
        frame = traceback.extract_tb(error.__traceback__)[-1]
        self.add(
            "failure",
            f"After {step} steps it raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno}).",
            "`reset(seed=...)` and `step` must work with any legal action, and return what their API says.",
        )

    def compare_seeds(self, env: Env, first: Recording, same_seed: Recording, other_seed: Recording) -> None:
        """Add a finding if one seed gave different steps in two runs, or if two seeds gave the same."""
        differences = [step for step, pair in enumerate(zip(first, same_seed, strict=False)) if pair[0] != pair[1]]
        if differences:
            self.add(
                "seed",
                f"The seed is ignored: with the same seed and actions, two runs differ from step {differences[0]} on.",
                f"{_seeding(env)}, not from np.random or random.",
            )
        elif all(ours == theirs for ours, theirs in zip(first, other_seed, strict=False)):
            self.add(
                "seed",
                "The seed does nothing: different seeds give the same steps.",
                f"{_seeding(env)}. If the environment is meant to have no randomness, this is harmless.",
            )


def _seeding(env: Env) -> str:
    if isinstance(env, SeededPool):
        return (
            "A pool takes its seed only when it is made, so name it as envpool:ID to have it draw from the run's seed"
        )
    if isinstance(env, GymEnvs):
        return "Call super().reset(seed=seed) in reset, and draw every random number from self.np_random"
    return "Make a generator from the seed that reset is given, and draw every random number from it"


def time_limit(env: Env) -> float:
    """Return the most steps that the environment says an episode has, or 0 if it doesn't say."""
    inner = getattr(env, "wrapped", [None])[0]
    if isinstance(env, RslRlEnv):
        limit = getattr(inner, "max_episode_length", None)
    elif isinstance(env, TensorEnv):
        limit = env.time_limit
    else:
        spec = getattr(inner, "spec", None)
        limit = getattr(getattr(spec, "config", spec), "max_episode_steps", None)  # a pool's spec has a config
    return 0 if limit is None else float(torch.as_tensor(limit).max())


def unbounded_actions(env: Env, findings: Findings) -> None:
    """Add a finding for each continuous part of the action that lacks a bound."""
    if isinstance(env, RslRlEnv):  # its protocol has no bounds, and scales actions itself
        return
    for name, part in env.spec.action_parts.items():
        if isinstance(part, ContinuousAction):
            free = np.flatnonzero(np.maximum(np.abs(part.low), np.abs(part.high)) >= UNBOUNDED)
            if len(free):
                findings.add(
                    ("unbounded", name),
                    f"Action '{name}' is unbounded in element {free[0]}, so exploration has no scale and no limit.",
                    "Give the action space the finite low and high bounds that the actuator really has.",
                )
