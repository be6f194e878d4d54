from collections import Counter, deque
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from helpers import TINY, engine
from test_masks import Locks
from test_rsl_rl import Robots
from toys import Aim, box

import hotlap
from hotlap import ConfigError
from hotlap.envs.adapters.adapt import adapt


class Centred(gym.Wrapper):
    """Keeps a mean of its own. It may start afresh in each episode, or only be logged."""

    def __init__(self, env, afresh=False, applied=True):
        super().__init__(env)
        self.afresh, self.applied, self.mean = afresh, applied, 0.0

    def reset(self, **options):
        self.mean = 0.0 if self.afresh else self.mean
        return self.env.reset(**options)

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.mean = 0.99 * self.mean + 0.01 * obs
        return obs - self.applied * self.mean, *rest


class Extremes(gym.RewardWrapper):
    max_seen = 1e-8

    def reward(self, reward):
        self.max_seen = max(self.max_seen, abs(reward))
        return reward / self.max_seen


class Noisy(gym.ObservationWrapper):
    """Has a fixed mean, and noise that grows with a count of its steps."""

    def __init__(self, env, draw):
        super().__init__(env)
        self.mean, self.std, self.count, self.draw = np.ones(2), np.full(2, 3.0), 0, draw

    def observation(self, obs):
        self.count += 1
        return (obs - self.mean) / self.std + self.count * self.draw()


class Terse(gym.ObservationWrapper):
    """No name says what it keeps."""

    def __init__(self, env):
        super().__init__(env)
        self.m, self.k = np.zeros(2), 0

    def observation(self, obs):
        self.k += 1
        self.m += (obs - self.m) / self.k
        return obs - self.m


class Peak(gym.ObservationWrapper):
    top = 1e-3

    def observation(self, obs):
        self.top = max(self.top, float(abs(obs).max()))
        return obs / self.top


class Window(gym.ObservationWrapper):
    def __init__(self, env, length):
        super().__init__(env)
        self.seen = deque(maxlen=length)

    def observation(self, obs):
        self.seen.append(obs)
        return obs - np.mean(self.seen, 0)


class Range(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.hi = np.full(2, 1e-3)

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.hi = np.maximum(self.hi, obs)
        return obs / self.hi, *rest


class Renewed(gym.Wrapper):
    """Renews its mean at the end of an episode, once it has gathered enough observations."""

    def __init__(self, env, enough):
        super().__init__(env)
        self.mean, self.seen, self.enough = 0.0, [], enough

    def step(self, action):
        obs, reward, terminated, *rest = self.env.step(action)
        self.seen.append(obs)
        if terminated and len(self.seen) >= self.enough:
            self.mean, self.seen = np.mean(self.seen, 0), []
        return obs - self.mean, reward, terminated, *rest


class Smoothed(gym.ObservationWrapper):
    average = 0.0

    def observation(self, obs):
        self.average = (self.average + obs) / 2
        return self.average


class Curious(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.visits, self.scale = Counter(), 0.1

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.visits[place := tuple(obs > 0)] += 1
        return obs, reward + self.scale / self.visits[place], *rest


class Scaled(wrappers.NormalizeObservation):
    pass


def in_a_closure():
    moments = RunningMeanStd(shape=(2,))
    return wrappers.TransformObservation(Aim(), lambda obs: moments.update(obs[None]) or obs - moments.mean, None)


def in_the_environment():
    env = Aim()
    env.obs_rms = RunningMeanStd(shape=(2,))
    return env


class VecNormalize:
    """Has the attributes of Stable-Baselines3's."""

    def __init__(self):
        self.venv, self.training, self.obs_rms = Aim(), True, RunningMeanStd(shape=(2,))
        self.obs_rms.count = 1e6


class AroundRobots(Robots):
    def __init__(self, training=True):
        super().__init__()
        self.env, self.normalizer = Robots(), torch.nn.BatchNorm1d(1).train(training)
        self.normalizer.register_buffer("count", torch.tensor(0))


def around_agents():
    parallel = pytest.importorskip("pettingzoo")

    class Baseline(parallel.utils.BaseParallelWrapper):
        average = 0.0

        def step(self, actions):
            obs, rewards, *rest = self.env.step(actions)
            self.average += 0.01 * (sum(rewards.values()) - self.average)
            return obs, {name: reward - self.average for name, reward in rewards.items()}, *rest

    return Baseline(type("Agents", (Locks, parallel.ParallelEnv), {})())


def normalised(wrapper=wrappers.NormalizeObservation, learning=True):
    env = wrapper(Aim())
    env.update_running_mean = learning
    return wrappers.TimeLimit(env, 9)


def frozen_afterwards(vector):
    env = vector([normalised] * 2)
    env.set_attr("update_running_mean", False)
    return env


@pytest.mark.parametrize(
    ("make_env", "name"),
    [
        (normalised, "NormalizeObservation"),
        (partial(normalised, wrappers.NormalizeReward), "NormalizeReward"),
        (partial(normalised, Scaled), "Scaled"),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Aim] * 2)), "NormalizeObservation"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Aim] * 2)), "NormalizeReward"),
        (lambda: SyncVectorEnv([partial(normalised, learning=False), normalised]), "NormalizeObservation"),
        (lambda: wrappers.vector.RecordEpisodeStatistics(AsyncVectorEnv([normalised] * 2)), "NormalizeObservation"),
        (lambda: Centred(Aim()), "Centred"),
        (lambda: Extremes(Aim()), "Extremes"),
        (lambda: Terse(Aim()), "Terse"),
        (lambda: Peak(Aim()), "Peak"),
        (lambda: Window(Aim(), 1000), "Window"),
        (lambda: Range(Aim()), "Range"),
        (lambda: Renewed(Aim(), 1), "Renewed"),
        (lambda: Renewed(Aim(), 1000), "Renewed"),
        (in_a_closure, "TransformObservation"),
        (in_the_environment, "Aim"),
        (VecNormalize, "VecNormalize"),
        (AroundRobots, "AroundRobots"),
        (around_agents, "Baseline"),
    ],
)
def test_a_wrapper_that_learns_statistics_is_refused_by_name(make_env, name):
    with pytest.raises(ConfigError, match=rf" {name} learns statistics.*model\.normalize_obs"):
        adapt(make_env, 2)


def test_it_is_refused_before_there_is_a_folder_and_in_evaluation(tmp_path):
    with pytest.raises(ConfigError, match="NormalizeObservation"):
        hotlap.train(normalised, **TINY, steps=1, subprocesses=True, out="run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(ConfigError, match="NormalizeObservation"):
        hotlap.evaluate(hotlap.train(Aim, **TINY, steps=1), normalised)


@pytest.mark.parametrize(
    "make_env",
    [
        partial(normalised, learning=False),
        partial(normalised, wrappers.NormalizeReward, learning=False),
        partial(frozen_afterwards, SyncVectorEnv),
        partial(frozen_afterwards, AsyncVectorEnv),
        lambda: Centred(Aim(), afresh=True),
        lambda: Centred(Aim(), applied=False),
        lambda: Window(Aim(), 20),
        lambda: Smoothed(Aim()),
        lambda: Curious(Aim()),
        lambda: Noisy(Aim(), np.random.default_rng(0).random),
        lambda: Noisy(Aim(), lambda: np.random.random()),
        lambda: Noisy(Aim(), lambda: np.random.default_rng().random()),
        partial(AroundRobots, training=False),
    ],
)
def test_one_that_is_frozen_or_only_looks_alike_is_an_ordinary_wrapper(make_env):
    collector, _ = engine(make_env, copies=2, horizon=4)
    with closing(collector.env):
        assert collector.next().valid.all()


def test_trying_a_wrapper_changes_neither_it_nor_its_environment_nor_the_global_generators():
    env = Noisy(Aim(), lambda: np.random.random())
    before = np.random.get_state()[1:3]
    adapt(lambda: env, 1)
    assert env.count == 0 and not hasattr(env.unwrapped, "age")
    np.testing.assert_equal(np.random.get_state()[1:3], before)


def clipped():
    return wrappers.RecordEpisodeStatistics(wrappers.ClipAction(Aim()))


@pytest.mark.parametrize(
    "make_env",
    [clipped, partial(SyncVectorEnv, [clipped] * 4), lambda: wrappers.vector.ClipAction(SyncVectorEnv([Aim] * 4))],
)
def test_the_agent_keeps_to_the_bounds_that_clip_action_hides(make_env):
    agent = hotlap.train(make_env, **TINY, steps=1)
    agent._policy.head.output.weight.zero_()
    for raw, expected in (([0.25, 3], [0.25, 3]), ([9, -9], [1, -5])):
        agent._policy.head.output.bias.copy_(torch.tensor(raw))
        assert agent.act([[0, 0]]).tolist() == [expected]
    assert hotlap.evaluate(agent, Aim, episodes=2)["length_mean"] == 5


def test_bounds_beneath_a_wrapper_that_changes_actions_are_not_taken():
    action = adapt(lambda: wrappers.TransformAction(clipped(), lambda each: each / 10, box(2)), 1).spec.action
    assert min(action.high) > 1e30
