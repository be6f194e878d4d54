"""Steps per second with one collector process against inline, where simulating and learning take equal time."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics, spread

import hotlap

ENVS = 16
SETUPS = {
    "ppo": {"steps": 30 * 1024, "algo": {"epochs": 10}, "model": {"hidden": [256, 256]}},
    "sac": {"steps": 150 * 64, "algo": {"name": "sac", "warmup_steps": 64}},
}


class Busy(gym.Env):
    """Each step computes for `seconds` of this thread's processor time."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (32,)), gym.spaces.Box(-1, 1, (8,))

    def __init__(self, seconds: float):
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(32, np.float32), {}

    def step(self, action):
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass
        return self.np_random.random(32, np.float32), float(action[0]), False, self.np_random.random() < 0.01, {}


def rate(name: str, seconds: float, **settings) -> float:
    with tempfile.TemporaryDirectory() as out:
        make_env = partial(Busy, seconds)
        hotlap.train(
            make_env, **SETUPS[name], num_envs=ENVS, device="cpu", compile="auto", out=out, quiet=True, **settings
        )
        _, _, first, *_, last = read_metrics(Path(out))
    return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def compare(name: str, rounds: int) -> None:
    rows = []
    for _ in range(rounds):
        seconds = 1 / in_fresh_process(rate, name, 0, threads=1)  # all that hotlap does for a step, on one core
        one, both = (in_fresh_process(rate, name, seconds, threads=threads) for threads in (1, 2))
        apart = in_fresh_process(rate, name, seconds, threads=1, workers=1)
        rows.append((one, both, apart, apart / one, apart / both))
    columns = list(zip(*rows, strict=True))
    ratios = map(spread, columns[3:])
    print_row(name, *(f"{statistics.median(column):,.0f}" for column in columns[:3]), *ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    print_header("Algorithm", "Inline, one thread", "Inline, two", "workers=1", "Over one thread", "Over two")
    for name in SETUPS:
        compare(name, arguments.rounds)
