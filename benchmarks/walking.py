"""Walking recipes with their defaults: scores on reference physics, time and memory."""

import argparse
import itertools
import resource
import statistics
import sys
import tempfile
import time

from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics

import hotlap
from hotlap.tasks.locomotion.simulation.simulator import Simulator

SAMPLE_EVERY = 25
RUNS = {
    "go1": ("go1-walk", {}),
    "go2": ("go2-walk", {}),
    "go1-hardware": (
        "go1-walk",
        {"env": {"noise": 1, "latency": (0, 0.02), "observe_velocity": False}},
    ),
    "g1": ("g1-walk", {}),
}


def train(name: str, seed: int, out: str) -> dict:
    """For Go1, bare physics takes turns with training: every SAMPLE_EVERY steps, that step first runs on its own."""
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

    if name == "go1":
        Simulator.step = sampling_step
    recipe, settings = RUNS[name]
    last = read_metrics(hotlap.train(recipe, **settings, seed=seed, out=out, quiet=True).folder)[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return last | {"paused": sum(pauses), "physics": alone and 1 / statistics.mean(alone), "peak": peak}


def errors(run: str, **env) -> str:
    results = hotlap.evaluate(run, episodes=100, env={"physics": "reference", **env})
    return f"{results['velocity_error']:.3f}, {results['yaw_error']:.3f}, {results['fall_rate']:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    print_header("Run", "Seed", "Scores", "Randomised, pushed", "Whole process", "Compiling", "Steps/s", "Memory")
    for name, seed in itertools.product(arguments.runs, range(1, arguments.seeds + 1)):
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            run = in_fresh_process(train, name, seed, out)
            whole, rate = time.perf_counter() - started - run["paused"], run["step"] / (run["seconds"] - run["paused"])
            print_row(
                name,
                seed,
                errors(out),
                errors(out, randomize={"enabled": True}),
                f"{whole:.0f} s",
                f"{run['compile_seconds']:.0f} s",
                f"{rate / 1000:.1f}k" + (f" ({rate / run['physics']:.0%} of physics alone)" if run["physics"] else ""),
                f"{run['peak'] / 1e9:.2f} GB",
            )
