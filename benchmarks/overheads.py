"""How time and memory grow with environments and with steps."""

import argparse
import resource
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial

from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics, spread
from free_env import SHAPES, FreeEnv
from shapes import hotlap_settings

import hotlap


def cost(envs: int, iterations: int) -> tuple[float, float]:
    """Microseconds per step, and the process's peak in MB."""
    shape = replace(SHAPES["small"], envs=envs)
    with tempfile.TemporaryDirectory() as out:
        settings = hotlap_settings(shape) | {"threads": 1}
        hotlap.train(partial(FreeEnv, shape), **settings, steps=iterations * envs * shape.horizon, out=out, quiet=True)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return 1e6 / statistics.median(line["steps_per_second"] for line in read_metrics(out)), peak / 1e6


def growth(rounds: int) -> None:
    runs = {"64 environments, 50 iterations": (64, 50), "640 environments": (640, 15), "500 iterations": (64, 500)}
    for envs in (64, 640):
        in_fresh_process(cost, envs, 1)  # fills the cache
    rows = [[in_fresh_process(cost, *sizes) for sizes in runs.values()] for _ in range(rounds)]
    print_header("The small shape, on one thread", "µs per step", "Over the first", "Peak memory", "Over the first")
    for index, name in enumerate(runs):
        micros, peak = (statistics.median(row[index][part] for row in rows) for part in (0, 1))
        ratios = [spread([row[index][part] / row[0][part] for row in rows]) for part in (0, 1)]
        print_row(name, f"{micros:.1f}", ratios[0], f"{peak:.0f} MB", ratios[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    growth(arguments.rounds)
