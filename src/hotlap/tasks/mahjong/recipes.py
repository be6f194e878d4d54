"""Mahjong recipes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.config.overrides import merge
from hotlap.config.recipes import Recipe
from hotlap.envs.protocol import Env
from hotlap.errors import require_extra
from hotlap.tasks.mahjong.config import MahjongConfig


def make_mahjong_env(config: MahjongConfig, tables: int) -> Env:
    require_extra("mahjong", "riichienv")
    from hotlap.tasks.mahjong.tables import LogTables, MahjongTables

    return MahjongTables(config, tables) if config.logs is None else LogTables(config, tables)


def greedy_teacher(planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    from hotlap.tasks.mahjong.bots import greedy_probabilities

    return greedy_probabilities(planes, mask)


def careful_teacher(planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    from hotlap.tasks.mahjong.bots import careful_probabilities

    return careful_probabilities(planes, mask)


COMMON = {
    "workers": 2,  # The engine takes most of the time, and steps on one core.
    "num_envs": 32,
    "opponent": "greedy",
    "imitate": {
        "steps": 30_000,
        "opponent": "self",
        "algo": {"horizon": 64, "epochs": 1, "minibatches": 16, "lr": 3e-3},
    },
    "model": {
        "hidden": (),
        "activation": "relu",
        "shared": True,
        "normalize_obs": False,
        "resnet": {"groups": ("obs",), "blocks": 2, "channels": 32, "features": 64, "scores": True},
    },
    "env": {"progress": 0.5},
}
PPO = {
    "steps": 1_600_000,
    "algo": {
        "name": "ppo",
        "horizon": 256,
        "epochs": 1,
        "minibatches": 16,
        "gamma": 0.85,
        "gae_lambda": 0.7,
        "lr": 3e-3,
        "normalize_advantage": True,
        "anchor": 0.001,
    },
}
DQN = {
    "steps": 600_000,
    "algo": {
        "name": "dqn",
        "horizon": 64,
        "batch_size": 256,
        "updates_per_step": 0.25,
        "buffer_size": 200_000,
        "warmup_steps": 0,
        "gamma": 0.8,
        "n_step": 2,
        "lr": 5e-4,
        "temperature": 0.02,
        "epsilon_start": 1.0,
        "epsilon_end": 1.0,
        "anchor": 0.0003,
    },
}
LEAGUE = {
    "steps": 800_000,
    "num_envs": 128,  # Each opponent's network then decides at several tables at once.
    "opponent": "league",
    "league": {"every": 4},
    "imitate": {
        "steps": 150_000,
        "num_envs": 32,
        "algo": {"teacher": "careful", "epochs": 2},
        "env": {"mode": "single", "reward": "score"},
    },
    "algo": {"horizon": 192, "epochs": 2, "gamma": 0.95, "gae_lambda": 0.85, "lr": 5e-4, "anchor": 0.02},
    "env": {"mode": "half", "features": "efficiency", "reward": "expected_rank", "progress": 0.0},
}
# The network of RiichiEnv's own trainer.
LARGE = {
    "steps": 200_000_000,
    "workers": 0,  # One pass on the GPU then decides at all tables.
    "num_envs": 256,
    "imitate": {"steps": 2_000_000, "algo": {"lr": 5e-4}},
    "algo": {"lr": 1e-4, "gamma": 0.99, "gae_lambda": 0.9},
    "model": {"resnet": {"blocks": 16, "channels": 192, "features": 512}},
    "env": {"progress": 0.05},
}
# A policy is scored on the game that it trained on, but in new deals and without the shaping of its rewards.
EVALUATION = {"progress": 0.0, "logs": None}


def _recipe(description: str, *layers: Mapping[str, Any], envs_per_worker: int = 16) -> Recipe:
    settings = merge(COMMON, *layers)
    return Recipe(
        description=description,
        make_env=make_mahjong_env,
        env_config=MahjongConfig,
        settings=settings,
        evaluation=merge(EVALUATION),
        alternatives={"ppo": merge(PPO), "dqn": merge(DQN), "bc": merge(settings["imitate"])},
        teachers={"greedy": greedy_teacher, "careful": careful_teacher},
        envs_per_worker=envs_per_worker,
    )


MAHJONG = _recipe(
    "Riichi mahjong: imitate a greedy bot, then beat it, on two cores (PPO; needs the mahjong extra)", PPO
)
MAHJONG_DQN = _recipe("mahjong with DQN in place of PPO", DQN)
MAHJONG_LEAGUE = _recipe(
    "mahjong in half games, for rank, against its own past and the bots", PPO, LEAGUE, envs_per_worker=64
)
MAHJONG_GPU = _recipe("mahjong with a large residual network, for a GPU and many cores", PPO, LARGE)
