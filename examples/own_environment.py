"""Train on your own Gymnasium environment, with nested observations and a mixed action.

Usage: python examples/own_environment.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import hotlap

DEPOTS = np.float32([[-0.7, -0.7], [0.7, -0.7], [0.0, 0.7]])


class Courier(gym.Env):
    """Drive to the depot that the parcel names, and drop it there."""

    observation_space = spaces.Dict(position=spaces.Box(-1, 1, (2,)), depot=spaces.Discrete(len(DEPOTS)))
    action_space = spaces.Dict(velocity=spaces.Box(-1, 1, (2,)), drop=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.depot = self.np_random.integers(len(DEPOTS))
        return {"position": self.position, "depot": self.depot}, {}

    def step(self, action):
        self.position = np.clip(self.position + 0.1 * action["velocity"], -1, 1)
        distance = float(np.linalg.norm(self.position - DEPOTS[self.depot]))
        delivered = bool(action["drop"]) and distance < 0.2
        reward = 1.0 if delivered else -0.1 * distance - 0.01 * action["drop"]
        return {"position": self.position, "depot": self.depot}, reward, delivered, False, {}


def make_env():
    return gym.wrappers.TimeLimit(Courier(), 50)


if __name__ == "__main__":
    agent = hotlap.train(make_env, steps=int(sys.argv[1]) if sys.argv[1:] else 200_000)
    print(agent.act({"position": [[0.0, 0.0]], "depot": [2]}))
    print(hotlap.evaluate(agent, make_env))
