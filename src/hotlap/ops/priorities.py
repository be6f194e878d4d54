"""Sampling by priority (Schaul et al., 2016). Every tensor is [n], and `present` marks what may be drawn."""

import torch
from torch import Tensor

FLOOR = 1e-6  # so that everything present has a chance


def priority_shares(sizes: Tensor, present: Tensor, alpha: float) -> Tensor:
    """Probabilities in proportion to sizes ** alpha."""
    priorities = torch.where(present, sizes**alpha + FLOOR, 0.0)
    return priorities / priorities.sum().clamp(min=FLOOR)


def importance_weights(shares: Tensor, present: Tensor, beta: Tensor) -> Tensor:
    """At beta = 1, they undo the preference of `shares`."""
    return torch.where(present, (present.sum() * shares) ** -beta, 0.0)


def sample_distinct(shares: Tensor, uniform: Tensor, count: int) -> Tensor:
    """Without replacement (Efraimidis and Spirakis, 2006). A share of zero comes last. uniform is in [0, 1)."""
    return (shares / -uniform.clamp(min=1e-30).log()).topk(count).indices
