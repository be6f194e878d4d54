"""The interquartile mean and the probability of improvement, with stratified bootstrap intervals.

These are the measures of Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
Each takes the scores of one method as a list of tasks, each with one score for each run.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from hotlap.evaluation.intervals import CONFIDENCE

IQM_RESAMPLES = 50_000
IMPROVEMENT_RESAMPLES = 2000  # There is one such interval for each pair of methods, and each resample ranks both.
SCORES_AT_ONCE = 1 << 19  # Resamples are drawn in batches of about this many scores, which bounds the memory.

Tasks = Sequence[Sequence[float]]


class Interval(NamedTuple):
    """A statistic and its 95% interval, which is None where a task has a single run."""

    value: float
    low: float | None
    high: float | None


def interquartile_mean(tasks: Tasks) -> Interval:
    """Pool the n scores of all tasks, drop the lowest and highest floor(n / 4), and average the rest."""

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    return _bootstrapped(statistic, tasks, IQM_RESAMPLES)


def probability_of_improvement(first: Tasks, second: Tasks) -> Interval:
    """Return the chance that a run of `first` beats one of `second` on the same task, averaged over the tasks.

    A tie counts a half. For one task, this is the Mann-Whitney U divided by the number of pairs of runs.
    """

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.mean([_share_of_wins(x, y) for x, y in zip(samples, samples[len(first) :], strict=False)], 0)

    return _bootstrapped(statistic, [*first, *second], IMPROVEMENT_RESAMPLES)


def _share_of_wins(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compare x [..., n] with y [..., m] through their ranks, which needs no array of all n * m pairs."""
    n, m = x.shape[-1], y.shape[-1]
    ranks = stats.rankdata(np.concatenate([x, y], -1), axis=-1)
    return (ranks[..., :n].sum(-1) - n * (n + 1) / 2) / (n * m)


def _bootstrapped(statistic: Callable[..., np.ndarray], strata: Tasks, resamples: int) -> Interval:
    """Resample each stratum by itself, with replacement, and take percentiles of the statistic."""
    samples = [np.sort(np.asarray(each, float)) for each in strata]  # The order of the runs then changes nothing.
    value = float(statistic(*samples))
    if min(map(len, samples)) < 2:  # One run would be drawn every time, as if its task had no noise.
        return Interval(value, None, None)
    low, high = stats.bootstrap(
        samples,
        statistic,
        n_resamples=resamples,
        batch=max(1, SCORES_AT_ONCE // sum(map(len, samples))),
        confidence_level=CONFIDENCE,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return Interval(value, float(low), float(high))
