"""Recipes for rough ground. A teacher that scans the ground learns by PPO, and a blind student then learns from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hotlap.config.overrides import merge
from hotlap.config.recipes import Recipe
from hotlap.tasks.locomotion.recipes import GO1_WALK, GO2_WALK

TASK = {
    "action_scale": 0.5,
    "gait_hz": 2.0,
    "step_height": 0.12,
    "history": 6,
    "terrain": {"kind": "mix"},
    "scan": {"enabled": True, "forward": (-0.5, 0.5), "width": 0.6},
    "rewards": {"track_velocity": 4.0, "track_yaw": 1.5, "gait": 2.5, "tilt": -1.0, "height": -20.0, "pose": -0.2},
}
TEACHER = {
    "steps": 6_000_000,
    "num_envs": 768,
    "algo": {
        "horizon": 16,
        "epochs": 3,
        "minibatches": 8,
        "gamma": 0.97,
        "gae_lambda": 0.9,
        "lr": 2e-3,
        "schedule": "linear",
        "normalize_advantage": True,
    },
    "model": {"hidden": (128, 128), "initial_std": 0.5},
}
STUDENT = {"steps": 1_500_000, "num_envs": 512, "model": {"hidden": (256, 128)}}
EVERYTHING = ("state", "privileged", "scan")


def rough_recipe(
    description: str, flat: Recipe, task: Mapping[str, Any], teacher: Mapping[str, Any], student: Mapping[str, Any]
) -> Recipe:
    """Return a recipe with the robot and the evaluation of the recipe `flat`, and these settings for its two stages."""
    model = {"activation": "elu", "layer_norm": False, "critic_groups": EVERYTHING}
    stages = [
        merge({"name": "teacher", "model": model | {"actor_groups": EVERYTHING}}, teacher),
        merge(
            {"name": "student", "algo": {"name": "bc", "teacher": "previous"}},
            {"model": model | {"actor_groups": ("actor",)}},
            student,
        ),
    ]
    return replace(flat, description=description, settings={"env": merge({}, task), "stages": stages}, alternatives={})


GO1_ROUGH = rough_recipe(
    "A Unitree Go1 learns stairs, slopes and blocks, and then to cross them blind (PPO, bc; needs the robots extra)",
    GO1_WALK,
    TASK,
    TEACHER,
    STUDENT,
)
GO2_ROUGH = rough_recipe(
    "A Unitree Go2 learns stairs, slopes and blocks, and then to cross them blind (PPO, bc; needs the robots extra)",
    GO2_WALK,
    TASK,
    TEACHER,
    STUDENT,
)
