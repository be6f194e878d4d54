"""A table of new deals."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from riichienv import RiichiEnv

from hotlap.envs.table import NarratedTable
from hotlap.tasks.mahjong.bots import at_random, careful, greedy
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.features import KINDS, RIICHI, SEATS, WIN
from hotlap.tasks.mahjong.narration import narrate
from hotlap.tasks.mahjong.ranks import RankPredictor
from hotlap.tasks.mahjong.scoring import ScoredTable

MAX_TURNS = {"single": 500, "east": 20_000, "half": 40_000}


class MahjongTable(ScoredTable, NarratedTable):
    bots = {"greedy": greedy, "careful": careful, "random": at_random}  # noqa: RUF012

    def __init__(self, config: MahjongConfig, predictor: RankPredictor | None = None) -> None:
        super().__init__(config, predictor)
        self.max_turns, self._one_hand = MAX_TURNS[config.mode], config.mode == "single"

    def start(self, seed: int) -> None:
        # Only the constructor's seed counts, and an engine that has met an illegal move never recovers.
        self.engine = RiichiEnv(game_mode=f"4p-red-{self.config.mode}", seed=seed, skip_mjai_logging=not self.keeps_log)
        views = self.engine.reset()
        self._seed, self._round, self._repeats = seed, self._current_round(), 0
        self._begin_game(self.engine.scores())
        self._ask(views)

    def play(self, move: int) -> None:
        seat = self.seat
        assert seat is not None
        if len(self.hand) % 3 == 2:  # It is the seat's own turn, and not a claim on another's tile.
            self._discarder = seat
        if move == RIICHI:
            self._riichi[-1].add(seat)
        elif move == WIN:
            self._wins[-1][seat] = self._discarder
            if len(self._wins[-1]) == 3:  # Three claims on one tile make a draw.
                self._wins[-1] = {}
        self._answers[seat] = self.view.find_action(move)
        if self._unasked:  # Several seats may claim one tile, and the engine needs all their answers at once.
            self._begin_turn(*self._unasked.pop())
        else:
            self._ask(self.engine.step(self._answers))

    def scores(self) -> Sequence[int]:
        return self.engine.scores()

    def narration(self, seat: int) -> str:
        return narrate(self.engine.mjai_log, seat, self.scores())

    def log(self) -> str:
        return "".join(json.dumps(event) + "\n" for event in self.engine.mjai_log)

    def _ask(self, views: dict[int, Any]) -> None:
        """Begin the turn of the first of the seats that the engine is waiting for."""
        self._answers: dict[int, Any] = {}
        self._unasked: list[tuple[int, Any]] = []
        self.seat = None
        if self.engine.done():
            self._end_game()
        elif views:
            if not self._one_hand and (current := self._current_round()) != self._round:
                views = self._next_hand(current, views)
            if len(views) > 1:
                self._unasked = sorted(views.items())  # The engine's order differs from one call to the next.
            self._begin_turn(*(self._unasked.pop() if self._unasked else views.popitem()))

    def _next_hand(self, current: tuple[int, int, int], views: dict[int, Any]) -> dict[int, Any]:
        """Note a new hand, and return its views.

        The engine's walls go by the number of hands so far, which differs with the play. So a duplicate game deals
        again, by the round and how often its dealer has kept the deal.
        """
        engine, (wind, number, honba) = self.engine, current
        self._repeats, self._round = (self._repeats + 1) * (current[:2] == self._round[:2]), current
        if self.is_duplicate:
            wall = np.random.default_rng([self._seed, wind, number, self._repeats]).permutation(4 * KINDS).tolist()
            views = engine.reset(engine.oya, wall, wind, engine.scores(), honba, engine.riichi_sticks)
        self._begin_hand(engine.scores(), SEATS * wind + number, engine.oya)
        return views

    def _current_round(self) -> tuple[int, int, int]:
        return self.engine.round_wind, self.engine.kyoku_idx, self.engine.honba
