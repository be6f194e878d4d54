"""A run's metrics, reduced as they are read to what a report shows, so that a long log takes no more memory."""

import json
import logging
import re
import statistics
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from hotlap.errors import ConfigError

logger = logging.getLogger(__name__)

POINTS = 200
RATES = 4096  # the median speed is that of up to this many lines, evenly spread
MAX_METRICS = 2000
MAX_LINE_BYTES = 1 << 20
LARGEST = 1e150  # sums and ranges of larger numbers could overflow, so they count as infinite

Line = Mapping[str, float | None]


def is_usable(value: float | None) -> TypeGuard[float]:
    """Whether a number is there, and is small enough to compute with."""
    return value is not None and abs(value) < LARGEST


def read_log(path: Path) -> Iterator[Line]:
    """Yield every whole record. A crash or a full disk may have cut any line, and the next may be glued on to it."""
    damaged = 0
    try:
        with path.open("rb") as file:
            while text := file.readline(MAX_LINE_BYTES):
                if (line := _parse(text)) is not None:
                    yield line
                    continue
                damaged += text.endswith(b"\n") and not text.isspace()  # a line with no end is still being written
                yield from filter(None, map(_parse, re.findall(rb"\{[^{}]*\}", text)))
    except FileNotFoundError:  # the run has not finished an iteration
        return
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    if damaged:
        logger.warning("%s is damaged in %d of its lines, of which only whole records are shown.", path, damaged)


def _parse(text: bytes) -> Line | None:
    try:
        values: Any = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        return None
    if not isinstance(values, dict):
        return None
    return {name: value if isinstance(value, float) else None for name, value in values.items()}


class Series:
    """A curve of any length, kept as up to POINTS means of neighbouring points. When it is full, pairs merge."""

    def __init__(self) -> None:
        self._means, self._width = array("d"), 1  # x and y in turn, and how many points each mean stands for
        self._x = self._y = self._count = 0.0  # the sums for the next mean

    def add(self, x: float, y: float) -> None:
        if not self._count and len(self._means) == 2 * POINTS:
            self._means = array("d", np.reshape(self._means, (-1, 2, 2)).mean(1).flat)
            self._width *= 2
        self._x, self._y, self._count = self._x + x, self._y + y, self._count + 1
        if self._count == self._width:
            self._means.extend((self._x / self._count, self._y / self._count))
            self._x = self._y = self._count = 0.0

    def points(self) -> np.ndarray:
        """Return [POINTS at most, 2], in the order of x."""
        rest = [self._x / self._count, self._y / self._count] if self._count else []
        points = np.reshape([*self._means, *rest], (-1, 2))
        return points[points[:, 0].argsort(kind="stable")]


class LogSummary:
    """A log's curves, its last line, its last evaluation and its median speed."""

    def __init__(self, name: str, lines: Iterable[Line]) -> None:
        self.by_step: dict[str, Series] = defaultdict(Series)
        self._by_seconds = {"return_mean": Series()}
        self.last: Line = {}
        self.evaluation: Line = {}  # the last one
        self.evaluation_step: float | None = None
        rates, stride = [], 1
        for number, line in enumerate(lines):
            self._add(line)
            if len(self.by_step) > MAX_METRICS:
                raise ConfigError(f"{name} logs more metrics than a report's limit of {MAX_METRICS:,}.")
            if number % stride == 0 and (rate := line.get("steps_per_second")):
                rates.append(rate)
                if len(rates) > RATES:
                    rates, stride = rates[::2], 2 * stride
        self.steps_per_second = statistics.median(rates) if rates else None

    def points(self, x_name: str, y_name: str) -> np.ndarray:
        """Return a metric against `step`, or the return against `seconds`, as [POINTS at most, 2]."""
        return {"step": self.by_step, "seconds": self._by_seconds}[x_name].get(y_name, Series()).points()

    def _add(self, line: Line) -> None:
        finite = {name: value for name, value in line.items() if is_usable(value)}
        if "step" in finite:
            self.last, step = line, finite["step"]
            for name, value in finite.items():
                self.by_step[name].add(step, value)
        if "seconds" in finite and "return_mean" in finite:
            self._by_seconds["return_mean"].add(finite["seconds"], finite["return_mean"])
        if "eval_return_mean" in line:
            self.evaluation_step = finite.get("step")
            self.evaluation = {name.removeprefix("eval_"): line[name] for name in line if name.startswith("eval_")}
