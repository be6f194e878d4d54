"""A table that replays recorded hands."""

import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from riichienv import MjaiReplay

from hotlap.errors import ConfigError
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.logs import Hand
from hotlap.tasks.mahjong.scoring import ScoredTable


class RecordedTable(ScoredTable):
    recorded = True

    def __init__(self, config: MahjongConfig, hands: Sequence[Hand]) -> None:
        super().__init__(config)
        self._recordings = hands

    def start(self, seed: int) -> None:
        self._recording = self._recordings[seed % len(self._recordings)]
        self._decisions = iter(_decisions(self._recording))
        self._begin_game(self._recording.first_scores)
        self._next()

    def recorded_move(self) -> int:
        return self._move

    def play(self, move: int) -> None:
        assert self.seat is not None
        self._note(self.seat, self._move)
        self._next()

    def scores(self) -> Sequence[int]:
        return self._recording.last_scores if self.over else self._recording.first_scores

    def _next(self) -> None:
        for seat, view, self._move in self._decisions:  # noqa: B020
            self._begin_turn(seat, view)
            if self.mask[self._move]:  # it may have been played under other rules
                return
        self.over = True


def _decisions(hand: Hand) -> list[tuple[int, Any, int]]:
    """The seat, what it saw and what it did. The engine reads only files."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "hand.jsonl")).write_bytes(zlib.decompress(hand.packed))
        try:
            (replay,) = MjaiReplay.from_jsonl(str(file)).take_kyokus()
            return [(seat, view, action.encode()) for seat, view, action in replay.steps()]
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the engine is no Exception
            raise ConfigError(f"{hand.source}: the hand that starts here can't be replayed ({error}).") from None
