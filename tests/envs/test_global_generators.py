"""The run's seed reaches environments that draw from the global generators of Python, NumPy and PyTorch."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_state, slow, tiny

import hotlap


def draw():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Careless(gym.Env):
    """It draws when it is made, reset and stepped, and saves nothing of the generators."""

    observation_space, action_space = gym.spaces.Box(0, 1, (6,)), gym.spaces.Discrete(2)

    def __init__(self, constant=None):
        if constant is not None:
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(constant)
        self.fixed = draw()

    def reset(self, *, seed=None, options=None):
        return np.float32(self.fixed + draw()), {}

    def step(self, action):
        return self.reset()[0], action * sum(self.fixed + draw()), True, False, {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def forked():
    return gym.vector.AsyncVectorEnv([partial(Careless, 0)] * 4)


def trained(make_env, **settings):
    random.seed(), np.random.seed(), torch.seed()  # as in a new process
    return hotlap.train(make_env, **tiny("ppo") | {"steps": 64, "num_envs": 4} | settings)


def observed(agent):
    """The mean of each observed number, which only the environment's draws decide."""
    return next(values for name, values in agent.state_dict().items() if name.endswith(".mean"))


@pytest.mark.parametrize(
    ("make_env", "settings"),
    [(Careless, {}), (partial(Careless, 7), {}), (Careless, {"subprocesses": True}), (forked, {})],
)
def test_a_seed_repeats_and_another_differs(make_env, settings):
    first, again, other = (observed(trained(make_env, seed=seed, **settings)) for seed in (3, 3, 4))
    assert torch.equal(first, again) and (first != other)[3:].all()


@pytest.mark.parametrize("settings", [{}, {"subprocesses": True}, {"eval_every": 32}, slow({"workers": 1})])
def test_resuming_is_exact(settings):
    whole = trained(Careless, **settings)
    stopped = trained(Careless, callback=lambda _: False, **settings)
    assert_same_state(hotlap.resume(stopped.folder, Careless, quiet=True), whole)


def test_evaluation_follows_its_seed():
    agent = trained(Careless, steps=640)
    first, again, other = (hotlap.evaluate(agent, episodes=5, seed=seed) for seed in (0, 0, 1))
    assert first == again != other


def test_the_callers_streams_go_on_as_they_were():
    Careless(1)
    expected = draw()
    Careless(1)
    hotlap.evaluate(hotlap.train(Careless, **tiny("ppo"), steps=32, eval_every=32), episodes=2)
    assert draw() == expected
