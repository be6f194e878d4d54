"""Finding a copy of the desired goal elsewhere in the observation, where relabelling would leave the original."""

import math
from collections.abc import Collection, Iterable

import numpy as np
from torch import Tensor

from hotlap.envs.protocol import Observations
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError

GOALS_SEEN = 16  # An element that has followed so many changes of the goal is no coincidence.
MAX_PAIRS = 1 << 14  # of elements; a larger group, such as an image, is not searched


class GoalLeaks:
    """Watches each group for as long as every element of the desired goal has always equalled one of its own."""

    def __init__(self, spec: Spec, desired: Collection[str], others: Iterable[str]) -> None:
        sizes = {name: math.prod(group.shape) for name, group in spec.observations.items()}
        width, self._desired, self._changes = sum(sizes[name] for name in desired), desired, 0
        self._equal = {name: np.ones((width, sizes[name]), bool) for name in others if width * sizes[name] <= MAX_PAIRS}
        self._latest: np.ndarray | None = None  # the first slot's goal, when it was last valid

    def see(self, obs: Observations, valid: Tensor) -> None:
        """Take in observations [T + 1, slots, ...], of which the first T are `valid` [T, slots] or not."""
        if not self._equal:
            return

        def flat(name: str) -> np.ndarray:
            return obs[name][:-1].reshape(*valid.shape, -1).numpy(force=True)

        goals, kept = np.concatenate(list(map(flat, self._desired)), -1), valid.numpy(force=True)
        for name in list(self._equal):
            self._equal[name] &= (goals[kept][:, :, None] == flat(name)[kept][:, None]).all(0)
            if not self._equal[name].any(1).all():
                del self._equal[name]
        for goal in goals[kept[:, 0], 0]:
            self._changes += self._latest is not None and not np.array_equal(goal, self._latest)
            self._latest = goal
        if self._equal and self._changes >= GOALS_SEEN:
            raise ConfigError(
                f"Observation '{next(iter(self._equal))}' holds a copy of the desired goal, which algo.her would leave "
                "as it was when it replaces 'desired_goal'. Take the copy out, as the policy reads that key itself."
            )
