"""Following a hand from one seat's side. The engine trusts every event, so each is checked here first."""

from collections import Counter
from typing import Any, NamedTuple

from riichienv import RiichiEnv, calculate_shanten

from hotlap.tasks.mahjong.features import ACTIONS, PASS, SEATS, WIN
from hotlap.tasks.mahjong.logs.tiles import TILES
from hotlap.tasks.mahjong.mjai.messages import HIDDEN, ProtocolError

Event = dict[str, Any]

LIVE_WALL, MOST_INDICATORS = 70, 5
CONSUMED = {"chi": 2, "pon": 2, "daiminkan": 3, "ankan": 4}


class Decision(NamedTuple):
    view: Any
    """The engine's observation."""
    mask: bytes


class FollowedHand:
    """One hand, as far as it has been told."""

    def __init__(self, deal: Event, seat: int) -> None:
        """`deal` is a `start_kyoku` event with all its fields."""
        if HIDDEN in (own := deal["tehais"][seat]):
            raise ProtocolError(f"the tiles of seat {seat} are hidden. Is that the right seat?")
        self.seat, self._held, self._seen = seat, Counter(own), Counter[int]()
        self._see(*own, deal["dora_marker"])
        # This seat is the next to draw, or with `_holds` it has drawn or called, and is to discard.
        self._turn, self._holds = deal["oya"], False
        self._offered: tuple[int, str] | None = None  # This is the seat and the tile that may be claimed now.
        self._pons: list[list[list[str]]] = [[] for _ in range(SEATS)]
        self._declared, self._paid, self._discarded = set[int](), set[int](), set[str]()  # The last are its own.
        self._draws, self._indicators, self._drawn = 0, 1, None
        self._engine = RiichiEnv(game_mode="4p-red-half", skip_mjai_logging=True)
        self._engine.observe_event({"type": "start_game"}, seat)
        hidden = [own if each == seat else [HIDDEN] * len(own) for each in range(SEATS)]
        self._engine.observe_event(deal | {"tehais": hidden}, seat)

    def follow(self, event: Event) -> Decision | None:
        """Take an event of the play, and return the decision that the seat must now make, if any."""
        kind = event["type"] = "daiminkan" if event["type"] == "kan" else event["type"]
        if kind == "dora":
            self._indicators += 1
            _require(self._indicators <= MOST_INDICATORS, "there are no more than five dora indicators")
            self._see(event["dora_marker"])
        elif kind == "tsumo":
            self._draw(event)
        elif kind in ("chi", "pon", "daiminkan"):
            self._claim(event)
        elif kind == "reach_accepted":
            _require(event["actor"] in self._declared - self._paid, f"seat {event['actor']} has no riichi to pay for")
            self._paid.add(event["actor"])
        else:
            self._act(event)
        view = self._engine.observe_event(event, self.seat)
        decision = None if view is None else Decision(view, view.mask())
        if kind in ("dahai", "kakan") and event["actor"] != self.seat:
            return self._on_offer(kind, decision, TILES[event["pai"]])
        # The engine also offers moves after the seat's own kan, when it has still to draw.
        return decision if self._holds and self._turn == self.seat and kind != "reach_accepted" else None

    def _on_offer(self, kind: str, decision: Decision | None, tile: int) -> Decision | None:
        """Apply two rules that the engine has in a game, but not when it follows one.

        An added kan can be robbed for a win. And a seat that lets a winning tile go by may win on no other (furiten).
        """
        held = [TILES[name] for name in self._held.elements()]
        if calculate_shanten([*held, tile]) >= 0:
            return decision
        gave_one_away = any(calculate_shanten([*held, TILES[name]]) < 0 for name in self._discarded)
        if kind == "kakan" and not (gave_one_away or self._engine.missed_agari_doujun[self.seat]):
            mask = bytes(move in (WIN, PASS) for move in range(ACTIONS))
            decision = Decision(self._engine.get_observation(self.seat), mask)
        self._set_missed(True)
        return decision

    def _set_missed(self, missed: bool) -> None:
        self._engine.missed_agari_doujun = [missed and seat == self.seat for seat in range(SEATS)]

    def completed(self, reply: Event) -> Event:
        """Add to the engine's reply the fields that it leaves out."""
        kind = reply["type"]
        if kind == "none":
            return {"type": kind}
        reply = reply | {"actor": self.seat}
        if kind == "dahai":
            return reply | {"tsumogiri": reply["pai"] == self._drawn}
        if kind == "kakan":
            return reply | {"consumed": self._pon_of(self.seat, reply["pai"])}
        if kind in ("chi", "pon", "daiminkan", "hora"):
            target, tile = self._offered or (self.seat, self._drawn)
            return reply | {"target": target, "pai": tile}
        return {key: value for key, value in reply.items() if key != "pai"}

    def _draw(self, event: Event) -> None:
        actor, self._draws = event["actor"], self._draws + 1
        _require(actor == self._turn and not self._holds, f"it is not seat {actor}'s turn to draw")
        _require(self._draws <= LIVE_WALL, "the wall has no tile left")
        self._holds, self._offered, self._drawn = True, None, None
        if actor != self.seat:
            event["pai"] = HIDDEN
            return
        _require(event["pai"] != HIDDEN, f"the tile that seat {actor} draws is hidden")
        self._see(tile := event["pai"])
        self._held[tile], self._drawn = self._held[tile] + 1, tile

    def _claim(self, event: Event) -> None:
        actor, kind = event["actor"], event["type"]
        _require(self._offered and not self._holds and self._offered[0] != self._turn, "there is no discard to call")
        assert self._offered is not None
        target, tile = self._offered
        named = (event.setdefault("target", target), event.setdefault("pai", tile))
        _require(named == self._offered and actor != target, f"the tile to call is {tile}, from seat {target}")
        _require(kind != "chi" or actor == (target + 1) % SEATS, "only the next seat may call chi")
        _require_meld(kind, event["consumed"], tile)
        self._give_up(actor, *event["consumed"])
        self._pons[actor] += [[tile, *event["consumed"]]] * (kind == "pon")
        self._turn, self._holds, self._offered, self._drawn = actor, kind != "daiminkan", None, None

    def _act(self, event: Event) -> None:
        """Follow what a seat does on its own turn: a discard, riichi, or a closed or added kan."""
        actor, kind = event["actor"], event["type"]
        _require(actor == self._turn and self._holds, f"it is not seat {actor}'s turn for '{kind}'")
        if kind == "ankan":
            _require_meld(kind, event["consumed"])
            self._give_up(actor, *event["consumed"])
            self._holds, self._offered = False, None
        elif kind == "reach":
            _require(actor not in self._declared, f"seat {actor} has declared riichi already")
            self._declared.add(actor)
        else:
            if kind == "kakan":
                event["consumed"] = self._pon_of(actor, event["pai"])
            else:
                event.setdefault("tsumogiri", actor == self.seat and event["pai"] == self._drawn)
                self._turn = (actor + 1) % SEATS
                if actor == self.seat:
                    self._discarded.add(event["pai"])
                    if actor not in self._paid:  # In riichi, a missed win lasts for the hand.
                        self._set_missed(False)
            self._give_up(actor, event["pai"])
            self._holds, self._offered = False, (actor, event["pai"])

    def _pon_of(self, seat: int, tile: str) -> list[str]:
        found = [pon for pon in self._pons[seat] if TILES[pon[0]] // 4 == TILES[tile] // 4]
        _require(found, f"seat {seat} has no pon of {tile} to add to")
        return found[0]

    def _give_up(self, actor: int, *tiles: str) -> None:
        if actor != self.seat:
            self._see(*tiles)
        else:
            _require(Counter(tiles) <= self._held, f"seat {actor} does not hold {' '.join(tiles)}")
            self._held -= Counter(tiles)

    def _see(self, *tiles: str) -> None:
        for tile in tiles:
            self._seen[kind := TILES[tile] // 4] += 1
            _require(self._seen[kind] <= 4, f"that is a fifth {tile}")


def _require_meld(kind: str, consumed: list[str], *called: str) -> None:
    kinds = sorted(TILES[tile] // 4 for tile in (*consumed, *called))
    low, high = kinds[0], kinds[-1]
    is_run = kinds == [low, low + 1, low + 2] and low // 9 == high // 9 < 3
    _require(
        len(consumed) == CONSUMED[kind] and (is_run if kind == "chi" else low == high), f"the tiles make no {kind}"
    )


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ProtocolError(f"{problem}.")
