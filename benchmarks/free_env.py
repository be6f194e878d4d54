"""A simulator that costs next to nothing, so that only the learner is timed. Every library gets the same one."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

EPISODE_STEPS = 200
MINIBATCHES = 4


@dataclass(frozen=True)
class Shape:
    envs: int
    horizon: int
    observations: int
    actions: int
    hidden: tuple[int, ...]
    epochs: int


SHAPES = {
    "small": Shape(64, 32, 8, 2, (64, 64), 4),
    "medium": Shape(1024, 24, 48, 12, (128, 128), 5),
    "large": Shape(1024, 24, 101, 29, (512, 256, 128), 5),
}


class FreeEnv(VectorEnv):
    """Replays stored noise, and truncates every episode after EPISODE_STEPS."""

    def __init__(self, shape: Shape):
        self.num_envs = shape.envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (shape.observations,), np.float32)
        self.single_action_space = gym.spaces.Box(-1, 1, (shape.actions,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, shape.envs)
        self.action_space = batch_space(self.single_action_space, shape.envs)
        self.frames = np.random.default_rng(0).standard_normal((37, shape.envs, shape.observations), np.float32)
        self._never, self._always = np.zeros(shape.envs, bool), np.ones(shape.envs, bool)
        self._t = 0

    def reset(self, *, seed=None, options=None):
        return self.frames[0], {}

    def step(self, actions):
        self._t += 1
        obs = self.frames[self._t % len(self.frames)]
        reward = obs[:, 0] - np.abs(actions[:, 0])
        if self._t % EPISODE_STEPS:
            return obs, reward, self._never, self._never, {}
        return obs, reward, self._never, self._always, {"final_obs": obs.copy()}
