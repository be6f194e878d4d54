"""The decisions of turn-based games, which wait for their game to end and then for their place in a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


class DecisionBuffer:
    """Turns the interleaved decisions at several tables into a batch with one column for each table.

    Each seat's decisions in a game form one episode, and a finished episode joins the shortest column. So the batch has
    no gaps, and reads like that of any environment: a row leads to the same seat's next decision.
    """

    def __init__(self, tables: int, seats: int) -> None:
        self._rows: Arrays = {}
        self._free: list[int] = []
        self._open: list[list[list[int]]] = [[[] for _ in range(seats)] for _ in range(tables)]
        self._columns: list[list[int]] = [[] for _ in range(tables)]

    @property
    def ready(self) -> int:
        """The number of rows in the shortest column, and so how many can be taken."""
        return min(map(len, self._columns))

    def add(self, seats: Sequence[int], earned: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Store one decision of each table. `earned` [tables] is the acting seat's reward since its game began."""
        blank = {"reward": earned, "terminated": np.zeros(len(seats), bool), "first": np.zeros(len(seats), bool)}
        for table, seat, row in zip(self._open, seats, self._store({**values, **blank}), strict=True):
            table[seat].append(row)

    def finish(self, table: int, returns: Sequence[float] | None) -> None:
        """End a table's game. `returns` has each seat's reward over the whole game, and None discards the game."""
        for seat, rows in enumerate(self._open[table]):
            if returns is None:
                self._free += rows
            elif rows:
                reward = self._rows["reward"]  # So far, this holds what had been earned before each decision.
                reward[rows] = np.diff([0.0, *reward[rows[1:]], returns[seat]])
                self._rows["first"][rows[0]] = self._rows["terminated"][rows[-1]] = True
                min(self._columns, key=len).extend(rows)
            self._open[table][seat] = []

    def take(self, steps: int) -> Arrays:
        """Return arrays [steps + 1, tables, ...]. The last row also stays here, as the first of the next batch."""
        index = np.array([column[: steps + 1] for column in self._columns]).T.copy()
        self._free += index[:-1].ravel().tolist()
        self._columns = [column[steps:] for column in self._columns]
        return {name: values[index] for name, values in self._rows.items()}

    def _store(self, values: Mapping[str, np.ndarray]) -> list[int]:
        """Write the values to free rows, after growing the arrays if there are too few. Return those rows' numbers."""
        count = len(values["reward"])
        if len(self._free) < count:
            size = len(self._rows.get("reward", ()))
            added = max(size // 2, count)
            for name, new in values.items():
                room = np.zeros((added, *new.shape[1:]), new.dtype)
                self._rows[name] = np.concatenate([self._rows[name], room]) if size else room
            self._free += range(size, size + added)
        rows = self._free[-count:]
        del self._free[-count:]
        index = np.array(rows)
        for name, new in values.items():
            self._rows[name][index] = new
        return rows

    def state_dict(self) -> dict[str, Any]:
        lists = self._lists()
        rows = [row for each in lists for row in each]
        return {"lengths": [len(each) for each in lists], "rows": {k: v[rows] for k, v in self._rows.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. This buffer must be empty."""
        rows = iter(self._store(state["rows"]) if sum(state["lengths"]) else ())
        for each, length in zip(self._lists(), state["lengths"], strict=True):
            each.extend(next(rows) for _ in range(length))

    def _lists(self) -> list[list[int]]:
        return [*(rows for table in self._open for rows in table), *self._columns]
