"""A game in words, from its MJAI events."""

from collections.abc import Iterable, Sequence
from typing import Any

WINDS = ("East", "South", "West", "North")
HONOURS = {"E": "East", "S": "South", "W": "West", "N": "North", "P": "White", "F": "Green", "C": "Red"}
CALLS = {"chi": "chi", "pon": "pon", "daiminkan": "kan", "ankan": "a closed kan", "kakan": "an added kan"}
COLUMN = 46


def narrate(events: Iterable[dict[str, Any]], seat: int, final_scores: Sequence[int]) -> str:
    """Return the game as text, with a line for each turn. Only `seat` shows its draws and its hand."""
    lines: list[str] = []
    turn: list[str] = []
    names, hand = [""] * 4, []
    for event in events:
        kind, actor = event["type"], event.get("actor", 0)
        if kind == "start_kyoku":
            names, hand = [WINDS[(each - event["oya"]) % 4] for each in range(4)], list(event["tehais"][seat])
            wind, dora = HONOURS[event["bakaze"]], _tiles([event["dora_marker"]])
            lines += ["", f"{wind} {event['kyoku']}, repeat {event['honba']}. Dora indicator: {dora}."]
            lines.append(f"The agent (*) is {names[seat]}, and is dealt {_tiles(hand)}")
            names[seat] += "*"
        elif kind == "tsumo" and actor == seat:
            hand.append(event["pai"])
            turn.append(f"draws {_tiles([event['pai']])}")
        elif kind == "reach":
            turn.append("declares riichi")
        elif kind in CALLS:
            shown = [event["pai"]] if kind == "kakan" else event["consumed"]
            for tile in shown if actor == seat else ():
                hand.remove(tile)
            turn.append(f"calls {CALLS[kind]} with {_tiles(shown)}")
        elif kind == "dahai":
            if actor == seat:
                hand.remove(event["pai"])
            text = f"  {names[actor]:<7}{', '.join([*turn, 'discards ' + _tiles([event['pai']])])}"
            lines.append(f"{text:<{COLUMN}} {_tiles(hand)}" if actor == seat else text)
            turn = []
        elif kind in ("hora", "ryukyoku"):
            lines += [f"  {names[event.get('target', seat)]:<7}{', '.join(turn)}"] if turn else []
            lines.append(f"{_outcome(event, names)} {_by_seat(names, event.get('deltas', [0] * 4), '+,')}")
            turn = []
    return "\n".join([*lines, f"Final scores: {_by_seat(names, final_scores, ',')}"])


def _outcome(event: dict[str, Any], names: Sequence[str]) -> str:
    if event["type"] == "ryukyoku":
        return f"No one wins ({event.get('reason', 'a draw').replace('_', ' ')})."
    how = "its own draw" if event["target"] == event["actor"] else f"a tile from {names[event['target']]}"
    return f"{names[event['actor']]} wins on {how}."


def _by_seat(names: Sequence[str], points: Sequence[int], style: str) -> str:
    return ", ".join(f"{name} {each:{style}}" for name, each in zip(names, points, strict=True))


def _tiles(tiles: Iterable[str]) -> str:
    """Name the tiles in order of suit and number, with honours last."""
    ordered = sorted(
        tiles, key=lambda tile: ("z", str(list(HONOURS).index(tile))) if tile in HONOURS else (tile[1], tile)
    )
    return " ".join(HONOURS.get(tile, tile) for tile in ordered)
