"""The mahjong recipes against three greedy bots, each beside the clone that it started from."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil
from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics

import hotlap

HANDS = 4000


def gigabytes() -> float:
    """Resident, in the learner and its collectors together."""
    learner = psutil.Process()
    return sum(each.memory_info().rss for each in (learner, *learner.children())) / 1e9


def train(recipe: str, seed: int, out: Path) -> str:
    sizes = []
    hotlap.train(recipe, seed=seed, out=out, quiet=True, callback=lambda _: sizes.append(gigabytes()))
    return f"{sizes[len(sizes) // 10]:.2f}, {sizes[-1]:.2f} GB"


def scores(run: Path) -> list[str]:
    found = hotlap.evaluate(run, episodes=HANDS)
    errors = {"win_rate": "win_rate_sem", "deal_in_rate": "deal_in_rate_sem", "rank_mean": "rank_sem"}
    return [f"{found[name]:.3f} ± {found[error]:.3f}" for name, error in errors.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=("mahjong", "mahjong-dqn"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    arguments = parser.parse_args()
    describe_machine()
    print_header("Player", "Seed", "Wins", "Deals in", "Rank", "Time", "Memory after a tenth, and all", "Decisions")
    for recipe in arguments.recipes:
        for seed in range(1, arguments.seeds + 1):
            with tempfile.TemporaryDirectory() as scratch:
                run, started = Path(arguments.keep or scratch, f"{recipe}-{seed}"), time.perf_counter()
                memory, seconds = in_fresh_process(train, recipe, seed, run), time.perf_counter() - started
                last = read_metrics(run)[-1]
                decisions = f"{last['decisions'] / 1e6:.1f}M, {last['deadlocks']} deadlocks"
                print_row(f"`{recipe}`", seed, *scores(run), f"{seconds:.0f} s", memory, decisions)
                print_row("Its clone", "", *scores(run / "imitation"), "", "", "")
