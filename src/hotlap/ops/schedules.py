"""Learning-rate schedules."""

import math

import torch
from torch import Tensor

ADAPTIVE_FACTOR = 1.5
ADAPTIVE_RANGE = (1e-5, 1e-2)


def linear_decay(progress: float) -> float:
    return 1 - progress


def cosine_decay(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


def adapt_to_kl(lr: Tensor, kl: Tensor, target: float) -> Tensor:
    """Slow down above twice the target KL and speed up below half of it.

    A rate that starts outside ADAPTIVE_RANGE is never pushed further out, and zero stays zero.
    """
    lowest, highest = ADAPTIVE_RANGE
    slower = torch.minimum(lr, (lr / ADAPTIVE_FACTOR).clamp(min=lowest))
    faster = torch.maximum(lr, (lr * ADAPTIVE_FACTOR).clamp(max=highest))
    # The first minibatch of a rollout has a KL of rounding noise, which says nothing about the step size.
    too_slow = (kl < target / 2) & (kl > 1e-6)
    return torch.where(kl > 2 * target, slower, torch.where(too_slow, faster, lr))


DECAYS = {"linear": linear_decay, "cosine": cosine_decay}
