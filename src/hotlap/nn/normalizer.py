"""Running statistics of observations and returns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.envs.guard import blank_invalid
from hotlap.envs.spec import RESIDUE

CLIP = 10.0
OUTLIER = 100.0  # A value counts in the statistics as at most this many standard deviations from the mean.
# Rounding leaves noise on what is constant in principle: a RESIDUE on a zero, and the last bits of a float32 such as
# 9.81. Only in a number so large that they exceed LARGEST_NOISE can last bits be a signal.
LAST_BITS, LARGEST_NOISE = 2.0**-21, 1e-5
FEWEST_ROWS = 8  # A range is taken from at least this many rows.
MAX_GAIN = 1e38  # This is close to the largest float32.


class Moments(nn.Module):
    """The mean and variance of every valid row seen so far, in float64 so that a long run keeps moving them."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(width, dtype=torch.float64))

    def update(self, rows: Tensor, valid: Tensor) -> None:
        """Merge in the rows [n, width] that are `valid` [n] (Chan et al., 1979).

        If the new rows are a share w of all, with the mean m and the variance v, and d = m - mean, then the mean
        becomes mean + w d, and the variance (1 - w) (variance + w d^2) + w v.
        """
        count, rows = valid.sum(), rows.double()  # In float64, a constant has no variance at all.
        mean = blank_invalid(rows, valid).sum(0) / count.clamp(min=1)
        variance = blank_invalid(rows - mean, valid).square_().sum(0) / count.clamp(min=1)
        self.count.add_(count)
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.mean.add_(share * shift)
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)


@contextmanager
def pooled(module: nn.Module, group: LearnerGroup) -> Iterator[None]:
    """On leaving this context, give every learner's `Moments` in `module` the rows that any learner added in it.

    All learners must have the same moments on entering.
    """
    if group.world_size == 1:
        yield
        return
    every = [each for each in module.modules() if isinstance(each, Moments)]
    before = [(each.count.clone(), each.mean.clone(), each.variance.clone()) for each in every]
    yield

    def over_all(term: Callable[[int, Tensor, Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
        """Sum a term [..., width] of each `Moments` over the learners. All have the old rows, which count once."""
        terms = [
            term(index, each.count, each.mean, each.variance) - (group.rank > 0) * term(index, *before[index])
            for index, each in enumerate(every)
        ]
        return group.all_reduce(torch.cat(terms, -1)).split([len(each.mean) for each in every], -1)

    # The means come first, as squares about anything else would drown a small variance.
    sums = over_all(lambda _, count, mean, __: torch.stack([count.expand_as(mean), count * mean]))
    means = [total / rows.clamp(min=1) for rows, total in sums]
    squares = over_all(lambda index, count, mean, variance: count * (variance + (mean - means[index]).square()))
    for moments, (rows, _), mean, total in zip(every, sums, means, squares, strict=True):
        moments.count.copy_(rows[0])
        moments.mean.copy_(mean)
        moments.variance.copy_(torch.where(rows > 0, total.clamp(min=0) / rows, 1.0))


class Normalizer(nn.Module):
    """Computes clip((x - mean) / std, -10, 10) for each element. Observed rows take effect only at `refresh`."""

    center: Tensor
    gain: Tensor

    def __init__(self, width: int, constant_gain: float = 0.0) -> None:
        """`constant_gain` replaces 1 / std for an element that has never varied, whose weights are untrained."""
        super().__init__()
        self.moments, self._constant_gain = Moments(width), constant_gain
        self.register_buffer("center", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))

    def forward(self, rows: Tensor, arrange: Callable[[Tensor], Tensor] = lambda each: each) -> Tensor:
        """`arrange` lays a statistic [width] out so that it broadcasts over `rows`."""
        return (rows - arrange(self.center)).mul_(arrange(self.gain)).clamp_(-CLIP, CLIP)

    def observe(self, rows: Tensor, valid: Tensor) -> None:
        """Count the rows [n, width] that are `valid` [n]. Unless clipped, an outlier would mute its element."""
        moments = self.moments
        middle, spread = _robust_range(rows, valid)
        middle = torch.where(moments.count > 0, moments.mean, middle)
        spread = torch.where(moments.count > 0, self._spread(), spread)
        low, high = (torch.where(spread > 0, middle + side * OUTLIER * spread, side * torch.inf) for side in (-1, 1))
        moments.update(rows.double().clamp(low, high), valid)

    def refresh(self) -> None:
        """Start to normalise with the statistics of all rows observed so far."""
        spread = self._spread()
        self.center.copy_(self.moments.mean)
        self.gain.copy_(torch.where(spread > 0, spread.reciprocal().clamp(max=MAX_GAIN), self._constant_gain))

    def _spread(self) -> Tensor:
        """Return the standard deviation [width], or zero where that is only rounding."""
        size, spread = self.moments.mean.abs(), self.moments.variance.sqrt()
        noise = (LAST_BITS * size).clamp(max=LARGEST_NOISE) + RESIDUE * (size + spread).amax().clamp(max=1)
        return torch.where(spread > noise, spread, 0.0)


def _robust_range(rows: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return a middle and a width [width] to judge the very first rows by, when there are no statistics yet.

    The rows are split in two, and each element takes the range of the half in which it varies less, since a single
    outlier lies in only one half. With too few rows to tell, the width is zero.
    """
    half = (len(rows) + 1) // 2
    halves, counted = torch.stack([rows[:half], rows[-half:]]), torch.stack([valid[:half], valid[-half:]])[..., None]
    low, high = torch.where(counted, halves, torch.inf).amin(1), torch.where(counted, halves, -torch.inf).amax(1)
    middle, width = (low + high) / 2, high - low
    first = width[0] <= width[1]
    enough = counted.sum(1).amin() >= FEWEST_ROWS
    return torch.where(first, middle[0], middle[1]), torch.where(enough, torch.where(first, width[0], width[1]), 0.0)


class ReturnScale(nn.Module):
    """The unit that the critic works in: the root mean square of discounted returns.

    The usual standard deviation would be zero for a task whose returns are all alike.
    """

    unit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.moments = Moments(1)
        self.register_buffer("unit", torch.ones(()))

    def update(self, returns: Tensor, valid: Tensor, group: LearnerGroup = SINGLE_LEARNER) -> None:
        """Count the valid discounted returns [T, slots] of all learners, and set `unit` to sqrt(mean of returns^2)."""
        with pooled(self, group):
            self.moments.update(returns.reshape(-1, 1), valid.flatten())
        size = (self.moments.variance + self.moments.mean.square()).sqrt().squeeze()
        self.unit.copy_(torch.where(size > 1 / MAX_GAIN, size, 1.0))
