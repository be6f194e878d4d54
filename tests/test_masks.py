import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, engine, iterate
from torch.testing import assert_close
from toys import Scripted

import hotlap
from hotlap import ContinuousAction, DiscreteAction, MultiDiscreteAction
from hotlap.nn.heads import make_head


class Menu(gym.Env):
    """Offers a few of its actions, and pays for the lowest of them."""

    observation_space = spaces.Discrete(1)

    def __init__(self, actions=6, offered=2):
        self.action_space, self.offered = spaces.Discrete(actions, start=-1), offered

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.permutation(self.action_space.n) < self.offered
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action + 1]
        return 0, float(action + 1 == self.mask.argmax()), True, False, {}


@pytest.mark.parametrize("actions", [3, 1400])
@pytest.mark.parametrize("legal", [1, 2])
def test_illegal_actions_get_no_probability_gradient_or_entropy(actions, legal):
    head = make_head(1, DiscreteAction(classes=actions), 1)
    head.output.bias.data[legal:] = 1e6  # however much the network wants them
    logits = head(torch.zeros(500, 1), (torch.arange(actions) < legal).expand(500, -1))
    noise = torch.empty_like(logits)
    head.fill_noise(noise, torch.Generator().manual_seed(0))
    action = head.sample(logits, noise)
    assert action.unique().tolist() == list(range(legal))
    assert_close(head.entropy(logits), torch.full((500,), math.log(legal)))
    assert_close(head.log_prob(logits, action), torch.full((500,), -math.log(legal)))
    assert head.log_prob(logits, torch.full((500,), legal)).exp().max() == 0
    (head.log_prob(logits, torch.zeros_like(action)) + head.entropy(logits)).mean().backward()
    expected = torch.zeros(actions)
    expected[:2] = torch.tensor([0.5, -0.5]) * (legal - 1)
    assert_close(head.output.bias.grad, expected)


def test_each_choice_of_a_mixed_action_has_its_own_share_of_the_mask():
    several = MultiDiscreteAction(shape=(2,), classes=(2, 3), start=(5, -1))
    parts = {"several": several, "push": ContinuousAction.between([0], [4]), "one": DiscreteAction(classes=2, start=7)}
    head, mask = make_head(1, parts, 1), torch.tensor([[0, 1, 0, 1, 1, 1, 0], [1, 1, 0, 0, 0, 1, 1]]).bool()
    parameters = head(torch.zeros(2, 1), mask)[:1]
    action = head.mode(parameters)
    assert {name: part.tolist() for name, part in head.control(parameters, action)[0].items()} == {
        "several": [[6, 0]],
        "push": [[2]],
        "one": [7],
    }
    gaussian = 0.5 * math.log(2 * math.pi)
    assert head.log_prob(parameters, action).item() == pytest.approx(-math.log(2) - gaussian)
    assert head.entropy(parameters).item() == pytest.approx(math.log(2) + gaussian + 0.5)
    assert head.no_legal_action(mask).tolist() == [False, True]


def test_one_legal_action_in_1400_trains_with_no_entropy():
    metrics = iterate(*engine(lambda: Menu(1400, 1), entropy_coef=0.1))
    assert (metrics["entropy"], metrics["kl"], metrics["skipped_updates"]) == (0, 0, 0)
    assert 0 < metrics["grad_norm"] < 100


def test_a_masked_policy_learns_and_keeps_to_its_mask():
    agent = hotlap.train(Menu, algo={"horizon": 16, "lr": 0.01}, steps=3000, quiet=True)
    assert hotlap.evaluate(agent, episodes=100)["return_mean"] == 1
    assert agent.act([0] * 6, mask=np.triu(np.ones((6, 6)))).tolist() == [-1, 0, 1, 2, 3, 4]
    with pytest.raises(hotlap.ConfigError, match="no legal action in row 1"):
        agent.act([0, 0], mask=[[1] * 6, [0] * 6])


@pytest.mark.parametrize("live", [True, False])
def test_an_empty_mask_is_an_error_only_for_a_live_agent(live):
    def tamper(number, step):
        step.action_mask = torch.ones(4, 3, dtype=torch.bool)
        if number == 5:
            step.action_mask[2], step.valid[2] = False, live

    env = Scripted(tamper, DiscreteAction(classes=3))
    if live:
        with pytest.raises(hotlap.GuardError, match="no legal action at step 5, slot 2"):
            hotlap.train(lambda: env, **TINY, steps=32)
        assert len(env.actions) == 5
    else:
        metrics = iterate(*engine(lambda: env, entropy_coef=0.1))
        assert metrics["skipped_updates"] == 0 and metrics["entropy"] == pytest.approx(math.log(3), abs=0.01)
