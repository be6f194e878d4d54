"""Learn from pixels alone. An image-shaped space gets a CNN without any setting.

Usage: python examples/camera_only.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import hotlap

HEIGHT, WIDTH = 10, 5


class Catch(gym.Env):
    """Move the green paddle under the falling red ball, for a reward of 1, or miss it for -1."""

    observation_space = spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(WIDTH), WIDTH // 2
        return self.picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), WIDTH - 1)
        landed = self.row == HEIGHT - 1
        reward = 0.0 if not landed else 1.0 if self.paddle == self.column else -1.0
        return self.picture(), reward, landed, False, {}

    def picture(self):
        pixels = np.zeros(self.observation_space.shape, np.uint8)
        pixels[self.row, self.column, 0] = pixels[-1, self.paddle, 1] = 255
        return pixels


if __name__ == "__main__":
    agent = hotlap.train(Catch, steps=int(sys.argv[1]) if sys.argv[1:] else 30_000)
    print(hotlap.evaluate(agent, Catch))
