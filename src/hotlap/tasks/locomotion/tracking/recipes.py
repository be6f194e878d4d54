"""The recipe for motion tracking."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hotlap.config.overrides import merge
from hotlap.config.recipes import ClosingScores, Recipe
from hotlap.errors import require_extra
from hotlap.settings import validate
from hotlap.tasks.locomotion.recipes import FASTSAC, G1_TASK, HUMANOID
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.robot import Link
from hotlap.tasks.locomotion.tracking.config import TrackConfig

if TYPE_CHECKING:
    from hotlap.tasks.locomotion.tracking.track import TrackEnv

# The clip already swings the legs, so the actions mostly keep the balance. That takes as much torque from the soft
# ankles as from the stiff hips and knees, and so a wider reach.
REACH = {"hip_pitch": 0.7, "hip_roll": 0.5, "knee": 0.6, "ankle_pitch": 1.6, "ankle_roll": 0.6}


def _with_reach(link: Link) -> Link:
    reach = REACH.get(link.name.removeprefix("left_").removeprefix("right_"))
    return replace(link, joint=replace(link.joint, reach=reach)) if link.joint and reach else link


ROBOT = replace(G1, links=tuple(map(_with_reach, G1.links)))
TASK = {"episode_seconds": 5.0, "action_scale": 0.5, "history": 1, "randomize": G1_TASK["randomize"]}


def make_track_env(config: TrackConfig, slots: int) -> "TrackEnv":
    require_extra("robots", "mujoco", "mjbatch")
    from hotlap.tasks.locomotion.tracking.track import TrackEnv

    return TrackEnv(ROBOT, config, slots)


def reference_table(**env: Any) -> dict[str, np.ndarray]:
    """Return what a controller needs of a clip to run an exported `g1-track` policy, as arrays [control steps, size].

    Args:
        **env: The `env.*` settings that describe the clip and the robot: `motion`, and any `fps` or `model`.
    """
    return make_track_env(validate(TrackConfig, {"physics": "reference"} | env, "env."), 1).reference_table()


G1_TRACK = Recipe(
    description="A Unitree G1 follows the motion clip that env.motion names (FastSAC; needs the robots extra)",
    make_env=make_track_env,
    env_config=TrackConfig,
    settings=merge(FASTSAC, {"steps": 1_400_000, "algo": {"gamma": 0.97, "buffer_size": 250_000}, "env": TASK}),
    alternatives={"ppo": merge(HUMANOID["ppo"], {"steps": 20_000_000, "algo": {"lr": 1e-3}})},
    # The published robot follows the whole clip, however long.
    evaluation={
        "physics": "reference",
        "backend": "mujoco",
        "starts": "beginning",
        "episode_seconds": 1e6,
        "stagger": False,
        "randomize": {"enabled": False},
    },
    closing_scores=ClosingScores(setting="physics", tolerances={"completion_rate": 0.1, "body_error": 0.02}),
)
