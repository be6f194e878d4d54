"""Stable-Baselines3 and rsl_rl on the free simulator. Each function returns steps per second after warm-up."""

import contextlib
import io
import itertools
import statistics
import time

import torch
from free_env import EPISODE_STEPS, MINIBATCHES, FreeEnv, Shape


def median_rate(shape: Shape, times: list[float]) -> float:
    """From the clock at the end of each iteration. The first two are warm-up."""
    return shape.envs * shape.horizon / statistics.median(b - a for a, b in itertools.pairwise(times[1:]))


def stable_baselines3(shape: Shape, iterations: int, compile: bool = False) -> float:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv

    class Batched(VecEnv):
        def __init__(self):
            self.env = FreeEnv(shape)
            super().__init__(shape.envs, self.env.single_observation_space, self.env.single_action_space)
            self.no_infos = [{} for _ in range(shape.envs)]

        def reset(self):
            return self.env.reset()[0]

        def step_async(self, actions):
            self.actions = actions

        def step_wait(self):
            obs, reward, _, truncated, _ = self.env.step(self.actions)
            if not truncated[0]:
                return obs, reward, truncated, self.no_infos
            return obs, reward, truncated, [{"terminal_observation": row, "TimeLimit.truncated": True} for row in obs]

        def get_attr(self, name, indices=None):
            return [None] * shape.envs

        close = set_attr = env_method = env_is_wrapped = None

    rows, hidden = shape.envs * shape.horizon, list(shape.hidden)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = PPO(
        "MlpPolicy",
        Batched(),
        n_steps=shape.horizon,
        batch_size=rows // MINIBATCHES,
        n_epochs=shape.epochs,
        device="cpu",
        policy_kwargs={
            "net_arch": {"pi": hidden, "vf": hidden},
            "activation_fn": torch.nn.ELU,
            "optimizer_kwargs": {"fused": True},
        },
    )
    if compile:
        model.policy.mlp_extractor.compile()
    times = []
    for _ in range(iterations):
        model.learn(rows, reset_num_timesteps=False, log_interval=None)
        times.append(time.perf_counter())
    return median_rate(shape, times)


def free_tensor_env(shape: Shape, device: str):
    """The free simulator as an rsl_rl environment, which can live on a GPU."""
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Batched(VecEnv):
        def __init__(self):
            self.num_envs, self.num_actions, self.max_episode_length = shape.envs, shape.actions, EPISODE_STEPS
            self.device, self.cfg, self.t = device, {}, 0
            frames = torch.from_numpy(FreeEnv(shape).frames).to(device)
            self.frames = [TensorDict({"policy": frame}, batch_size=[shape.envs]) for frame in frames]
            self.first_numbers = frames[..., 0].unbind()
            self.done = [torch.full((shape.envs,), each, device=device) for each in (False, True)]

        def get_observations(self):
            return self.frames[self.t % len(self.frames)]

        def step(self, actions):
            self.t += 1
            reward = self.first_numbers[self.t % len(self.frames)] - actions[:, 0].abs()
            done = self.done[self.t % EPISODE_STEPS == 0]
            return self.get_observations(), reward, done, {"time_outs": done}

    return Batched()


def as_vec_env(env, device: str, compile_mode: str):
    """One of hotlap's simulators as an rsl_rl environment. A robot's terms are compiled as they are for hotlap."""
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    from hotlap.accel.compiler import Compiler

    spec = env.spec
    scale, offset, low, high = (
        torch.tensor(getattr(spec.action, name), device=device) for name in ("scale", "offset", "low", "high")
    )

    class Batched(VecEnv):
        def __init__(self):
            self.num_envs, self.num_actions, self.max_episode_length = spec.slots, len(scale), EPISODE_STEPS
            self.device, self.cfg = device, {}
            seen = [name for name, group in spec.observations.items() if not group.privileged]
            self.groups = {"actor": seen, "critic": list(spec.observations)}
            env.compile_steps(Compiler(compile_mode))
            self.latest = env.reset(0)

        def get_observations(self):
            return TensorDict(self.latest.obs, batch_size=[spec.slots])

        def step(self, actions):
            self.latest = step = env.step((offset + scale * actions).clamp(low, high))
            return self.get_observations(), step.reward, step.terminated | step.truncated, {"time_outs": step.truncated}

    return Batched()


def rsl_rl(
    shape: Shape, iterations: int, compile: bool = False, bf16: bool = False, device: str = "cpu", env=None
) -> float:
    from rsl_rl.runners import OnPolicyRunner

    env = env or free_tensor_env(shape, device)
    network = {"class_name": "MLPModel", "hidden_dims": list(shape.hidden), "activation": "elu"}
    config = {
        "num_steps_per_env": shape.horizon,
        "save_interval": 10**9,
        "check_for_nan": False,
        "torch_compile_mode": "default" if compile else None,
        "obs_groups": getattr(env, "groups", {"actor": ["policy"], "critic": ["policy"]}),
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": shape.epochs,
            "num_mini_batches": MINIBATCHES,
            "schedule": "fixed",
            "use_mixed_precision": bf16,
        },
    }
    times = []
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(env, config, device=device)  # it has no log
        runner.iteration_callbacks.append(lambda *_: times.append(time.perf_counter()))
        runner.learn(iterations)
    return median_rate(shape, times)
