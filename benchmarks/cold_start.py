"""What an empty compile cache adds to a run with default settings, as a multiple of the time of `import torch`.

A run is timed from launching Python until it has logged its first iteration with updates, and so has built every step.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from common import describe_machine, environment_with_cache, print_header, print_row, run_timed, spread

RUNS = {
    "ppo-discrete": ("gym:CartPole-v1", {}),
    "ppo-continuous": ("gym:Pendulum-v1", {}),
    "sac": ("gym:Pendulum-v1", {"algo": "sac"}),
    "dqn": ("gym:CartPole-v1", {"algo": "dqn"}),
    "go1-walk": ("go1-walk", {}),
}
# A callback sees an iteration's metrics just before they are written. The process ends there, without tidying up.
FIRST_UPDATES = """
import json, os, sys, hotlap

def stop_after_updates(metrics):
    if metrics["updates"]:
        print(metrics["compile_seconds"], flush=True)
        os._exit(0)

target, settings = json.loads(sys.argv[1])
hotlap.train(target, **settings, device="cpu", out=sys.argv[2], quiet=True, callback=stop_after_updates)
"""
IMPORT_TORCH = "import os, torch; os._exit(0)"


def start(name: str, cache: Path) -> tuple[float, float]:
    """Return the seconds until the first updates, and how many of them the run itself says it spent compiling."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-c", FIRST_UPDATES, json.dumps(RUNS[name]), out]
        seconds, printed = run_timed(command, environment_with_cache(cache))
    return seconds, float(printed.splitlines()[-1])


def one_round(name: str) -> tuple[float, float, float, float]:
    """Return the seconds of a cold start, of its compiling, of a warm start, and of `import torch`."""
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder)
        (cold, compiling), (warm, _) = start(name, cache), start(name, cache)
        return cold, compiling, warm, run_timed([sys.executable, "-c", IMPORT_TORCH], environment_with_cache(cache))[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    describe_machine()
    print_header("Run", "Cold, seconds", "Of that, compiling", "Warm", "`import torch`", "Added, over `import torch`")
    for name in arguments.runs:
        with tempfile.TemporaryDirectory() as unused:
            start(name, Path(unused))  # This writes Python's bytecode, and brings the files into the system's cache.
        rows = [one_round(name) for _ in range(arguments.rounds)]
        added = [(cold - warm) / torch for cold, _, warm, torch in rows]
        print_row(name, *(spread(list(column), digits=1) for column in zip(*rows, strict=True)), spread(added))
