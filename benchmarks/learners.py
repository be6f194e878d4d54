"""Two learners against one: speed on the large shape, and whether they learn the same."""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics, spread
from free_env import SHAPES
from shapes import hotlap_rate
from walking import errors

import hotlap


def large(rounds: int) -> None:
    """Two separate runs of half the size, side by side, show what the machine's second core is worth."""
    whole = SHAPES["large"]
    half, rows = replace(whole, envs=whole.envs // 2), []

    def rate(shape, iterations=6, **settings):
        return in_fresh_process(hotlap_rate, shape, iterations, threads=1, **settings)

    for _ in range(rounds):
        one, two = rate(whole), rate(half, learners=2)
        with ThreadPoolExecutor(2) as pool:
            apart = sum(pool.map(rate, [half, half]))
        rows.append((one, two, apart))
    print_header("One learner", "Two", "Two separate runs", "Two over one", "Separate over one")
    rates = (f"{statistics.median(column) / 1000:.1f}k" for column in zip(*rows, strict=True))
    print_row(*rates, *(spread([row[column] / row[0] for row in rows]) for column in (1, 2)))


def go1(seeds: int) -> None:
    print_header("go1-walk learners=2, seed", "Scores", "Seconds")
    for seed in range(1, seeds + 1):
        with tempfile.TemporaryDirectory() as out:
            hotlap.train("go1-walk", learners=2, seed=seed, out=out, quiet=True)
            print_row(seed, errors(out), f"{read_metrics(out)[-1]['seconds']:.0f}")


def pendulum(seeds: int) -> None:
    print_header("FastSAC on Pendulum, learners=2 workers=1, seed", "Return")
    for seed in range(1, seeds + 1):
        with tempfile.TemporaryDirectory() as out:
            settings = {"algo": "fastsac", "learners": 2, "workers": 1, "steps": 30_000, "compile": "off"}
            agent = hotlap.train("gym:Pendulum-v1", **settings, seed=seed, out=out, quiet=True)
            print_row(seed, f"{hotlap.evaluate(agent, episodes=100)['return_mean']:.0f}")


def g1(seeds: int) -> None:
    """The first tenth of the run."""
    marks = range(10_000, 60_001, 10_000)
    print_header("g1-walk with workers=1", "Seed", *(f"Return at {step:,}" for step in marks))
    for seed in range(1, seeds + 1):
        for learners in (1, 2):
            with tempfile.TemporaryDirectory() as out:
                settings = {"learners": learners, "workers": 1, "threads": 1, "seed": seed, "quiet": True}
                hotlap.train("g1-walk", **settings, out=out, callback=lambda metrics: metrics["step"] < marks[-1])
                lines = read_metrics(out)
            returns = (next(line["return_mean"] for line in lines if line["step"] >= step) for step in marks)
            print_row(f"learners={learners}", seed, *(f"{each:.2f}" for each in returns))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, go1, pendulum, g1)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3, help="rounds, or seeds")
    arguments = parser.parse_args()
    describe_machine()
    for name in arguments.parts:
        parts[name](arguments.repeats)
        print()
