"""What a table of new deals and one of recorded hands share: observations, rewards and results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.envs.spec import MASK
from hotlap.envs.table import Table
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.features import ACTIONS, SEATS, encode, observation_space, shanten

CLOSED_HAND = 13
POINTS = 10_000  # This many points make a reward of 1.


def rank(scores: Sequence[int], seat: int) -> float:
    """Return a seat's rank, from 1 to 4. Seats that tie share their ranks, which in the engine they don't."""
    return sum(1.0 if other > scores[seat] else 0.5 * (other == scores[seat]) for other in scores) + 0.5


class ScoredTable(Table):
    seats, repeatable = SEATS, True
    result_names = ("win_rate", "deal_in_rate", "rank_mean")

    def __init__(self, config: MahjongConfig) -> None:
        self.config = config
        self.observation_space, self.action_space = observation_space(config.features), spaces.Discrete(ACTIONS)

    def scores(self) -> Sequence[int]:
        raise NotImplementedError

    def observe(self) -> tuple[Any, Mapping[str, Any]]:
        planes = encode(self.view, self.hand, self.mask, self.config.features)
        return planes, {MASK: np.frombuffer(self.mask, bool)}

    def forced_move(self) -> int | None:
        return self.mask.index(1) if self.mask.count(1) == 1 else None

    def returns(self) -> Sequence[float]:
        scores, config = self.scores(), self.config
        if config.reward == "score":
            earned = [(now - before) / POINTS for now, before in zip(scores, self._first_scores, strict=True)]
        else:
            earned = [(2.5 - rank(scores, seat)) / 1.5 * self.over for seat in range(SEATS)]
        return [each + config.progress * steps for each, steps in zip(earned, self._progress, strict=True)]

    def results(self, seat: int) -> Sequence[float]:
        won = sum(seat in wins for wins in self._wins)
        dealt_in = sum(seat in wins.values() and seat not in wins for wins in self._wins)
        return won / len(self._wins), dealt_in / len(self._wins), rank(self.scores(), seat)

    def _begin_game(self, scores: Sequence[int]) -> None:
        self.over, self._first_scores, self._progress = False, scores, [0] * SEATS
        self._wins: list[dict[int, int]] = []  # For each hand, this maps each winner to the seat whose tile it won on.
        self._begin_hand()

    def _begin_hand(self) -> None:
        self._wins.append({})
        self._last_shanten: list[int | None] = [None] * SEATS

    def _begin_turn(self, seat: int, view: Any) -> None:
        self.seat, self.view, self.hand, self.mask = seat, view, view.hand, view.mask()
        self.shanten = shanten(self.hand)
        # Calls would bring any hand nearer, and leave most without the yaku that winning needs.
        if len(self.hand) >= CLOSED_HAND and (before := self._last_shanten[seat]) is not None:
            self._progress[seat] += before - self.shanten
        self._last_shanten[seat] = self.shanten
