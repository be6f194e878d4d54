"""What can be wrong with an environment, and how to fix it."""

import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hotlap.envs.protocol import Env
from hotlap.envs.rsl_rl import RslRlEnv
from hotlap.envs.spec import UNBOUNDED, ContinuousAction
from hotlap.errors import HotlapError

Recording = Sequence[bytes]  # a digest of each step


class Finding(NamedTuple):
    problem: str
    fix: str


class Findings:
    """Keeps the first of each kind."""

    def __init__(self) -> None:
        self._by_kind: dict[object, Finding] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._by_kind.values())

    def __len__(self) -> int:
        return len(self._by_kind)

    def add(self, kind: object, problem: str, fix: str) -> None:
        self._by_kind.setdefault(kind, Finding(problem, fix))

    def failure(self, error: Exception, step: int) -> None:
        if isinstance(error, HotlapError):
            self.add("failure", f"After {step} steps: {error}", "Make what it returns agree with what it declares.")
            return
        frame = traceback.extract_tb(error.__traceback__)[-1]
        self.add(
            "failure",
            f"After {step} steps it raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno}).",
            "`reset(seed=...)` and `step` must work with any legal action, and return what their API says.",
        )

    def compare_seeds(self, first: Recording, same_seed: Recording, other_seed: Recording) -> None:
        differences = [step for step, pair in enumerate(zip(first, same_seed, strict=False)) if pair[0] != pair[1]]
        advice = "Call super().reset(seed=seed) in reset, and draw every random number from self.np_random"
        if differences:
            self.add(
                "seed",
                f"The seed is ignored: with the same seed and actions, two runs differ from step {differences[0]} on.",
                f"{advice}, not from np.random or random.",
            )
        elif all(ours == theirs for ours, theirs in zip(first, other_seed, strict=False)):
            self.add(
                "seed",
                "The seed does nothing: different seeds give the same steps, so every copy plays the same episodes.",
                f"{advice}. If the environment is meant to have no randomness, this is harmless.",
            )


def unbounded_actions(env: Env, findings: Findings) -> None:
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
