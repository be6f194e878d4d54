"""Running statistics of observations and returns."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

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

    def update(self, returns: Tensor, valid: Tensor) -> None:
        self.moments.update(returns.reshape(-1, 1).double(), valid.flatten())
        size = (self.moments.variance + self.moments.mean.square()).sqrt().squeeze()
        self.unit.copy_(torch.where(size > 1e-12, size, 1.0))
