"""Schedules of the learning rate. A decay maps the run's progress, from 0 to 1, to the share of the rate left."""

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
    """Return the next rate: divided by 1.5 if `kl` is above twice the target, and multiplied if below half of it.

    The rule is from Rudin et al. (2022). A rate that starts outside ADAPTIVE_RANGE is never pushed further out, and
    zero stays zero.
    """
    lowest, highest = ADAPTIVE_RANGE
    slower = torch.minimum(lr, (lr / ADAPTIVE_FACTOR).clamp(min=lowest))
    faster = torch.maximum(lr, (lr * ADAPTIVE_FACTOR).clamp(max=highest))
    # The first minibatch of a rollout has a KL of rounding noise, which says nothing about the step size.
    too_slow = (kl < target / 2) & (kl > 1e-6)
    return torch.where(kl > 2 * target, slower, torch.where(too_slow, faster, lr))


DECAYS = {"linear": linear_decay, "cosine": cosine_decay}
