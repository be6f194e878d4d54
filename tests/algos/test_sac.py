import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import iterate, off_policy, tiny, weights
from hypothesis import given
from hypothesis import strategies as st
from test_export import Noise
from torch.testing import assert_close
from toys import Aim, Scripted, box

import hotlap
from hotlap.ops.projection import project
from hotlap.ops.sampling import squashed_gaussian


def test_projection_by_hand():
    """Onto atoms at -1, 0 and 1: between two, exactly on one, and beyond the last."""
    projected = project(torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([[-0.75, 0, 7]]), limit=1)
    assert_close(projected, torch.tensor([[0.375, 0.425, 0.2]]))
    assert project(torch.ones(1, 3) / 3, torch.full((1, 3), torch.nan), limit=1).isnan().any()


@given(st.integers(0, 999), st.integers(2, 60))
def test_projection_keeps_the_mass_and_the_mean(seed, atoms):
    rng = torch.Generator().manual_seed(seed)
    probabilities = torch.randn(2, 5, atoms, generator=rng).softmax(-1)
    positions = 4 * torch.randn(5, atoms, generator=rng)
    projected = project(probabilities, positions, limit=5)
    assert projected.min() >= -1e-7
    assert_close(projected.sum(-1), torch.ones(2, 5))
    assert_close(projected @ torch.linspace(-5, 5, atoms), (probabilities * positions.clamp(-5, 5)).sum(-1))


def test_the_squashed_density_by_hand_and_where_tanh_saturates():
    action, log_prob = squashed_gaussian(torch.tensor([[0.5], [60]]), torch.full((2, 1), math.log(2)), torch.ones(2, 1))
    gaussian = -0.5 - math.log(2 * math.sqrt(2 * math.pi))
    assert action[:, 0].tolist() == pytest.approx([math.tanh(2.5), 1])
    assert log_prob.tolist() == pytest.approx(
        [gaussian - math.log(1 - math.tanh(2.5) ** 2), gaussian + 124 - math.log(4)]
    )


def targets(biases, **algo):
    """For a reward of 1, with and without a discount of 0.9, from target critics that always output `biases`."""
    _, sac = off_policy(Aim, "sac", **algo)
    with torch.no_grad():
        sac.target.network.layers[-1].weight.zero_()
        sac.target.network.layers[-1].bias.copy_(torch.tensor(biases)[:, None])
    rows = hotlap.Transitions({}, None, torch.ones(2), torch.tensor([0.9, 0]), {"obs": torch.zeros(2, 2)})
    return sac.critic_targets(rows, torch.zeros(2, 2))


def test_scalar_targets_by_hand():
    target, log_prob = targets([[12.0], [10]], initial_alpha=0.5)
    assert log_prob[0].item() == pytest.approx(-2 * math.log(0.6 * math.sqrt(2 * math.pi)), abs=1e-5)
    assert target.flatten().tolist() == pytest.approx([1 + 0.9 * (10 - 0.5 * log_prob[0].item()), 1])
    assert_close(
        targets([[12.0], [10]], initial_alpha=1e-9, critics="mean")[0][..., 0], torch.tensor([[11.8, 1], [10, 1]])
    )


def test_categorical_targets_by_hand():
    """One twin is sure of 10 and the other of -10, on atoms at -10, 0 and 10."""
    settings = {"atoms": 3, "value_range": 10, "initial_alpha": 1e-9}
    biases, ended = [[-99.0, -99, 0], [0, -99, -99]], [0, 0.9, 0.1]
    assert_close(
        targets(biases, **settings, critics="mean")[0], torch.tensor([[[0, 0, 1], ended], [[0.8, 0.2, 0], ended]])
    )
    assert_close(targets(biases, **settings)[0], torch.tensor([[[0.8, 0.2, 0], ended]]))


@pytest.mark.parametrize(("target_entropy", "direction"), [(-5, -1), (5, 1)])
def test_one_update_moves_the_targets_by_tau_and_the_temperature_towards_its_entropy(target_entropy, direction):
    collector, sac = off_policy(Aim, "sac", updates_per_step=1 / 8, tau=0.25, lr=0.01, target_entropy=target_entropy)
    before = weights(sac.target.network)
    assert iterate(collector, sac)["updates"] == 1
    assert_close(weights(sac.target.network), 0.75 * before + 0.25 * weights(sac.policy.twins))
    assert sac.log_alpha.item() == pytest.approx(0.01 * direction) and not torch.equal(
        weights(sac.target.network), before
    )


@pytest.mark.parametrize("name", ["sac", "fastsac"])
def test_it_learns_to_aim_within_lopsided_bounds_far_from_the_origin(name):
    """`Aim` itself refuses any action outside its space, those of the warm-up included."""
    algo = {
        "gamma": 0.5,
        "lr": 3e-3,
        "batch_size": 64,
        "updates_per_step": 1,
        "initial_alpha": 0.001,
        "buffer_size": 4000,
    }
    agent = hotlap.train(partial(Aim, 1000), **tiny(name, **algo) | {"model": {"hidden": [64, 64]}}, steps=3000)
    points = np.random.default_rng(0).uniform(-0.9, 0.9, (50, 2))
    assert np.abs((agent.act(1000 + points) - Aim.best(points)) / [1, 25]).mean() < 0.06


def test_the_warm_up_is_uniform_within_each_dimensions_own_bounds():
    reaching = hotlap.ContinuousAction(shape=(2,), low=(-9, -9), high=(9, 9), offset=(1, 0), scale=(0.5, 2))
    env = Scripted(action=reaching)
    off_policy(lambda: env, "sac", horizon=200, buffer_size=4000, warmup_steps=999, action_bounds=(4, 3))[0].next()
    quartiles = torch.cat(env.actions).quantile(torch.linspace(0, 1, 5), dim=0).T
    assert_close(quartiles, torch.tensor([[-1.0, 0, 1, 2, 3], [-6, -3, 0, 3, 6]]), atol=0.4, rtol=0)


def test_one_action_bound_leaves_the_bounded_dimensions_alone():
    actions = spaces.Box(np.float32([0, -np.inf]), np.float32([1, np.inf]))
    assert off_policy(partial(Noise, box(1), actions), "sac", action_bounds=5)[1].policy.head.scale.tolist() == [0.5, 5]


def test_only_the_critics_read_a_privileged_group():
    agent = hotlap.train(Scripted, **tiny("fastsac") | {"model": {"actor_groups": ["seen"]}}, steps=64)
    seen = {"seen": np.zeros((1, 3))}
    assert agent.act(seen).shape == (1, 2)
    assert agent.value(seen | {"secret": np.zeros((1, 2))}) != agent.value(seen | {"secret": np.ones((1, 2))})


@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        (box(2), {}, "needs finite action bounds"),
        (spaces.Discrete(2), {}, "needs continuous actions"),
        (box(2), {"algo.action_bounds": [1, 2, 3]}, "one number, or 2"),
        (box(2, bound=1), {"model.memory": "gru"}, "needs algo=ppo"),
        (box(2, bound=1), {"algo.epochs": 3}, "Unknown key 'algo.epochs'"),
        (box(2, bound=1), {"algo.buffer_size": 10}, "too small"),
    ],
)
def test_mistakes_are_named(actions, settings, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        hotlap.train(partial(Noise, box(1), actions), algo="sac", **settings, quiet=True)
