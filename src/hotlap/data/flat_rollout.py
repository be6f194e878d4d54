"""A rollout as flat rows, from which minibatches are taken by number.

A segment is a few consecutive steps of one slot, and a transition is a segment of one step. Rows and segments are both
numbered by time first: t * slots + slot.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hotlap.data.batch import Batch
from hotlap.data.minibatches import gather, segment_rows
from hotlap.data.offload import fetch
from hotlap.envs.protocol import Observations

Named = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Rows:
    """A minibatch of a rollout, as the loss of an `OnPolicy` algorithm gets it. Every tensor is [n, ...]."""

    obs: Observations
    """The raw observations, by group."""
    action: Tensor
    """The raw action: before scaling and clipping, and with classes counted from 0."""
    mask: Tensor | None
    """The legal actions [n, actions], if the environment gives masks."""
    columns: Named
    """What `estimate` and `extra_columns` returned for these rows. A stochastic head adds the acting `log_prob`."""
    memory: Named
    """The keyword arguments that a recurrent policy needs for these rows. It is empty for any other."""
    index: Tensor
    """The rows' numbers in the rollout."""
    used: Tensor
    """The rows that count. The others are invalid or padding, and the update leaves them out."""


class Layout(NamedTuple):
    """The sizes of a run's rollouts. It holds no tensor, so a compiled step may keep it."""

    slots: int
    segments: int
    segment_length: int
    offloaded: bool  # This says whether the observations stay in the host's memory.
    max_inputs: int  # This is the limit on the observed numbers in one backward pass.
    max_rows: int = sys.maxsize  # This is the limit on its rows, which their activations set.

    def rows_of(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the segments with padding replaced by the first, their rows, and which of those are not padding."""
        length, is_real = self.segment_length, index < self.segments
        index = torch.where(is_real, index, 0)
        if length == 1:
            return index, index, is_real
        return index, segment_rows(index, length, self.slots).flatten(), is_real.repeat(length)

    def unpack(self, index: Tensor, obs: Observations, columns: Named, starts: Named) -> tuple[tuple[Rows], Tensor]:
        """Gather the rows of the segments in `index`, and say which of them count. This runs in the compiled step."""
        segments, index, is_real = self.rows_of(index)
        memory, own = gather(starts, segments), gather(columns, index)
        if memory:
            memory["first"] = own.pop("first").view(self.segment_length, -1)
        obs, used = obs if self.offloaded else gather(obs, index), own.pop("used") & is_real
        action, mask = own.pop("action"), own.pop("mask", None)
        return (Rows(obs=obs, action=action, mask=mask, columns=own, memory=memory, index=index, used=used),), used


class FlatRollout:
    """Views of a batch as [T * slots, ...]. Like the batch itself, they are overwritten by the next one."""

    def __init__(self, batch: Batch, columns: Named, layout: Layout) -> None:
        """`columns` are [T, slots, ...], and "used" among them marks the rows to learn from."""
        columns = columns | {"action": batch.action}
        if "log_prob" in batch.extras:
            columns["log_prob"] = batch.extras["log_prob"]
        if batch.action_mask is not None:
            columns["mask"] = batch.action_mask[:-1]
        self.starts = {}  # This holds the recurrent state before each segment, as [segments, width].
        if batch.memories is not None:
            columns["first"] = batch.memories.first[:-1]
            self.starts["state"] = batch.memories.starts[:-1].flatten(0, 1)
        self.columns = {name: column.flatten(0, 1) for name, column in columns.items()}
        self.obs = {name: values[:-1].flatten(0, 1) for name, values in batch.obs.items()}
        self.layout = layout
        numbers = layout.segment_length * sum(values[0].numel() for values in self.obs.values())
        self.segments_per_pass = max(1, min(layout.max_inputs // numbers, layout.max_rows // layout.segment_length))


class Selection:
    """The segments of one minibatch, not yet gathered. An `index` of `layout.segments` is padding."""

    def __init__(self, rollout: FlatRollout, index: Tensor) -> None:
        self._rollout, self.index, self.unpack = rollout, index, rollout.layout.unpack

    def pieces(self) -> tuple[int, Iterator[tuple[Tensor, Observations, Named, Named]]]:
        """Split the minibatch to fit the layout's limits. Return their number, and each one's arguments."""
        count = math.ceil(len(self.index) / self._rollout.segments_per_pass)
        if count == 1:
            return 1, map(self._arguments, [self.index])
        index = torch.nn.functional.pad(self.index, (0, -len(self.index) % count), value=self._rollout.layout.segments)
        return count, map(self._arguments, index.view(count, -1))

    def _arguments(self, index: Tensor) -> tuple[Tensor, Observations, Named, Named]:
        rollout = self._rollout
        obs = fetch(rollout.obs, rollout.layout.rows_of(index)[1]) if rollout.layout.offloaded else rollout.obs
        return index, obs, rollout.columns, rollout.starts


class Epoch(Iterator[Selection]):
    """Minibatches that are all known beforehand, so that one call of a compiled step can take a step on each."""

    def __init__(self, rollout: FlatRollout, indices: Tensor) -> None:
        """`indices` [minibatches, size] has the numbers of their segments."""
        self._rollout, self._indices, self._taken, self.unpack = rollout, indices, 0, rollout.layout.unpack

    def __next__(self) -> Selection:
        if self._taken == len(self._indices):
            raise StopIteration
        self._taken += 1
        return Selection(self._rollout, self._indices[self._taken - 1])

    def together(self) -> tuple[Tensor, Observations, Named, Named] | None:
        """Return the arguments of all its steps, with a row of the first for each, or None if they differ in more."""
        rollout = self._rollout
        if self._taken or rollout.layout.offloaded or self._indices.shape[1] > rollout.segments_per_pass:
            return None
        return self._indices, rollout.obs, rollout.columns, rollout.starts
