"""Walking recipes."""

from functools import partial

from hotlap.envs.protocol import Env
from hotlap.errors import require_extra
from hotlap.run.recipes import Recipe
from hotlap.tasks.locomotion.config import Commands, WalkConfig
from hotlap.tasks.locomotion.go1 import GO1
from hotlap.tasks.locomotion.robot import Robot


def make_walk_env(robot: Robot, config: WalkConfig, slots: int) -> Env:
    require_extra("robots", "mujoco", "mjbatch")
    from hotlap.tasks.locomotion.walk import WalkEnv

    return WalkEnv(robot, config, slots)


GO1_WALK = Recipe(
    description="A Unitree Go1 learns to trot at commanded velocities (PPO; needs the robots extra)",
    make_env=partial(make_walk_env, GO1),
    env_config=WalkConfig,
    settings={
        "steps": 2_900_000,
        "num_envs": 768,
        "algo": {
            "horizon": 16,
            "epochs": 3,
            "minibatches": 8,
            "gamma": 0.97,
            "gae_lambda": 0.9,
            "lr": 3e-3,
            "schedule": "linear",
            "normalize_advantage": True,
        },
        "model": {"hidden": (128, 64), "activation": "elu", "actor_groups": ("actor",), "initial_std": 0.7},
    },
    # The same test whatever the training was: the published robot, and one command for each whole episode.
    evaluation={
        "physics": "reference",
        "episode_seconds": 10.0,
        "stagger": False,
        "commands": Commands(seconds=None, standing=0).model_dump(),
        "randomize": {"enabled": False},
    },
)
