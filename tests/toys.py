"""Tiny environments with known answers."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import hotlap


def box(*shape, bound=np.inf):
    return spaces.Box(-bound, bound, shape, np.float32)


class Counter(gym.Env):
    """Observes 0, 1, 2 in one array that it keeps overwriting, and then ends. The reward is the new count."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, ending="truncated", length=2):
        self.ending, self.length, self.array = ending, length, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.array[0] = 0
        return self.array, {}

    def step(self, action):
        self.array += 1
        over = bool(self.array[0] == self.length)
        terminated, truncated = over and self.ending != "truncated", over and self.ending != "terminated"
        return self.array, float(self.array[0]), terminated, truncated, {}


class Constant(gym.Env):
    """Pays the same every step, in a state that never changes."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, reward=1.0, ending="truncated", length=1):
        self.reward, self.ending, self.length = reward, ending, length

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        over = self.age == self.length
        terminated, truncated = over and self.ending == "terminated", over and self.ending == "truncated"
        return np.zeros(1, np.float32), self.reward, terminated, truncated, {}


class Aim(gym.Env):
    """Sees a point near `center`, and is paid for naming it within lopsided bounds. It can save its state."""

    observation_space = box(2)
    action_space = spaces.Box(np.float32([0, -5]), np.float32([1, 20]))

    def __init__(self, center=0.0):
        self.center, self.actions = center, []

    @classmethod
    def best(cls, point):
        low, high = cls.action_space.low, cls.action_space.high
        return low + (high - low) * (0.5 + 0.4 * point)

    def _observe(self):
        self.point = self.np_random.uniform(-1, 1, 2)
        return (self.center + self.point).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        miss = (action - self.best(self.point)) / (self.action_space.high - self.action_space.low)
        self.age += 1
        return self._observe(), -float(np.square(miss).sum()), False, self.age == 5, {}

    def state_dict(self):
        return {"rng": self.np_random.bit_generator.state, "point": self.point, "age": self.age}

    def load_state_dict(self, state):
        self.np_random.bit_generator.state, self.point, self.age = state["rng"], state["point"], state["age"]


class Echo(gym.Env):
    """Is paid for repeating its observation. Both spaces start at -1."""

    observation_space = action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(-1, 2))
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.shown, float(action == self.shown), True, False, {}


class Scripted(hotlap.Env):
    """Four slots of seeded noise. `tamper(step_number, step)` may edit each step before it is returned."""

    def __init__(self, tamper=None, action=None):
        self.spec = hotlap.Spec(
            slots=4,
            observations={"seen": hotlap.Group(shape=(3,)), "secret": hotlap.Group(shape=(2,))},
            action=action or hotlap.ContinuousAction.between([-1, -1], [1, 1]),
        )
        self.tamper, self.actions, self.closed = tamper or (lambda number, step: None), [], False

    def _observe(self):
        return {
            name: torch.randn(4, *group.shape, generator=self.rng) for name, group in self.spec.observations.items()
        }

    def reset(self, seed):
        self.rng = torch.Generator().manual_seed(0)
        step = hotlap.Step.first(self._observe())
        self.tamper(0, step)
        return step

    def step(self, action):
        self.actions.append(action.clone())
        step = hotlap.Step(
            obs=self._observe(),
            reward=torch.randn(4, generator=self.rng),
            terminated=torch.zeros(4, dtype=torch.bool),
            truncated=torch.full((4,), len(self.actions) % 5 == 0),
            valid=torch.ones(4, dtype=torch.bool),
            final_obs=self._observe(),
        )
        self.tamper(len(self.actions), step)
        return step

    def close(self):
        self.closed = True


def poisoned():
    """One NaN observation, at step 20 in slot 2."""

    def tamper(number, step):
        if number == 20:
            step.obs["seen"][2, 1] = np.nan

    return Scripted(tamper)


def chatty():
    print("a line that is not JSON")
    return Echo()
