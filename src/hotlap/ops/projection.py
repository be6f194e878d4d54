"""Distributions of returns over evenly spaced atoms (Bellemare et al., 2017)."""

import torch
from torch import Tensor


def project(probabilities: Tensor, positions: Tensor, limit: float) -> Tensor:
    """Move mass that sits at `positions` [..., atoms] to atoms from -limit to limit, shared between the nearest two."""
    last = probabilities.shape[-1] - 1
    place = ((positions + limit) * (last / (2 * limit))).clamp(0, last)
    lower = place.nan_to_num().long().clamp(max=last - 1)  # NaN must reach the result, and not be used as an index
    upper_share = probabilities * (place - lower)
    lower = lower.expand_as(probabilities)
    result = torch.zeros_like(probabilities).scatter_add(-1, lower, probabilities - upper_share)
    return result.scatter_add(-1, lower + 1, upper_share)
