"""What a server tells one seat. The events are those of a log, but the other seats' tiles may be hidden."""

import codecs
from dataclasses import asdict, dataclass, is_dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from hotlap.errors import ConfigError
from hotlap.tasks.mahjong.logs.events import Call, Deal, Dora, End, Move, NoWin, Riichi, Seat, Win, explained
from hotlap.tasks.mahjong.logs.tiles import NAMES, TILES

HIDDEN = "?"
MAX_LINE_BYTES = 1 << 20
TILE_FIELDS = ("pai", "consumed", "dora_marker", "tehais")

SeenTile = Annotated[str, Field(pattern=f"^({'|'.join(TILES)}|\\?)$")]
SeenHand = Annotated[list[SeenTile], Field(min_length=13, max_length=13)]


class ProtocolError(ConfigError):
    """A line that can't be read, or an event that can't follow those before it."""


class Start(BaseModel):
    type: Literal["start_game"]
    id: Seat | None = None


class Mark(BaseModel):
    type: Literal["end_kyoku", "none", "hello"]


class SeenDeal(Deal):
    tehais: Annotated[list[SeenHand], Field(min_length=4, max_length=4)]


@dataclass(frozen=True)
class Draw:
    type: Literal["tsumo"]
    actor: Seat
    pai: SeenTile
    can_act: bool | None = None  # With false, Mortal's protocol only tells an event, and asks for no move.


@dataclass(frozen=True, slots=True)
class Shown(Move):
    type: Literal["dahai", "kakan"]
    can_act: bool | None = None


_Event = Annotated[
    Start | Mark | End | SeenDeal | Draw | Shown | Call | Riichi | Dora | Win | NoWin, Field(discriminator="type")
]
_EVENT: TypeAdapter[Any] = TypeAdapter(_Event)
_ARRAY: TypeAdapter[list[Any]] = TypeAdapter(Annotated[list[_Event], Field(fail_fast=True)])


def events_in(line: bytes) -> list[dict[str, Any]]:
    """Return a line's event or array of events, with the fields that were given and the usual names of tiles."""
    if len(line) > MAX_LINE_BYTES:
        raise ProtocolError("a line may have 1 MiB at most.")
    text = line.removeprefix(codecs.BOM_UTF8).strip()
    try:
        events = _ARRAY.validate_json(text) if text.startswith(b"[") else [_EVENT.validate_json(text)]
    except ValidationError as error:
        number, problem = explained(error)
        raise ProtocolError(problem if number is None else f"event {number}: {problem}") from None
    fields = (asdict(each) if is_dataclass(each) else each.model_dump() for each in events)  # type: ignore[arg-type]
    return [
        {key: _usual(value) if key in TILE_FIELDS else value for key, value in each.items() if value is not None}
        for each in fields
    ]


def _usual(tiles: Any) -> Any:
    return list(map(_usual, tiles)) if isinstance(tiles, list) else tiles if tiles == HIDDEN else NAMES[TILES[tiles]]
