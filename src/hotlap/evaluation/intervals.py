"""Confidence intervals of a mean, from Student's t distribution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval. One value has no interval, so `low` and `high` are then None."""

    mean: float
    low: float | None
    high: float | None


def estimate_mean(values: Sequence[float] | np.ndarray) -> Estimate:
    """Return the mean of independent values, give or take t(0.975, n - 1) standard errors."""
    from scipy.special import stdtrit  # Training imports this module, and should not wait for SciPy.

    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return Estimate(mean, None, None)
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.std(values, ddof=1)) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)
