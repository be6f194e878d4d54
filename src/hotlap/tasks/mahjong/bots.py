"""Scripted players. The greedy one wins or declares riichi when it may, never calls, and discards for least shanten.

Shanten is the number of useful draws that a hand needs before it is ready to win.
"""

from random import Random
from typing import Any

import numpy as np
from riichienv import calculate_shanten

from hotlap.tasks.mahjong.features import PASS, RIICHI, WIN, best_discards, hands_of

PREFERRED = (WIN, RIICHI, PASS)


def greedy(table: Any, random: Random) -> int | None:
    """Return the greedy move. Discards are tried in a random order, so the first best one is a fair choice."""
    hand, mask = table.hand, table.mask
    for move in PREFERRED:
        if mask[move]:
            return move
    untried = list({tile // 4: tile for tile in hand}.values())
    while untried:
        tile, rest = untried.pop(int(random.random() * len(untried))), hand.copy()
        rest.remove(tile)
        if mask[tile // 4] and calculate_shanten(rest) <= table.shanten:
            return tile // 4
    best = best_discards(hand, mask)  # The rules forbid every discard that would keep the shanten.
    return random.choice(best) if best else None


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
