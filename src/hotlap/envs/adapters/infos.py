"""Reading the numbers in an environment's `info`, which are logged, and its `is_success`."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

PREFIX, SUCCESS = "info/", "is_success"
FINAL = ("final_info", "final_obs", "final_observation")  # what a same-step VectorEnv keeps of an ended episode
MAX_DEPTH, MAX_NAME_LENGTH = 4, 100
MAX_NAMES_AT_ONCE = 1000  # This bounds memory. The loop has a lower limit on the names that it logs.
PLAIN = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_))

Sums = dict[str, list[float]]  # for each name, how many numbers there were and their total


def as_number(value: Any) -> float:
    """Return a single number as a float, and NaN for anything else, such as text or an array."""
    if isinstance(value, np.ndarray | Tensor) and value.ndim == 0:
        value = value.item()
    try:
        return float(value) if isinstance(value, Real | np.bool_) else math.nan
    except (OverflowError, TypeError):  # a huge integer, or a NumPy time span
        return math.nan


def numbers_in(info: Any, skipped: Collection[str] = (), prefix: str = "", depth: int = 1) -> dict[str, float]:
    """Return the single numbers in one environment's `info`. Those of a nested dict are named `outer/inner`."""
    numbers: dict[str, float] = {}
    if type(info) is dict or isinstance(info, Mapping):
        for key, value in info.items():
            if key in skipped or (type(key) is not str and (key := _name(key)) is None):
                continue
            if type(value) in PLAIN and type(value) is not int:
                numbers[prefix + key] = float(value)
            elif not isinstance(value, Mapping):
                if not math.isnan(number := as_number(value)):
                    numbers[prefix + key] = number
            elif depth < MAX_DEPTH:
                numbers |= numbers_in(value, (), f"{prefix}{key}/", depth + 1)
    return numbers


def columns_in(
    info: Any, slots: int, skipped: Collection[str] = (), prefix: str = "", depth: int = 1
) -> dict[str, np.ndarray]:
    """Return the numbers [slots] in a vector environment's `info`, with NaN for each copy that gave none."""
    columns: dict[str, np.ndarray] = {}
    if not isinstance(info, Mapping):
        if isinstance(info, list | tuple | np.ndarray) and getattr(info, "ndim", 1) == 1 and len(info) == slots:
            rows = [numbers_in(row, skipped, prefix, depth) for row in info]  # a dict for each copy
            names = dict.fromkeys(name for row in rows for name in row)
            columns = {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}
        return columns
    for key, value in info.items():
        if key in skipped or (name := _name(key)) is None or (name[:1] == "_" and _is_a_mask(name, info)):
            continue
        if isinstance(value, Mapping):
            found = columns_in(value, slots, (), f"{prefix}{name}/", depth + 1) if depth < MAX_DEPTH else {}
        else:
            found = {} if (column := _column(value, slots)) is None else {prefix + name: column}
        given: Any = info.get(f"_{key}")  # Gymnasium fills in zeros for the copies that this leaves out.
        if found and getattr(given, "shape", None) == (slots,) and np.count_nonzero(given) < slots:
            found = {each: np.where(given, column, math.nan) for each, column in found.items()}
        columns |= found
    return columns


def _name(key: Any) -> str | None:
    return str(key) if isinstance(key, str | int | np.integer) else None


def _is_a_mask(name: str, info: Mapping[Any, Any]) -> bool:
    return name[1:] in info or any(f"_{key}" == name for key in info)


def _column(value: Any, slots: int) -> np.ndarray | None:
    """Return one number for each slot, if `value` has that. A single number stands for all slots."""
    if isinstance(value, Tensor) and value.shape == (slots,) and not value.is_complex():
        return value.double().numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim:
        if value.shape != (slots,) or value.dtype.kind not in "biufO":
            return None
        return np.fromiter(map(as_number, value), float) if value.dtype.kind == "O" else value
    if isinstance(value, list | tuple):
        return np.fromiter(map(as_number, value), float) if len(value) == slots else None
    return None if math.isnan(number := as_number(value)) else np.full(slots, number)


class InfoSums:
    """Adds up the finite numbers of an adapter's steps, until a collector takes them."""

    def __init__(self) -> None:
        self._sums: Sums = {}

    def add(self, numbers: Mapping[str, float]) -> None:
        """Count the numbers of one slot's step."""
        for name, number in numbers.items():
            if math.isfinite(number):
                if (known := self._sums.get(name)) is None:
                    self._add(name, 1, number)
                else:
                    known[0] += 1
                    known[1] += number

    def add_columns(self, columns: Mapping[str, np.ndarray], rows: np.ndarray) -> None:
        """Count the numbers [slots] of a step, in the slots that `rows` marks."""
        if columns:
            table = np.array(list(columns.values()), float)
            counted = np.isfinite(table) & rows
            with np.errstate(over="ignore"):
                totals = table.sum(1, where=counted).tolist()
            for name, count, total in zip(columns, counted.sum(1).tolist(), totals, strict=True):
                if count:
                    self._add(name, count, total)

    def _add(self, name: str, count: int, total: float) -> None:
        if (known := self._sums.get(name)) is not None:
            known[:] = known[0] + count, known[1] + total
        elif len(self._sums) < MAX_NAMES_AT_ONCE and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable():
            self._sums[name] = [count, total]

    def take(self) -> Sums:
        """Return the sums under the names that are logged, and start again from nothing."""
        sums, self._sums = self._sums, {}
        return {PREFIX + name: each for name, each in sums.items() if name != SUCCESS and math.isfinite(each[1])}
