"""Small goal environments, and an algorithm with hindsight around them."""

import copy
from contextlib import ExitStack, closing

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.registry import ALGORITHMS, CONFIGS
from hotlap.collect.collector import Collector
from hotlap.envs.adapters.adapt import adapt
from hotlap.envs.goals.opening import opened_for_goals, opened_task
from hotlap.nn.config import ModelConfig
from hotlap.nn.policy import build_policy

NAMES = ("observation", "achieved_goal", "desired_goal")


def goal_space(goal, observation=None):
    return spaces.Dict(observation=observation or goal, achieved_goal=goal, desired_goal=goal)


class Path(gym.Env):
    """Visits `places` in every episode, whatever the actions, in arrays that it overwrites. It observes its steps.

    The goal pays 0 and any other place -1. `ending` is what the last step does, and `stops` whether the goal ends it.
    """

    observation_space = goal_space(spaces.Box(-1e6, 1e6, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, places=(0, 1, 2, 3), goal=9, ending="truncated", stops=False):
        self.places, self.goal, self.ending, self.stops = places, goal, ending, stops
        self.obs = {name: np.zeros(1, np.float32) for name in NAMES}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reached, last = self.places[self.steps] == self.goal, self.steps == len(self.places) - 1
        terminated = (reached and self.stops) or (last and self.ending == "terminated")
        return self.observe(), reached - 1.0, terminated, last and self.ending == "truncated", {}

    def observe(self):
        for name, value in zip(NAMES, (self.steps, self.places[self.steps], self.goal), strict=True):
            self.obs[name][0] = value
        return self.obs

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class DeclaredPath(Path):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.stops and bool(np.array_equal(achieved_goal, desired_goal))


class Line(gym.Env):
    """Walk along a line to a goal, which pays 1 and ends the episode. It can save its state."""

    observation_space = goal_space(spaces.Box(-99, 99, (1,), np.float64))

    def __init__(self, continuous=False, goal=None, limit=6):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.fixed_goal, self.limit = goal, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = 0.0, 0
        self.goal = self.fixed_goal or float(self.np_random.choice([-3, -2, -1, 1, 2, 3]))
        return self.observe(), {}

    def step(self, action):
        self.place += float(action[0] if np.ndim(action) else 2 * action - 1)
        self.steps += 1
        obs = self.observe()
        reward = float(Line.compute_reward(self, obs["achieved_goal"], obs["desired_goal"], {}))
        return obs, reward, reward > 0, self.steps == self.limit, {"is_success": reward > 0}

    def observe(self):
        place = np.array([self.place])
        return {"observation": place, "achieved_goal": place, "desired_goal": np.array([self.goal])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.5).astype(float)

    def state_dict(self):
        return {"now": [self.place, self.goal, self.steps], "random": copy.deepcopy(self.np_random.bit_generator.state)}

    def load_state_dict(self, state):
        (self.place, self.goal, self.steps), self.np_random.bit_generator.state = state["now"], state["random"]


def hindsight(make_env, name="dqn", copies=1, model=None, subprocesses=False, stack=None, **algo):
    """A collector and an algorithm with `her`, without a run around them. `stack` closes their environments."""
    stack, accel = stack or ExitStack(), Accelerator()
    usual = {"her": True, "horizon": 6, "n_step": 1, "gamma": 0.5, "warmup_steps": 0, "buffer_size": 1000}
    config = CONFIGS[name](**usual | algo)

    def open_some(count):
        return closing(adapt(make_env, count, subprocesses))

    env = stack.enter_context(opened_for_goals(open_some, copies))
    policy = build_policy(env.spec, ModelConfig(**{"hidden": (4,), **(model or {})}), config.networks, seed=0)
    config = config.resolved_for(policy, 1000).with_goals(stack.enter_context(opened_task(env, open_some)))
    return Collector(env, policy, config.horizon, accel, 0), ALGORITHMS[name](policy, config, accel, seed=0)
