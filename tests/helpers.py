import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from hotlap import ModelConfig, PPOConfig
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.ppo import PPO
from hotlap.algos.registry import ALGORITHMS, CONFIGS
from hotlap.collect.collector import Collector
from hotlap.envs.adapters.adapt import adapt
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy

# Where other processes find the environments and classes that tests define.
TEST_PATH = os.pathsep.join(sorted({str(path.parent) for path in Path(__file__).parent.rglob("test_*.py")}))

# One iteration is 32 steps.
TINY = {
    "num_envs": 4,
    "algo": {"horizon": 8, "epochs": 2, "minibatches": 2, "schedule": "constant"},
    "model": {"hidden": [16]},
    "quiet": True,
}
TINY_ARGUMENTS = [
    "num_envs=4",
    "algo.horizon=8",
    "algo.epochs=2",
    "algo.minibatches=2",
    "algo.schedule=constant",
    "model.hidden=16",
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def engine(make_env, copies=4, accel=None, model=None, **algo):
    """A collector and a PPO that share a policy, without a run around them."""
    env, accel = adapt(make_env, copies), accel or Accelerator()
    config = PPOConfig(**{"horizon": 8, "epochs": 2, "minibatches": 2, "schedule": "constant", **algo})
    policy = build_policy(env.spec, ModelConfig(**{"hidden": (16,), **(model or {})}), Networks(), 0).to(accel.device)
    ppo = PPO(policy, config.resolved_for(policy, 1000), accel, seed=0)
    return Collector(env, policy, config.horizon, accel, 0, ppo.config.needs.segment_length), ppo


def off_policy(make_env, name, copies=4, accel=None, model=None, **algo):
    """The same for an algorithm with replay."""
    env, accel = adapt(make_env, copies), accel or Accelerator()
    config = CONFIGS[name](**{"horizon": 8, "batch_size": 16, "warmup_steps": 0, "buffer_size": 1000, **algo})
    policy = build_policy(env.spec, ModelConfig(**{"hidden": (16,), **(model or {})}), config.networks, seed=0)
    collector = Collector(env, policy.to(accel.device), config.horizon, accel, 0)
    return collector, ALGORITHMS[name](policy, config.resolved_for(policy, 1000), accel, seed=0)


def as_on_an_accelerator():
    """Within this context, tensors deny being on the CPU, so code takes the branches that it has for a GPU."""
    return mock.patch.object(torch.Tensor, "is_cpu", False)


def tiny(name, **algo):
    """TINY's like for any algorithm."""
    if name == "ppo":
        return TINY | {"algo": TINY["algo"] | algo}
    if name == "pqn":
        return TINY | {"algo": TINY["algo"] | {"name": name} | algo}
    usual = {
        "name": name,
        "schedule": "constant",
        "horizon": 8,
        "batch_size": 16,
        "warmup_steps": 32,
        "buffer_size": 200,
    }
    return TINY | {"algo": usual | ({"epsilon_steps": 100} if name == "dqn" else {}) | algo}


def needed_by(name):
    """The settings without which an algorithm can't run on `Aim`: for IQL, a file of random play."""
    if name != "iql":
        return {}
    obs, actions, rewards = np.split(np.random.default_rng(0).uniform(size=(200, 5)), [2, 4], 1)
    np.savez("random.npz", observations=obs, actions=actions, rewards=rewards, terminals=np.arange(200) % 5 == 4)
    return {"data": "random.npz"}


def iterate(collector, ppo, progress=0.0):
    return {
        name: torch.as_tensor(value).item() for name, value in ppo.run_iteration(collector.next(), progress).items()
    }


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def read_metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def start(*arguments, **environment):
    """The real command, in its own process."""
    return subprocess.Popen(
        [sys.executable, "-m", "hotlap", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": TEST_PATH, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_for_iterations(process, run, count):
    deadline, log = time.monotonic() + 300, Path(run) / "metrics.jsonl"
    while not log.exists() or log.read_bytes().count(b"\n") < count:
        assert process.poll() is None and time.monotonic() < deadline, finish(process).stderr
        time.sleep(0.005)
