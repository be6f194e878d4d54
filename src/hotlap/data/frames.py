"""A ring for observations that are stacks of frames, which keeps each frame once however many stacks it is in."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.data.blocks import Blocks, Reader
from hotlap.data.ring import Columns, Ring
from hotlap.data.small_arrays import Array, cheap_view
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.envs.spec import Group, Spec

FRAMES = "frames"  # In a saved block, a column's frames have its name with this ending.
SPARE = 1 / 16  # There is room for this many more frames than rows, as an episode may start with several new ones.


def observation_ring(spec: Spec, like: Mapping[str, Tensor], capacity: int) -> Ring:
    """Return a ring with the columns `like`, which shares frames in those that the spec declares as stacks."""
    stacked = [name for name, group in spec.observations.items() if group.stacked and name in like]
    return FrameRing(like, capacity, stacked, spec.slots) if stacked else Ring(like, capacity)


def stored_bytes(group: Group) -> int:
    """Return the bytes that one observation of the group takes in such a ring."""
    whole = math.prod(group.shape) * group.torch_dtype.itemsize
    return whole // group.shape[0] + 8 * group.shape[0] if group.stacked else whole


class Frames:
    """The frames of one column, numbered in the order in which they were first seen.

    A frame is known by its bytes. So stacks come back exactly as they were given, whatever an environment pads them
    with at the start of an episode, and in whatever order the rows of its slots arrive.
    """

    def __init__(self, stacks: Tensor, rows: int, slots: int) -> None:
        """`stacks` is an example [any, depth, ...], and `rows` the number of stacks that must stay readable."""
        # A frame leaves its slot's stack after `depth` steps, in which each slot adds about that many.
        self._reach = 2 * stacks.shape[1] * slots
        self._like = {FRAMES: stacks.flatten(0, 1)}
        self.ring = Ring(self._like, round(rows * (1 + SPARE)) + 2 * self._reach)
        self._recent: dict[bytes, int] = {}  # These are the numbers of the latest `_reach` frames, the oldest first.

    def add(self, stacks: Array, oldest: int) -> np.ndarray:
        """Store the new frames of stacks [n, depth, ...], and return the numbers [n, depth] of all their frames.

        `oldest` is the newest frame of the oldest stack that must stay readable.
        """
        frames = stacks.numpy(force=True) if isinstance(stacks, Tensor) else stacks
        frames = frames.reshape(-1, *stacks.shape[2:])
        recent, numbers = self._recent, np.empty(len(frames), np.int64)
        new: list[int] = []
        for index, frame in enumerate(frames):
            following = self.ring.written + len(new)
            numbers[index] = number = recent.setdefault(frame.tobytes(), following)
            if number == following:
                new.append(index)
                if len(recent) > self._reach:
                    del recent[next(iter(recent))]
        # That stack and all later ones found their frames among the latest `_reach`.
        first_needed = max(oldest - stacks.shape[1] - self._reach, 0)
        self._make_room(self.ring.written + len(new) - first_needed)
        self.ring.append({FRAMES: frames[new]})
        return numbers.reshape(stacks.shape[:2])

    def read(self, numbers: Array, out: Array | None = None) -> Array:
        """Return the frames with these numbers [...], in `out` if that is given."""
        room = {} if out is None else {FRAMES: out.reshape(-1, *out.shape[numbers.ndim :])}
        frames = self.ring.read(numbers.reshape(-1), room)[FRAMES]
        return frames.reshape(*numbers.shape, *frames.shape[1:])

    def _make_room(self, needed: int) -> None:
        """Move to a larger ring if need be, as when episodes are very short or the stacks overlap less than said."""
        if needed > (old := self.ring).capacity:
            self.ring = Ring(self._like, max(needed, old.capacity * 3 // 2))
            self.ring.written = old.oldest
            wrap = min(old.oldest + -old.oldest % old.capacity, old.written)
            for start, end in ((old.oldest, wrap), (wrap, old.written)):  # Each of these is a view, and not a copy.
                self.ring.append({FRAMES: old.span(FRAMES, start, end)})


class FrameRing(Ring):
    """A ring whose stacked columns hold the numbers [depth] of their frames. It takes and gives whole stacks."""

    def __init__(self, like: Mapping[str, Tensor], capacity: int, stacked: Collection[str], slots: int) -> None:
        numbers = {name: like[name].new_empty(0, like[name].shape[1], dtype=torch.int64) for name in stacked}
        super().__init__({**like, **numbers}, capacity)
        self._like, self._frames = like, {name: Frames(like[name], capacity, slots) for name in stacked}
        self._first_row: int | None = None  # A restored ring doesn't start at row 0.
        self.row_bytes += sum(frames.ring.row_bytes for frames in self._frames.values())

    def append(self, columns: Mapping[str, Array]) -> None:
        self._first_row = self.written if self._first_row is None else self._first_row
        row, numbers = max(self.oldest, self._first_row), {}
        for name, frames in self._frames.items():
            oldest = int(self.span(name, row, row + 1).max()) if row < self.written else 0
            numbers[name] = frames.add(columns[name], oldest)
        super().append({**columns, **numbers})

    def read(self, rows: Array, out: Mapping[str, Array]) -> dict[str, Array]:
        found = super().read(rows, {name: room for name, room in out.items() if name not in self._frames})
        return found | {name: frames.read(found[name], out.get(name)) for name, frames in self._frames.items()}

    def read_column(self, name: str, rows: Array) -> Array:
        found = super().read_column(name, rows)
        return self._frames[name].read(found) if name in self._frames else found

    def load_state_dict(self, state: dict[str, Any], group: LearnerGroup = SINGLE_LEARNER) -> None:
        saved = state["blocks"].readers
        readers: dict[str, Reader] = {end: partial(_whole_stacks, read) for end, read in saved.items()}
        super().load_state_dict({"blocks": Blocks(readers)}, group)

    def _block(self, start: int, end: int) -> Columns:
        """Give a block the frames of its own rows, so that it can be read without any other.

        They are [1, frames, ...], so they stay whole when a branch with a smaller buffer keeps a block's last rows.
        """
        block = super()._block(start, end)
        for key, name in zip(list(block), self.columns, strict=True):
            if name in self._frames:
                numbers, block[key] = block[key].unique(return_inverse=True)
                block[key + FRAMES] = torch.as_tensor(self._frames[name].read(cheap_view(numbers)))[None]
        return block


def _whole_stacks(read: Reader) -> Columns:
    """Read a block, and put its frames in the place of their numbers."""
    block = read()
    return {
        key: block[key + FRAMES][0][values] if key + FRAMES in block else values
        for key, values in block.items()
        if not key.endswith(FRAMES)
    }
