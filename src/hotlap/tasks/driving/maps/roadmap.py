"""A map as its readers return it, in metres. Lines are arrays [points, 3] of x, y and z."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MAX_EXTENT = 20_000.0
MAX_LENGTH = 1_000_000.0  # This limits all lines together.
MAX_ROAD_LENGTH = 200_000.0  # This limits all OpenDRIVE roads together.
MAX_POINTS = 3_000_000
LEVEL_GAP = 3.0  # Things further apart than this in height pass over each other.
LOG_SECONDS = 0.1
LOG_FIELDS = ("x", "y", "z", "heading", "vx", "vy", "valid")


class MapError(ValueError):
    """A map can't be used. Whoever catches this adds the file's name."""


class TooLargeError(MapError):
    """The map as a whole is past a limit, whichever part of it was being read."""


@dataclass(frozen=True)
class Track:
    """A vehicle or another object in a recorded scene."""

    log: np.ndarray
    """Its recorded states [frames, LOG_FIELDS], LOG_SECONDS apart."""
    length: float
    width: float
    goal: tuple[float, float, float] | None
    """Where the policy is to drive it. Without a goal, it follows its log."""


class Pose(NamedTuple):
    x: float
    y: float
    z: float
    heading: float


class Signal(NamedTuple):
    """A traffic light or a stop sign, at the place in the middle of a lane where it applies."""

    pose: Pose
    is_light: bool


@dataclass(frozen=True)
class RoadMap:
    name: str
    lines: dict[str, list[np.ndarray]]
    """The lines by road type. A lane runs with its traffic, and an edge has the road on its left."""
    tracks: list[Track] = field(default_factory=list)
    junctions: dict[int, int] = field(default_factory=dict)
    """For each lane within a junction, by its place in `lines`, that junction's number."""
    signals: list[Signal] = field(default_factory=list)
    parking: list[Pose] = field(default_factory=list)
    """The places at the kerb where a car may be parked."""


def distances_along(line: np.ndarray) -> np.ndarray:
    """Return the distance [points] from a line's start to each of its points, ignoring height."""
    return np.concatenate([[0.0], np.hypot(*np.diff(line[:, :2], axis=0).T).cumsum()])


def points_at(line: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the points [n, 3] that lie at these distances [n] along a line."""
    along = distances_along(line)
    return np.stack([np.interp(distances, along, column) for column in line.T], -1)


class MapSize:
    """Adds up a map while it is read, and refuses it as soon as it passes a limit."""

    def __init__(self) -> None:
        self._low, self._high = np.full(3, np.inf), np.full(3, -np.inf)
        self._road_length = self._length = self._points = 0.0

    def enclose(self, points: np.ndarray) -> None:
        if not np.isfinite(points).all():
            raise MapError("it has a coordinate that is not a finite number")
        self._low, self._high = np.minimum(self._low, points.min(0)), np.maximum(self._high, points.max(0))
        _require_within("it is at least {} km across", (self._high - self._low).max(), MAX_EXTENT)

    def add_road(self, length: float) -> None:
        self._road_length += length
        _require_within("its roads total at least {} km", self._road_length, MAX_ROAD_LENGTH)

    def add_length(self, length: float) -> None:
        self._length += length
        _require_within("its lines total at least {} km", self._length, MAX_LENGTH)

    def add_points(self, count: int) -> None:
        self._points += count
        if self._points > MAX_POINTS:
            raise TooLargeError(f"its curves and lanes need more points than the limit of {MAX_POINTS:,}")


def _require_within(finding: str, metres: float, limit: float) -> None:
    if metres > limit:
        raise TooLargeError(f"{finding.format(f'{metres / 1000:,.6g}')}, and the limit is {limit / 1000:,.0f} km")
