"""Sampling by priority (Schaul et al., 2016). Every tensor is [n], and `present` marks what may be drawn."""

import torch
from torch import Tensor

FLOOR = 1e-6  # This is added to each priority, so that everything present has a chance.


def priority_shares(sizes: Tensor, present: Tensor, alpha: float) -> Tensor:
    """Return the probabilities P(i) = sizes[i]^alpha / sum of sizes^alpha, which is equation 1 of the paper."""
    priorities = torch.where(present, sizes**alpha + FLOOR, 0.0)
    return priorities / priorities.sum().clamp(min=FLOOR)


def importance_weights(shares: Tensor, present: Tensor, beta: Tensor) -> Tensor:
    """Return the weights (N P(i))^-beta, where N items are present. At beta = 1 they undo the bias of the draw."""
    return torch.where(present, (present.sum() * shares) ** -beta, 0.0)


def sample_distinct(shares: Tensor, uniform: Tensor, count: int) -> Tensor:
    """Draw `count` indices without replacement, in proportion to `shares` (Efraimidis and Spirakis, 2006).

    They are those with the largest keys share / -log(u), for noise u in [0, 1). So a share of zero comes last.
    """
    return (shares / -uniform.clamp(min=1e-30).log()).topk(count).indices
