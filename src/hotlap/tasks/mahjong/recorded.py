"""A table that replays recorded hands or games."""

from collections.abc import Callable, Iterator, Sequence

from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.features import RIICHI, SEATS
from hotlap.tasks.mahjong.logs.replay import Hand, Replay
from hotlap.tasks.mahjong.logs.settlement import DEPOSIT
from hotlap.tasks.mahjong.ranks import RankPredictor
from hotlap.tasks.mahjong.scoring import ScoredTable


class RecordedTable(ScoredTable):
    recorded = True

    def __init__(
        self, config: MahjongConfig, draw: Callable[[int], list[Hand]], predictor: RankPredictor | None = None
    ) -> None:
        """`draw` gives the hands of a game, from its seed."""
        super().__init__(config, predictor)
        self._draw, self._one_hand = draw, config.mode == "single"

    def start(self, seed: int) -> None:
        self.hands = self._draw(seed)
        self._begin_game(*_standing(self.hands[0]))
        self._turns = self._replayed(self.hands)
        self.play(0)

    def recorded_move(self) -> int:
        return self._move

    def play(self, move: int) -> None:
        if (made := next(self._turns, None)) is None:
            self.over = True  # This comes first, as the final scores are the log's.
            self._end_game()
        else:
            self._move = made

    def scores(self) -> Sequence[int]:
        if not self.over:
            return self._replay.engine.scores()
        last = self.hands[-1]
        scores = list(last.last_scores)
        if not self._one_hand:  # At a game's end, the leader takes the deposits that are left.
            scores[scores.index(max(scores))] += DEPOSIT * last.sticks_left
        return scores

    def _replayed(self, hands: Sequence[Hand]) -> Iterator[int]:
        """Show each decision in turn, and yield the move that was made."""
        for number, hand in enumerate(hands):
            if number:
                self._begin_hand(*_standing(hand))
            self._wins[-1], self._replay = dict(hand.wins), Replay(hand)
            for seat, view, move in self._replay.decisions():
                self._begin_turn(seat, view)
                if move == RIICHI:
                    self._riichi[-1].add(seat)
                yield move


def _standing(hand: Hand) -> tuple[Sequence[int], int, int]:
    return hand.start.scores, SEATS * hand.start.wind + hand.start.number, hand.start.dealer
