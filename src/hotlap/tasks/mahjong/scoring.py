"""What a table of new deals and one of recorded hands share: observations, rewards and results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from riichienv import calculate_shanten

from hotlap.envs.spec import MASK
from hotlap.envs.table import Table
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.features import ACTIONS, SEATS, encode, observation_space
from hotlap.tasks.mahjong.ranks import RankPredictor, Standing, rank, rank_points

CLOSED_HAND = 13
POINTS = 10_000  # This many points make a reward of 1.
ROUNDS = {"single": 1, "east": 4, "half": 8}


class ScoredTable(Table):
    seats, repeatable, has_nested_planes = SEATS, True, True
    result_names = ("win_rate", "deal_in_rate", "rank_mean", "points_mean", "riichi_rate", "call_rate")

    def __init__(self, config: MahjongConfig, predictor: RankPredictor | None = None) -> None:
        """The tables of an environment share one `predictor`, which learns from all their games."""
        self.config, self._predictor = config, predictor or RankPredictor()
        self.observation_space, self.action_space = observation_space(config.features), spaces.Discrete(ACTIONS)
        self._expected: tuple[int, int, list[float]] = (-1, -1, [])  # the ranks, after that many games and hands

    def scores(self) -> Sequence[int]:
        raise NotImplementedError

    def standings(self) -> Sequence[float]:
        return self.scores()

    def observe(self) -> tuple[Any, Mapping[str, Any]]:
        planes = encode(self.view, self.hand, self.mask, self.config.features)
        return planes, {MASK: np.frombuffer(self.mask, bool)}

    def forced_move(self) -> int | None:
        return self.mask.index(1) if self.mask.count(1) == 1 else None

    def returns(self) -> Sequence[float]:
        config = self.config
        if config.reward == "score":
            earned = [(now - before) / POINTS for now, before in zip(self.scores(), self._first_scores, strict=True)]
        else:
            earned = [(2.5 - each) / 1.5 for each in self._ranks()]
        return [each + config.progress * steps for each, steps in zip(earned, self._progress, strict=True)]

    def results(self, seat: int) -> Sequence[float]:
        won = sum(seat in wins for wins in self._wins)
        dealt_in = sum(seat in wins.values() and seat not in wins for wins in self._wins)
        riichi, called = (
            sum(seat in seats for seats in each) / len(self._wins) for each in (self._riichi, self._calls)
        )
        scores = self.scores()
        return (
            won / len(self._wins),
            dealt_in / len(self._wins),
            rank(scores, seat),
            rank_points(scores, seat),
            riichi,
            called,
        )

    def _ranks(self) -> list[float]:
        """Return the ranks that have been paid for. A game begins at the middle one, so rewards sum to the last."""
        if self.over:
            scores = self.scores()
            return [rank(scores, seat) for seat in range(SEATS)]
        if self.config.reward == "rank" or len(self._standings) == 1:
            return [2.5] * SEATS
        if self._expected[:2] != (known := (self._predictor.games, len(self._standings))):
            self._expected = (*known, self._predictor.expected_ranks(self._standings[-1]))
        return self._expected[2]

    def _begin_game(self, scores: Sequence[int], round_number: int = 0, dealer: int = 0) -> None:
        self.over, self._first_scores, self._progress, self._expected = False, scores, [0] * SEATS, (-1, -1, [])
        self._wins: list[dict[int, int]] = []  # For each hand, this maps each winner to the seat whose tile it won on.
        self._riichi: list[set[int]] = []  # For each hand, these have the seats that declared riichi, and that called.
        self._calls: list[set[int]] = []
        self._standings: list[Standing] = []
        self._begin_hand(scores, round_number, dealer)

    def _begin_hand(self, scores: Sequence[int], round_number: int, dealer: int) -> None:
        """`round_number` counts from 0 for East 1."""
        self._wins.append({})
        self._riichi.append(set())
        self._calls.append(set())
        self._standings.append(Standing(max(ROUNDS[self.config.mode] - round_number, 1), dealer, scores))
        self._last_shanten: list[int | None] = [None] * SEATS

    def _end_game(self) -> None:
        self.over = True
        if self.config.reward == "expected_rank":
            self._predictor.learn(self._standings, self.scores())

    def _begin_turn(self, seat: int, view: Any) -> None:
        self.seat, self.view, self.mask = seat, view, view.mask()
        self.hand = hand = view.hand
        self.shanten = shanten = max(calculate_shanten(hand), 0)
        # Calls would bring any hand nearer, and leave most without the yaku that winning needs.
        if len(hand) < CLOSED_HAND:
            if seat not in self._calls[-1] and any(meld.opened for meld in view.melds[seat]):
                self._calls[-1].add(seat)
        elif (before := self._last_shanten[seat]) is not None:
            self._progress[seat] += before - shanten
        self._last_shanten[seat] = shanten
