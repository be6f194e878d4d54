"""Observations and rewards that are tiny, constant, far from zero, or once wild."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, engine, iterate, read_metrics, slow
from test_export import run_file
from toys import Constant, box

import hotlap
from hotlap.algos.parts.spikes import SpikeLimit
from hotlap.nn.normalizer import Normalizer


def trained_on(*batches):
    normalizer = Normalizer(np.shape(batches[0])[1])
    for rows in batches:
        normalizer.observe(torch.tensor(np.float32(rows)), torch.ones(len(rows), dtype=torch.bool))
        normalizer.refresh()
    return normalizer


@pytest.mark.parametrize(("low", "high"), [(-1e-8, 1e-8), (0, 4e-25), (5e6 - 0.5, 5e6 + 0.5), (-1e14, 1e14)])
def test_two_values_become_minus_one_and_one_at_any_scale(low, high):
    normalizer = trained_on([[low], [high]] * 500, [[high], [low]] * 77)
    assert normalizer(torch.tensor([[low], [high]])).flatten().tolist() == pytest.approx([-1, 1], rel=1e-5)


@pytest.mark.parametrize("values", [(0, 0), (0.1, 0.1), (12345.678, 12345.678), (9.81, 9.810001), (-1e-16, 2e-17)])
def test_an_element_that_is_constant_but_for_rounding_is_muted(values):
    normalizer = trained_on(*[[[values[0], -1], [values[1], 1]] * rows for rows in (333, 1000, 7)])
    assert normalizer(torch.tensor([[values[0] + 0.01, 1], [1e9, -1]])).tolist() == [[0, 1], [0, -1]]


def test_a_muted_element_is_heard_once_it_varies():
    assert trained_on([[0]] * 99, [[1e4]])(torch.tensor([[1e4]])).item() == pytest.approx(99**0.5)


@pytest.mark.parametrize(("position", "counted"), [(0, 200), (1, 100)])
def test_a_wild_observation_counts_as_a_hundred_spreads(position, counted):
    batches = [[[-1], [1]] * 5000]
    if position:
        batches.append([])
    batches[position].append([1e9])
    assert trained_on(*batches).gain.item() == pytest.approx(1 / np.std([-1, 1] * 5000 + [counted]), rel=1e-3)


class Coin(gym.Env):
    """Is paid for naming the side that its first element shows."""

    observation_space, action_space = box(5), gym.spaces.Discrete(2)

    def __init__(self, idle=0.0):
        self.idle = idle

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.obs = np.float32([1e-9 * self.side] + [self.idle] * 4)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.side), True, False, {}


def test_a_tiny_signal_is_learned_and_exported_and_idle_elements_change_nothing():
    agent = hotlap.train(Coin, **TINY | {"algo": TINY["algo"] | {"lr": 0.01}}, steps=640)
    obs = np.float32([[side, *[idle] * 4] for idle in (0, 1e-3, -5) for side in (0, 1e-9)])
    assert agent.act(obs).tolist() == [0, 1] * 3
    assert run_file(hotlap.export(agent.folder), obs=obs).tolist() == [0, 1] * 3


def test_a_spike_is_limited_until_it_recurs():
    limit, usual = SpikeLimit(torch.device("cpu")), torch.tensor(3.0)
    rewards = torch.ones(10, 2)
    rewards[4] = torch.tensor([-1e6, 1e6])  # in every slot at once, which counts as one time
    assert [limit.limited(rewards, usual)[4].tolist() for _ in range(9)] == [[-30, 30]] * 7 + [[-1e6, 1e6]] * 2


def test_sparse_rewards_are_not_spikes():
    limit, rewards = SpikeLimit(torch.device("cpu")), torch.tensor([[0.0], [500], [0], [-100]])
    assert limit.limited(0 * rewards, torch.tensor(0.0)).count_nonzero() == 0
    assert torch.equal(limit.limited(rewards, torch.tensor(0.0)), rewards)


class Spiking(gym.RewardWrapper):
    def __init__(self, env, at, size):
        super().__init__(env)
        self.steps, self.at, self.size = 0, at, size

    def reward(self, reward):
        self.steps += 1
        return self.size if self.steps == self.at else reward


@pytest.mark.parametrize("at", [3, 20])
def test_the_scale_of_returns_outlives_a_spike(at):
    collector, ppo = engine(lambda: Spiking(Constant(), at, 1e6), horizon=16)
    for _ in range(2):
        iterate(collector, ppo)
    assert ppo.policy.return_scale.unit.item() == pytest.approx(((31 + 10**2) / 32) ** 0.5)


@pytest.mark.parametrize(("at", "size"), [slow(200, 1e6), slow(10, -1e9)])
def test_cartpole_is_learned_after_a_spike(at, size):
    agent = hotlap.train(lambda: Spiking(gym.make("CartPole-v1"), at, size), steps=50_000, compile="off", quiet=True)
    assert hotlap.evaluate(agent, "gym:CartPole-v1", episodes=10)["return_mean"] > 400


def test_a_metric_of_the_loss_keeps_its_value_under_a_name_of_ppos():
    class Clashing(hotlap.PPO):
        def loss(self, rows):
            loss, metrics = super().loss(rows)
            return loss, metrics | {name: torch.full_like(loss, 7.0) for name in names}

    def first_line(algorithm):
        settings = TINY | {"algo": TINY["algo"] | {"name": algorithm, "advantage_filter": 0.1}}
        return read_metrics(hotlap.train(Coin, **settings, steps=1).folder)[0]

    usual = first_line("ppo")
    names = list(usual)[list(usual).index("entropy") + 1 :]
    line = first_line(Clashing)
    assert {"kl", "lr", "updates", "kept_share"} < set(names)
    assert [(line[name], line[f"loss/{name}"]) for name in names] == [(usual[name], 7) for name in names]
