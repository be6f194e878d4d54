"""The published ways to evaluate a driving policy, after PufferDrive's benchmark, as settings by dotted key."""

from typing import Any

_COMMON = {"step_seconds": 0.1, "goal_radius": 2.0, "goal_speed": 20.0, "incidents": "stop"}
_COMMON |= {f"traffic.{kind}": 0.0 for kind in ("trucks", "cyclists", "pedestrians", "parked", "blind", "braking")}
_SCENES = _COMMON | {"trip_seconds": 9.0, "wreck_seconds": 9.0}  # A scene's 91 frames are 90 steps apart.

PRESETS: dict[str, dict[str, Any]] = {
    "carla": _COMMON
    | {"cars": 50, "lane_per_car": 1e6, "goal_distance": 30.0, "after_trip": "continue"}
    | {"trip_seconds": 600.0, "world_seconds": 600.0}
    | {"signals.green": 10.0, "signals.yellow": 3.0, "signals.all_red": 2.0},
    "womd_multi": _SCENES | {"cars": 128},
    "womd_single": _SCENES | {"cars": 1},
}
