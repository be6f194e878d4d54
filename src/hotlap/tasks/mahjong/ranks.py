"""Ranks, their points, and a predictor of the points that a seat can expect from where a game stands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotlap.tasks.mahjong.features import SEATS

RANK_POINTS = (90, 45, 0, -135)  # These are Tenhou's for the seventh dan, in which published results are given.
STAGES = 8  # The predictor tells apart games with 1 to this many rounds to go.
LEAD_UNIT = 10_000  # points
RATE = 0.01


class Standing(NamedTuple):
    """Where a game stands as a hand is dealt."""

    rounds_left: int  # This counts the present one. A game that goes on beyond its last round has one.
    dealer: int
    scores: Sequence[int]


def rank(scores: Sequence[int], seat: int) -> float:
    """Return a seat's rank, from 1 to 4. Seats that tie share their ranks, which in the engine they don't."""
    return sum(1.0 if other > scores[seat] else 0.5 * (other == scores[seat]) for other in scores) + 0.5


def rank_points(scores: Sequence[int], seat: int) -> float:
    above, tied = sum(other > scores[seat] for other in scores), scores.count(scores[seat])
    return sum(RANK_POINTS[above : above + tied]) / tied


class RankPredictor:
    """Predicts the final ranks, by a logistic regression of whether each seat will end above each other.

    A seat's expected rank is 4 less the sum of those chances. The inputs are its lead, with a weight for each number
    of rounds to go, and how many more turns as the dealer it has to come.
    """

    def __init__(self) -> None:
        # To begin with, leads count as those of a random walk whose steps are about half a LEAD_UNIT.
        self.weights = [2.5 / math.sqrt(left) for left in range(1, STAGES + 1)] + [0.0]
        self.games = 0

    def expected_ranks(self, standing: Standing) -> list[float]:
        ranks = [float(SEATS)] * SEATS
        for first, second, chance, _, _ in self._pairs(standing):
            ranks[first] -= chance
            ranks[second] -= 1 - chance
        return ranks

    def learn(self, standings: Sequence[Standing], final: Sequence[int]) -> None:
        """Take a step down the cross-entropy of a finished game, which passed through those standings."""
        gradient = np.zeros(len(self.weights))
        for standing in standings:
            for first, second, chance, lead, deals in self._pairs(standing):
                error = chance - ((final[first] > final[second]) + (final[first] >= final[second])) / 2
                gradient[_stage(standing)] += error * lead
                gradient[-1] += error * deals / len(standings)
        self.weights, self.games = (self.weights - RATE * gradient.clip(-10, 10)).tolist(), self.games + 1

    def _pairs(self, standing: Standing) -> list[tuple[int, int, float, float, int]]:
        """List each two seats, with the chance that the first ends above the second, and the two inputs."""
        left, dealer, scores = standing
        turns = [len(range((seat - dealer) % SEATS, left, SEATS)) for seat in range(SEATS)]
        of_lead, of_deals, pairs = self.weights[_stage(standing)], self.weights[-1], []
        for first in range(SEATS):
            for second in range(first):
                lead, deals = (scores[first] - scores[second]) / LEAD_UNIT, turns[first] - turns[second]
                pairs.append((first, second, (1 + math.tanh((of_lead * lead + of_deals * deals) / 2)) / 2, lead, deals))
        return pairs


def _stage(standing: Standing) -> int:
    return min(standing.rounds_left, STAGES) - 1
