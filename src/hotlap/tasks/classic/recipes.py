"""Recipes for Gymnasium's classic tasks.

Each takes no more steps than the RL Baselines3 Zoo's run of the same task. benchmarks/scores.py compares them.
"""

from typing import Any

from hotlap.config.recipes import GymRecipe

SIMULATORS = {"LunarLander-v3": ("Box2D", "pygame"), "Hopper-v5": ("mujoco",), "HalfCheetah-v5": ("mujoco",)}


def _recipe(task: str, **settings: Any) -> GymRecipe:
    needs = SIMULATORS.get(task, ())
    remarks = settings["algo"]["name"].upper() + "; needs the classic extra" * bool(needs)
    return GymRecipe(description=f"Gymnasium's {task} ({remarks})", id=task, settings=settings, needs=needs)


def _ppo(**settings: Any) -> dict[str, Any]:
    return {"name": "ppo", "normalize_advantage": True, **settings}


def _dqn(**settings: Any) -> dict[str, Any]:
    return {"name": "dqn", "batch_size": 128, "updates_per_step": 2, "target_every": 100, **settings}


CARTPOLE_PPO = _recipe(
    "CartPole-v1",
    steps=80_000,
    num_envs=16,
    algo=_ppo(horizon=64, epochs=8, minibatches=4, lr=2e-3, entropy_coef=0.003, normalize_advantage=False),
)
ACROBOT_PPO = _recipe(
    "Acrobot-v1",
    steps=800_000,
    num_envs=16,
    algo=_ppo(horizon=128, epochs=6, minibatches=4, lr=2e-3, gae_lambda=0.94),
)
PENDULUM_PPO = _recipe(
    "Pendulum-v1",
    steps=99_200,
    num_envs=8,
    algo=_ppo(horizon=200, epochs=10, minibatches=8, lr=1e-3, gamma=0.95, gae_lambda=0.8, entropy_coef=0.01),
    model={"activation": "relu", "initial_std": 1.0},  # With less noise, some seeds settle for spinning.
)
LUNARLANDER_PPO = _recipe(
    "LunarLander-v3",
    steps=800_000,  # With half as many, some seeds haven't yet learned to land.
    num_envs=16,
    algo=_ppo(horizon=128, epochs=8, minibatches=8, lr=1e-3, gamma=0.997, gae_lambda=0.97, entropy_coef=0.01),
)
HOPPER_PPO = _recipe(
    "Hopper-v5",
    steps=999_424,
    num_envs=8,
    # With a higher gamma or less noise, some seeds settle for standing still or for one dive.
    algo=_ppo(horizon=256, epochs=10, minibatches=32, lr=3e-4, gamma=0.99),
    model={"initial_std": 1.0},
)
HALFCHEETAH_PPO = _recipe(
    "HalfCheetah-v5",
    steps=999_424,
    num_envs=8,
    algo=_ppo(horizon=128, epochs=10, minibatches=8, lr=4e-4, gamma=0.98, gae_lambda=0.92),
    model={"hidden": (128, 128), "activation": "elu", "initial_std": 0.3},
)

CARTPOLE_DQN = _recipe(
    "CartPole-v1",
    steps=49_920,
    num_envs=8,
    algo=_dqn(lr=2e-3, n_step=10),
    model={"hidden": (64, 64)},
)
ACROBOT_DQN = _recipe(
    "Acrobot-v1",
    steps=99_840,
    num_envs=8,
    algo=_dqn(lr=3e-3, updates_per_step=4, n_step=3, target_every=50) | {"buffer_size": 50_000, "epsilon_end": 0.1},
    model={"hidden": (128, 128), "normalize_obs": False},
)
LUNARLANDER_DQN = _recipe(
    "LunarLander-v3",
    steps=99_840,
    num_envs=8,
    algo=_dqn(lr=1e-3, updates_per_step=8, n_step=5),
    model={"hidden": (128, 128)},
)

PENDULUM_SAC = _recipe(
    "Pendulum-v1",
    steps=10_000,
    num_envs=4,
    algo={"name": "sac", "lr": 3e-3, "gamma": 0.98, "tau": 0.02, "batch_size": 128, "updates_per_step": 4}
    | {"warmup_steps": 400, "initial_alpha": 0.2},
    model={"hidden": (64, 64)},
)
HALFCHEETAH_SAC = _recipe(
    "HalfCheetah-v5",
    steps=450_000,
    num_envs=4,
    algo={"name": "sac", "gamma": 0.98, "tau": 0.02, "actor_every": 2, "warmup_steps": 10_000, "initial_alpha": 0.2},
)
