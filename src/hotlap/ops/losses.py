"""Losses and divergences. Each gives one value for each row, and the caller masks and averages them."""

import torch
from torch import Tensor


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """Return PPO's loss -min(r A, clip(r, 1 - clip, 1 + clip) A) (Schulman et al., 2017, equation 7).

    The ratio r of new to old probability, the advantage A and the result are all [n].
    """
    return -advantage * torch.where(advantage > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    """Return max((V - target)^2, (clip(V, V_old - clip, V_old + clip) - target)^2). Every tensor is [n].

    With no `clip` it is the plain squared error.
    """
    error = (value - target).square()
    if clip is None:
        return error
    clipped_error = (value.clamp(old_value - clip, old_value + clip) - target).square()
    return torch.where(clipped_error > error, clipped_error, error)


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """Estimate KL(old || new) as r - 1 - log r, from log r = log(new / old) [n] at actions drawn from old.

    The estimate is unbiased and never negative (Schulman, 2020, "Approximating KL divergence").
    """
    return log_ratio.exp() - 1 - log_ratio


def categorical_kl(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return KL(p || q) = sum of p (log p - log q), for logits [..., classes] of p and q. The result is [...]."""
    own, other = logits.log_softmax(-1), other_logits.log_softmax(-1)
    return (own.exp() * (own - other)).sum(-1)


def gaussian_kl(mean: Tensor, log_std: Tensor, other_mean: Tensor, other_log_std: Tensor) -> Tensor:
    """Return KL(p || q) [n] of two diagonal Gaussians, whose means and log deviations broadcast to [n, size].

    It is the sum over the dimensions of (s_p^2 + (m_p - m_q)^2) / (2 s_q^2) - log(s_p / s_q) - 1 / 2.
    """
    log_ratio, distance = log_std - other_log_std, (mean - other_mean) * (-other_log_std).exp()
    return (0.5 * ((2 * log_ratio).exp() + distance.square() - 1) - log_ratio).sum(-1)
