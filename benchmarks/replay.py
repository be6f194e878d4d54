"""Rows per second that a full replay buffer samples, at 100k rows and at 1M."""

import statistics
import time

import torch
from common import describe_machine, print_header, print_row

from hotlap import ContinuousAction, Group, Spec
from hotlap.data.batch import Batch
from hotlap.data.replay import Replay

SLOTS, STEPS, ROUNDS = 1000, 50, 9
SHAPES = {"Pendulum": (3, 1, 256), "G1": (110, 29, 512)}  # observations, actions, batch


def filled(rows: int, width: int, actions: int) -> Replay:
    action = ContinuousAction.between([-1] * actions, [1] * actions)
    spec = Spec(slots=SLOTS, observations={"obs": Group(shape=(width,))}, action=action)
    replay, never = Replay(spec, ["obs"], torch.zeros(1, actions), rows, 0.99, 3), torch.zeros(STEPS, SLOTS).bool()
    batch = Batch(
        obs={"obs": torch.randn(STEPS + 1, SLOTS, width)},
        action=torch.randn(STEPS, SLOTS, actions),
        reward=torch.randn(STEPS, SLOTS),
        terminated=never,
        truncated=never,
        valid=~never,
        valid_after=~never[0],
        continues=True,
        extras={},
        final_rows=torch.zeros(0).long(),
        final_obs={},
        steps=STEPS * SLOTS,
        metrics={},
    )
    for _ in range(rows // batch.steps + 1):
        replay.add(batch)
    return replay


def rate(replay: Replay, size: int, generator: torch.Generator) -> float:
    started = time.perf_counter()
    for _ in range(1000):
        replay.sample(size, generator)
    return 1000 * size / (time.perf_counter() - started)


if __name__ == "__main__":
    describe_machine()
    print_header("Rows like those of", "Batch", "100k rows", "1M rows", "Ratio")
    for name, (width, actions, size) in SHAPES.items():
        buffers, generator = [filled(rows, width, actions) for rows in (10**5, 10**6)], torch.Generator().manual_seed(0)
        rounds = [[rate(replay, size, generator) for replay in buffers] for _ in range(ROUNDS)]
        ratios = [large / small for small, large in rounds]
        rates = (f"{statistics.median(column) / 1e6:.2f}M" for column in zip(*rounds, strict=True))
        print_row(name, size, *rates, f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
