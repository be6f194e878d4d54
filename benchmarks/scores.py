"""Train the classic recipes over seeds, and compare them with the scores of RL Baselines3 Zoo.

For each recipe this prints a row of a table, and writes a page with return against steps and against seconds. Runs that
the folder already has are continued, and not made again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from common import describe_machine, print_header, print_row, read_metrics
from zoo import ZOO


def hotlap(*arguments) -> str:
    command = [sys.executable, "-m", "hotlap", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def score(recipe: str, seeds: range, out: Path) -> None:
    folder, goal = out / f"{recipe}-seeds-{seeds[0]}-to-{seeds[-1]}", ZOO[recipe].goal
    if folder.exists():
        hotlap("resume", folder)
    else:
        hotlap("train", recipe, f"seeds={seeds[0]}..{seeds[-1]}", "device=cpu", f"out={folder}")
    results = json.loads(hotlap("eval", folder, "--json"))
    hotlap("report", folder, "--output", out / f"{recipe}.html")
    scores = [each["return_mean"] for each in results["seeds"].values()]
    interval = "-" if len(scores) == 1 else f"{results['return_low']:,.1f} to {results['return_high']:,.1f}"
    reached, listed = f"{sum(each >= goal for each in scores)} of {len(scores)}", (f"{each:,.1f}" for each in scores)
    steps = read_metrics(folder / f"seed-{seeds[0]}")[-1]["step"]
    print_row(
        recipe, f"{goal:,.0f}", reached, f"{results['return_mean']:,.1f}", interval, "; ".join(listed), f"{steps:,}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"by default all of: {', '.join(ZOO)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=31, help="no recipe was tuned on 31 to 33")
    parser.add_argument("--peer", action="store_true", help="run Stable-Baselines3 too, with the zoo's settings")
    parser.add_argument("--race", action="store_true", help="stop each run at its first evaluation that meets the goal")
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - set(ZOO):
        parser.error(f"No zoo score for {', '.join(unknown)}. Choose from: {', '.join(ZOO)}.")
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    describe_machine()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    if arguments.peer or arguments.race:
        from timed_scores import NAMES, compare

        print_header("Recipe", "Library", "Goal", "Reached it", "Mean score", "Steps", "Scores", "Seconds")
        for name in arguments.recipes or ZOO:
            compare(name, seeds, list(NAMES)[: 1 + arguments.peer], arguments.race, arguments.out)
    else:
        print_header("Recipe", "Goal", "Reached it", "Mean score", "Its 95% interval", "Scores", "Steps")
        for name in arguments.recipes or ZOO:
            score(name, seeds, arguments.out)
    print(f"\nThe pages are in {arguments.out}.")
