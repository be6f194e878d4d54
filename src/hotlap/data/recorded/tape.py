"""Cutting recorded episodes into batches."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hotlap.data.batch import Batch
from hotlap.data.recorded.dataset import Columns, Dataset
from hotlap.envs.spec import MASK
from hotlap.nn.heads.stochastic import ContinuousHead, MixedHead
from hotlap.nn.policy import Policy

PIECE_ROWS, PIECE_BYTES = 1 << 16, 1 << 24  # The most in a batch that only fills replay.


class Tape:
    """A dataset's episodes end to end, in a shuffled order, as a loop. Each slot reads on from a place of its own.

    The dataset must be fitted to the policy's spaces.
    """

    def __init__(self, data: Dataset, policy: Policy, device: torch.device, seed: int) -> None:
        self._data = data.episodes(np.random.RandomState(seed).permutation(len(data.starts)))
        self._policy, self._device = policy, device
        self._ends = self._data.lengths.cumsum()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def once_through(self, slots: int, rest: int) -> Iterator[Batch]:
        """Yield batches that hold every row exactly once, and then `rest` invalid steps, which complete all returns.

        Each slot gets an equal stretch. If that ends within an episode, it ends as a time limit would.
        """
        bounds = np.arange(slots + 1) * len(self) // slots
        total, row_bytes = math.ceil(len(self) / slots) + rest, sum(each[0].nbytes for each in self._data.obs.values())
        steps = max(1, min(PIECE_ROWS, PIECE_BYTES // row_bytes) // slots)
        for start in range(0, total, steps):
            places = bounds[:-1] + np.arange(start, min(start + steps, total) + 1)[:, None]
            yield self.batch(places, places < bounds[1:], continues=start > 0)

    def batch(self, places: np.ndarray, present: np.ndarray, continues: bool) -> Batch:
        """Return the batch whose observations are at those places [T + 1, slots], wherever `present` is true."""
        data, places, valid = self._data, places % len(self), present[:-1]
        episode = np.searchsorted(self._ends, places, "right")
        left = self._ends[episode] - places
        rows = data.starts[episode] + data.lengths[episode] - left
        last = valid & (left[:-1] == 1)
        terminated = last & data.terminated[episode[:-1]]
        truncated = valid & (last | ~present[1:]) & ~terminated
        obs, final_obs = {}, {}
        for name, column in data.obs.items():
            obs[name] = column[rows]
            final_obs[name] = obs[name][1:][truncated]
            final_obs[name][last[truncated]] = data.final_obs[name][episode[:-1][truncated & last]]
            obs[name][~present] = 0
        mask, final_mask = self._mask(obs, present.shape), self._mask(final_obs, (int(truncated.sum()),))
        return Batch(
            obs={name: self._tensor(obs[name]) for name in self._policy.groups},
            action=self._raw({name: self._tensor(column[rows[:-1]]) for name, column in data.action.items()}),
            reward=self._tensor(np.where(valid, data.reward[rows[:-1]], np.float32(0))),
            terminated=self._tensor(terminated),
            truncated=self._tensor(truncated),
            valid=self._tensor(valid),
            valid_after=self._tensor(present[-1]),
            continues=continues,
            extras={},
            final_rows=self._tensor(np.flatnonzero(truncated)),
            final_obs={name: self._tensor(final_obs[name]) for name in self._policy.groups},
            steps=int(valid.sum()),
            metrics={"return_mean": None},  # The recorded returns are not the policy's.
            action_mask=mask,
            final_action_mask=final_mask,
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def _mask(self, obs: Columns, rows: tuple[int, ...]) -> Tensor | None:
        """Where the data doesn't say which actions were legal, all count as legal."""
        if not (spec := self._policy.spec).masked:
            return None
        legal = obs.get(MASK, np.zeros((*rows, spec.mask_width), bool))
        return self._tensor(legal | ~legal.any(-1, keepdims=True))

    def _raw(self, controls: dict[str, Tensor]) -> Tensor:
        """Undo the head's `control`: turn the parts [T, slots, size] that the environment got into raw actions."""
        head, raws = self._policy.head, []
        parts = head.part_of.values() if isinstance(head, MixedHead) else [head]
        for part, control in zip(parts, controls.values(), strict=True):
            if isinstance(part, ContinuousHead):
                raw = torch.where(part.scale != 0, (control - part.offset) / part.scale, 0.0)
                raws.append(torch.where((raw.abs() - 1).abs() < 1e-5, raw.sign(), raw))  # A bound stays exactly ±1.
            else:
                raws.append(control - part.start)
        like = head.empty_actions(*raws[0].shape[:2])
        return torch.cat([raw.to(like.dtype) for raw in raws], -1).view_as(like)
