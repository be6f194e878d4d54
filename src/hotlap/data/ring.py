"""Preallocated columns that keep the latest rows written."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.data.blocks import Blocks
from hotlap.data.small_arrays import Array, cheap_view
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup

BLOCK_BYTES = 16 << 20

Columns = dict[str, Tensor]


class Ring:
    """A ring buffer. Rows are numbered from 0 in the order of writing, and row i is kept at i % capacity."""

    def __init__(self, like: Mapping[str, Tensor], capacity: int) -> None:
        """`like` has an example [any, ...] of each column, of the right type and on the right device."""
        self._like = like
        self.columns = {name: cheap_view(column) for name, column in self.empty(capacity).items()}
        self._in_numpy = all(isinstance(column, np.ndarray) for column in self.columns.values())
        self.capacity, self.written = capacity, 0
        self.row_bytes = sum(column[0].nbytes for column in self.columns.values())

    @property
    def oldest(self) -> int:
        """The number of the oldest row that has not been overwritten."""
        return max(self.written - self.capacity, 0)

    def empty(self, count: int) -> Columns:
        """Return room for `count` rows of each column."""
        return {name: example.new_empty(count, *example.shape[1:]) for name, example in self._like.items()}

    def append(self, columns: Mapping[str, Array]) -> None:
        """Write rows [n, ...] of every column. They may be NumPy arrays wherever the ring is."""
        count, start = len(next(iter(columns.values()))), self.written % self.capacity
        before_end = min(count, self.capacity - start)
        for name, column in self.columns.items():
            rows = columns[name] if self._in_numpy else torch.as_tensor(columns[name])
            column[start : start + before_end] = rows[:before_end]
            if count > before_end:
                column[: count - before_end] = rows[before_end:]
        self.written += count

    def read(self, rows: Array, out: Mapping[str, Array]) -> dict[str, Array]:
        """Return the rows with those numbers [n]. A column that `out` has room [n, ...] for is copied there."""
        places = rows % self.capacity if self.written > self.capacity else rows
        if self._in_numpy:  # In its default mode, `take` would copy everything twice.
            return {name: column.take(places, 0, out.get(name), "clip") for name, column in self.columns.items()}
        return {name: torch.index_select(column, 0, places, out=out.get(name)) for name, column in self.columns.items()}

    def read_column(self, name: str, rows: Array) -> Array:
        """Return one column of the rows with those numbers."""
        return self.columns[name][rows % self.capacity]

    def span(self, name: str, start: int, end: int) -> Array:
        """Return one column of the rows from `start` up to `end`. It may be a view, which later rows overwrite."""
        column, first = self.columns[name], start % self.capacity
        if (beyond := first + end - start - self.capacity) <= 0:
            return column[first : first + end - start]
        return column[np.r_[first : self.capacity, :beyond]]

    def state_dict(self) -> dict[str, Any]:
        """Return the rows in blocks, each named after its end. Rows never change, so a block is saved only once."""
        size = min(max(1, BLOCK_BYTES // self.row_bytes), self.capacity)
        starts = range(self.oldest // size * size, self.written, size)
        spans = [(max(start, self.oldest), min(start + size, self.written)) for start in starts]
        return {"blocks": Blocks({f"{end:015d}": partial(self._block, start, end) for start, end in spans})}

    def load_state_dict(self, state: dict[str, Any], group: LearnerGroup = SINGLE_LEARNER) -> None:
        """Only the first learner reads the files, so the others needn't reach them."""
        for end, read in sorted(state["blocks"].readers.items()):
            saved = [values for _, values in sorted(group.broadcast(read).items())]
            # The last column is the mask, and without one every action was legal.
            if len(saved) == len(self.columns) - 1:
                last = list(self._like.values())[-1]
                saved.append(last.new_ones(len(saved[0]), *last.shape[1:]))
            self.written = int(end) - len(saved[0])
            self.append(dict(zip(self.columns, map(cheap_view, saved), strict=True)))

    def _block(self, start: int, end: int) -> Columns:
        spans = (torch.as_tensor(self.span(name, start, end)) for name in self.columns)
        return {f"{index:04d}": values.clone() for index, values in enumerate(spans)}
