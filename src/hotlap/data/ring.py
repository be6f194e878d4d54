"""Preallocated columns that keep the latest rows written."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotlap.data.blocks import Blocks
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup

BLOCK_BYTES = 16 << 20

Columns = dict[str, Tensor]


class Ring:
    """A ring buffer. Rows are numbered from 0 in the order of writing, and row i is kept at i % capacity."""

    def __init__(self, like: Mapping[str, Tensor], capacity: int) -> None:
        """`like` has an example [any, ...] of each column, of the right type and on the right device."""
        self.columns = {name: column.new_empty(capacity, *column.shape[1:]) for name, column in like.items()}
        self.capacity, self.written = capacity, 0

    @property
    def oldest(self) -> int:
        """The number of the oldest row that has not been overwritten."""
        return max(self.written - self.capacity, 0)

    def append(self, columns: Mapping[str, Tensor]) -> None:
        count, start = len(next(iter(columns.values()))), self.written % self.capacity
        before_end = min(count, self.capacity - start)
        for name, column in self.columns.items():
            column[start : start + before_end] = columns[name][:before_end]
            if count > before_end:
                column[: count - before_end] = columns[name][before_end:]
        self.written += count

    def read(self, rows: Tensor) -> Columns:
        places = rows % self.capacity
        return {name: column.index_select(0, places) for name, column in self.columns.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the rows in blocks, each named after its end. Rows never change, so a block is saved only once."""
        size = max(1, BLOCK_BYTES // sum(column[0].nbytes for column in self.columns.values()))
        size = min(size, self.capacity)
        starts = range(self.oldest // size * size, self.written, size)
        spans = [(max(start, self.oldest), min(start + size, self.written)) for start in starts]
        return {"blocks": Blocks({f"{end:015d}": partial(self._span, start, end) for start, end in spans})}

    def load_state_dict(self, state: dict[str, Any], group: LearnerGroup = SINGLE_LEARNER) -> None:
        """Only the first learner reads the files, so the others needn't reach them."""
        for end, read in sorted(state["blocks"].readers.items()):
            saved = [values for _, values in sorted(group.broadcast(read).items())]
            # The last column is the mask, and without one every action was legal.
            if len(saved) == len(self.columns) - 1:
                last = list(self.columns.values())[-1]
                saved.append(last.new_ones(len(saved[0]), *last.shape[1:]))
            columns = dict(zip(self.columns, saved, strict=True))
            self.written = int(end) - len(next(iter(columns.values())))
            self.append(columns)

    def _span(self, start: int, end: int) -> Columns:
        rows = torch.arange(start, end, device=next(iter(self.columns.values())).device)
        return {f"{index:04d}": values for index, values in enumerate(self.read(rows).values())}
