"""Legged robots: the tasks, their terms and their terrains, for composing a task of your own.

The names in `__all__` are public. Those that need MuJoCo are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hotlap.errors import require_extra
from hotlap.tasks.locomotion.anatomy import Anatomy
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.recipes import derived_recipe
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.robots.go2 import GO2
from hotlap.tasks.locomotion.state import State, WalkState
from hotlap.tasks.locomotion.terms import observations, randomization, rewards, terminations
from hotlap.tasks.locomotion.terms.settings import Observation, Randomizer, Reward, Termination
from hotlap.tasks.locomotion.terrain.config import ScanConfig, TerrainConfig
from hotlap.tasks.locomotion.terrain.scan import RoughState
from hotlap.tasks.locomotion.terrain.tiles import Tile
from hotlap.tasks.locomotion.tracking.config import TrackConfig
from hotlap.tasks.locomotion.tracking.recipes import reference_table
from hotlap.tasks.locomotion.tracking.state import TrackState

if TYPE_CHECKING:
    from hotlap.tasks.locomotion.simulation.parameters import Parameters
    from hotlap.tasks.locomotion.tracking.example import write_example_clip
    from hotlap.tasks.locomotion.walk import WalkEnv

_NEEDING_MUJOCO = {"Parameters": "simulation.parameters", "WalkEnv": "walk", "write_example_clip": "tracking.example"}

__all__ = [
    "G1",
    "GO1",
    "GO2",
    "Anatomy",
    "Observation",
    "Parameters",
    "Randomizer",
    "Reward",
    "RoughState",
    "ScanConfig",
    "State",
    "Termination",
    "TerrainConfig",
    "Tile",
    "TrackConfig",
    "TrackState",
    "WalkConfig",
    "WalkEnv",
    "WalkState",
    "derived_recipe",
    "observations",
    "randomization",
    "reference_table",
    "rewards",
    "terminations",
    "write_example_clip",
]


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_MUJOCO:
        raise AttributeError(f"module 'hotlap.locomotion' has no attribute '{name}'")
    require_extra("robots", "mujoco", "mjbatch")
    return getattr(importlib.import_module(f"hotlap.tasks.locomotion.{_NEEDING_MUJOCO[name]}"), name)


def __dir__() -> list[str]:
    return __all__
