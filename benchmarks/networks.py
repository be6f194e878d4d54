"""PPO's steps per second with a camera against Stable-Baselines3, and with memory against sb3-contrib.

Each peer first tries its settings, and the fastest then takes turns with hotlap.
"""

import argparse
import itertools
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics

import hotlap
from hotlap.accel.hardware import keep_freed_memory


@dataclass(frozen=True)
class Setup:
    observations: gym.spaces.Box
    envs: int
    horizon: int
    minibatches: int
    epochs: int
    iterations: int
    model: dict
    episode_steps: int


PIXELS = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
NUMBERS = gym.spaces.Box(-10, 10, (8,), np.float32)
SETUPS = {
    # The zoo's Atari settings, and sb3-contrib's default network.
    "camera": Setup(PIXELS, 8, 128, 4, 4, 4, {"hidden": []}, 1000),
    "lstm-256": Setup(NUMBERS, 8, 128, 4, 4, 4, {"memory": "lstm", "memory_size": 256}, 200),
    "lstm-64": Setup(NUMBERS, 16, 64, 4, 5, 4, {"memory": "lstm", "memory_size": 64}, 200),
}


class Replay(gym.Env):
    """Costs next to nothing. Episodes end at uneven times, after `episode_steps` on average."""

    action_space = gym.spaces.Discrete(6)

    def __init__(self, setup: Setup):
        self.observation_space, self.mean_length = setup.observations, setup.episode_steps
        self.observation_space.seed(0)
        self.frames = [self.observation_space.sample() for _ in range(7)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(self.mean_length // 2, self.mean_length * 3 // 2)
        return self.frames[0], {}

    def step(self, action):
        self.left -= 1
        return self.frames[self.left % 7], float(action == self.left % 7), self.left == 0, False, {}


def median_rate(setup: Setup, times: list[float]) -> float:
    return setup.envs * setup.horizon / statistics.median(b - a for a, b in itertools.pairwise(times[1:]))


def hotlap_rate(setup: Setup, compile: str, precision: str) -> float:
    algo = {"horizon": setup.horizon, "epochs": setup.epochs, "minibatches": setup.minibatches, "lr": 2.5e-4}
    with tempfile.TemporaryDirectory() as out:
        hotlap.train(
            partial(Replay, setup),
            steps=setup.iterations * setup.envs * setup.horizon,
            num_envs=setup.envs,
            algo=algo | {"entropy_coef": 0.01, "normalize_advantage": True},
            model=setup.model,
            device="cpu",
            precision=precision,
            compile=compile,
            out=out,
            quiet=True,
        )
        lines = read_metrics(Path(out))
    assert lines[-1]["updates"] == setup.iterations * setup.epochs * setup.minibatches
    return median_rate(setup, [line["seconds"] for line in lines])


def peer_rate(setup: Setup, threads: int, fused: bool = True, patch: str | None = None) -> float:
    """`patch` changes the peer's network by hand, and so goes beyond its settings."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    if patch:
        keep_freed_memory()
    rows, network = setup.envs * setup.horizon, {"optimizer_kwargs": {"fused": fused}}
    algorithm, policy = PPO, "CnnPolicy"
    if "memory" in setup.model:
        algorithm, policy = RecurrentPPO, "MlpLstmPolicy"
        network["lstm_hidden_size"] = setup.model["memory_size"]
    model = algorithm(
        policy,
        DummyVecEnv([partial(Replay, setup)] * setup.envs),
        learning_rate=2.5e-4,
        n_steps=setup.horizon,
        batch_size=rows // setup.minibatches,
        n_epochs=setup.epochs,
        ent_coef=0.01,
        device="cpu",
        policy_kwargs=network,
        seed=0,
    )
    if patch == "compile":
        model.policy.features_extractor.compile()
    elif patch == "channels_last":
        model.policy.to(memory_format=torch.channels_last)
    times = []
    for _ in range(setup.iterations):
        model.learn(rows, reset_num_timesteps=False, log_interval=None)
        times.append(time.perf_counter())
    return median_rate(setup, times)


def fastest(name: str, candidates: list[dict]) -> dict:
    rates = [in_fresh_process(peer_rate, SETUPS[name], **settings) for settings in candidates]
    print(
        f"  {name}: {[(settings, round(rate)) for settings, rate in zip(candidates, rates, strict=True)]}",
        file=sys.stderr,
    )
    return candidates[np.argmax(rates)]


def compare(name: str, rounds: int, precision: str) -> None:
    setup, most = SETUPS[name], torch.get_num_threads()
    best = fastest(name, [{"threads": threads} for threads in sorted({most} if name == "camera" else {1, most})])
    patches = [{"patch": "malloc"}]
    if name == "camera":
        patches += [{"patch": "compile"}, {"patch": "channels_last", "fused": False}]  # fused Adam refuses that layout
    patched = fastest(name, [best | patch for patch in patches])
    in_fresh_process(hotlap_rate, setup, "default", precision)  # fills the cache
    rows = []
    for _ in range(rounds):
        compiled, eager = (in_fresh_process(hotlap_rate, setup, mode, precision) for mode in ("default", "off"))
        peer, by_hand = (in_fresh_process(peer_rate, setup, **settings) for settings in (best, patched))
        rows.append((compiled, eager, peer, by_hand, compiled / eager, compiled / peer, compiled / by_hand))
        print(f"  {name} round: {[round(value, 2) for value in rows[-1]]}", file=sys.stderr)
    columns = list(zip(*rows, strict=True))
    rates = (f"{statistics.median(column):,.0f}" for column in columns[:4])
    ratios = (f"{statistics.median(column):.2f} ({min(column):.2f} to {max(column):.2f})" for column in columns[4:])
    print_row(name, *rates, *ratios)


def peak_bytes(horizon: int, compile: str) -> int:
    algo = {"horizon": horizon, "epochs": 1}
    with tempfile.TemporaryDirectory() as out:
        make_env = partial(Replay, SETUPS["camera"])
        hotlap.train(make_env, steps=2 * 16 * horizon, algo=algo, device="cpu", compile=compile, out=out, quiet=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def rollout_memory() -> None:
    """How much the whole process's peak grows with the rollout, when minibatches grow with it."""
    short, long = 128, 1024
    raw = (long - short) * 16 * np.prod(PIXELS.shape)
    growth = in_fresh_process(peak_bytes, long, "off") - in_fresh_process(peak_bytes, short, "off")
    print(f"\nPeak memory grows by {growth / 1e6:.0f} MB for {raw / 1e6:.0f} MB more of pixels: {growth / raw:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=("auto", "fp32"), default="auto")
    arguments = parser.parse_args()
    describe_machine()
    print_header("Setup", "Compiled", "Eager", "Peer", "Peer, patched", "Over eager", "Over peer", "Over patched peer")
    for name in arguments.setups:
        compare(name, arguments.rounds, arguments.precision)
    if "camera" in arguments.setups:
        rollout_memory()
