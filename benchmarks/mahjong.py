"""The mahjong recipes against three greedy bots, each beside the clone that it started from."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil
from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics, require_loopback_only

import hotlap
from hotlap.config.overrides import parse_overrides

HANDS = 4000


def gigabytes() -> tuple[float, float]:
    """Resident: in the learner, and in all the run's processes."""
    learner = psutil.Process()
    sizes = [each.memory_info().rss / 1e9 for each in (learner, *learner.children(recursive=True))]
    return sizes[0], sum(sizes)


def train(recipe: str, seed: int, out: Path, settings: dict) -> str:
    sizes = []
    hotlap.train(recipe, **settings, seed=seed, out=out, quiet=True, callback=lambda _: sizes.append(gigabytes()))
    shown = (sizes[len(sizes) // 10], sizes[len(sizes) // 2], sizes[-1])
    return "; ".join(f"{learner:.3f} of {whole:.2f} GB" for learner, whole in shown)


def scores(run: Path) -> list[str]:
    found = hotlap.evaluate(run, episodes=HANDS)
    errors = {"win_rate": "win_rate_sem", "deal_in_rate": "deal_in_rate_sem", "rank_mean": "rank_sem"}
    return [f"{found[name]:.3f} ± {found[error]:.3f}" for name, error in errors.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=("mahjong", "mahjong-dqn"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as cluster=local")
    arguments = parser.parse_args()
    if (settings := parse_overrides(arguments.settings)).get("cluster"):
        require_loopback_only()
    describe_machine()
    print_header(
        "Player", "Seed", "Wins", "Deals in", "Rank", "Time", "Learner's memory: early, midway, last", "Decisions"
    )
    for recipe in arguments.recipes:
        for seed in range(1, arguments.seeds + 1):
            with tempfile.TemporaryDirectory() as scratch:
                run, started = Path(arguments.keep or scratch, f"{recipe}-{seed}"), time.perf_counter()
                memory, seconds = in_fresh_process(train, recipe, seed, run, settings), time.perf_counter() - started
                last = read_metrics(run)[-1]
                decisions = f"{last['decisions'] / 1e6:.1f}M, {last['deadlocks']} deadlocks"
                print_row(f"`{recipe}`", seed, *scores(run), f"{seconds:.0f} s", memory, decisions)
                print_row("Its clone", "", *scores(run / "imitation"), "", "", "")
