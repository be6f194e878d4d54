"""A map as its readers return it, in metres. Lines are arrays [points, 3] of x, y and z."""

from dataclasses import dataclass, field

import numpy as np

MAX_EXTENT = 20_000.0
MAX_LENGTH = 1_000_000.0  # of all lines together
LEVEL_GAP = 3.0  # things further apart than this in height pass over each other
LOG_SECONDS = 0.1
LOG_FIELDS = ("x", "y", "z", "heading", "vx", "vy", "valid")


class MapError(ValueError):
    """What is wrong with a map. Whoever catches it adds the file's name."""


@dataclass(frozen=True)
class Track:
    """Something that moved in a recorded scene."""

    log: np.ndarray  # [frames, LOG_FIELDS]
    length: float
    width: float
    goal: tuple[float, float, float] | None  # without one, it follows its log


@dataclass(frozen=True)
class RoadMap:
    name: str
    # By road type. A lane runs with its traffic, and an edge has the road on its left.
    lines: dict[str, list[np.ndarray]]
    tracks: list[Track] = field(default_factory=list)


def distances_along(line: np.ndarray) -> np.ndarray:
    return np.concatenate([[0.0], np.hypot(*np.diff(line[:, :2], axis=0).T).cumsum()])


def points_at(line: np.ndarray, distances: np.ndarray) -> np.ndarray:
    along = distances_along(line)
    return np.stack([np.interp(distances, along, column) for column in line.T], -1)


def require_size(lines: list[np.ndarray]) -> None:
    points = np.concatenate(lines)
    if not np.isfinite(points).all():
        raise MapError("it has a coordinate that is not a finite number")
    if (extent := np.ptp(points, axis=0).max()) > MAX_EXTENT:
        raise MapError(f"it is {extent / 1000:,.1f} km across, and the limit is {MAX_EXTENT / 1000:,.0f} km")
    if (length := sum(distances_along(line)[-1] for line in lines)) > MAX_LENGTH:
        raise MapError(f"its lines total {length / 1000:,.0f} km, and the limit is {MAX_LENGTH / 1000:,.0f} km")
