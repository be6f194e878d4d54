"""Following one hand of an MJAI log, to rebuild its wall and to list its moves."""

from pathlib import Path
from typing import Any

from riichienv import calculate_shanten

from hotlap.tasks.mahjong.features import ABORT, CHI, KAN, KINDS, PON, RIICHI, SEATS, WIN
from hotlap.tasks.mahjong.logs.events import Call, Deal, Dora, LogError, Move, NoWin, Place, Riichi, Win
from hotlap.tasks.mahjong.logs.replay import (
    CLAIM,
    FIRST_DRAW,
    FIRST_INDICATOR,
    FIRST_REPLACEMENT,
    JUST_DRAWN,
    UNSEEN,
    WALL,
)
from hotlap.tasks.mahjong.logs.tiles import REDS, TILES

MAX_DRAWS, MAX_KANS, LAST_DRAW_FOR_RIICHI = 70, 4, 66
SUITED_KINDS, COMPLETE = 27, -1
MISSING = "A line may be missing or out of order."


class Transcript:
    """One hand as it is read. It checks turns and tiles, which is far quicker than playing the hand on the engine.

    The finer rules are left to the engine: where a move might break one, the hand is marked `doubtful`.

    Attributes:
        places: Where each move is in the file.
        wins: For each winner, the seat whose tile it won on.
        riichi: The seats that have declared riichi.
        deposits: Those of them that have paid for it.
    """

    def __init__(self, file: Path, place: Place, deal: Deal) -> None:
        self.file, self.place, self.deal, self.doubtful = file, place, deal, False
        self.wall, self.moves = bytearray([UNSEEN]) * WALL, bytearray()
        self.places: list[Place] = []
        self.outcomes: list[tuple[Place, Win | NoWin]] = []
        self.wins: dict[int, int] = {}
        self.riichi: list[int] = []
        self.deposits: set[int] = set()
        self.draws = self.indicators = 0
        self._held = [[TILES[name] for name in names] for names in deal.tehais]
        self._pons: list[tuple[int, int]] = []  # Each pon has its seat and its kind of tile.
        self._kans = self._replacements = self._indicators_due = 0
        self._seat = deal.oya  # This seat is to draw, or to play if it has drawn or called.
        self._playing = self._after_kan = self._declaring = False
        self._drawn: int | None = None
        self._swaps: list[int] = []  # Until a caller discards, these are the kinds that would complete its call too.
        self._offer: tuple[int, int] | None = None  # This is the seat and the tile that others may claim.
        self._unpaid: int | None = None  # This seat's discard of riichi may yet be won on.
        # Each seat takes four tiles three times over, and then one more.
        for turn in range(SEATS):
            tiles = self._held[(deal.oya + turn) % SEATS]
            for block in range(3):
                self.wall[16 * block + 4 * turn : 16 * block + 4 * turn + 4] = tiles[4 * block : 4 * block + 4]
            self.wall[48 + turn] = tiles[12]
        self._seen = [0] * KINDS
        for tile in self.wall[:FIRST_DRAW]:
            self._seen[tile // 4] += 1
        if max(self._seen) > 4:
            raise self._error(place, "the deal has more than four tiles of one kind.")
        self._dora(place, deal)

    def add(self, place: Place, event: Any) -> None:
        """Follow one event of those in `HANDLERS`."""
        if self.outcomes and event.type != "dora" and not (self.wins and event.type == "hora"):
            raise self._error(place, f"'{event.type}' comes after the hand is decided. {MISSING}")
        HANDLERS[event.type](self, place, event)

    def close(self, place: Place) -> None:
        """Check what shows only when the hand is over."""
        if not self.outcomes:
            raise self._error(place, f"the hand ends with neither 'hora' nor 'ryukyoku'. {MISSING}")
        # Some rules turn no indicator over for a kan. Otherwise each has one, or later ones would show too soon.
        if (extra := self.indicators - 1) > self._kans or 0 < extra < self._indicators_due:
            raise self._error(place, f"the hand has {self._kans} kans and {extra} 'dora' events. {MISSING}")
        # The engine calls a draw after four like winds, four kans, or the discard of the fourth riichi.
        actions = self.moves[1::3].rstrip(bytes([WIN]))
        four_winds = len(set([move for move in actions[: 2 * SEATS] if move < KINDS][:SEATS])) == 1
        four_riichi = len(self.riichi) == SEATS and actions[-2] != RIICHI
        self.doubtful |= four_winds or four_riichi or self._kans == MAX_KANS or bool(self._swaps)

    def _draw(self, place: Place, event: Move) -> None:
        if self._playing or event.actor != self._seat:
            raise self._error(place, f"seat {event.actor} draws out of turn. {MISSING}")
        if self.draws == MAX_DRAWS:
            raise self._error(place, f"the wall is empty after {MAX_DRAWS} draws.")
        self._drawn = tile = TILES[event.pai]
        if self._after_kan:
            self._reveal(place, FIRST_REPLACEMENT - self._replacements, event.pai)
            self._replacements, self._after_kan = self._replacements + 1, False
        else:
            self._reveal(place, FIRST_DRAW + self.draws - self._replacements, event.pai)
            self._indicators_due = self._kans
        if self._unpaid is not None:
            self._pay_deposit()
        self._held[self._seat].append(tile)
        self.draws, self._playing, self._offer = self.draws + 1, True, None

    def _discard(self, place: Place, event: Move) -> None:
        seat = self._require_turn(place, event)
        tile = self._take(place, seat, event.pai)
        if self._declaring:
            held, self._declaring, self._unpaid = self._held[seat], False, seat
            # With all four tiles of a kind, the hand may be waiting for a fifth, which is no wait.
            kinds = [each // 4 for each in held]
            self.doubtful |= len(held) < 13 or calculate_shanten(held) != 0 or 4 in map(kinds.count, kinds)
        elif seat in self.riichi and tile != self._drawn:
            self.doubtful = True
        elif self._swaps:
            self.doubtful, self._swaps = self.doubtful or tile // 4 in self._swaps, []
        self._note(place, seat, tile // 4, (tile in REDS) | (JUST_DRAWN if event.tsumogiri else 0))
        self._seat, self._playing, self._offer = (seat + 1) % SEATS, False, (seat, tile)

    def _call(self, place: Place, event: Call) -> None:
        seat, name = event.actor, event.type
        if self._offer is None or self._after_kan or self._offer[0] == seat:
            raise self._error(place, f"seat {seat} calls {name}, but there is no discard to call. {MISSING}")
        target, tile = self._offer
        if event.target not in (None, target) or (event.pai is not None and TILES[event.pai] != tile):
            raise self._error(place, f"seat {seat} calls {name} on another tile than the last discard. {MISSING}")
        used = [self._take(place, seat, each) for each in event.consumed]
        kind, kinds = tile // 4, sorted(each // 4 for each in (tile, *used))
        if name == "chi":
            move, low = CHI + kinds.index(kind), kinds[0]
            fits = kinds == [low, low + 1, low + 2] and low < SUITED_KINDS and low % 9 < 7 and seat == self._seat
        else:
            move = PON if name == "pon" else KAN + kind
            fits = kinds == [kind] * (3 if name == "pon" else 4)
        if not fits:
            raise self._error(place, f"seat {seat} can't call {name} with {' '.join(event.consumed)}.")
        self._pay_deposit()
        self._note(place, seat, move, CLAIM | sum(each in REDS for each in used))
        self._seat, self._offer, self._drawn = seat, None, None
        self.doubtful |= seat in self.riichi or self.draws == MAX_DRAWS
        if move >= KAN:
            self._count_kan(place)
        else:
            self._playing, self._swaps = True, [kind, kind + {CHI: 3, CHI + 2: -3}.get(move, 0)]
        if move == PON:
            self._pons.append((seat, kind))

    def _own_kan(self, place: Place, event: Move | Call) -> None:
        seat, names = self._require_turn(place, event), [event.pai] if isinstance(event, Move) else event.consumed
        tiles = [self._take(place, seat, name) for name in names]
        kind = tiles[0] // 4
        fits = (seat, kind) in self._pons if event.type == "kakan" else [each // 4 for each in tiles] == [kind] * 4
        if not fits or self._drawn is None:
            raise self._error(place, f"seat {seat} can't call {event.type} with {' '.join(names)}.")
        self._note(place, seat, KAN + kind, 0)
        self._count_kan(place)
        self._offer = (seat, tiles[0])  # The kan may be robbed.
        self.doubtful |= seat in self.riichi or self.draws == MAX_DRAWS

    def _count_kan(self, place: Place) -> None:
        if self._kans == MAX_KANS:
            raise self._error(place, f"a hand may have {MAX_KANS} kans at most.")
        self._kans, self._playing, self._after_kan = self._kans + 1, False, True

    def _declare(self, place: Place, event: Riichi) -> None:
        if (seat := self._require_turn(place, event)) in self.riichi or self._drawn is None:
            raise self._error(place, f"seat {seat} can't declare riichi here. {MISSING}")
        self._note(place, seat, RIICHI, 0)
        self.riichi.append(seat)
        self._declaring = True
        self.doubtful |= self.draws > LAST_DRAW_FOR_RIICHI

    def _accept(self, place: Place, event: Riichi) -> None:
        """Only check the event. Programs write it at different moments or never, so deposits follow from the play."""
        if event.actor not in self.riichi:
            raise self._error(place, f"seat {event.actor} has not declared riichi. {MISSING}")

    def _pay_deposit(self) -> None:
        if self._unpaid is not None:
            self.deposits.add(self._unpaid)
            self._unpaid = None

    def _dora(self, place: Place, event: Dora | Deal) -> None:
        """Put an indicator in the wall. Programs log it at different moments, so the engine decides when it shows."""
        if self.indicators > MAX_KANS:
            raise self._error(place, f"a hand may have {MAX_KANS + 1} dora indicators at most.")
        self._reveal(place, FIRST_INDICATOR - 2 * self.indicators, event.dora_marker)
        self.indicators += 1

    def _win(self, place: Place, event: Win) -> None:
        seat = event.actor
        if self._offer is not None and self._offer[0] != seat:
            target, tiles = self._offer[0], [*self._held[seat], self._offer[1]]
        elif self._playing and seat == self._seat and self._drawn is not None:
            target, tiles = seat, self._held[seat]
        else:
            target, tiles = None, []
        if target is None or event.target not in (None, target) or seat in self.wins:
            raise self._error(place, f"seat {seat} wins out of turn. {MISSING}")
        if calculate_shanten(tiles) != COMPLETE:
            raise self._error(place, f"seat {seat} wins with a hand that is not complete. {MISSING}")
        self._note(place, seat, WIN, 0 if target == seat else CLAIM)
        self.wins[seat] = target
        self.doubtful |= self._declaring
        self.outcomes.append((place, event))

    def _no_win(self, place: Place, event: NoWin) -> None:
        """End the hand in a draw. Most programs give no reason, so the moves that caused it follow from the tiles."""
        self.outcomes.append((place, event))
        self.doubtful |= self._declaring
        if not any(event.deltas or ()):  # An abortive draw costs nothing.
            if self._playing:
                self._note(place, self._seat, ABORT, 0)
            elif self._offer is not None:
                others = [seat for seat in range(SEATS) if seat != self._offer[0]]
                if all(calculate_shanten([*self._held[seat], self._offer[1]]) == COMPLETE for seat in others):
                    for seat in others:  # Three claims on one tile make a draw, and no deposit is paid.
                        self._note(place, seat, WIN, CLAIM)
                    return
        self._pay_deposit()

    def _require_turn(self, place: Place, event: Move | Call | Riichi) -> int:
        if not self._playing or event.actor != self._seat:
            raise self._error(place, f"seat {event.actor} plays out of turn. {MISSING}")
        return event.actor

    def _take(self, place: Place, seat: int, name: str) -> int:
        try:
            self._held[seat].remove(tile := TILES[name])
        except ValueError:
            raise self._error(place, f"seat {seat} doesn't hold {name}.") from None
        return tile

    def _reveal(self, place: Place, position: int, name: str) -> None:
        self.wall[position] = tile = TILES[name]
        self._seen[tile // 4] += 1
        if self._seen[tile // 4] > 4:
            raise self._error(place, f"this is the fifth {name}, and there are four of each tile.")

    def _note(self, place: Place, seat: int, move: int, details: int) -> None:
        self.moves.extend((seat, move, details))
        self.places.append(place)

    def _error(self, place: Place, problem: str) -> LogError:
        return LogError.at(self.file, place, problem)


HANDLERS: dict[str, Any] = {
    "tsumo": Transcript._draw,
    "dahai": Transcript._discard,
    **dict.fromkeys(("chi", "pon", "daiminkan", "kan"), Transcript._call),
    **dict.fromkeys(("ankan", "kakan"), Transcript._own_kan),
    "reach": Transcript._declare,
    "reach_accepted": Transcript._accept,
    "dora": Transcript._dora,
    "hora": Transcript._win,
    "ryukyoku": Transcript._no_win,
}
