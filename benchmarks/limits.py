"""Where PPO's time goes on each shape, beside the rate that this machine's matmuls alone would allow."""

import argparse
import itertools
import statistics
import time
from functools import partial

import torch
from common import describe_machine, in_fresh_process, print_header, print_row
from free_env import SHAPES, FreeEnv, Shape
from shapes import hotlap_settings

from hotlap.config.configuring import configure
from hotlap.training.assembly import assemble


def operations(shape: Shape) -> int:
    """Of one step's matmuls: a forward pass to collect, and in each epoch one forward and two backward."""
    widths = (shape.observations, *shape.hidden)
    forward = 2 * sum(a * b for a, b in itertools.pairwise(widths)) + widths[-1] * (shape.actions + 1)
    return 2 * (forward + shape.epochs * (3 * forward - 2 * widths[0] * widths[1]))  # inputs need no gradient


def matmul_rate(dtype: torch.dtype) -> float:
    """Operations per second on large square matrices, with the run's threads."""
    square, rates = torch.randn(1024, 1024, dtype=dtype), []
    for _ in range(5):
        started = time.perf_counter()
        square @ square
        rates.append(2 * 1024**3 / (time.perf_counter() - started))
    return statistics.median(rates)


def measure(name: str, iterations: int, precision: str) -> list[str]:
    shape, rows, rates = SHAPES[name], [], []
    with assemble(*configure(partial(FreeEnv, shape), hotlap_settings(shape) | {"precision": precision})[:3]) as loop:
        update, update_starts = loop.algorithm.update, []

        def timed_update(progress: float):
            update_starts.append(time.perf_counter())
            return update(progress)

        loop.algorithm.update = timed_update
        for iteration in range(iterations):
            started = time.perf_counter()
            batch = loop.source.next()
            collected = time.perf_counter()
            loop.algorithm.run_iteration(batch, 0.0)
            estimated = update_starts[-1]
            rows.append((collected - started, estimated - collected, time.perf_counter() - estimated))
            if iteration % max(1, iterations // 5) == 0:
                rates.append(matmul_rate(torch.bfloat16 if loop.config.precision == "bf16" else torch.float32))
    parts = [statistics.median(column) for column in zip(*rows[1:], strict=True)]
    rate, limit = shape.envs * shape.horizon / sum(parts), statistics.median(rates) / operations(shape)
    return [
        f"{name}, {loop.config.threads} threads, {loop.config.precision}",
        *(f"{part / sum(parts):.0%}" for part in parts),
        f"{rate / 1000:.1f}k",
        f"{limit / 1000:.1f}k at {statistics.median(rates) / 1e9:.0f} GFLOP/s",
        f"{rate / limit:.0%}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--precision", choices=("auto", "fp32"), default="auto", help="fp32 stands for a CPU without bf16"
    )
    arguments = parser.parse_args()
    describe_machine()
    print_header("Shape", "Collecting", "Estimating", "Updating", "Steps/s", "Matmul limit", "Share of it")
    for name in arguments.shapes:
        print_row(*in_fresh_process(measure, name, {"small": 200, "medium": 12, "large": 6}[name], arguments.precision))
