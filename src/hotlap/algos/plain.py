"""Algorithms that are plain classes, with the right methods and no base."""

from typing import Any

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm
from hotlap.data.batch import Batch
from hotlap.nn.normalizer import Moments
from hotlap.nn.policy import Policy

METHODS = ("observe", "update", "state_dict", "load_state_dict")


class PlainAlgorithm(Algorithm):
    """Runs an instance of such a class, and keeps up its normalisers and its scheduled settings."""

    several_learners = False

    def __init__(self, kind: type, policy: Policy, config: Any, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        self._inner, self._keeps_statistics = kind(policy, self.config, accel, seed), True

    def observe(self, batch: Batch) -> None:
        counted = self._rows_counted()
        self._inner.observe(batch)
        if self._keeps_statistics and self._rows_counted() == counted:  # a class that wraps a PPO has counted them
            super()._count_observations(batch)

    def update(self, progress: float) -> Any:
        return self._inner.update(progress)

    def state_dict(self) -> dict[str, Any]:
        return {"plain": self._inner.state_dict(), "keeps_statistics": self._keeps_statistics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state["plain"])
        self._keeps_statistics = state["keeps_statistics"]

    def _count_observations(self, batch: Batch) -> None:
        """`observe` does this, once it is known that the class doesn't."""

    def _rows_counted(self) -> float:
        return sum(float(each.count) for each in self.policy.inputs.modules() if isinstance(each, Moments))

    def _refresh_normalizers(self) -> None:
        if self._keeps_statistics:
            super()._refresh_normalizers()
