"""What PPO's default settings score on Gymnasium's easier tasks, over 100 evaluation episodes."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor

from common import describe_machine, in_fresh_process, print_header, print_row

import hotlap

TASKS = {
    "Acrobot-v1": 300_000,
    "Pendulum-v1": 500_000,
    "InvertedPendulum-v5": 300_000,
    "InvertedDoublePendulum-v5": 500_000,
}


def score(task: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        agent = hotlap.train(f"gym:{task}", steps=TASKS[task], seed=seed, out=out, quiet=True)
        return hotlap.evaluate(agent, episodes=100)["return_mean"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    seeds = range(1, arguments.seeds + 1)
    describe_machine()
    print_header("Task", "Steps", *(f"Seed {seed}" for seed in seeds))
    with ThreadPoolExecutor(2) as pool:  # nothing is timed, so two run at once
        scores = {
            task: [pool.submit(in_fresh_process, score, task, seed) for seed in seeds] for task in arguments.tasks
        }
        for task, results in scores.items():
            print_row(task, f"{TASKS[task]:,}", *(f"{result.result():.0f}" for result in results))
