"""A table that replays recorded hands or games."""

from collections.abc import Iterator, Sequence

from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.logs import Logs
from hotlap.tasks.mahjong.logs.replay import Hand, Replay
from hotlap.tasks.mahjong.logs.settlement import DEPOSIT
from hotlap.tasks.mahjong.scoring import ScoredTable


class RecordedTable(ScoredTable):
    recorded = True

    def __init__(self, config: MahjongConfig, logs: Logs) -> None:
        super().__init__(config)
        self._logs, self._one_hand = logs, config.mode == "single"

    def start(self, seed: int) -> None:
        logs = self._logs
        self._hands = [logs[seed % len(logs)]] if self._one_hand else logs.games[seed % len(logs.games)]
        self._begin_game(self._hands[0].start.scores)
        self._turns = self._replayed(self._hands)
        self.play(0)

    def recorded_move(self) -> int:
        return self._move

    def play(self, move: int) -> None:
        if (made := next(self._turns, None)) is None:
            self.over = True
        else:
            self._move = made

    def scores(self) -> Sequence[int]:
        if not self.over:
            return self._replay.engine.scores()
        last = self._hands[-1]
        scores = list(last.last_scores)
        if not self._one_hand:  # At a game's end, the leader takes the deposits that are left.
            scores[scores.index(max(scores))] += DEPOSIT * last.sticks_left
        return scores

    def _replayed(self, hands: Sequence[Hand]) -> Iterator[int]:
        """Show each decision in turn, and yield the move that was made."""
        for number, hand in enumerate(hands):
            if number:
                self._begin_hand()
            self._wins[-1], self._replay = dict(hand.wins), Replay(hand)
            for seat, view, move in self._replay.decisions():
                self._begin_turn(seat, view)
                yield move
