"""A table of new deals."""

import json
from collections.abc import Sequence
from typing import Any

from riichienv import RiichiEnv

from hotlap.envs.table import NarratedTable
from hotlap.tasks.mahjong.bots import at_random, greedy
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.features import WIN
from hotlap.tasks.mahjong.narration import narrate
from hotlap.tasks.mahjong.scoring import ScoredTable

MAX_TURNS = {"single": 500, "east": 20_000, "half": 40_000}


class MahjongTable(ScoredTable, NarratedTable):
    bots = {"greedy": greedy, "random": at_random}  # noqa: RUF012

    def __init__(self, config: MahjongConfig) -> None:
        super().__init__(config)
        self.max_turns, self._one_hand = MAX_TURNS[config.mode], config.mode == "single"

    def start(self, seed: int) -> None:
        # Only the constructor's seed counts, and an engine that has met an illegal move never recovers.
        self.engine = RiichiEnv(game_mode=f"4p-red-{self.config.mode}", seed=seed, skip_mjai_logging=not self.keeps_log)
        views = self.engine.reset()
        self._round = self._current_round()
        self._begin_game(self.engine.scores())
        self._ask(views)

    def play(self, move: int) -> None:
        assert self.seat is not None
        self._note(self.seat, move)
        self._answers[self.seat] = self.view.find_action(move)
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

    def _note(self, seat: int, move: int) -> None:
        """Keep track of who won on whose tile, for the rates of winning and of dealing in."""
        if len(self.hand) % 3 == 2:  # It is the seat's own turn, and not a claim on another's tile.
            self._discarder = seat
        if move == WIN:
            self._wins[-1][seat] = self._discarder
            if len(self._wins[-1]) == 3:  # Three claims on one tile make a draw.
                self._wins[-1] = {}

    def _ask(self, views: dict[int, Any]) -> None:
        """Begin the turn of the first of the seats that the engine is waiting for."""
        self._answers: dict[int, Any] = {}
        self._unasked = sorted(views.items())  # The engine's order differs from one call to the next.
        self.over, self.seat = self.engine.done(), None
        if views and not self.over:
            if not self._one_hand and (current := self._current_round()) != self._round:
                self._round = current
                self._begin_hand()
            self._begin_turn(*self._unasked.pop())

    def _current_round(self) -> tuple[int, int, int]:
        return self.engine.round_wind, self.engine.kyoku_idx, self.engine.honba
