"""What default settings learn on tasks that need a camera, memory, or several agents."""

import argparse
import importlib
import tempfile
from functools import partial

import gymnasium as gym
import numpy as np
from common import describe_machine, in_fresh_process, print_header, print_row

import hotlap

EPISODES = 500


class Catch(gym.Env):
    """A ball falls through ten rows towards a paddle, and is seen only as pixels. A catch pays 1, a miss -1."""

    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, zoom: int):
        self.zoom = zoom
        self.observation_space = gym.spaces.Box(0, 255, (10 * zoom, 10 * zoom, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(10), self.np_random.integers(10)
        return self.picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), 9)
        over = self.row == 9
        return self.picture(), over * (1.0 if self.paddle == self.column else -1.0), over, False, {}

    def picture(self):
        cells = np.zeros((10, 10, 3), np.uint8)
        cells[self.row, self.column, 0] = cells[9, self.paddle, 1] = 255
        return cells.repeat(self.zoom, 0).repeat(self.zoom, 1)


class Recall(gym.Env):
    """Shows one of four signs once, and asks for it 8 to 15 steps later. The right answer pays 1."""

    observation_space, action_space = gym.spaces.Discrete(6), gym.spaces.Discrete(4)
    BLANK, QUESTION = 4, 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.wait = self.np_random.integers(4), self.np_random.integers(8, 16)
        return self.sign, {}

    def step(self, action):
        self.wait -= 1
        over = self.wait < 0
        return self.BLANK if self.wait else self.QUESTION, float(over and action == self.sign), over, False, {}


def particles(name: str):
    return importlib.import_module(f"mpe2.{name}").parallel_env()


TASKS = {
    "catch": (partial(Catch, 4), {}),
    "recall-lstm": (Recall, {"model": {"memory": "lstm"}}),
    "recall-gru": (Recall, {"model": {"memory": "gru"}}),
    "recall-none": (Recall, {}),
    "reference": (partial(particles, "simple_reference_v3"), {}),
    "spread": (partial(particles, "simple_spread_v4"), {}),
}


def score(task: str, seed: int) -> str:
    make_env, settings = TASKS[task]
    with tempfile.TemporaryDirectory() as out:
        agent = hotlap.train(make_env, seed=seed, out=out, quiet=True, **settings)
        results = hotlap.evaluate(agent, make_env, episodes=EPISODES)
    return f"{results['return_mean']:.2f} ± {results['return_sem']:.2f}"


def random_play(task: str) -> str:
    env, rng, returns = TASKS[task][0](), np.random.default_rng(0), np.zeros(EPISODES)
    for episode in range(EPISODES):
        env.reset(seed=episode)
        over = False
        while not over:
            if isinstance(env, gym.Env):
                _, reward, over, _, _ = env.step(env.action_space.start + rng.integers(env.action_space.n))
            else:
                rewards = env.step({name: rng.integers(env.action_space(name).n) for name in env.agents})[1]
                reward, over = np.mean(list(rewards.values())), not env.agents
            returns[episode] += reward
    return f"{returns.mean():.2f} ± {returns.std(ddof=1) / EPISODES**0.5:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    seeds = range(1, arguments.seeds + 1)
    describe_machine()
    print_header("Task", "Random play", *(f"Seed {seed}" for seed in seeds))
    for task in arguments.tasks:
        print_row(task, random_play(task), *(in_fresh_process(score, task, seed) for seed in seeds))
