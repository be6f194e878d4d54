"""Reading MJAI logs: one JSON event on each line, plain or gzipped."""

import codecs
import gzip
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from hotlap.errors import ConfigError
from hotlap.tasks.mahjong.files import SUFFIXES, log_files

MAX_LINE_BYTES, MAX_HAND_EVENTS, MAX_FILE_BYTES = 1 << 16, 1000, 1 << 30
GZIP_MAGIC, RIICHI_STAKE = b"\x1f\x8b", 1000

Seat = Annotated[int, Field(ge=0, le=3, strict=True)]
Tile = Annotated[str, Field(pattern=r"^([1-9][mps]|5[mps]r|[ESWNPFC])$")]
Points = Annotated[list[Annotated[int, Field(ge=-(10**7), le=10**7, strict=True)]], Field(min_length=4, max_length=4)]
Small = Annotated[int, Field(ge=0, le=255, strict=True)]


class Mark(BaseModel):
    type: Literal["start_game", "end_game", "end_kyoku", "none"]


class Deal(BaseModel):
    type: Literal["start_kyoku"]
    bakaze: Literal["E", "S", "W", "N"]
    kyoku: Annotated[int, Field(ge=1, le=4, strict=True)]
    honba: Small
    kyotaku: Small
    oya: Seat
    dora_marker: Tile
    scores: Points
    tehais: Annotated[
        list[Annotated[list[Tile], Field(min_length=13, max_length=13)]], Field(min_length=4, max_length=4)
    ]


class Move(BaseModel):
    type: Literal["tsumo", "dahai", "kakan"]
    actor: Seat
    pai: Tile


class Call(BaseModel):
    type: Literal["chi", "pon", "daiminkan", "ankan"]
    actor: Seat
    consumed: Annotated[list[Tile], Field(min_length=2, max_length=4)]


class Riichi(BaseModel):
    type: Literal["reach", "reach_accepted"]
    actor: Seat


class Dora(BaseModel):
    type: Literal["dora"]
    dora_marker: Tile


class Outcome(BaseModel):
    type: Literal["hora", "ryukyoku"]
    deltas: Points = [0, 0, 0, 0]


Event = Mark | Deal | Move | Call | Riichi | Dora | Outcome
EVENTS: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


class Hand(NamedTuple):
    source: str  # its file and first line
    packed: bytes  # its lines, compressed
    first_scores: list[int]
    last_scores: list[int]


def read_hands(path: Path) -> list[Hand]:
    """From a file, or from every log in a folder and those within it."""
    if not (hands := [hand for file in log_files(path) for hand in _hands(file)]):
        raise ConfigError(f"{path} holds no hand. In a folder, logs end in {', '.join(SUFFIXES)}.")
    return hands


def _hands(file: Path) -> Iterator[Hand]:
    hand: _OpenHand | None = None
    in_game, where = False, str(file)
    for where, line in _lines(file):
        event = _event(line, where)
        if event.type == "none":
            continue
        if hand is not None:
            hand.add(event, line, where)
            if event.type == "end_kyoku":
                yield hand.closed()
                hand = None
        elif isinstance(event, Deal):
            hand = _OpenHand(event, line, where)
        elif event.type == "end_game" or (event.type == "start_game" and not in_game):
            in_game = event.type == "start_game"
        else:
            raise ConfigError(f"{where}: '{event.type}' can't come between hands. Part of the log may be missing.")
    if hand or in_game:
        raise ConfigError(f"{where}: the log is cut off, before its {'end_kyoku' if hand else 'end_game'}.")


def _lines(file: Path) -> Iterator[tuple[str, bytes]]:
    number = size = 0
    try:
        with file.open("rb") as raw:
            stream = gzip.open(raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw  # noqa: SIM115
            while line := stream.readline(MAX_LINE_BYTES + 1):
                number, size = number + 1, size + len(line)
                if len(line) > MAX_LINE_BYTES or size > MAX_FILE_BYTES:
                    raise ConfigError(f"{file}, line {number}: a line may have 64 KiB at most, and a log 1 GiB.")
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield f"{file}, line {number}", line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{file}, line {number + 1}: the gzip file is cut off or damaged ({error}).") from None
    except OSError as error:
        raise ConfigError(f"Can't read {file}: {error.strerror}.") from None


def _event(line: bytes, where: str) -> Event:
    try:
        return EVENTS.validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            raise ConfigError(f"{where}: this is not one whole JSON event in UTF-8. The log may be cut off.") from None
        if first["input"] == "?":
            raise ConfigError(f"{where}: a tile is hidden. Imitation needs logs that show all four hands.") from None
        field = f" has a bad '{first['loc'][1]}'" if len(first["loc"]) > 1 else " is not of MJAI"
        raise ConfigError(f"{where}: the event{field} ({first['msg']}).") from None


class _OpenHand:
    """Follows the tiles, as the engine would replay an impossible hand without a word."""

    def __init__(self, deal: Deal, line: bytes, where: str) -> None:
        self._lines, self._source, self._decided = [line], where, False
        self._held, self._first, self._scores = [Counter(each) for each in deal.tehais], deal.scores, list(deal.scores)

    def add(self, event: Event, line: bytes, where: str) -> None:
        self._lines.append(line)
        if isinstance(event, Deal | Mark) and not (event.type == "end_kyoku" and self._decided):
            raise ConfigError(f"{where}: '{event.type}' comes in the middle of a hand. Part of the log is missing.")
        if len(self._lines) > MAX_HAND_EVENTS:
            raise ConfigError(f"{where}: a hand may have {MAX_HAND_EVENTS:,} events at most.")
        if isinstance(event, Outcome):
            self._scores, self._decided = [a + b for a, b in zip(self._scores, event.deltas, strict=True)], True
        elif isinstance(event, Riichi):
            self._scores[event.actor] -= RIICHI_STAKE * (event.type == "reach_accepted")
        elif isinstance(event, Move | Call):
            self._move_tiles(event, where)

    def _move_tiles(self, event: Move | Call, where: str) -> None:
        held = self._held[event.actor]
        for tile in [event.pai] if isinstance(event, Move) else event.consumed:
            held[tile] += 1 if event.type == "tsumo" else -1
            if held[tile] < 0:
                raise ConfigError(f"{where}: seat {event.actor} doesn't hold {tile}.")
        if event.type in ("tsumo", "dahai") and held.total() % 3 != (2 if event.type == "tsumo" else 1):
            raise ConfigError(f"{where}: seat {event.actor} is left with {held.total()} tiles. A line may be missing.")

    def closed(self) -> Hand:
        return Hand(self._source, zlib.compress(b"\n".join(self._lines), 1), self._first, self._scores)
