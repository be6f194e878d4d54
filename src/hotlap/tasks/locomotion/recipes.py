"""Walking recipes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hotlap.config.imports import with_functions_named
from hotlap.config.overrides import as_tree, merge
from hotlap.config.recipes import ClosingScores, Recipe, load_recipe
from hotlap.config.stages import LEARNING_KEYS, require_earlier_stage, take_addressed
from hotlap.envs.protocol import Env
from hotlap.errors import ConfigError, require_extra
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.robots.go2 import GO2
from hotlap.tasks.locomotion.robots.robot import Robot
from hotlap.tasks.locomotion.terrain.config import EVALUATION


def make_walk_env(robot: Robot, config: WalkConfig, slots: int) -> Env:
    require_extra("robots", "mujoco", "mjbatch")
    from hotlap.tasks.locomotion.walk import WalkEnv

    if config.terrain.is_flat and not config.scan.enabled:
        return WalkEnv(robot, config, slots)
    from hotlap.tasks.locomotion.terrain.env import make_rough_env

    return make_rough_env(robot, config, slots)


PPO = {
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
    "model": {
        "hidden": (128, 64),
        "critic_hidden": None,
        "activation": "elu",
        "layer_norm": False,
        "actor_groups": ("actor",),
        "critic_groups": ("state", "privileged"),
        "initial_std": 0.7,
    },
}
# Short rollouts and a near horizon get the most out of each step. Two epochs leave most of the time to the physics.
BRIEF = {
    "steps": 4_500_000,
    "num_envs": 512,
    "algo": {"horizon": 12, "epochs": 2, "minibatches": 6, "gamma": 0.95, "gae_lambda": 0.85, "lr": 2e-3},
    "model": {"initial_std": 0.5},
    "env": {"rewards": {"track_velocity": 4.0, "track_yaw": 1.5}},
}
FASTSAC: dict[str, Any] = {
    "steps": 600_000,
    "num_envs": 128,
    "algo": {
        "name": "fastsac",
        "lr": 2e-3,
        "schedule": "linear",
        "gamma": 0.95,
        "n_step": 2,
        "tau": 0.125,
        "batch_size": 256,
        "updates_per_step": 8,
        "actor_every": 2,
        "atoms": 32,
        "value_range": 12.0,
        "normalize_reward": True,
        "initial_alpha": 0.004,
        "target_entropy": -0.3,
        "warmup_steps": 2560,
        "buffer_size": 100_000,
    },
    "model": {
        "hidden": (128, 128),
        "critic_hidden": (256, 128),
        "activation": "silu",
        "layer_norm": True,
        "actor_groups": ("actor",),
        "critic_groups": ("state", "privileged"),
        "initial_std": 0.5,
    },
}
SAC = merge(FASTSAC, {"algo": {"name": "sac", "atoms": 1}})
# TD3 has not been tuned here. It takes those of SAC's settings that it has too.
OF_TD3 = ("lr", "schedule", "gamma", "n_step", "tau", "batch_size", "updates_per_step", "warmup_steps", "buffer_size")
TD3 = SAC | {"algo": {key: SAC["algo"][key] for key in (*OF_TD3, "normalize_reward")} | {"name": "td3"}}
# A quadruped's raw actions go well past 1. Only SAC, whose actions are bounded, needs to be told so.
WIDE = {"steps": 400_000, "algo": {"action_bounds": (2.0,)}}
QUADRUPED = {"ppo": PPO, "fastsac": merge(FASTSAC, WIDE), "sac": merge(SAC, WIDE), "td3": merge(TD3, WIDE)}
HUMANOID = {
    "ppo": merge(PPO, {"steps": 6_000_000, "model": {"initial_std": 0.4}}),
    "fastsac": FASTSAC,
    "sac": SAC,
    "td3": TD3,
}

G1_TASK = {
    "action_scale": 0.5,
    "observe_errors": True,
    "commands": {"forward": (-0.6, 1.0), "sideways": (-0.4, 0.4), "yaw": (-0.8, 0.8)},
    "randomize": {"base_mass": (0.8, 1.4), "kp": (0.9, 1.1), "kd": (0.8, 1.2), "push_speed": 0.3},
    "rewards": {
        "track_velocity": 4.0,
        "track_yaw": 3.0,
        "gait": 2.0,
        "stride": 3.0,
        "alive": 1.0,
        "pose": -1.0,
        "height": -20.0,
        "action_rate": -0.02,
        "foot_tilt": -1.0,
        "swerve": -1.5,
    },
}
# The sizes of Seo et al. (2025), with as many robots and steps as UniLab's G1 task.
PUBLISHED_SIZES = {
    "steps": 10_240_000,
    "num_envs": 2048,
    "algo": {
        "batch_size": 8192,
        "updates_per_step": 8,
        "actor_every": 4,
        "lr": 3e-4,
        "gamma": 0.97,
        "atoms": 101,
        "warmup_steps": 20_480,
        "buffer_size": 1_048_576,
    },
    "model": {"hidden": (512, 256, 128), "critic_hidden": (768, 384, 192)},
}


def derived_recipe(base: str, description: str, settings: Mapping[str, Any]) -> Recipe:
    """Return the recipe named `base` with other default settings, for a package to register under a name of its own.

    Args:
        base: A recipe's name, such as `go2-walk`.
        description: The line that `hotlap list` shows.
        settings: Settings as `hotlap.train` takes them, which may hold terms' functions.
    """
    if not isinstance(recipe := load_recipe(base), Recipe):
        raise ConfigError(f"'{base}' has no simulator of its own to derive a recipe from.")
    changes = as_tree(settings)
    changes |= {"env": with_functions_named(changes.get("env", {}))}
    merged = as_tree(recipe.settings)
    if "stages" in merged and "stages" not in changes:  # These go to the stages as overrides would.
        earlier, (*others, last) = take_addressed(changes), merged["stages"]
        for name in earlier:
            require_earlier_stage(name, [stage["name"] for stage in others])
        learning = {key: changes.pop(key) for key in LEARNING_KEYS if key in changes and key != "env"}
        merged["stages"] = [*(merge(stage, earlier.get(stage["name"], {})) for stage in others), merge(last, learning)]
    return replace(recipe, description=description, settings=merge(merged, changes))


def _recipe(description: str, robot: Robot, settings: Mapping[str, Any], alternatives: Mapping[str, Any]) -> Recipe:
    return Recipe(
        description=description,
        make_env=partial(make_walk_env, robot),
        env_config=WalkConfig,
        settings=merge({}, settings),
        alternatives=merge({}, alternatives),
        closing_scores=ClosingScores(setting="physics", tolerances={"velocity_error": 0.05, "fall_rate": 0.05}),
        # The published robot follows one of the trained commands for each whole episode. See also
        # `WalkConfig.kept_in_evaluation`.
        evaluation={
            "physics": "reference",
            "backend": "mujoco",
            "episode_seconds": 10.0,
            "stagger": False,
            "commands": {"seconds": None, "standing": 0.0},
            "randomize": {"enabled": False},
            "terrain": dict(EVALUATION),
        },
    )


GO1_WALK = _recipe(
    "A Unitree Go1 learns to trot at commanded velocities (PPO; needs the robots extra)",
    GO1,
    merge(PPO, BRIEF),
    QUADRUPED,
)
GO2_WALK = _recipe(
    "A Unitree Go2 learns to trot at commanded velocities (PPO; needs the robots extra)",
    GO2,
    PPO,
    QUADRUPED,
)
G1_WALK = _recipe(
    "A Unitree G1 humanoid learns to walk, on two cores (FastSAC; needs the robots extra)",
    G1,
    merge(FASTSAC, {"env": G1_TASK}),
    HUMANOID,
)
G1_WALK_GPU = _recipe(
    "g1-walk at FastSAC's published sizes, for a GPU and many cores",
    G1,
    merge(FASTSAC, PUBLISHED_SIZES, {"env": G1_TASK}),
    HUMANOID | {"sac": merge(SAC, PUBLISHED_SIZES, {"algo": {"atoms": 1}})},
)
