"""go1-walk with its defaults: scores on reference physics, time, memory, and the share of the physics' own rate."""

import argparse
import itertools
import resource
import statistics
import sys
import tempfile
import time

from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics

import hotlap
from hotlap.tasks.locomotion.simulator import Simulator

SAMPLE_EVERY = 25


def train(seed: int, out: str) -> dict:
    """Bare physics takes turns with training: every SAMPLE_EVERY steps, the same step is first run on its own."""
    step, calls, alone, pauses = Simulator.step, itertools.count(1), [], []

    def sampling_step(simulator, targets):
        if next(calls) % SAMPLE_EVERY == 0:
            paused, state = time.perf_counter(), simulator.state.copy()
            for _ in range(3):  # the first two warm the caches, and outlast PyTorch's spinning threads
                started = time.perf_counter()
                step(simulator, targets)
                seconds = time.perf_counter() - started
                simulator.state[:] = state
            alone.append(seconds / len(targets))
            pauses.append(time.perf_counter() - paused)
        step(simulator, targets)

    Simulator.step = sampling_step
    last = read_metrics(hotlap.train("go1-walk", seed=seed, out=out, quiet=True).folder)[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return last | {"seconds": last["seconds"] - sum(pauses), "physics": 1 / statistics.mean(alone), "peak": peak}


def errors(run: str, **env) -> str:
    results = hotlap.evaluate(run, episodes=100, env={"physics": "reference", **env})
    return f"{results['velocity_error']:.3f}, {results['yaw_error']:.3f}, {results['fall_rate']:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    print_header(
        "Seed", "Errors and falls", "Randomised, pushed", "Training", "Compiling", "Steps/s", "Physics alone", "Memory"
    )
    for seed in range(1, arguments.seeds + 1):
        with tempfile.TemporaryDirectory() as out:
            run = in_fresh_process(train, seed, out)
            rate, physics = run["step"] / run["seconds"], run["physics"]
            print_row(
                seed,
                errors(out),
                errors(out, randomize={"enabled": True}),
                f"{run['seconds']:.0f} s",
                f"{run['compile_seconds']:.0f} s",
                f"{rate / 1000:.1f}k",
                f"{physics / 1000:.1f}k ({rate / physics:.0%})",
                f"{run['peak'] / 1e9:.2f} GB",
            )
