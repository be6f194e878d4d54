"""Playing a recorded hand again on the engine, so that every seat sees just what it would see in a new deal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from riichienv import Action, ActionType, Phase, RiichiEnv

from hotlap.tasks.mahjong.features import ABORT, KAN, KINDS, PASS, RIICHI, WIN
from hotlap.tasks.mahjong.logs.events import LogError, Place
from hotlap.tasks.mahjong.logs.tiles import PLAIN, REDS

# Places in the engine's wall of 136 tiles. Draws count up, and the dead wall counts down from the end.
WALL, FIRST_DRAW, FIRST_REPLACEMENT, FIRST_INDICATOR = 136, 52, 135, 131
UNSEEN = 255  # This marks a tile of the wall that the log never shows.
# A move's details: how many red fives it plays, whether it discards the tile just drawn, and whether it claims the
# tile of another seat.
RED_COUNT, JUST_DRAWN, CLAIM = 7, 8, 16


class Start(NamedTuple):
    """Where a game stands when a hand is dealt."""

    wind: int
    """The wind of the round, from 0 for East."""
    number: int
    """The number of the hand within its round, from 0."""
    dealer: int
    honba: int
    """The count of repeats."""
    sticks: int
    """The riichi deposits that earlier hands left on the table."""
    scores: tuple[int, ...]


class Hand(NamedTuple):
    """One recorded hand, in a compact form that `Replay` can play again."""

    file: Path
    place: Place
    """Where its deal is in the file."""
    start: Start
    wall: bytes
    """The WALL tiles in order, in the numbers of `tiles.TILES`."""
    moves: bytes
    """Three bytes for each move: the seat, the action and the details. Logs leave passes out."""
    wins: tuple[tuple[int, int], ...]
    """Each winner, with the seat whose tile it won on."""
    last_scores: tuple[int, ...]
    sticks_left: int


class Replay:
    """The engine deals the wall that the log implies, and is given the log's moves."""

    def __init__(self, hand: Hand, places: Sequence[Place] = (), ura: Sequence[int] = ()) -> None:
        """`places` locates each move, for messages. `ura` has the hidden dora indicators, which only affect scoring."""
        self._hand, self._places, start, wall = hand, places, hand.start, _whole_wall(hand.wall)
        self._indicators = 5 - hand.wall[FIRST_INDICATOR - 8 : FIRST_INDICATOR + 1 : 2].count(UNSEEN)
        for number, tile in enumerate(ura):
            wall[FIRST_INDICATOR - 1 - 2 * number] = tile
        self.engine = RiichiEnv(game_mode="4p-red-single", seed=0, skip_mjai_logging=True)
        self._views = self.engine.reset(start.dealer, wall, start.wind, start.scores, start.honba, start.sticks)
        if start.number != start.dealer:  # The engine takes seat 0 for the first dealer, and a log need not.
            self.engine.set_state(oya=start.number)
            self.engine.oya = start.dealer
            self._look_again()

    def decisions(self) -> Iterator[tuple[int, Any, int]]:
        """Yield the seat, what it saw and what it did, in the order in which a table of new deals asks."""
        engine, moves, done = self.engine, self._hand.moves, 0
        while not engine.done():
            claiming = engine.phase == Phase.WaitResponse
            made: dict[int, int] = {}  # For each seat that moves now, this is where its move begins in `moves`.
            while done < len(moves) and bool(moves[done + 2] & CLAIM) == claiming and (claiming or not made):
                made[moves[done]], done = done, done + 3
            if not made and not claiming:
                break
            answers = {}
            for seat in sorted(self._views, reverse=True):
                view, at = self._views[seat], made.get(seat)
                move, details = (PASS, 0) if at is None else moves[at + 1 : at + 3]
                if (action := _legal_action(view, move, details)) is not None:
                    made.pop(seat, None)
                    answers[seat] = action
                    yield seat, view, move
            if not made:
                self._step(answers)
            elif moves[(at := min(made.values())) + 1] < KINDS and self._views[moves[at]].drawn_tile is None:
                self._swap_call(*moves[at : at + 3])
            else:
                done = at
                break
        # Other rules allow other ways to end a hand. Those are no decisions here, and the log has their scores.
        if done < len(moves) and moves[done + 1] not in (WIN, ABORT):
            place = self._places[done // 3] if self._places else self._hand.place
            what = "this move" if self._places else "a move of this hand"
            why = "comes after the hand has ended by" if engine.done() else "is against"
            raise LogError.at(self._hand.file, place, f"{what} {why} the engine's rules, which are Tenhou's.")

    def _step(self, answers: dict[int, Any]) -> None:
        engine = self.engine
        for seat, action in answers.items():
            if action.action_type == ActionType.ANKAN:
                self._number_apart(seat, list(action.consume_tiles))
        self._views = engine.step(answers)
        if len(shown := engine.dora_indicators) > self._indicators:  # The hand was played without this indicator.
            engine.dora_indicators = shown[: self._indicators]
            self._look_again()

    def _number_apart(self, seat: int, four: list[int]) -> None:
        """Give a closed kan's tiles the four numbers that the engine takes. Without red fives, two would share one."""
        hands = self.engine.hands
        hands[seat] = [tile for tile in hands[seat] if tile not in four] + four
        self.engine.hands = hands

    def _swap_call(self, seat: int, kind: int, details: int) -> None:
        """Discard a tile that the call could have been made with (kuikae), as some rules allow and no mask does.

        The engine would end the hand, so for this one step the seat counts as in riichi, which may discard any tile
        that it has just drawn.
        """
        engine = self.engine
        tile = next(each for each in engine.hands[seat] if each // 4 == kind and (each in REDS) == details & RED_COUNT)
        declared, engine.drawn_tile = engine.riichi_declared, tile
        engine.riichi_declared = [each or other == seat for other, each in enumerate(declared)]
        self._step({seat: Action(ActionType.DISCARD, tile)})
        engine.riichi_declared = declared
        self._look_again()

    def _look_again(self) -> None:
        self._views = self.engine.get_observations(self.engine.active_players)


def _legal_action(view: Any, move: int, details: int) -> Any:
    """Return the engine's action for a move, with the very tiles that the log shows, or None if it isn't legal."""
    if move == RIICHI or move >= KAN:
        return view.find_action(move)
    actions, reds = [action for action in view.legal_actions() if action.encode() == move], details & RED_COUNT
    if move >= KINDS:
        return next((each for each in actions if sum(tile in REDS for tile in each.consume_tiles) == reds), None)
    alike = [action for action in actions if (action.tile in REDS) == reds]
    return max(alike, key=lambda each: (each.tile == view.drawn_tile) == bool(details & JUST_DRAWN), default=None)


def _whole_wall(logged: bytes) -> list[int]:
    """Number the copies of each tile apart, and put the tiles that the log never shows in the empty places."""
    counts, used = Counter(tile // 4 for tile in logged), [0] * WALL
    unseen = iter([tile for tile in PLAIN for _ in range(4 - counts[tile // 4])])
    wall = [next(unseen) if tile == UNSEEN else tile for tile in logged]
    # The logged tiles are numbered first, so that only rules with other red fives make two of them share a number.
    for place in sorted(range(WALL), key=lambda place: logged[place] == UNSEEN):
        if (tile := wall[place]) not in REDS:
            wall[place] += used[tile] % (4 - tile % 4)
            used[tile] += 1
    return wall
