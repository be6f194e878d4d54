"""Distributions of returns over evenly spaced atoms (Bellemare et al., 2017)."""

import torch
from torch import Tensor


def project(probabilities: Tensor, positions: Tensor, limit: float) -> Tensor:
    """Project a distribution onto atoms that lie evenly from -limit to limit, as in equation 7 of the paper.

    The mass `probabilities` [..., atoms] sits at `positions`, which broadcast to that shape. Each mass is shared
    between the two nearest atoms, in proportion to how near they are. The result is [..., atoms].
    """
    last = probabilities.shape[-1] - 1
    place = ((positions + limit) * (last / (2 * limit))).clamp(0, last)
    lower = place.nan_to_num().long().clamp(max=last - 1)  # NaN must reach the result, and not be used as an index
    upper_share = probabilities * (place - lower)
    lower = lower.expand_as(probabilities)
    result = torch.zeros_like(probabilities).scatter_add(-1, lower, probabilities - upper_share)
    return result.scatter_add(-1, lower + 1, upper_share)
