"""Running statistics of observations and returns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hotlap.accel.team import ALONE, Team
from hotlap.envs.guard import blank_invalid

CLIP = 10.0
MIN_VARIANCE = 1e-8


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
        """Merge in rows [n, width] where valid [n] (Chan et al., 1979)."""
        count = valid.sum()
        mean = blank_invalid(rows, valid).sum(0) / count.clamp(min=1)
        variance = blank_invalid(rows - mean, valid).square_().sum(0) / count.clamp(min=1)
        self.count.add_(count)
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.mean.add_(share * shift)
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)


@contextmanager
def pooled(module: nn.Module, team: Team) -> Iterator[None]:
    """What each learner adds to the module's moments within this counts for all. They must agree beforehand."""
    if team.size == 1:
        yield
        return
    every = [each for each in module.modules() if isinstance(each, Moments)]
    before = [(each.count.clone(), each.mean.clone(), each.variance.clone()) for each in every]
    yield
    added = []  # [3, width] each: the new rows' count, and their sum and summed square about the old mean
    for moments, (count, mean, variance) in zip(every, before, strict=True):
        shift = moments.mean - mean
        squares = moments.count * (moments.variance + shift.square()) - count * variance
        added.append(torch.stack([(moments.count - count).expand_as(shift), moments.count * shift, squares]))
    totals = team.total(torch.cat(added, 1)).split([each.shape[1] for each in added], 1)
    for moments, (count, mean, variance), (rows, sums, squares) in zip(every, before, totals, strict=True):
        whole = moments.count.copy_(count + rows[0]).clamp(min=1)
        moments.mean.copy_(mean + sums / whole)
        spread = ((count * variance + squares) / whole - (sums / whole).square()).clamp(min=0)
        moments.variance.copy_(torch.where(rows > 0, spread, variance))


class Normalizer(nn.Module):
    """Standardises and clips. New rows go into `moments`, and take effect only at `refresh`."""

    center: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.moments = Moments(width)
        self.register_buffer("center", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))

    def forward(self, rows: Tensor, arrange: Callable[[Tensor], Tensor] = lambda each: each) -> Tensor:
        """`arrange` lays a statistic [width] out so that it broadcasts over `rows`."""
        return (rows - arrange(self.center)).mul_(arrange(self.gain)).clamp_(-CLIP, CLIP)

    def refresh(self) -> None:
        self.center.copy_(self.moments.mean)
        self.gain.copy_((self.moments.variance + MIN_VARIANCE).rsqrt())


class ReturnScale(nn.Module):
    """The unit that the critic works in: the root mean square of discounted returns.

    The usual standard deviation would be zero for a task whose returns are all alike.
    """

    unit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.moments = Moments(1)
        self.register_buffer("unit", torch.ones(()))

    def update(self, returns: Tensor, valid: Tensor, team: Team = ALONE) -> None:
        with pooled(self, team):
            self.moments.update(returns.reshape(-1, 1).double(), valid.flatten())
        size = (self.moments.variance + self.moments.mean.square()).sqrt().squeeze()
        self.unit.copy_(torch.where(size > 1e-12, size, 1.0))
