"""Recipes for rough ground. A teacher that scans the ground learns by PPO, and a blind student then learns from it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hotlap.config.overrides import merge
from hotlap.config.recipes import Recipe
from hotlap.tasks.locomotion.recipes import GO1_WALK, GO2_WALK, make_walk_env
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.robots.go2 import GO2
from hotlap.tasks.locomotion.robots.robot import Link, Robot

TASK = {
    "action_scale": 0.5,
    "history": 4,
    "observe_errors": True,
    # Climbing is the hardest to learn, so it has the most robots.
    "terrain": {
        "kind": ("stairs", "stairs", "stairs_up", "slopes", "noise", "blocks"),
        "height": (0.04, 0.12),
        "levels": 5,
    },
    "scan": {"enabled": True, "forward": (-0.45, 0.45), "width": 0.6, "spacing": 0.15, "noise": 0.03},
    "rewards": {
        "track_velocity": 6.0,
        "track_yaw": 2.5,
        "gait": 2.0,
        "stride": 2.0,
        "alive": 1.0,
        "tilt": -2.5,
        "height": -20.0,
        "pose": 0.0,
        "action_rate": -0.005,
    },
}
TEACHER = {
    "steps": 9_000_000,
    "num_envs": 512,
    "algo": {
        "horizon": 16,
        "epochs": 2,
        "minibatches": 6,
        "gamma": 0.975,
        "gae_lambda": 0.9,
        "lr": 1.5e-3,
        "schedule": "linear",
        "normalize_advantage": True,
        "symmetry": {"augment": True},
    },
    "model": {"hidden": (128, 128), "initial_std": 0.4},
}
STUDENT = {
    "steps": 1_500_000,
    "num_envs": 512,
    "algo": {"horizon": 16, "epochs": 3, "lr": 2e-3, "symmetry": {"augment": True}},
    "model": {"hidden": (256, 128), "critic_hidden": (32,), "initial_std": 0.1},
}
EVERYTHING = ("state", "privileged", "scan")


def rough_recipe(
    description: str, flat: Recipe, task: Mapping[str, Any], teacher: Mapping[str, Any], student: Mapping[str, Any]
) -> Recipe:
    """Return a recipe with the robot and the evaluation of the recipe `flat`, and these settings for its two stages."""
    model = {"activation": "elu", "layer_norm": False, "critic_groups": EVERYTHING}
    # A teacher that read its true state would react to what noise and delay hide from the student.
    stages = [
        merge({"name": "teacher", "model": model | {"actor_groups": ("actor", "scan")}}, teacher),
        merge(
            {"name": "student", "algo": {"name": "bc", "teacher": "previous"}},
            {"model": model | {"actor_groups": ("actor",)}},
            student,
        ),
    ]
    settings, evaluation = {"env": merge({}, task), "stages": stages}, merge({}, flat.evaluation)
    return replace(flat, description=description, settings=settings, evaluation=evaluation, alternatives={})


def _for_stairs(flat: Recipe, robot: Robot) -> Recipe:
    """Give a quadruped's recipe slow, high steps and another stance.

    A tall stance keeps the knees off the stairs, and a wide one keeps the robot from tipping over. As the robot's own
    and not as settings, these don't force themselves on another robot in `env.model`.
    """

    def posed(link: Link) -> Link:
        if link.joint is None:
            return link
        leg, part = link.name.split("_")
        home = {"hip": 0.1 if leg.endswith("L") else -0.1, "thigh": 0.8, "calf": -1.6}[part]
        return replace(link, joint=replace(link.joint, home=home))

    robot = replace(robot, links=tuple(map(posed, robot.links)), standing_height=0.305, gait_hz=2.3, step_height=0.13)
    return replace(flat, make_env=partial(make_walk_env, robot))


GO1_ROUGH = rough_recipe(
    "A Unitree Go1 learns stairs, slopes and blocks, and then to cross them blind (PPO, bc; needs the robots extra)",
    _for_stairs(GO1_WALK, GO1),
    TASK,
    TEACHER,
    STUDENT,
)
GO2_ROUGH = rough_recipe(
    "A Unitree Go2 learns stairs, slopes and blocks, and then to cross them blind (PPO, bc; needs the robots extra)",
    _for_stairs(GO2_WALK, GO2),
    TASK,
    TEACHER,
    STUDENT,
)
