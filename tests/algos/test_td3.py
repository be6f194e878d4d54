import ast
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import iterate, off_policy, tiny, weights
from torch.testing import assert_close
from toys import Aim, Echo

import hotlap
from hotlap.algos import iql, pqn, td3


@torch.no_grad()
def set_up(policy, action, slopes, biases):
    """The policy then always takes `action`, and twin i gives slopes[i] * (its first dimension) + biases[i]."""
    policy.head.output.weight.zero_()
    policy.head.output.bias.copy_(torch.tensor(action).atanh())
    (layer,) = policy.twins.layers
    layer.weight.zero_()
    layer.weight[:, 2, 0], layer.bias[:, 0, 0] = torch.tensor(slopes), torch.tensor(biases)


def test_both_losses_by_hand():
    _, learner = off_policy(Aim, "td3", model={"hidden": ()})
    set_up(learner.policy, [0.25, 0], slopes=[4.0, 0], biases=[0.0, 2])
    set_up(learner.target.network, [0.7, 0], slopes=[10.0, 0], biases=[0.0, 9.5])
    obs = {"obs": torch.zeros(4, 2)}
    rows = hotlap.Transitions(obs, torch.full((4, 2), 0.25), torch.ones(4), torch.tensor([0.5, 0.5, 0.5, 0]), obs)
    # Noise of 0.2 times these, clipped at 0.5, makes the actions 0.5, 0.2 and 1. The lower twin gives 5, 2 and 9.5.
    normal = torch.tensor([-1.0, -9, 2, 0])[:, None].expand(4, 2)
    expected = [(1 - y) ** 2 + (2 - y) ** 2 for y in (3.5, 2, 5.75, 1)]
    assert learner.critic_loss(rows, normal)[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert learner.actor_loss(rows)[0].tolist() == pytest.approx([-1] * 4)


def test_the_actor_and_all_targets_wait_for_every_second_update():
    collector, learner = off_policy(Aim, "td3", updates_per_step=1 / 8, tau=0.25, lr=0.01)
    policy, target = learner.policy, learner.target.network
    first, first_actor = weights(policy), weights(policy.actor)
    iterate(collector, learner)
    assert torch.equal(weights(target), first) and torch.equal(weights(policy.actor), first_actor)
    assert iterate(collector, learner)["updates"] == 2 and not torch.equal(weights(policy.actor), first_actor)
    assert_close(weights(target), 0.75 * first + 0.25 * weights(policy))


def test_it_explores_uniformly_and_then_by_its_noise():
    collector, learner = off_policy(Aim, "td3", copies=64, warmup_steps=512, noise_std=0.05, lr=0, buffer_size=2000)
    batch = collector.next()
    assert batch.action.std().item() == pytest.approx(1 / math.sqrt(3), rel=0.1)
    learner.run_iteration(batch, 0)
    assert collector.next().action.std().item() == pytest.approx(0.05, rel=0.1)


def test_it_learns_to_aim_within_lopsided_bounds():
    settings = tiny("td3", gamma=0.1, lr=5e-3, batch_size=64, updates_per_step=2, buffer_size=2000, warmup_steps=256)
    agent = hotlap.train(Aim, **settings | {"model": {"hidden": [32, 32]}}, steps=1500)
    points = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    assert (np.abs(agent.act(points) - Aim.best(points)) / [1, 25]).mean() < 0.06


@pytest.mark.parametrize(("given", "bounds"), [(2, (2,)), ("1, 2.5", (1, 2.5)), ([3], (3,))])
def test_action_bounds_are_taken_as_typed(given, bounds):
    assert hotlap.TD3Config(action_bounds=given).networks.action_bounds == bounds


def test_discrete_actions_are_refused():
    with pytest.raises(hotlap.ConfigError, match="continuous actions, as does TD3"):
        hotlap.train(Echo, **tiny("td3"))


@pytest.mark.parametrize("module", [td3, pqn, iql])
def test_it_uses_public_names_alone(module):
    for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            assert "hotlap." not in ast.unparse(node) and not getattr(node, "level", 0)
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "__init__"
            assert ast.unparse(node.value) != "hotlap" or node.attr in hotlap.__all__
