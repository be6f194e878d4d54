"""Scripted players. The greedy one wins or declares riichi when it may, never calls, and discards for least shanten.

Shanten is the number of useful draws that a hand needs before it is ready to win. The careful one also keeps the
most of those draws open, and gives up a hand that is far from ready once another seat has declared riichi.
"""

from random import Random
from typing import Any

import numpy as np
from riichienv import calculate_shanten

from hotlap.errors import ConfigError
from hotlap.tasks.mahjong.features import (
    BEST,
    CHANNELS,
    DANGER,
    KINDS,
    MOST_SHANTEN,
    NEARLY_MOST,
    PASS,
    RIICHI,
    SHANTEN,
    SUITED,
    WIN,
    best_discards,
    encode,
    hands_of,
)

PREFERRED = (WIN, RIICHI, PASS)
FOLDING = 2  # From this shanten on, the careful bot only plays safe against riichi.
# Of two equal discards, it lets go the one that is further from the middle of its suit, and honours first.
OUTSIDENESS = np.array([abs(kind % 9 - 4) if kind < SUITED else 5 for kind in range(KINDS)])


def greedy(table: Any, random: Random) -> int | None:
    """Return the greedy move. Discards are tried in a random order, so the first best one is a fair choice."""
    hand, mask = table.hand, table.mask
    for move in PREFERRED:
        if mask[move]:
            return move
    untried, least = list({tile >> 2: tile for tile in hand}.values()), table.shanten
    while untried:
        tile, rest = untried.pop(int(random.random() * len(untried))), hand.copy()
        rest.remove(tile)
        if mask[tile >> 2] and calculate_shanten(rest) <= least:
            return tile >> 2
    best = best_discards(hand, mask)  # The rules forbid every discard that would keep the shanten.
    return random.choice(best) if best else None


def careful(table: Any, random: Random) -> int | None:
    """Return the careful move."""
    mask = table.mask
    for move in PREFERRED:
        if mask[move]:
            return move
    planes = encode(table.view, table.hand, mask, "efficiency")
    best = _careful_discards(planes[None], np.frombuffer(mask, bool)[None])[0].nonzero()[0].tolist()
    return random.choice(best) if best else None


def _careful_discards(planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Mark the careful bot's discards [n, 34], for observations [n, channels, 34]."""
    best, shanten, useful, danger = planes[:, [BEST, SHANTEN, NEARLY_MOST, DANGER]].transpose(1, 0, 2).astype(int)
    folds = shanten >= FOLDING * 255 // MOST_SHANTEN
    worth = np.where(mask[:, :KINDS], 8 * best + 2 * useful + OUTSIDENESS - np.where(folds, 256, 2) * danger, -np.inf)
    return (worth == worth.max(1, keepdims=True)) & mask[:, :KINDS]


def at_random(table: Any, random: Random) -> int | None:
    """Return any legal move, each with the same chance."""
    legal = [move for move, allowed in enumerate(table.mask) if allowed]
    return random.choice(legal) if legal else None


def greedy_probabilities(planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the chance [n, 82] that the greedy bot makes each move, for observations [n, channels, 34]."""
    shares = np.zeros(mask.shape, np.float32)
    for row, hand, legal in zip(shares, hands_of(planes), mask.tolist(), strict=True):
        moves = [move for move in PREFERRED if legal[move]][:1] or best_discards(hand, legal)
        row[moves] = 1 / len(moves)
    return shares


def careful_probabilities(planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the chance [n, 82] that the careful bot makes each move, for observations [n, channels, 34]."""
    if planes.shape[1] < CHANNELS["efficiency"]:
        raise ConfigError("algo.teacher=careful needs env.features=efficiency, whose planes it decides by.")
    chosen = np.zeros(mask.shape, bool)
    chosen[:, :KINDS] = _careful_discards(planes, mask)
    for move in PREFERRED[::-1]:
        chosen[mask[:, move]] = np.arange(mask.shape[1]) == move
    return (chosen / chosen.sum(1, keepdims=True)).astype(np.float32)
