"""The numbers in `info`, slot by slot, so that an evaluation can give each episode its own."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.adapters.infos import MAX_NAME_LENGTH, PREFIX, SUCCESS

MAX_NAMES = 100  # An environment may make up new ones without end.


class SlotInfos:
    """Keeps one step's numbers. Training needs only their sums, which `InfoSums` keeps more cheaply."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._known: set[str] = set()
        self._columns: dict[str, np.ndarray] = {}  # each [slots], with NaN where a slot gave no number
        self._ended: set[int] = set()

    def add(self, slot: int, numbers: Mapping[str, float], ended: bool) -> None:
        """Keep one slot's numbers. Any that follow the end of its episode are the next one's, and are left out."""
        if slot not in self._ended:
            for name in filter(self._admits, numbers):
                if name not in self._columns:
                    self._columns[name] = np.full(self._slots, math.nan)
                self._columns[name][slot] = numbers[name]
        if ended:
            self._ended.add(slot)

    def add_columns(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns |= {name: np.array(columns[name], float) for name in filter(self._admits, columns)}

    def take(self) -> dict[str, Tensor]:
        """Return the step's finite numbers as `Step.metrics` has them, and begin the next step."""
        columns, self._columns, self._ended = self._columns, {}, set()
        return {
            PREFIX + name: torch.from_numpy(np.where(np.isfinite(values), values, math.nan))
            for name, values in columns.items()
        }

    def _admits(self, name: str) -> bool:
        if name not in self._known and len(self._known) < MAX_NAMES and name != SUCCESS:
            self._known |= {name} if 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() else set()
        return name in self._known
