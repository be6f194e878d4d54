"""The simulator's state and rules, as NumPy records that Numba's kernels read and write in place."""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from hotlap.tasks.driving.city_config import CONDITIONS, MOST_GOALS, CityConfig, Traffic
from hotlap.tasks.driving.config import DriveConfig, RewardWeights

Record = Any

# Without Numba's runtime a function can't allocate, and threads don't contend for arrays' reference counts. A kernel
# can be called only from compiled code, as wrapping each for Python would double the time to compile.
_OPTIONS: Any = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel = numba.njit(**_OPTIONS)
# This is for what runs for every car, where passing the arrays to a function would cost as much as its work.
inlined = numba.njit(**_OPTIONS, forceinline=True)

TERMS = tuple(RewardWeights.model_fields)
# The rest of what a car draws for each trip. In `drive`, each is one number that changes nothing.
TRAITS = tuple(CONDITIONS)[len(TERMS) :]
STOP_LINE, SPEEDING, AGAINST_LANE, JERK, VELOCITY, TIME, GOAL_RADIUS, GOAL_SPEED, SPEED_LIMIT, CENTRE_BIAS = range(10)
THROTTLE, STEERING, ACCELERATION, TOP_SPEED = range(10, len(TRAITS))
TICK = 0.1  # A tick is the time between two checks for incidents, and lasts at most this many seconds.
AHEAD = (3.0, 6.0, 11.0, 18.0, 28.0, 42.0)  # A car sees the points of its route that lie these metres ahead.

# A body's status. Only a driving one is a valid slot. A leaving one is out of time, and observes once more.
ABSENT, DRIVING, WRECKED, REPLAYED, LEAVING, SCRIPTED = range(6)
# A scripted body's kind, in the order of the settings.
TRUCK, CYCLIST, PEDESTRIAN, PARKED, BLIND, BRAKING = range(len(Traffic.model_fields))
STOP, REMOVE, IGNORE = range(3)

METRICS = ("score", "collision_rate", "offroad_rate", "completion_rate", "goal_rate", "at_fault_rate")
METRICS += ("time_to_collision", "km", "infractions")  # type: ignore[assignment]
SIGNAL_METRICS = ("lights_crossed", "red_lights_met", "red_lights_run", "stop_signs_crossed", "stop_signs_run")


def _record(floats: str, integers: str, *arrays: tuple) -> np.dtype:
    fields = [(name, "f8") for name in floats.split()] + [(name, "i8") for name in integers.split()]
    return np.dtype([*fields, *arrays])


# `indicator` is 1 before a turn to the left, -1 before one to the right, and otherwise 0.
# All that a replayed body needs comes first, as reading each line of the cache takes longer than moving the body.
_PLACE = _record("x y z heading cos sin vx vy length width indicator", "status track")
BODY = _record(
    "speed steering along across "  # `along` and `across` are accelerations.
    "goal_x goal_y goal_z distance lane_cos lane_sin lane_offset jerks "  # `jerks` counts the harsh ones of a step.
    "metres seconds_to_collision collision_share "  # The first two are sums over the trip's steps.
    "line_distance yellow_seconds "
    "cruise pedal wheel pause",  # These are a scripted body's speed, controls, and seconds until it moves on.
    "steps kind seed collided at_fault offroad ran_signal arrived passed acted "
    "charged_collision charged_offroad charged_signal "
    "goals_passed later_goals node line has_stopped met_red",  # `line` is the next stop line, or -1.
    ("weights", "f8", len(TERMS)),
    ("traits", "f8", len(TRAITS)),
    ("goal_nodes", "i8", MOST_GOALS),
    ("path", "f8", (len(AHEAD), 2)),
    ("signal_counts", "i8", len(SIGNAL_METRICS)),
    ("reaches", "f8", 2),  # The edges and markings that it last saw lay within these metres. They only save time.
)
BODY = np.dtype(_PLACE.descr + BODY.descr)
# `x`, `y` and `reach` give the district where trips start. The lights follow from `seconds` and `signal_seed`.
WORLD = _record("x y reach seconds", "map cars ticks scripted signal_seed", ("random", "u8"))
RULES = _record(
    "tick step_seconds nearest_goal farthest_goal lane_per_car lights stop_signs",
    "ticks trip_steps wreck_steps world_ticks fewest_cars most_cars incidents jerk edge_rows sees_lanes "
    "city goals continues",
    ("weights", "f8", (len(TERMS), 2)),
    ("traits", "f8", (len(TRAITS), 2)),
    ("start_speed", "f8", 2),
    ("light_seconds", "f8", (3, 2)),
    ("traffic", "f8", len(Traffic.model_fields)),
)


class Observations(NamedTuple):
    """The observation groups, each [worlds * slots, ...]. In `drive`, the last three have no columns."""

    ego: np.ndarray
    partners: np.ndarray
    road: np.ndarray
    route: np.ndarray
    signal: np.ndarray
    conditioning: np.ndarray


class Outcomes(NamedTuple):
    """What else a step writes, each [worlds * slots, ...]."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    metrics: np.ndarray
    """A column for each of METRICS and SIGNAL_METRICS, which is NaN except where a trip ends."""


class Scratch(NamedTuple):
    """The memory that searches work in, since kernels can't allocate. Each thread has one row of each array."""

    keys: np.ndarray
    """The squared distances of the candidates in a search for the nearest, in whole vectors."""
    starts: np.ndarray
    """The index of the first candidate of each of those vectors."""
    found: np.ndarray
    """The nearest, as the first columns of a table like the one that was searched."""
    bodies: np.ndarray
    """The bodies that are present, as a table with a row for each field of `Boxes`."""
    slots: np.ndarray
    """The slot of each of that table's columns."""
    queue: np.ndarray
    """The nodes that a search for routes has still to visit."""


def rules_of(config: DriveConfig) -> np.ndarray:
    """Return the settings as an array of one RULES record, with times counted in steps and ticks."""
    ticks, seen = math.ceil(config.step_seconds / TICK - 1e-9), set(config.road_types)
    edge_share = 0 if "road_edge" not in seen else 1 if len(seen) == 1 else 3 / 4
    values: dict[str, Any] = {
        "tick": config.step_seconds / ticks,
        "step_seconds": config.step_seconds,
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
        "continues": config.after_trip == "continue",
        "jerk": config.dynamics == "jerk",
        "edge_rows": int(edge_share * config.segments),
        "sees_lanes": "lane" in seen,
        "weights": [getattr(config.rewards, term) for term in TERMS],
    }
    rules = np.zeros(1, RULES)
    for name, value in (values | (_of_city(config) if isinstance(config, CityConfig) else _of_plain(config))).items():
        rules[name] = value
    return rules


def _of_city(config: CityConfig) -> dict[str, Any]:
    signals = config.signals
    return {
        "city": True,
        "goals": config.goals,
        "traits": [config.range_of(key) for key in TRAITS],
        "start_speed": config.start_speed,
        "lights": signals.lights,
        "stop_signs": signals.stop_signs,
        "light_seconds": [signals.green, signals.yellow, signals.all_red],
        "traffic": list(config.traffic.model_dump().values()),
    }


def _of_plain(config: DriveConfig) -> dict[str, Any]:
    traits = np.zeros((len(TRAITS), 2))
    traits[GOAL_RADIUS], traits[GOAL_SPEED], traits[THROTTLE:] = config.goal_radius, 1000.0, 1.0
    return {"goals": 1, "traits": traits}
