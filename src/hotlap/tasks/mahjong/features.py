"""What a seat sees: planes of bytes [channels, 34], with a column for each kind of tile."""

from typing import Any

import numpy as np
from gymnasium import spaces
from riichienv import calculate_shanten

SEATS, KINDS, ACTIONS = 4, 34, 82
# The first KINDS actions are discards. There are three ways to call chi, and a kan for each kind.
RIICHI, CHI, PON, KAN, WIN, ABORT, PASS = 37, 38, 41, 42, 79, 80, 81
BASIC, HISTORY = 74, 78
SEEN = 63  # This plane of the engine's has the share of each kind that the seat can see.
# These planes mark the discards that keep the least shanten, and give that shanten. Then come each such discard's
# useful draws, how near those are to the most, and each kind's danger.
BEST, SHANTEN, USEFUL, NEARLY_MOST, DANGER = range(HISTORY, HISTORY + 5)
CHANNELS = {"basic": BASIC, "discard_history": HISTORY, "shanten": USEFUL, "efficiency": DANGER + 1}
MOST_SHANTEN, DANGER_UNIT = 6, 12
SUITED = 27  # The kinds before this one are three suits of nine, and the rest are honours.


def _in_suit(kind: int, offsets: tuple[int, ...]) -> set[int]:
    return {kind + offset for offset in offsets if kind < SUITED and 0 <= kind % 9 + offset < 9}


NEIGHBOURS = [{kind} | _in_suit(kind, (-2, -1, 1, 2)) for kind in range(KINDS)]
THREE_APART = [_in_suit(kind, (-3, 3)) for kind in range(KINDS)]

# A 1 in each of the engine's planes becomes this byte. Two kinds of plane go above 1, and so get less.
SCALES = np.full(HISTORY * KINDS, 255.0, np.float32)
SCALES[30 * KINDS : 31 * KINDS] /= 2
SCALES[BASIC * KINDS :] /= 4
# These are the scales and bounds, by the size. NumPy clips to an array three times as fast as to a number.
SCALING = {
    size: (SCALES[:size], np.zeros(size, np.float32), np.full(size, 255, np.float32))
    for size in (BASIC * KINDS, HISTORY * KINDS)
}


def observation_space(features: str) -> spaces.Box:
    return spaces.Box(0, 255, (CHANNELS[features], KINDS), np.uint8)


def shanten(hand: list[int]) -> int:
    """Return how many useful draws a hand is from being ready, after its best discard if it has one to make."""
    return max(calculate_shanten(hand), 0)


def best_discards(hand: list[int], mask: Any) -> list[int]:
    """Return the kinds of tile, among those that may be discarded, that leave the least shanten."""
    best, least, rest = [], MOST_SHANTEN + 3, hand[:-1]
    for kind, place in {tile >> 2: place for place, tile in enumerate(hand) if mask[tile >> 2]}.items():
        if place < len(rest):  # The last tile takes its place, which saves a copy of the hand.
            rest[place] = hand[-1]
            left, rest[place] = calculate_shanten(rest), hand[place]
        else:
            left = calculate_shanten(rest)
        if left < least:
            best, least = [kind], left
        elif left == least:
            best.append(kind)
    return best


def useful_draws(hand: list[int], discard: int, unseen: list[int]) -> int:
    """Return how many of the `unseen` tiles, by kind, bring a hand nearer after it discards that kind (ukeire)."""
    rest = hand.copy()
    rest.remove(next(tile for tile in hand if tile >> 2 == discard))
    now, count = calculate_shanten(rest), 0
    near = set().union(*(NEIGHBOURS[tile >> 2] for tile in rest))
    rest.append(0)
    for kind in near:
        if unseen[kind]:
            rest[-1] = kind << 2
            count += unseen[kind] * (calculate_shanten(rest) < now)
    return count


def dangers(view: Any, unseen: list[int]) -> list[int]:
    """Return for each kind a rough chance, in hundredths, that a seat in riichi wins on it.

    No seat may win on a kind that it has discarded, nor by a run on one that lies three from such a kind (suji).
    """
    danger = [0] * KINDS
    for seat, (declared, discards) in enumerate(zip(view.riichi_declared, view.discards, strict=True)):
        if declared and seat != view.player_id:
            safe = {tile >> 2 for tile in discards}
            for kind in set(range(KINDS)) - safe:
                runs = sum(other not in safe for other in THREE_APART[kind])
                danger[kind] += min(unseen[kind], 2) + 1 if kind >= SUITED else 2 + (0 < kind % 9 < 8) + 4 * runs
    return danger


def encode(view: Any, hand: list[int], mask: bytes, features: str) -> np.ndarray:
    """Turn `view`, the engine's observation for one seat, into planes of bytes [channels, 34]."""
    content = view.encode() if features == "basic" else view.encode() + view.encode_discard_history_decay()
    given = np.frombuffer(content, np.float32)
    scales, low, high = SCALING[len(given)]
    scaled, flat = given * scales, np.zeros(CHANNELS[features] * KINDS, np.uint8)
    flat[: len(given)] = np.minimum(np.maximum(scaled, low, out=scaled), high, out=scaled)
    planes = flat.reshape(-1, KINDS)
    if len(planes) > BEST:
        best = best_discards(hand, mask)
        for kind in best:
            planes[BEST, kind] = 255
        planes[SHANTEN] = min(shanten(hand), MOST_SHANTEN) * 255 // MOST_SHANTEN
    if len(planes) > USEFUL:
        unseen = [max(4 - round(4 * share), 0) for share in given[SEEN * KINDS : (SEEN + 1) * KINDS].tolist()]
        counts = {kind: useful_draws(hand, kind, unseen) for kind in best}
        most = max(counts.values(), default=0)
        for kind, count in counts.items():
            planes[USEFUL, kind], planes[NEARLY_MOST, kind] = min(3 * count, 255), max(255 - 32 * (most - count), 0)
        if any(view.riichi_declared):
            planes[DANGER] = [min(DANGER_UNIT * each, 255) for each in dangers(view, unseen)]
    return planes


def hands_of(planes: np.ndarray) -> list[list[int]]:
    """Recover each hand's tiles from observations, whose first four planes mark the kinds held once to four times."""
    return [np.flatnonzero(held).tolist() for held in planes[:, :4].transpose(0, 2, 1)]
