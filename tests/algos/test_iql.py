import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import iterate, off_policy, tiny, weights
from torch.testing import assert_close
from toys import Aim, Constant

import hotlap
from hotlap.config.configuring import configure
from hotlap.config.saved import read_config
from hotlap.envs.adapters.adapt import adapt
from hotlap.nn.policy import build_policy
from hotlap.nn.transfer import copy_weights
from hotlap.store.folder import RunFolder


@torch.no_grad()
def set_twins(twins, slopes, biases):
    """Twin i then gives slopes[i] * (the action's first dimension) + biases[i]."""
    (layer,) = twins.layers
    layer.weight.zero_()
    layer.weight[:, 2, 0], layer.bias[:, 0, 0] = torch.tensor(slopes), torch.tensor(biases)


def by_hand(**algo):
    """V is 1 plus the first observed number, and the policy is a standard normal."""
    _, learner = off_policy(Aim, "iql", model={"hidden": (), "normalize_obs": False, "initial_std": 1}, **algo)
    with torch.no_grad():
        learner.policy.head.output.weight.zero_()
        learner.policy.value_head.weight.copy_(torch.tensor([[1.0, 0]]))
        learner.policy.value_head.bias.fill_(1)
    set_twins(learner.twins, slopes=[2.0, 0], biases=[0.0, 3])
    set_twins(learner.target.network, slopes=[4.0, 0], biases=[1.0, 4])
    action = torch.tensor([[-0.5, 0], [0.1, 0], [1, 0]])
    obs, next_obs = {"obs": torch.zeros(3, 2)}, {"obs": torch.full((3, 2), 3.0)}
    return learner, hotlap.Transitions(obs, action, torch.ones(3), torch.tensor([0.5, 0.5, 0]), next_obs)


@pytest.mark.parametrize("algo", [{"normalize_reward": False}, {"beta": 0.3}])
def test_the_three_losses_by_hand(algo):
    learner, rows = by_hand(**algo)
    loss, metrics = learner.loss(rows)
    # The lower target twin gives -1, 1.4 and 4, and V is 1, so the advantages are -2, 0.4 and 3.
    value_loss = [0.3 * 4, 0.7 * 0.16, 0.7 * 9]
    # V(s') is 4, so the targets are 3, 3 and 1. The first twin gives -1, 0.2 and 2, and the second always 3.
    q_loss = [16 + 0, 2.8**2 + 0, 1 + 4]
    surprise = [math.log(2 * math.pi) + 0.5 * a**2 for a in (-0.5, 0.1, 1)]
    policy_loss = [math.exp(-6) * surprise[0], math.exp(1.2) * surprise[1], 100 * surprise[2]]
    for name, expected in (("value_loss", value_loss), ("q_loss", q_loss), ("policy_loss", policy_loss)):
        assert metrics[name].tolist() == pytest.approx(expected, rel=1e-5)
    assert loss.tolist() == pytest.approx(np.sum([value_loss, q_loss, policy_loss], 0), rel=1e-5)


def test_each_loss_trains_only_its_own_network():
    learner, rows = by_hand()
    owners = {"value_loss": learner.policy.value_head, "q_loss": learner.twins, "policy_loss": learner.policy.head}
    for name in owners:
        for other, network in owners.items():
            loss = learner.loss(rows)[1][name].sum()
            gradients = torch.autograd.grad(loss, list(network.parameters()), allow_unused=True)
            assert any(each is not None for each in gradients) == (name == other)


def test_the_twins_are_trained_and_their_target_follows():
    collector, learner = off_policy(Aim, "iql", updates_per_step=1 / 8, tau=0.25, lr=0.01)
    first = weights(learner.twins)
    learner.preload([collector.next()])
    assert iterate(collector, learner)["updates"] == 1 and not torch.equal(weights(learner.twins), first)
    assert_close(weights(learner.target.network), 0.75 * first + 0.25 * weights(learner.twins))


def policy_for(action_space, networks, seed=0):
    env = Constant()
    env.action_space = action_space
    return build_policy(adapt(lambda: env, 1).spec, hotlap.ModelConfig(hidden=(8,), initial_std=0.5), networks, seed)


def test_choices_reach_a_critic_one_hot():
    mixed = spaces.Dict(a=spaces.Box(-1, 1, (1,)), b=spaces.Discrete(3, start=5), c=spaces.MultiDiscrete([2, 3]))
    head = policy_for(mixed, hotlap.Networks()).head
    assert head.encoded(torch.tensor([[0.5, 2, 1, 0]])).tolist() == [[0.5, 0, 0, 1, 0, 1, 1, 0, 0]]


@pytest.mark.parametrize(("head", "bounds"), [("squashed", None), ("deterministic", None), ("squashed", (0.5,))])
def test_a_bounded_head_starts_close_to_a_clone(head, bounds):
    space = spaces.Dict(a=spaces.Box(0, 10, (1,)), b=spaces.Box(-2, 2, (2,)))
    clone = policy_for(space, hotlap.Networks())
    policy = policy_for(space, hotlap.Networks(head=head, critic="twin", action_bounds=bounds), seed=1)
    with torch.no_grad():
        for part in clone.head_parts:
            part.output.weight.mul_(30)
            part.output.bias.fill_(0.1)
    copy_weights(clone, policy)
    obs, reach = {"obs": torch.linspace(-3, 3, 50)[:, None]}, (bounds or (1,))[0]
    wanted = clone.action(obs).clamp(-reach, reach)
    assert wanted.std() > 0.1 and (reach * policy.action(obs) - wanted).abs().max() < 0.16 * reach
    if head == "squashed":
        assert policy(obs)[0][:, 1].exp().tolist() == pytest.approx([0.5] * 50, abs=0.02)


def test_the_anchor_by_hand():
    policy = policy_for(spaces.Box(-1, 1, (2,)), hotlap.Networks(head="deterministic", critic="twin"))
    torch.nn.init.zeros_(policy.head.output.weight)
    anchor = hotlap.ActionAnchor(policy)
    torch.nn.init.ones_(policy.head.output.bias)  # The anchor keeps the first actions, which are 0.
    penalty = anchor({"obs": torch.zeros(2, 1)}, torch.tensor([[0.5, 0], [1, -1]]), torch.tensor([-2.0, 6]))
    assert penalty.tolist() == [4 * 0.125, 4 * 1]


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_actor_pays_the_anchors_penalty(name):
    (collector, free), (_, held) = off_policy(Aim, name), off_policy(Aim, name, anchor=2.0)
    obs = {"obs": collector.next().obs["obs"][0]}
    rows, noise = hotlap.Transitions(obs, None, None, None, None), [torch.zeros(4, 2)] * (name == "sac")
    for learner in (free, held):  # Both leave the first actions, which are near 0, and value every action at -3.
        with torch.no_grad():
            learner.policy.head.output.bias[:2] = math.atanh(0.5)
            learner.policy.twins.layers[-1].weight.zero_()
            learner.policy.twins.layers[-1].bias.fill_(-3)
    added = held.actor_loss(rows, *noise)[0] - free.actor_loss(rows, *noise)[0]
    assert added.tolist() == pytest.approx([2 * 3 * 0.5**2] * 4, rel=0.05)


def test_only_a_start_from_a_clone_is_anchored_by_default():
    hotlap.train(Aim, **tiny("ppo"), steps=32, out="clone")
    hotlap.train(Aim, **tiny("sac"), init="clone", steps=64, out="second")
    anchor = configure(Aim, {"algo": "sac", "init": "clone", "steps": 48_000})[0].algo.anchor
    assert [anchor.at(share) for share in (0, 0.25, 1)] == pytest.approx([0.4, 0.4 / 2**6, 0.4 / 2**12])
    assert read_config(RunFolder.open("second")).algo.anchor.end == pytest.approx(0.4 * 0.5 ** (16 / 2000))
    assert configure(Aim, {"algo": "sac", "init": "second"})[0].algo.anchor == 0
    assert configure(Aim, {"algo": {"name": "td3", "anchor": 0}, "init": "clone"})[0].algo.anchor == 0
