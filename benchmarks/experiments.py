"""What several seeds gain by training at once, and what a sweep gains over the default settings."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from common import describe_machine, print_header, print_row, run_timed, spread

SEEDS = range(1, 7)
UNSEEN_SEEDS = "seeds=1..5"  # A sweep uses none of these, for its trials or for choosing among them.


def hotlap(*arguments) -> tuple[float, str]:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return run_timed([sys.executable, "-m", "hotlap", *arguments], variables)


def seeds(recipes: list[str], rounds: int) -> None:
    print_header("Recipe", "Six commands in a row", "`jobs=2`", "Share of the time")
    for recipe in recipes:
        with tempfile.TemporaryDirectory() as folder:
            hotlap("train", recipe, "threads=1", f"out={folder}/fills-the-cache")
            apart, together = [], []
            for number in range(rounds):
                commands = (("threads=1", f"seed={seed}", f"out={folder}/{number}-{seed}") for seed in SEEDS)
                apart.append(sum(hotlap("train", recipe, *each)[0] for each in commands))
                listed = f"seeds={','.join(map(str, SEEDS))}"
                together.append(hotlap("train", recipe, listed, "jobs=2", f"out={folder}/{number}")[0])
        shares = [at_once / in_a_row for at_once, in_a_row in zip(together, apart, strict=True)]
        print_row(recipe, spread(apart, 1), spread(together, 1), spread(shares))


def sweep(call: list[str], own: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds, printed = hotlap("sweep", *call, *own, f"out={folder}/sweep")
        print("\n".join(line for line in printed.splitlines() if "elapsed" not in line), file=sys.stderr)
        print(f"The sweep took {seconds:.0f} s.\n")
        print_header("Settings", "Mean return", "Its 95% interval", "Each seed's")
        for name, target in (("The defaults", call), ("best.yaml", [Path(folder, "sweep/best.yaml")])):
            hotlap("train", *target, UNSEEN_SEEDS, f"out={folder}/{name}")
            results = json.loads(hotlap("eval", f"{folder}/{name}", "--json")[1])
            each = "; ".join(f"{run['return_mean']:.0f}" for run in results["seeds"].values())
            interval = f"{results['return_low']:.0f} to {results['return_high']:.0f}"
            print_row(name, f"{results['return_mean']:.0f}", interval, each)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["seeds", "sweep"])
    parser.add_argument("--recipes", nargs="+", default=["cartpole-ppo", "pendulum-sac"], help="for seeds")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--call", nargs="+", default=["gym:Pendulum-v1", "steps=1e5"], help="what to sweep")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    arguments = parser.parse_args()
    describe_machine()
    if arguments.what == "seeds":
        seeds(arguments.recipes, arguments.rounds)
    else:
        sweep(arguments.call, [f"seed={arguments.seed}"])
