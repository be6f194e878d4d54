"""Driving recipes."""

from collections.abc import Mapping
from typing import Any

from hotlap.config.overrides import as_tree, merge
from hotlap.config.recipes import Recipe
from hotlap.envs.protocol import Env
from hotlap.errors import require_extra
from hotlap.tasks.driving.city_config import CONDITIONS, CityConfig
from hotlap.tasks.driving.config import UNSEEN_TOWNS, DriveConfig


def make_drive_env(config: DriveConfig, worlds: int) -> Env:
    require_extra("driving", "numba", "lxml", "scipy", "shapely")
    from hotlap.tasks.driving.drive import DriveEnv

    return DriveEnv(config, worlds)


SMALL = {
    "steps": 10_000_000,
    "num_envs": 32,
    "algo": {
        "horizon": 32,
        "epochs": 1,
        "minibatches": 16,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "lr": 2e-3,
        "entropy_coef": 0.005,
        "optimizer": "muon",
        "granularity": "trajectory",
        "priority": 0.8,
        "vtrace": True,
        "normalize_advantage": True,
    },
    "model": {
        "hidden": (128, 128),
        "activation": "gelu",
        "shared": True,
        "normalize_obs": False,
        "sets": {
            "groups": ("ego", "partners", "road"),
            "hidden": (24,),
            "features": 32,
            "activation": "relu",
            "layer_norm": False,
        },
    },
}
CITY = {
    "steps": 50_000_000,
    "algo": {"gamma": 0.99, "lr": 1.5e-3, "entropy_coef": 0.008},
    "env": {"towns": 128},
    "model": {"sets": {"groups": ("partners", "road"), "hidden": (32,)}},
}
# The network of PufferDrive's port of GIGAFLOW, with PufferDrive's observation sizes, batches and settings.
PUBLISHED = {
    "steps": 2_500_000_000,
    "num_envs": 128,
    "algo": {
        "horizon": 128,
        "epochs": 3,
        "minibatches": 16,
        "gamma": 0.999,
        "lr": 5e-4,
        "schedule": "cosine",
        "optimizer": "adamw",
        "entropy_coef": 0.01,
        "max_grad_norm": 0.5,
        "normalize_advantage": True,
        "advantage_filter": 0.01,
    },
    "model": {
        "hidden": (512, 512, 512, 512),
        "activation": "gelu",
        "shared": True,
        "normalize_obs": False,
        "sets": {"groups": ("ego", "partners", "road")},
    },
    "env": {
        "towns": 256,
        "town_blocks": 3,
        "cars": (16, 64),
        "dynamics": "jerk",
        "actions": "discrete",
        "step_seconds": 0.3,
        "partners": 31,
        "segments": 232,
    },
}
# The trained task, in towns that training never sees. The ranges of lane widths and reward weights are each fixed at
# one value, unless the user chose them: see `DriveConfig.kept_in_evaluation`.
EVALUATION = {
    "town_seed": UNSEEN_TOWNS,
    "towns": 50,
    "lane_width": (3.5, 3.5),
    "rewards": {
        "collision": 2.0,
        "offroad": 2.0,
        "comfort": 0.025,
        "wrong_way": 0.2,
        "centring": 0.02,
        "reversing": 0.025,
    },
}
# As in PufferDrive's evaluation, no driver is erratic, and lights keep fixed times.
CITY_EVALUATION = merge(
    {"town_seed": UNSEEN_TOWNS, "towns": 50},
    {"traffic": {"blind": 0.0, "braking": 0.0}, "signals": {"green": 10.0, "yellow": 3.0, "all_red": 2.0}},
    as_tree({key: each.usual for key, each in CONDITIONS.items()}),
)


def _recipe(description: str, settings: Mapping[str, Any], city: bool = False) -> Recipe:
    return Recipe(
        description=description,
        make_env=make_drive_env,
        env_config=CityConfig if city else DriveConfig,
        settings=merge({}, settings),
        evaluation=merge({}, CITY_EVALUATION if city else EVALUATION),
        alternatives={name: {"env": {"actions": "discrete"}} for name in ("dqn", "pqn")},
    )


DRIVE = _recipe("Cars learn to reach goals in traffic by self-play, on two cores (PPO; needs the driving extra)", SMALL)
DRIVE_CITY = _recipe(
    "drive with routes, traffic lights, other road users and styles of driving", merge(SMALL, CITY), city=True
)
DRIVE_GPU = _recipe("drive with the GIGAFLOW policy at its published sizes, for a GPU and many cores", PUBLISHED)
