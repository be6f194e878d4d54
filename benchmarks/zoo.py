"""Stable-Baselines3 with the settings of RL Baselines3 Zoo (Raffin, 2020), and the scores that the zoo publishes.

The zoo ran older versions of some environments: LunarLander-v2, Hopper-v3 and HalfCheetah-v3.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tuned:
    score: float
    steps: int
    options: dict  # of the algorithm's class; a pair (start, 0) falls in a line
    envs: int = 1
    normalize: bool = False
    network: dict = field(default_factory=dict)

    @property
    def goal(self) -> float:
        return self.score - 0.1 * abs(self.score)


def _ppo(n_steps, batch_size, n_epochs, gamma, gae_lambda, **rest):
    return {
        "n_steps": n_steps,
        "batch_size": batch_size,
        "n_epochs": n_epochs,
        "gamma": gamma,
        "gae_lambda": gae_lambda,
    } | rest


def _dqn(learning_rate, batch_size, every, updates, target_every, exploring, epsilon, **rest):
    options = {"learning_rate": learning_rate, "batch_size": batch_size, "train_freq": every, "gradient_steps": updates}
    options |= {"exploration_fraction": exploring, "exploration_final_eps": epsilon}
    return options | {"target_update_interval": target_every} | rest


# make_vec_env's default is rgb_array, with which LunarLander simulates ever more exhaust particles.
UNDRAWN = {"render_mode": None}
WIDE = {"net_arch": [256, 256]}
MUJOCO = WIDE | {"log_std_init": -2, "ortho_init": False, "activation_fn": "ReLU"}
SLOWER_DQN = _dqn(6.3e-4, 128, 4, -1, 250, 0.12, 0.1, buffer_size=50_000, learning_starts=0)

ZOO = {
    "cartpole-ppo": Tuned(500, 100_000, _ppo(32, 256, 20, 0.98, 0.8, learning_rate=(1e-3, 0), clip_range=(0.2, 0)), 8),
    "acrobot-ppo": Tuned(-73.5, 1_000_000, _ppo(256, 64, 4, 0.99, 0.94), 16, normalize=True),
    "pendulum-ppo": Tuned(
        -172, 100_000, _ppo(1024, 64, 10, 0.9, 0.95, learning_rate=1e-3, use_sde=True, sde_sample_freq=4), 4
    ),
    "lunarlander-ppo": Tuned(242, 1_000_000, _ppo(1024, 64, 4, 0.999, 0.98, ent_coef=0.01), 16),
    "hopper-ppo": Tuned(
        2410,
        1_000_000,
        _ppo(
            512, 32, 5, 0.999, 0.99, learning_rate=9.80828e-5, ent_coef=0.00229519, max_grad_norm=0.7, vf_coef=0.835671
        ),
        normalize=True,
        network=MUJOCO,
    ),
    "halfcheetah-ppo": Tuned(
        5819,
        1_000_000,
        _ppo(512, 64, 20, 0.98, 0.92, learning_rate=2.0633e-5, ent_coef=0.000401762, max_grad_norm=0.8, vf_coef=0.58096)
        | {"clip_range": 0.1},
        normalize=True,
        network=MUJOCO,
    ),
    "cartpole-dqn": Tuned(
        500, 50_000, _dqn(2.3e-3, 64, 256, 128, 10, 0.16, 0.04, buffer_size=100_000, learning_starts=1000), network=WIDE
    ),
    "acrobot-dqn": Tuned(-76.6, 100_000, SLOWER_DQN, network=WIDE),
    "lunarlander-dqn": Tuned(154, 100_000, SLOWER_DQN, network=WIDE),
    "pendulum-sac": Tuned(-157, 20_000, {"learning_rate": 1e-3}),
    "halfcheetah-sac": Tuned(9535, 1_000_000, {"learning_starts": 10_000}),
}


def make_model(recipe: str, task: str, seed: int):
    """With fused Adam and no validation of distributions, which change only its speed."""
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.utils import LinearSchedule
    from stable_baselines3.common.vec_env import VecNormalize

    tuned = ZOO[recipe]
    torch.distributions.Distribution.set_default_validate_args(False)
    options = {
        key: LinearSchedule(*each, 1) if isinstance(each, tuple) else each for key, each in tuned.options.items()
    }
    network = {key: getattr(torch.nn, each) if key == "activation_fn" else each for key, each in tuned.network.items()}
    env = make_vec_env(task, tuned.envs, seed=seed, env_kwargs=UNDRAWN)
    if tuned.normalize:
        env = VecNormalize(env, gamma=options["gamma"])
    algorithm = getattr(stable_baselines3, recipe.rpartition("-")[2].upper())
    # Giving PPO any optimiser settings drops its own epsilon.
    network["optimizer_kwargs"] = {"fused": True} | ({"eps": 1e-5} if algorithm is stable_baselines3.PPO else {})
    return algorithm("MlpPolicy", env, **options, policy_kwargs=network, seed=seed, device="cpu")


def mean_return(model, task: str, seed: int, episodes: int) -> float:
    """Of the deterministic policy. Episode i starts from `seed` + i, as in hotlap's evaluation."""
    import copy

    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    env = make_vec_env(task, min(episodes, 50), seed=seed, env_kwargs=UNDRAWN)
    if (training := model.get_vec_normalize_env()) is not None:
        env = VecNormalize(env, training=False, norm_reward=False)
        env.obs_rms = copy.deepcopy(training.obs_rms)
    return float(evaluate_policy(model, env, episodes)[0])
