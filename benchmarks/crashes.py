"""Kill `hotlap train` with SIGKILL at random moments, and check that each run continues to the same weights.

A kill must leave nothing, a folder that `train` accepts, or a run that `resume` finishes. The result must match an
uninterrupted run bit for bit, and its log must have each iteration once. Some trials kill `resume` as well.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import print_header, print_row, read_metrics

import hotlap

COMMON = {"steps": 640, "num_envs": 4, "threads": 1, "compile": "off", "checkpoint_seconds": 0, "algo.horizon": 8}
KINDS = {
    "ppo": {"algo.epochs": 1},
    "dqn": {"algo.name": "dqn", "algo.warmup_steps": 64, "algo.batch_size": 16, "algo.buffer_size": 400},
    "imitation": {"algo.epochs": 1, "imitate.steps": 320, "imitate.algo.horizon": 8, "imitate.algo.epochs": 1},
}
KINDS["imitation"]["imitate.algo.teacher"] = "crashes:sign"
# When the random wait begins, and how long it can be. Starting takes seconds and making the folder a few hundredths,
# so moments that were spread evenly over a run would seldom meet the second.
MOMENTS = {"starting": 2.0, "making the folder": 0.04, "training": 0.5, "resuming": 0.1}
DEADLINE = 300


class Sign(gym.Env):
    """Pays for naming the sign of a random number. It saves its state, so that a resumed run repeats exactly."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.number, {}

    def step(self, action):
        return self.number, float(action == (self.number[0] > 0)), True, False, {}

    def state_dict(self):
        return {"rng": self.np_random.bit_generator.state, "number": self.number}

    def load_state_dict(self, state):
        self.np_random.bit_generator.state, self.number = state["rng"], state["number"]


def sign(obs):
    return (obs[:, 0] > 0).astype(np.int64)


def outcome(agent: "hotlap.Agent") -> tuple:
    weights = {name: values.tolist() for name, values in agent.state_dict().items()}
    return weights, [line["step"] for line in read_metrics(agent.folder)]


@cache
def uninterrupted(kind: str) -> tuple:
    with tempfile.TemporaryDirectory() as out:
        return outcome(hotlap.train("crashes:Sign", **COMMON, **KINDS[kind], out=out, quiet=True))


def kill(words: list, ready: Callable[[], bool], seconds: float) -> bool:
    """Kill the command `seconds` after `ready()`. Returns whether it was still running."""
    line, deadline = [sys.executable, "-m", "hotlap", *map(str, words)], time.monotonic() + DEADLINE
    with subprocess.Popen(line, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL) as process:
        try:
            while not ready() and process.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.001)
            time.sleep(seconds)
        finally:
            process.kill()
    assert process.returncode in (0, -9), words
    return process.returncode == -9


def trial(number: int) -> tuple[str, str]:
    rng, kind, moment = random.Random(number), list(KINDS)[number % 3], list(MOMENTS)[number % 4]
    settings, seconds = COMMON | KINDS[kind], rng.uniform(0, MOMENTS[moment])
    with tempfile.TemporaryDirectory() as scratch:
        watched, out = Path(scratch), Path(scratch, "run")
        if rng.random() < 0.5:  # an empty folder that the user made
            (watched := out).mkdir()
        ready = {"starting": lambda: True, "making the folder": lambda: any(watched.iterdir())}
        train = ["train", "crashes:Sign", *(f"{key}={value}" for key, value in settings.items()), f"out={out}"]
        while not kill(train, ready.get(moment, (out / "run.json").exists), seconds):
            seconds /= 2  # it finished first, which counts as no kill
            out.rename(out.with_name(f"finished-{seconds}"))
            out.mkdir()
            watched = out
        if moment == "resuming":
            before = out.stat().st_mtime_ns
            kill(["resume", out], lambda: out.stat().st_mtime_ns != before, rng.uniform(0, MOMENTS[moment]))

        if (out / "run.json").exists():
            left = "a run in its imitation stage" if kind == "imitation" and not any(out.glob("met*")) else "a run"
            agent = hotlap.resume(out, quiet=True)
        else:
            left = "an unfinished start, which train took over" if any(out.glob("*")) else "no run"
            agent = hotlap.train("crashes:Sign", **settings, out=out, quiet=True)
        assert outcome(agent) == uninterrupted(kind), f"Trial {number} ({kind}, {moment}) ended differently."
    return moment, left


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state  # these runs stay out of the user's record
        with ProcessPoolExecutor(arguments.jobs) as pool:
            counts = Counter(pool.map(trial, range(arguments.kills)))
    print_header("Killed while", "It left", "Trials that then ended as an uninterrupted run does")
    for (moment, left), count in sorted(counts.items()):
        print_row(moment, left, count)
