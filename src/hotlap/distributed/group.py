"""The learners of a run, as an algorithm sees them. All must make the same calls, in the same order."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def shard_size_of(count: int, number: int, among: int) -> int:
    """How many of `count` things go to one of several takers. The first takers get any that are left over."""
    return count // among + (number < count % among)


class LearnerGroup:
    """A group of one, for which every call returns what it was given. `DistributedGroup` is a group of several."""

    rank, world_size = 0, 1
    local_world_size = 1  # learners on this machine, this one included

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over learners, which may overwrite `values`."""
        return values

    def all_gather(self, value: T) -> list[T]:
        """Every learner's, by rank."""
        return [value]

    def broadcast(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        return work()

    def receive(self) -> Any:
        """For the others: the result of rank 0's next `lead`."""
        raise NotImplementedError("A group of one has no others.")

    def connect(self, device: str) -> None:
        """Before the first sum of tensors on that device."""

    def watchdog(self) -> AbstractContextManager[None]:
        """Within this, a learner that keeps the others waiting for too long counts as hung."""
        return nullcontext()

    def announce(self, state: str) -> None:
        """For `Compiler.announce`, as compiling is no hang."""

    def all_reduce_max(self, value: Tensor) -> Tensor:
        """Over the learners, element by element. NaN wins."""
        if self.world_size == 1:
            return value
        places = torch.arange(self.world_size, device=value.device).view(-1, *[1] * value.ndim)
        return self.all_reduce(torch.where(places == self.rank, value, 0)).amax(0)

    def shard_slice(self, count: int) -> slice:
        """This learner's share of `count` things. Lower ranks get no fewer than higher ones."""
        start = self.rank * (count // self.world_size) + min(self.rank, count % self.world_size)
        return slice(start, start + self.shard_size(count))

    def shard_size(self, count: int) -> int:
        return shard_size_of(count, self.rank, self.world_size)

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Every learner's rows [slots, ...], end to end, so that a checkpoint suits any number of learners."""
        return torch.cat(self.all_gather(rows.cpu()))

    def load_own_rows(self, rows: Tensor, joined: Tensor) -> None:
        """The reverse, in place. With another number of slots in all, they start from zero."""
        pieces = self.all_gather(len(rows))
        rows.copy_(joined.split(pieces)[self.rank]) if sum(pieces) == len(joined) else rows.zero_()


SINGLE_LEARNER = LearnerGroup()
