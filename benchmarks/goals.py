"""What hindsight experience replay solves: 15-bit flipping, with plain DQN as the control, and a maze.

The maze is Gymnasium-Robotics' PointMaze_UMaze-v3 as it is registered: a sparse reward, and episodes of 300 steps that
go on after the goal is reached. It needs `pip install gymnasium-robotics`. An episode is solved if its last step is a
success, which is how Stable-Baselines3 counts. The table also has the looser count of those that ever reach the goal.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import describe_machine, print_header, print_row

import hotlap

MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"
FRESH_SEEDS = 1_000_000  # Evaluation's episodes have the seeds from here on.


class BitFlipping(gym.Env):
    """Flip one bit in each step, until all match a random goal. Each step that falls short costs 1."""

    def __init__(self, bits=15):
        goal = gym.spaces.MultiBinary(bits)
        self.observation_space = gym.spaces.Dict({"observation": goal, "achieved_goal": goal, "desired_goal": goal})
        self.action_space, self.bits = gym.spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, reward == 0, self.steps == self.bits, {"is_success": reward == 0}

    def observe(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class ScoredMaze(gym.Wrapper):
    """Gives the maze's `success` the name that evaluation reads at the end of an episode."""

    def __init__(self):
        super().__init__(gym.make(MAZE))

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"is_success": info["success"]}


# Each has what it trains on, what it is scored on, and its settings.
CASES = {
    "bits": (BitFlipping, BitFlipping, {"algo": {"name": "dqn", "her": True}, "steps": 50_000}),
    "bits-without-her": (BitFlipping, BitFlipping, {"algo": {"name": "dqn"}, "steps": 50_000}),
    "maze": (f"gym:{MAZE}", ScoredMaze, {"algo": {"name": "sac", "her": True}, "steps": 75_000}),
}


def score(case: str, seeds: list[int], episodes: int) -> None:
    target, scored, settings = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        started, out = time.perf_counter(), Path(folder, "runs")
        hotlap.train(target, seeds=seeds, jobs=1, threads=1, out=out, **settings)
        seconds, fresh = (time.perf_counter() - started) / len(seeds), range(FRESH_SEEDS, FRESH_SEEDS + episodes)
        results = [hotlap.evaluate(hotlap.load(out / f"seed-{n}"), scored, seeds=fresh, rows=True) for n in seeds]
    solved = [each["success_rate"] for each in results]
    # The maze pays only at the goal. Bit flipping ends there, so its two counts are the same.
    ever = (
        [statistics.mean(row["return"] > 0 for row in each["rows"]) for each in results] if case == "maze" else solved
    )
    shares = ("; ".join(f"{share:.1%}" for share in each) for each in (solved, ever))
    print_row(case, f"{settings['steps']:,}", *shares, f"{seconds:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23])
    parser.add_argument("--episodes", type=int, default=200, help="in each evaluation")
    arguments = parser.parse_args()
    describe_machine()
    print_header("Task", "Steps", "Solved, by seed", "Ever at the goal, by seed", "Seconds for a seed")
    for each in arguments.cases:
        score(each, arguments.seeds, arguments.episodes)
