"""Where in a clip episodes start: more often just before the places where they have been failing."""

import torch
from torch import Tensor

BIN_STEPS = 50  # Failures are counted in bins of about a second.
DECAY = 0.995  # A failure's weight shrinks by this factor at each step.
UNIFORM_SHARE = 0.4  # This share of starts ignores the failures, so that what has been learnt is not forgotten.
RUN_UP_STEPS = 25  # A start is moved back by this much, since a robot loses its balance some time before it fails.


def no_failures(steps: int) -> Tensor:
    """Return the counts [bins] with which a clip of this many steps begins."""
    return torch.zeros(max(1, round(steps / BIN_STEPS)))


def with_failures(counts: Tensor, frames: Tensor, failed: Tensor, steps: int) -> Tensor:
    """Return the counts [bins], decayed, plus one for each slot that `failed` [slots] at its frame [slots]."""
    bins = (frames * (len(counts) / steps)).long().clamp(max=len(counts) - 1)
    return (DECAY * counts).scatter_add(0, bins, failed.float())


def draw_starts(counts: Tensor, uniform: Tensor, steps: int) -> Tensor:
    """Turn numbers [slots, 2] from 0 to 1 into first frames [slots]: one picks a bin, and the other a place in it."""
    counts = counts + 1e-6  # With no failures, all bins are alike.
    chances = UNIFORM_SHARE / len(counts) + (1 - UNIFORM_SHARE) * counts / counts.sum()
    bins = (uniform[:, :1] >= chances.cumsum(0)).sum(1).clamp(max=len(counts) - 1)
    return ((bins + uniform[:, 1]) * (steps / len(counts)) - RUN_UP_STEPS).clamp(min=0).long()
