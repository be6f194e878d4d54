"""Recorded episodes in memory, and the checks that any file of them must pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hotlap.accel import hardware
from hotlap.envs.guard import LIMIT
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError

CHECKED_NUMBERS = 1 << 22  # This many are checked at once, so that a check makes no second copy of the data.
MEMORY_SHARE = 0.5  # The data may take this much of the memory, as converting it or filling replay copies it.

Columns = dict[str, np.ndarray]
Place = Callable[[int], str]  # It names a row in the words of the file, such as "row 17".


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """N recorded rows, and the E episodes that they form. A row that is in no episode is never learned from.

    A row leads to the observation of the next, unless it is the last of its episode. That leads to `final_obs`.
    """

    obs: Columns  # [N, ...], by group
    action: Columns  # [N, ...], by part, as the environment got them
    reward: np.ndarray  # [N]
    starts: np.ndarray  # [E]: each episode's first row
    lengths: np.ndarray  # [E]
    terminated: np.ndarray  # [E]: whether it ended for good. Any other episode was cut short.
    final_obs: Columns  # [E, ...]
    place: Place
    spec: Spec | None = None  # These are the spaces, if the file states them.

    @property
    def steps(self) -> int:
        """The number of rows that are in an episode."""
        return int(self.lengths.sum())

    @property
    def nbytes(self) -> int:
        columns = (*self.obs.values(), *self.action.values(), self.reward, *self.final_obs.values())
        return sum(column.nbytes for column in columns)

    def episodes(self, chosen: np.ndarray) -> Self:
        """Return the dataset with only the episodes of those numbers, in that order. The rows are not copied."""
        return replace(
            self,
            starts=self.starts[chosen],
            lengths=self.lengths[chosen],
            terminated=self.terminated[chosen],
            final_obs={name: column[chosen] for name, column in self.final_obs.items()},
        )

    def split(self, share: float) -> tuple[Self, Self]:
        """Return the episodes to learn from, and that share of them to hold out. One is always left to learn from.

        The choice doesn't depend on a run's seed, so all runs on the same data are judged on the same episodes.
        """
        count = len(self.starts)
        held = min(max(round(share * count), math.ceil(share)), count - 1)
        order = np.random.RandomState(0).permutation(count)  # NumPy never changes the numbers of this generator.
        return self.episodes(order[held:]), self.episodes(order[:held])


def key_of(kind: str, name: str) -> str:
    """Name an observation group or an action part as a file does. `kind` is `observations` or `actions`."""
    return kind if name in ("obs", "action") else f"{kind}/{name}"


def require_room(size: float) -> None:
    """Refuse data of that many bytes if it can't be held in memory."""
    if size > MEMORY_SHARE * (memory := hardware.memory_bytes("cpu")):
        raise ConfigError(
            f"It is too large: it takes {size / 1e9:,.1f} GB in memory, and data may take half of this machine's "
            f"{memory / 1e9:,.1f} GB. Save fewer episodes, or smaller types."
        )


def require_rows(
    key: str, values: np.ndarray, good: Callable[[np.ndarray], np.ndarray], place: Place, why: str
) -> None:
    """Refuse the first of the `values` [N, ...] for which `good` is false, and name its row."""
    rows = max(1, CHECKED_NUMBERS // max(1, math.prod(values.shape[1:])))
    for start in range(0, len(values), rows):
        if not (passed := good(piece := values[start : start + rows])).all():
            index = np.unravel_index(passed.argmin(), passed.shape)
            found = str(piece[index]).replace("nan", "NaN")
            raise ConfigError(f"'{key}' has {found} in {place(start + int(index[0]))}, {why}.")


def require_finite(key: str, values: np.ndarray, place: Place) -> None:
    """Refuse what the guard would refuse of an environment."""
    if values.dtype.kind == "f":
        why = f"but every number must be finite and within ±{LIMIT:g}"
        require_rows(key, values, lambda piece: np.abs(piece) <= np.float64(LIMIT), place, why)
