"""What an environment says of the episodes that end in a rollout: their success, and the task's own scores."""

import torch
from torch import Tensor

from hotlap.collect.episodes import Totals
from hotlap.data.offload import uploaded
from hotlap.data.small_arrays import Array, cheap_view, count
from hotlap.envs import guard
from hotlap.envs.protocol import Step
from hotlap.errors import RunError

FIELDS = ("success", "episode_return", "episode_length")


class Endings:
    """Keeps the FIELDS of a rollout's steps. An environment that gives none of them costs nothing."""

    def __init__(self, horizon: int, slots: int, device: torch.device) -> None:
        self._shape, self._device = (horizon, slots), device
        self._columns: dict[str, Array] = {}  # each [T, slots], as `cheap_view` gives it

    def begin(self) -> None:
        for column in self._columns.values():
            column[:] = 0

    def write_step(self, t: int, step: Step) -> None:
        if step.success is not None:
            self._write("success", t, step.success)
        if step.episode_length is not None or step.episode_return is not None:
            self._write("episode_return", t, step.episode_return)
            self._write("episode_length", t, step.episode_length)

    def _write(self, name: str, t: int, values: Tensor | None) -> None:
        if not isinstance(values, Tensor) or values.shape != self._shape[1:]:
            given = f"has shape {list(values.shape)}" if isinstance(values, Tensor) else f"is {values!r}"
            raise RunError(f"The step's {name} must be a tensor of shape [{self._shape[1]}], but it {given}.")
        if name not in self._columns:
            self._columns[name] = cheap_view(torch.zeros(self._shape, dtype=torch.float64, device=self._device))
        self._columns[name][t] = cheap_view(uploaded(values, self._device))

    def sums(self, done: Array) -> list[Array]:
        """Return what `totals` takes, for `read_numbers`. `done` [T, slots] marks the learner's episode ends."""
        columns, sums = self._columns, []
        if "episode_length" in columns:
            returns, lengths = columns["episode_return"], columns["episode_length"]
            # The guard sees only the learner's rewards, which a wrapper may have cleaned of NaN.
            done = (lengths > 0) & (abs(returns) <= guard.LIMIT)
            returns[~done] = lengths[~done] = 0
            sums += [count(done), returns.sum(), lengths.sum()]
        if "success" in columns:
            columns["success"][~done] = 0
            sums.append(columns["success"].sum())
        return sums

    def totals(self, of_learner: list[float], sums: list[float]) -> Totals:
        """Join `sums` with the count, summed return and summed length of the learner's episodes, all on the host."""
        success = (sums[-1], 1) if "success" in self._columns else (0, 0)
        if "episode_length" in self._columns:
            return Totals._make([*sums[:3], *success, *of_learner[:2], {}])
        return Totals._make([*of_learner, *success, 0, 0, {}])
