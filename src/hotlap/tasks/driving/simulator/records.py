"""The simulator's state and rules, as NumPy records that Numba's kernels read and write in place."""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from hotlap.tasks.driving.config import DriveConfig, RewardWeights

Record = Any

# Without Numba's runtime a function can't allocate, and threads don't contend for arrays' reference counts.
kernel = numba.njit(_nrt=False, error_model="numpy")  # type: ignore[call-overload,unused-ignore]

TERMS = tuple(RewardWeights.model_fields)
TICK = 0.1  # A tick is the time between two checks for incidents, and lasts at most this many seconds.
CAR_CELLS = 16  # The grid that cars are sorted into has this many cells along each side, and wraps around.

# A body's status. Only a driving one is a valid slot. A leaving one is out of time, and observes once more.
ABSENT, DRIVING, WRECKED, REPLAYED, LEAVING = range(5)
STOP, REMOVE, IGNORE = range(3)


def _record(floats: str, integers: str, *arrays: tuple) -> np.dtype:
    fields = [(name, "f8") for name in floats.split()] + [(name, "i8") for name in integers.split()]
    return np.dtype([*fields, *arrays])


BODY = _record(
    "x y z heading cos sin vx vy speed steering along across length width "  # `along` and `across` are accelerations.
    "goal_x goal_y goal_z distance lane_cos lane_sin lane_offset",
    "status steps track collided offroad arrived acted charged_collision charged_offroad next_in_cell",
    ("weights", "f8", len(TERMS)),
)
# `x`, `y` and `reach` give the district where trips start.
WORLD = _record("x y reach", "map cars ticks", ("random", "u8"))
RULES = _record(
    "tick step_seconds goal_radius nearest_goal farthest_goal lane_per_car",
    "ticks trip_steps wreck_steps world_ticks fewest_cars most_cars incidents jerk edge_rows sees_lanes",
    ("weights", "f8", (len(TERMS), 2)),
)


class Outputs(NamedTuple):
    """The arrays that a step writes, each [worlds, slots, ...]. The last four are NaN except where a trip ends."""

    ego: np.ndarray
    partners: np.ndarray
    road: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    score: np.ndarray
    collision_rate: np.ndarray
    offroad_rate: np.ndarray
    completion_rate: np.ndarray


class Scratch(NamedTuple):
    """The memory that searches work in, since kernels can't allocate. Each thread has one row of each array."""

    squares: np.ndarray
    """The squared distances of the candidates in a search for the nearest."""
    found: np.ndarray
    """The indices of those candidates."""
    cells: np.ndarray
    """The first body in each cell of the grid that finds collisions."""


def rules_of(config: DriveConfig) -> np.ndarray:
    """Return the settings as an array of one RULES record, with times counted in steps and ticks."""
    ticks, seen = math.ceil(config.step_seconds / TICK - 1e-9), set(config.road_types)
    edge_share = 0 if "road_edge" not in seen else 1 if len(seen) == 1 else 3 / 4
    values = {
        "tick": config.step_seconds / ticks,
        "step_seconds": config.step_seconds,
        "goal_radius": config.goal_radius,
        "nearest_goal": config.goal_distance[0],
        "farthest_goal": config.goal_distance[1],
        "lane_per_car": config.lane_per_car,
        "ticks": ticks,
        "trip_steps": max(1, round(config.trip_seconds / config.step_seconds)),
        "wreck_steps": round(config.wreck_seconds / config.step_seconds),
        "world_ticks": round(config.world_seconds / config.step_seconds) * ticks,
        "fewest_cars": config.cars[0],
        "most_cars": config.cars[1],
        "incidents": {"stop": STOP, "remove": REMOVE, "ignore": IGNORE}[config.incidents],
        "jerk": config.dynamics == "jerk",
        "edge_rows": int(edge_share * config.segments),
        "sees_lanes": "lane" in seen,
        "weights": [getattr(config.rewards, term) for term in TERMS],
    }
    return np.array([tuple(values[name] for name in RULES.names or ())], RULES)
