"""SAC and DQN with rewards of any size: atoms that hold the values, and freak rewards."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_state, off_policy, read_metrics, slow, tiny
from toys import Aim, Constant, box

import hotlap
from hotlap.algos.parts.outliers import Outliers


def steady(reward=1.0):
    return gym.wrappers.TransformAction(Constant(reward, length=5), lambda _: 0, box(1, bound=1))


def quick(name, **algo):
    """Settings with which values converge within a few hundred updates."""
    own = {"target_every": 5} if name == "dqn" else {"tau": 0.5}
    usual = {"lr": 0.02, "updates_per_step": 2, "n_step": 4, "gamma": 0.9, "schedule": "linear"}
    return tiny(name, **usual | own | algo) | {"model": {"hidden": [16], "activation": "tanh"}}


@pytest.mark.parametrize(
    ("name", "reward", "normalize"),
    [("sac", -1000.0, False), slow("sac", 1e-4, False), slow("sac", 50.0, True), slow("fastsac", 1e5, False)],
)
def test_atoms_follow_the_values_at_any_scale(name, reward, normalize):
    settings = quick(name, atoms=21, normalize_reward=normalize, initial_alpha=1e-9)
    agent = hotlap.train(partial(steady, reward), **settings, steps=480, out="run")
    assert agent.value(np.zeros((1, 1))).item() == pytest.approx(10 * reward, rel=0.05)
    assert hotlap.load("run").value(np.zeros((1, 1))) == agent.value(np.zeros((1, 1)))


@pytest.mark.slow
def test_atoms_hold_the_entropy_bonus():
    """With no reward, a value is gamma / (1 - gamma) times the bonus of one step."""
    settings = quick("sac", atoms=21, n_step=1, gamma=0.8, initial_alpha=1000, target_entropy=0.68, lr=0.01)
    agent = hotlap.train(partial(steady, 0.0), **settings | {"steps": 640}, out="run")
    last = read_metrics("run")[-1]
    assert agent.value(np.zeros((1, 1))).item() == pytest.approx(4 * last["alpha"] * last["entropy"], rel=0.15)
    assert last["value_mean"] > 1000


def test_the_range_by_hand():
    """After 32 steps that pay 3 and never end, a value looks 10 steps ahead. One step's bonus is at most 0.5 * 2."""
    collector, sac = off_policy(partial(steady, 3.0), "sac", atoms=5, gamma=0.9, initial_alpha=0.5, target_entropy=-2)
    sac.observe(collector.next())
    assert (sac.target.network.stretch * sac.target.network.limit).item() == pytest.approx(max(2 * 30, 1.5 * (30 + 10)))
    collector, sac = off_policy(partial(steady, 3.0), "sac", atoms=5, gamma=0.9, initial_alpha=5, target_entropy=-2)
    sac.observe(collector.next())
    assert (sac.target.network.stretch * sac.target.network.limit).item() == pytest.approx(1.5 * (30 + 100))


def test_a_chosen_range_that_cannot_hold_the_values_stops_the_run():
    with pytest.raises(hotlap.RunError, match=r"beyond algo\.value_range=20"):
        hotlap.train(partial(steady, 10.0), **quick("sac", atoms=21, value_range=20), steps=480)


@pytest.mark.slow
def test_a_fixed_range_stays_while_it_holds_the_values_and_a_saved_one_then_widens(caplog):
    settings = quick("sac", atoms=21, initial_alpha=1e-9, value_range=20)
    agent = hotlap.train(steady, **settings, steps=320, out="run")
    assert agent.value(np.zeros((1, 1))).item() == pytest.approx(10, rel=0.05)
    assert agent.state_dict()["twins.stretch"] == 1 and not caplog.text
    widened = hotlap.train("run/config.yaml", env={"reward": 10.0}, steps=1600, quiet=True)
    assert widened.value(np.zeros((1, 1))).item() == pytest.approx(100, rel=0.05) and "follow them" in caplog.text


def test_atoms_that_follow_resume_bit_for_bit():
    settings = tiny("sac", atoms=11)
    half = hotlap.train(Aim, **settings, steps=96).folder
    assert_same_state(hotlap.resume(half, steps=192, quiet=True), hotlap.train(Aim, **settings, steps=192))


def test_an_outlier_is_capped_until_it_recurs():
    outliers, caps = Outliers(), []
    for rewards in ([0, 0], [1, -2], [2, 1], [1e6, 1e6], [100, 0], [-1e6, 0], [0, 1e6]):
        outliers.observe(torch.tensor([rewards], dtype=torch.float32))
        caps.append(outliers.cap())
    assert caps == [math.inf] * 3 + [20, 1000, 1000, math.inf]


class Glitch(gym.Wrapper):
    """Pays a million once, at that step of one copy."""

    def __init__(self, env, steps):
        super().__init__(env)
        self.steps = steps

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, 1e6 if next(self.steps, None) == 0 else reward, *rest


@pytest.mark.parametrize(
    ("name", "algo"), [slow("sac", {}), ("fastsac", {}), slow("dqn", {}), slow("dqn", {"normalize_reward": True})]
)
def test_one_huge_reward_hardly_moves_the_values(name, algo):
    steps = iter(range(40, -1, -1))
    settings = quick(name, buffer_size=1000, **algo | ({} if name == "dqn" else {"initial_alpha": 1e-9}))
    agent = hotlap.train(
        lambda: Glitch(Constant(length=5) if name == "dqn" else steady(), steps), **settings, steps=480
    )
    assert agent.value(np.zeros((1, 1))).item() == pytest.approx(10, rel=0.1)
    assert read_metrics(agent.folder)[-1]["reward_cap"] == 10


def test_an_outlier_in_the_very_first_step_leaves_the_scale_again():
    steps = iter([0])
    collector, sac = off_policy(lambda: Glitch(steady(), steps), "fastsac", horizon=1, gamma=0.5)
    for _ in range(20):
        sac.observe(collector.next())
    assert sac.policy.return_scale.unit.item() == pytest.approx(2 / 10, rel=1e-3)
