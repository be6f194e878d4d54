"""Losses, one value per row. Callers mask and reduce them."""

import torch
from torch import Tensor


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """The negated PPO surrogate, min(r A, clip(r) A) (Schulman et al., 2017)."""
    return -advantage * torch.where(advantage > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    """The squared error of `value` or, if larger, of `value` held within `clip` of `old_value`."""
    error = (value - target).square()
    if clip is None:
        return error
    clipped_error = (value.clamp(old_value - clip, old_value + clip) - target).square()
    return torch.where(clipped_error > error, clipped_error, error)


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(old || new) from log(new / old) at actions drawn from old."""
    return log_ratio.exp() - 1 - log_ratio


def categorical_kl(logits: Tensor, other_logits: Tensor) -> Tensor:
    """KL(softmax(logits) || softmax(other_logits)), over the last dimension."""
    own, other = logits.log_softmax(-1), other_logits.log_softmax(-1)
    return (own.exp() * (own - other)).sum(-1)


def gaussian_kl(mean: Tensor, log_std: Tensor, other_mean: Tensor, other_log_std: Tensor) -> Tensor:
    """KL(first || other) of diagonal Gaussians."""
    log_ratio, distance = log_std - other_log_std, (mean - other_mean) * (-other_log_std).exp()
    return (0.5 * ((2 * log_ratio).exp() + distance.square() - 1) - log_ratio).sum(-1)
