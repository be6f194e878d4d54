"""Keeps one freak reward, such as a simulator's glitch, from setting the scale of all that is learned from replay."""

import math

from torch import Tensor

RECURRENCES = 3  # a size of reward that this many steps have paid belongs to the task
OUTLIER_RATIO = 2000.0  # a task's own jackpot is seldom over a thousand times its other rewards
CAPPED_RATIO = 10.0


class Outliers:
    """A reward far beyond all others counts as only the largest by a clear margin, until its like has recurred.

    Replay keeps rewards as they were paid, so one that does recur then counts in full wherever it was stored.
    """

    def __init__(self) -> None:
        self.largest: list[float] = []  # the largest magnitude of each of a few steps, in falling order

    def observe(self, reward: Tensor) -> None:
        """Note the rewards [T, slots]. A glitch often strikes all slots at once, so a step counts once."""
        sizes = abs(reward.numpy(force=True)).max(1).tolist()
        self.largest = sorted(self.largest + sizes, reverse=True)[:RECURRENCES]

    def cap(self, summed: float = 1) -> float:
        """Return the limit on the magnitude of a sum of that many rewards, which is infinite with no outlier."""
        if len(self.largest) < RECURRENCES or not 0 < OUTLIER_RATIO * self.largest[-1] < self.largest[0]:
            return math.inf
        ordinary = max(size for size in self.largest if size <= OUTLIER_RATIO * self.largest[-1])
        return ordinary * (CAPPED_RATIO + min(summed, OUTLIER_RATIO) - 1)
