"""Curves over seeds, laid out as the coordinates of an SVG picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hotlap.analysis.reports.log_summary import POINTS

WIDTH, HEIGHT = 480, 280
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 16, 12, HEIGHT - 40

Points = np.ndarray  # [points, 2]: one run's x and y, in the order of x


@dataclass(frozen=True)
class Curve:
    group: int
    line: str  # the mean
    band: str  # from the lowest run to the highest; empty for a single run


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, x_name: str, groups: Sequence[Sequence[Points]]) -> Chart | None:
    """None if no run has the metric."""
    found = {number: summary for number, seeds in enumerate(groups) if (summary := over_seeds(seeds))}
    if not found:
        return None
    everything = np.concatenate([np.stack(summary) for summary in found.values()], 1)
    xs, ys = ticks(min(0, everything[0].min()), everything[0].max()), ticks(everything[1:].min(), everything[1:].max())

    def across(x: np.ndarray) -> np.ndarray:
        return np.interp(x, xs[[0, -1]], (LEFT, RIGHT)).round(1)

    def up(y: np.ndarray) -> np.ndarray:
        return np.interp(y, ys[[0, -1]], (BOTTOM, TOP)).round(1)

    def points(x: np.ndarray, y: np.ndarray) -> str:
        return " ".join(f"{a:g},{b:g}" for a, b in zip(across(x), up(y), strict=True))

    curves = [
        Curve(number, points(x, mean), points(np.r_[x, x[::-1]], np.r_[low, high[::-1]]) * (len(groups[number]) > 1))
        for number, (x, mean, low, high) in found.items()
    ]
    x_ticks, y_ticks = (list(zip(place(at), map(short, at), strict=True)) for place, at in ((across, xs), (up, ys)))
    return Chart(title, x_name, curves, x_ticks, y_ticks)


def over_seeds(seeds: Sequence[Points]) -> tuple[np.ndarray, ...]:
    """x, and the mean, lowest and highest y of the runs that reach it."""
    runs = [points for points in seeds if len(points)]
    if not runs:
        return ()
    grid = np.unique(np.concatenate([run[:, 0] for run in runs]))
    grid = grid[np.linspace(0, len(grid) - 1, max(2, min(len(grid), POINTS))).round().astype(int)]
    values = np.array([np.interp(grid, run[:, 0], run[:, 1], left=np.nan, right=np.nan) for run in runs])
    return grid, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)


def ticks(low: float, high: float) -> np.ndarray:
    """Up to seven round numbers that cover the range."""
    if high - low <= max(1e-4 * abs(high), 1e-300):
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
    return step * np.arange(math.floor(low / step), math.ceil(high / step) + 1)


def short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.5g}"
