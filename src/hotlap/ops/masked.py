"""Statistics over valid rows. Masks select instead of multiplying, so NaN in an invalid row does no harm."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, values, 0.0).sum() / valid.sum().clamp(min=1)


def masked_variance(values: Tensor, valid: Tensor) -> Tensor:
    """The population variance, which exists for a single row too."""
    return masked_mean((values - masked_mean(values, valid)).square(), valid)


def standardize(values: Tensor, valid: Tensor) -> Tensor:
    centered = torch.where(valid, values - masked_mean(values, valid), 0.0)
    return centered / (masked_mean(centered.square(), valid).sqrt() + 1e-8)


def explained_variance(prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """1 - Var(target - prediction) / Var(target), or 0 where the target is constant."""
    total = masked_variance(target, valid)
    return torch.where(total > 0, 1 - masked_variance(target - prediction, valid) / total, 0.0)
