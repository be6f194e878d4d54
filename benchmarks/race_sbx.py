"""One process of SBX in races.py, given the race and the seed."""

import math
import sys

import jax
import sbx
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import TimeLimit
from race_rules import HIDDEN, PPO, SAC, finish
from stable_baselines3.common.vec_env import DummyVecEnv


def pendulums(count: int) -> DummyVecEnv:
    """Leave out the monitor and Gymnasium's checks, which training doesn't need."""
    return DummyVecEnv([lambda: TimeLimit(PendulumEnv(), 200)] * count)


race, seed = sys.argv[1], int(sys.argv[2])
networks = {"net_arch": list(HIDDEN), "activation_fn": jax.nn.relu}
if race == "sac":
    model = sbx.SAC(
        "MlpPolicy",
        pendulums(1),
        buffer_size=SAC.steps,
        learning_starts=SAC.warmup_steps,
        batch_size=SAC.batch_size,
        train_freq=SAC.burst,
        gradient_steps=SAC.burst,
        learning_rate=SAC.lr,
        gamma=SAC.gamma,
        tau=SAC.tau,
        ent_coef=f"auto_{SAC.initial_alpha}",
        policy_kwargs=networks,
        seed=seed,
    ).learn(SAC.steps, log_interval=None)
else:
    model = sbx.PPO(
        "MlpPolicy",
        pendulums(PPO.envs),
        n_steps=PPO.horizon,
        n_epochs=PPO.epochs,
        batch_size=PPO.batch_size,
        learning_rate=lambda remaining: PPO.lr * remaining,
        gamma=PPO.gamma,
        gae_lambda=PPO.gae_lambda,
        clip_range=PPO.clip,
        ent_coef=PPO.entropy_coef,
        policy_kwargs=networks | {"log_std_init": math.log(2 * PPO.initial_std)},  # Its actions are torques.
        seed=seed,
    ).learn(PPO.steps, log_interval=None)
finish(lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps, int(model.policy.actor_state.step))
