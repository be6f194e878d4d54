"""What random network distillation solves, with plain PPO as the control.

The corridor pays only at the far end of 30 cells, in episodes of 40 steps, and which action leads forward is drawn for
each cell. Plain PPO already solves MountainCar-v0, which shows what the bonus costs where it isn't needed. An episode
is solved if it ends before its time limit.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
from common import describe_machine, print_header, print_row

import hotlap

FRESH_SEEDS = 1_000_000  # Evaluation's episodes have the seeds from here on.


class Corridor(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(31), gym.spaces.Discrete(2)
    forward = np.random.default_rng(0).integers(2, size=30)

    def reset(self, *, seed=None, options=None):
        self.cell = self.steps = 0
        return 0, {}

    def step(self, action):
        self.cell, self.steps = max(0, self.cell + (1 if action == self.forward[self.cell] else -1)), self.steps + 1
        return self.cell, float(self.cell == 30), self.cell == 30, self.steps == 40, {}


# Each has its target, its time limit, its steps and the weight of the bonus.
CASES = {
    "corridor": (Corridor, 40, 60_000, 0.1),
    "mountain-car": ("gym:MountainCar-v0", 200, 300_000, 10.0),
}


def score(case: str, weight: float, seeds: list[int], episodes: int) -> None:
    target, limit, steps, _ = CASES[case]
    started = time.process_time()
    agents = [
        hotlap.train(target, algo={"rnd": {"weight": weight}}, steps=steps, seed=seed, threads=1, quiet=True)
        for seed in seeds
    ]
    seconds, fresh = (time.process_time() - started) / len(seeds), range(FRESH_SEEDS, FRESH_SEEDS + episodes)
    results = [hotlap.evaluate(agent, target, seeds=fresh, rows=True) for agent in agents]
    solved = "; ".join(f"{sum(row['length'] < limit for row in each['rows']) / episodes:.0%}" for each in results)
    returns = "; ".join(f"{each['return_mean']:.4g}" for each in results)
    print_row(case, weight, f"{steps:,}", solved, returns, f"{seconds:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--weights", nargs="+", type=float, help="by default, 0 and the case's own")
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23])
    parser.add_argument("--episodes", type=int, default=100, help="in each evaluation")
    arguments = parser.parse_args()
    describe_machine()
    print_header("Task", "algo.rnd.weight", "Steps", "Solved, by seed", "Return, by seed", "CPU seconds for each")
    for case in arguments.cases:
        for weight in arguments.weights or (0, CASES[case][-1]):
            score(case, weight, arguments.seeds, arguments.episodes)
