"""The events of an MJAI log, and reading them from a file that is plain or gzipped."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from hotlap.errors import ConfigError
from hotlap.tasks.mahjong.logs.tiles import TILES

MAX_LINE_BYTES, MAX_FILE_BYTES = 1 << 24, 1 << 30
SHORT_LINE_BYTES = 128
GZIP_MAGIC, OPEN_BRACE = b"\x1f\x8b", ord("{")

# A place follows the word "line" in a message. It is a number or, for one event of an array, like "3, event 17".
Place = int | str

Seat = Annotated[int, Field(ge=0, le=3)]
Tile = Annotated[str, Field(pattern=f"^({'|'.join(TILES)})$")]
Points = Annotated[list[Annotated[int, Field(ge=-(10**7), le=10**7)]], Field(min_length=4, max_length=4)]
Small = Annotated[int, Field(ge=0, le=255)]


class LogError(ConfigError):
    """A mistake at one place in a log."""

    @classmethod
    def at(cls, file: Path, place: Place, problem: str) -> "LogError":
        return cls(f"{file}, line {place}: {problem}")


class Mark(BaseModel):
    type: Literal["start_game", "end_kyoku", "none"]


class End(BaseModel):
    type: Literal["end_game"]
    scores: Any = None  # Some programs write final points here, and others a rating.


class Deal(BaseModel):
    """The start of a hand. The original server omits `scores`, and at first all that follows from the hand before."""

    type: Literal["start_kyoku"]
    tehais: Annotated[
        list[Annotated[list[Tile], Field(min_length=13, max_length=13)]], Field(min_length=4, max_length=4)
    ]
    dora_marker: Tile
    oya: Seat
    bakaze: Literal["E", "S", "W", "N"] | None = None
    kyoku: Annotated[int, Field(ge=1, le=4)] | None = None
    honba: Small | None = None
    kyotaku: Small | None = Field(None, validation_alias=AliasChoices("kyotaku", "kyoutaku"))
    scores: Points | None = None


@dataclass(frozen=True, slots=True)
class Move:
    """A draw, a discard or an added kan. These are most events, and a dataclass is quicker to read than a model."""

    type: Literal["tsumo", "dahai", "kakan"]
    actor: Seat
    pai: Tile
    tsumogiri: bool | None = None


class Call(BaseModel):
    type: Literal["chi", "pon", "daiminkan", "kan", "ankan"]
    actor: Seat
    consumed: Annotated[list[Tile], Field(min_length=2, max_length=4)]
    target: Seat | None = None
    pai: Tile | None = None


class Riichi(BaseModel):
    type: Literal["reach", "reach_accepted"]
    actor: Seat


class Dora(BaseModel):
    type: Literal["dora"]
    dora_marker: Tile


class Outcome(BaseModel):
    deltas: Points | None = Field(None, validation_alias=AliasChoices("deltas", "delta"))
    scores: Points | None = None  # These are the scores after the payment.


class Win(Outcome):
    type: Literal["hora"]
    actor: Seat
    target: Seat | None = None
    ura_markers: Annotated[list[Tile], Field(max_length=5)] | None = Field(
        None, validation_alias=AliasChoices("ura_markers", "uradora_markers")
    )


class NoWin(Outcome):
    type: Literal["ryukyoku"]


Event = Mark | End | Deal | Move | Call | Riichi | Dora | Win | NoWin
_Tagged = Annotated[Event, Field(discriminator="type")]
_EVENT: TypeAdapter[Event] = TypeAdapter(_Tagged)
_ARRAY: TypeAdapter[list[Event]] = TypeAdapter(Annotated[list[_Tagged], Field(fail_fast=True)])


def read_events(file: Path) -> Iterator[tuple[Place, Event]]:
    """Yield each event with its place. A line holds one event or an array of them, or the file is one array."""
    number = size = 0
    try:
        with file.open("rb") as raw:
            stream = _unpacked(raw)
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + 1), b""), 1):
                if (size := size + len(line)) > MAX_FILE_BYTES:
                    raise LogError.at(file, number, "a log may have 1 GiB at most. Split it into several files.")
                if len(line) <= SHORT_LINE_BYTES and line[0] == OPEN_BRACE:
                    yield number, _remembered_event(line)
                    continue
                if (text := line.removeprefix(codecs.BOM_UTF8).strip()).startswith(b"[") and not text.endswith(b"]"):
                    text = line = text + stream.read(MAX_LINE_BYTES)  # The array goes on over the following lines.
                if len(line) > MAX_LINE_BYTES:
                    raise LogError.at(file, number, "a line or an array may have 16 MiB at most.")
                if text.startswith(b"["):
                    for index, event in enumerate(_ARRAY.validate_json(text), 1):
                        yield f"{number}, event {index}", event
                elif text:
                    yield number, _EVENT.validate_json(text)
    except ValidationError as error:
        bad, problem = explained(error)
        raise LogError.at(file, number if bad is None else f"{number}, event {bad}", problem) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LogError.at(file, number + 1, f"the gzip file is cut off or damaged ({error}).") from None
    except OSError as error:
        raise ConfigError(f"Can't read {file}: {error.strerror}.") from None


def _unpacked(raw: io.BufferedReader) -> IO[bytes]:
    """Return the file, unzipped if need be. The extra buffer finds the ends of lines in C, and GzipFile in Python."""
    return io.BufferedReader(gzip.GzipFile(fileobj=raw), 1 << 16) if raw.peek(2).startswith(GZIP_MAGIC) else raw


@lru_cache(maxsize=1 << 14)
def _remembered_event(line: bytes) -> Event:
    """Parse a short line, with a cache. Most lines are one of a few thousand draws, discards and calls."""
    return _EVENT.validate_json(line)


def explained(error: ValidationError) -> tuple[int | None, str]:
    """Return the number of the bad event if it is in an array, and what is wrong in the game's terms."""
    first, event = error.errors()[0], None
    # The path has an index if the event is in an array, then its type, and then the field.
    path, given = list(first["loc"]), first["input"]
    if path and isinstance(index := path[0], int):
        event, path = index + 1, path[1:]
    field, tag = path[1] if len(path) > 1 else None, first.get("ctx", {}).get("tag")
    if first["type"] == "json_invalid":
        problem = "this is not one whole JSON event in UTF-8, nor an array of them. The log may be cut off."
    elif tag in ("kita", "nukidora") or (path[1:] == ["tehais"] and isinstance(given, list) and len(given) == 3):
        problem = "this is a game of three players, and only games of four can be replayed."
    elif tag == "error":
        problem = "the game was broken off by an error."
    elif given == "?":
        problem = "a tile is hidden. Imitation needs logs of four players that show all their hands."
    elif first["type"] == "string_pattern_mismatch":
        problem = f"{given[:20]!r} in '{field}' is not a tile. Tiles have names such as 1m, 5pr and E."
    elif first["type"] == "union_tag_not_found":
        problem = "the event has no 'type', so it is not of MJAI. Logs of Tenhou and Mahjong Soul need converting."
    else:
        problem = f"the event {f'has a bad {field!r}' if field else 'is not of MJAI'} ({first['msg'][:300]})."
    return event, problem
