"""Calling an environment's `compute_reward` or `compute_terminated` on many rows, whatever shapes it takes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hotlap.envs.layouts import row_of
from hotlap.errors import ConfigError

COMPARED_ROWS = 64  # of a call on many rows, with calls on one each


class GoalFunction:
    """A function of (achieved goal, desired goal, info) that gives one number for each row.

    Many are written for one goal, and given a batch they fail, or reduce over it and return something wrong. So a call
    on many rows is trusted only once it has agreed with single calls on rows whose results differ.
    """

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self.name, self._method = name, method
        self._takes_batches: bool | None = None  # None until that is known

    def __call__(self, achieved: Any, desired: Any, infos: Sequence[Any]) -> np.ndarray:
        """Return float64 [n] for goals [n, ...], which are nested as in their space, and an `info` for each row."""
        count = len(infos)
        if self._takes_batches is not False and count > 1:
            together = self._together(achieved, desired, infos)
            if together is not None and self._takes_batches:
                return together
            rows = range(0, count, -(-count // COMPARED_ROWS))
            apart = self._apart(achieved, desired, infos, rows)
            if together is not None and np.allclose(together[rows], apart, rtol=1e-4, atol=1e-6):
                self._takes_batches = True if np.ptp(apart) and len(rows) > COMPARED_ROWS // 2 else None
                return together
            self._takes_batches = False
        return self._apart(achieved, desired, infos, range(count))

    def _together(self, achieved: Any, desired: Any, infos: Sequence[Any]) -> np.ndarray | None:
        """As in Stable-Baselines3, the infos of a batch are an array of dicts."""
        with suppress(Exception):  # If the fault is not in the shapes, a single call raises it again.
            given = self._method(_copied(achieved), _copied(desired), np.fromiter(infos, object, len(infos)))
            if (result := np.asarray(given, float)).shape in ((len(infos),), (len(infos), 1)):
                return result.ravel()
        return None

    def _apart(self, achieved: Any, desired: Any, infos: Sequence[Any], rows: Iterable[int]) -> np.ndarray:
        method, first, second = self._method, _rows(_copied(achieved), len(infos)), _rows(_copied(desired), len(infos))
        try:
            results = [method(first[row], second[row], infos[row]) for row in rows]
            return np.asarray(results, float).reshape(len(results))
        except Exception as error:
            # Some take only batches, and `step` gives them one of a single row.
            ones = (slice(row, row + 1) for row in rows)
            found = [self._together(row_of(achieved, one), row_of(desired, one), infos[one]) for one in ones]
            if any(each is None for each in found):
                raise ConfigError(
                    f"algo.her needs one number from {self.name}(achieved_goal, desired_goal, info), where `info` "
                    f"has only single numbers from the top level of the step's. It failed with {error!r}."
                ) from error
            return np.array(found).ravel()


def _rows(goals: Any, count: int) -> Sequence[Any]:
    return goals if isinstance(goals, np.ndarray) else [row_of(goals, row) for row in range(count)]  # type: ignore[return-value]


def _copied(goals: Any) -> Any:
    """The function may work in place."""
    if isinstance(goals, dict):
        return {key: _copied(each) for key, each in goals.items()}
    return tuple(map(_copied, goals)) if isinstance(goals, tuple) else goals.copy()
