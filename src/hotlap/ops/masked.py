"""Statistics over valid rows. Masks select instead of multiplying, so NaN in an invalid row does no harm.

Where the rows are spread over several learners, `total` adds up a tensor over them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Total = Callable[[Tensor], Tensor]


def _own(values: Tensor) -> Tensor:
    return values


def masked_mean(values: Tensor, valid: Tensor, total: Total = _own) -> Tensor:
    """Return the mean of `values` where `valid`, which has the same shape, is true. With no valid row it is 0."""
    summed, count = total(torch.stack([torch.where(valid, values, 0.0).sum(), valid.sum()]))
    return summed / count.clamp(min=1)


def masked_variance(values: Tensor, valid: Tensor, total: Total = _own) -> Tensor:
    """Return the variance of the valid values. It divides by n and not n - 1, so a single row has one too."""
    return masked_mean((values - masked_mean(values, valid, total)).square(), valid, total)


def standardize(values: Tensor, valid: Tensor, total: Total = _own) -> Tensor:
    """Return (x - mean) / (std + 1e-8), with the statistics of the valid values, and with 0 in invalid rows."""
    centered = torch.where(valid, values - masked_mean(values, valid, total), 0.0)
    return centered / (masked_mean(centered.square(), valid, total).sqrt() + 1e-8)


def explained_variance(prediction: Tensor, target: Tensor, valid: Tensor, total: Total = _own) -> Tensor:
    """Return 1 - Var(target - prediction) / Var(target) over the valid rows, or 0 if the target is constant."""
    whole, left = (masked_variance(each, valid, total) for each in (target, target - prediction))
    return torch.where(whole > 0, 1 - left / whole, 0.0)
