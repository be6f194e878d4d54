"""The drive recipe: its scores beside two baselines, and the time to a score of 0.7 for each way to feed PPO."""

import argparse
import itertools
import resource
import sys
import tempfile
import time

import numpy as np
import torch
from common import describe_machine, in_fresh_process, print_header, print_row

import hotlap
from hotlap.evaluation.counting import EpisodeCounter
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import METRICS, DriveEnv
from hotlap.tasks.driving.recipes import EVALUATION

TRIPS, WORLDS, GOAL = 5000, 50, 0.7
TRANSITIONS = {"granularity": "transition", "priority": 0, "vtrace": False}
FEEDS = {
    "unfiltered": TRANSITIONS,
    "filtered": TRANSITIONS | {"advantage_filter": 0.02},
    "prioritised": {},  # the recipe's own
}
BASELINES = {
    "random": lambda cars: (2 * torch.rand(cars, 2) - 1) * torch.tensor([4.0, 1.0]),
    "full throttle": lambda cars: torch.tensor([4.0, 0.0]).expand(cars, 2),
}


def cells(results) -> str:
    return ", ".join(f"{results[name]:.3f}" for name in METRICS[:3])


def baseline(driver, maps: str | None) -> dict[str, float]:
    """On the trips that `hotlap eval` would count."""
    env = DriveEnv(DriveConfig(**EVALUATION, maps=maps), WORLDS)
    step, counter, totals = (
        env.reset(0),
        EpisodeCounter(env.spec, np.full(WORLDS, TRIPS // WORLDS)),
        dict.fromkeys(METRICS, 0.0),
    )
    torch.manual_seed(0)
    while not counter.complete:
        valid, step = step.valid.numpy().copy(), env.step(driver(env.spec.slots))
        ended = counter.advance(valid, (step.terminated | step.truncated).numpy())[1]
        totals = {name: total + step.metrics[name][ended].sum().item() / TRIPS for name, total in totals.items()}
    return totals


def train(seed: int, out: str) -> float:
    hotlap.train("drive", seed=seed, out=out, quiet=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def scores(seeds: range, maps: list[str]) -> None:
    print_header("Driver", "Generated towns", *maps, "Whole process", "Memory")
    for name, driver in BASELINES.items():
        print_row(name, *(cells(baseline(driver, each)) for each in (None, *maps)), "", "")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            peak, seconds = in_fresh_process(train, seed, out), time.perf_counter() - started
            results = (hotlap.evaluate(out, episodes=TRIPS, env={"maps": each}) for each in (None, *maps))
            print_row(f"seed {seed}", *map(cells, results), f"{seconds:.0f} s", f"{peak / 1e9:.2f} GB")


def time_to_goal(feed: str, seed: int) -> str:
    """Training's own score, with its exploration noise, as the mean of the last five rollouts."""
    seen = []

    def short_of_goal(metrics) -> bool:
        seen.append(metrics)
        return np.mean([each.get("score", 0) for each in seen[-5:]]) < GOAL

    with tempfile.TemporaryDirectory() as out:
        hotlap.train("drive", algo=FEEDS[feed], seed=seed, out=out, quiet=True, callback=short_of_goal)
    return f"{seen[-1]['seconds']:.0f} s, {seen[-1]['step'] / 1e6:.1f}M steps"


def feeds(seeds: range) -> None:
    print_header("Seed", *FEEDS)
    for seed in seeds:
        print_row(seed, *itertools.starmap(in_fresh_process, ((time_to_goal, feed, seed) for feed in FEEDS)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maps", nargs="*", default=[], help="real maps to evaluate on as well")
    parser.add_argument("--parts", nargs="+", choices=("scores", "feeds"), default=("scores", "feeds"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    if "scores" in arguments.parts:
        scores(range(1, arguments.seeds + 1), arguments.maps)
    if "feeds" in arguments.parts:
        feeds(range(1, arguments.seeds + 1))
