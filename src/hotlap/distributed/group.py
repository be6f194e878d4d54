"""The learners of a run, as an algorithm sees them. All must make the same calls, in the same order."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def shard_size_of(count: int, rank: int, world_size: int) -> int:
    """Return how many of `count` things go to `rank` in an even division. Lower ranks get any that are left over."""
    return count // world_size + (rank < count % world_size)


class LearnerGroup:
    """The processes that learn one policy together by summing their gradients. Each has a `rank` below `world_size`.

    This class is the group of one, whose collectives return what they were given. `DistributedGroup` has several.
    """

    rank, world_size = 0, 1
    local_world_size = 1  # learners on this machine, this one included

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over all learners. It may overwrite `values`."""
        return values

    def all_gather(self, value: T) -> list[T]:
        """Return every learner's `value`, in the order of their ranks. It may be anything that pickles."""
        return [value]

    def broadcast(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone, and return its result on every rank."""
        return work()

    def receive(self) -> Any:
        """Return the result of rank 0's next `broadcast`. Only the other ranks call this."""
        raise NotImplementedError("A group of one has no others.")

    def connect(self, device: str) -> None:
        """Prepare the collectives for a device, before the first `all_reduce` of tensors on it."""

    def watchdog(self) -> AbstractContextManager[None]:
        """Return a context within which a learner counts as hung if it keeps the others waiting past the timeout."""
        return nullcontext()

    def announce(self, state: str) -> None:
        """Note whether this learner is "compiling", which the watchdog must not take for a hang."""

    def all_reduce_max(self, value: Tensor) -> Tensor:
        """Return the maximum of each element over all learners, which is NaN if any of them has NaN there."""
        if self.world_size == 1:
            return value
        places = torch.arange(self.world_size, device=value.device).view(-1, *[1] * value.ndim)
        return self.all_reduce(torch.where(places == self.rank, value, 0)).amax(0)

    def shard_slice(self, count: int) -> slice:
        """Return which of `count` things are this learner's. Lower ranks get no fewer than higher ones."""
        start = self.rank * (count // self.world_size) + min(self.rank, count % self.world_size)
        return slice(start, start + self.shard_size(count))

    def shard_size(self, count: int) -> int:
        """Return how many of `count` things are this learner's."""
        return shard_size_of(count, self.rank, self.world_size)

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Return all learners' rows [slots, ...] end to end, so that a checkpoint suits any number of learners."""
        return torch.cat(self.all_gather(rows.cpu()))

    def load_own_rows(self, rows: Tensor, gathered: Tensor) -> None:
        """Copy this learner's part of `all_gather_rows` into `rows`, or zero them if the slots in all have changed."""
        pieces = self.all_gather(len(rows))
        rows.copy_(gathered.split(pieces)[self.rank]) if sum(pieces) == len(gathered) else rows.zero_()


SINGLE_LEARNER = LearnerGroup()
