"""What a seat sees: planes of bytes [channels, 34], with a column for each kind of tile."""

from typing import Any

import numpy as np
from gymnasium import spaces
from riichienv import calculate_shanten

SEATS, KINDS, ACTIONS = 4, 34, 82
# The first KINDS actions are discards. There are three ways to call chi, and a kan for each kind.
RIICHI, CHI, PON, KAN, WIN, ABORT, PASS = 37, 38, 41, 42, 79, 80, 81
BASIC, HISTORY = 74, 78
CHANNELS = {"basic": BASIC, "discard_history": HISTORY, "shanten": HISTORY + 2}
MOST_SHANTEN = 6

# A 1 in each of the engine's planes becomes this byte. Two kinds of plane go above 1, and so get less.
SCALES = np.full((HISTORY, KINDS), 255.0, np.float32)
SCALES[30] /= 2
SCALES[BASIC:] /= 4


def observation_space(features: str) -> spaces.Box:
    return spaces.Box(0, 255, (CHANNELS[features], KINDS), np.uint8)


def shanten(hand: list[int]) -> int:
    """Return how many useful draws a hand is from being ready, after its best discard if it has one to make."""
    return max(calculate_shanten(hand), 0)


def best_discards(hand: list[int], mask: Any) -> list[int]:
    """Return the kinds of tile, among those that may be discarded, that leave the least shanten."""
    places = {tile // 4: place for place, tile in enumerate(hand) if mask[tile // 4]}
    after = {kind: calculate_shanten(hand[:place] + hand[place + 1 :]) for kind, place in places.items()}
    least = min(after.values(), default=0)
    return [kind for kind, left in after.items() if left == least]


def encode(view: Any, hand: list[int], mask: bytes, features: str) -> np.ndarray:
    """Turn `view`, the engine's observation for one seat, into planes of bytes [channels, 34]."""
    content = view.encode() if features == "basic" else view.encode() + view.encode_discard_history_decay()
    given = np.frombuffer(content, np.float32).reshape(-1, KINDS)
    planes = np.zeros((CHANNELS[features], KINDS), np.uint8)
    planes[: len(given)] = np.minimum(np.maximum(given * SCALES[: len(given)], 0), 255)  # np.clip is slower.
    if features == "shanten":
        planes[HISTORY].put(best_discards(hand, mask), 255)
        planes[HISTORY + 1] = min(shanten(hand), MOST_SHANTEN) * 255 // MOST_SHANTEN
    return planes


def hands_of(planes: np.ndarray) -> list[list[int]]:
    """Recover each hand's tiles from observations, whose first four planes mark the kinds held once to four times."""
    return [np.flatnonzero(held).tolist() for held in planes[:, :4].transpose(0, 2, 1)]
