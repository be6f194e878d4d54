import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import iterate, off_policy, read_metrics, tiny, weights
from torch.testing import assert_close
from toys import Aim, Echo, box

import hotlap
from hotlap.data.replay import MASK_COLUMN
from hotlap.ops.sampling import explore

ROWS = 20_000


def choices(epsilon, temperature=None, top_p=1.0):
    """Among actions that a softmax gives 0.5, 0.3, 0.15 and 0.05, and an illegal one that is better than all."""
    values = torch.tensor([0.5, 0.3, 0.15, 0.05, 99]).log().expand(ROWS, 5)
    uniform = torch.rand(ROWS, 6, generator=torch.Generator().manual_seed(0))
    return explore(values, values < 0, uniform, torch.as_tensor(epsilon), temperature, top_p)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((0.0,), [1, 0, 0, 0]),
        ((0.4,), [0.7, 0.1, 0.1, 0.1]),
        ((1.0, 1.0), [0.5, 0.3, 0.15, 0.05]),
        ((1.0, 0.5), np.square([0.5, 0.3, 0.15, 0.05]) / 0.365),
        ((1.0, 1.0, 0.7), [0.625, 0.375, 0, 0]),
        ((0.5, 1.0, 0.1), [1, 0, 0, 0]),
    ],
)
def test_exploration_by_hand(settings, shares):
    found = choices(*settings).bincount(minlength=5) / ROWS
    assert found.tolist() == pytest.approx([*shares, 0], abs=0.01)
    assert (found == 0).tolist() == [share == 0 for share in (*shares, 0)]


def test_each_row_has_its_own_epsilon():
    greedy, exploring = choices((torch.arange(ROWS) % 2).float()).view(-1, 2).T
    assert greedy.unique().tolist() == [0] and exploring.unique().tolist() == [0, 1, 2, 3]


def constant(network, values, state_value=0):
    for layer, bias in ((network.head.output, values), (network.head.state_value, [state_value])):
        if layer is not None:
            layer.weight.data.zero_()
            layer.bias.data.copy_(torch.tensor(bias))


@pytest.mark.parametrize(("double", "expected"), [(True, [10, 19, 1]), (False, [28, 19, 1])])
def test_targets_by_hand(double, expected):
    """With every action legal; with only the second; and after termination."""
    _, dqn = off_policy(Echo, "dqn", double=double, dueling=False)
    constant(dqn.policy, [3, 2, 1])
    constant(dqn.target.network, [10, 20, 30])
    following = {"obs": torch.zeros(3).long(), MASK_COLUMN: torch.tensor([[1, 1, 1], [0, 1, 0], [1, 1, 1]]).bool()}
    rows = hotlap.Transitions({}, None, torch.ones(3), torch.tensor([0.9, 0.9, 0]), following)
    assert dqn.critic_targets(rows).tolist() == pytest.approx(expected)


def test_dueling_centres_advantages_over_the_legal_actions():
    policy = off_policy(Echo, "dqn")[1].policy
    constant(policy, [1, 3, 98], state_value=10)
    values = policy({"obs": torch.zeros(1).long()}, mask=torch.tensor([[True, True, False]]))[0]
    assert_close(values[0, :2], torch.tensor([9.0, 11]))


def test_the_target_network_is_copied_on_schedule():
    collector, dqn = off_policy(Echo, "dqn", updates_per_step=1 / 8, target_every=3)
    current = []
    for _ in range(6):
        iterate(collector, dqn)
        current.append(torch.equal(weights(dqn.target.network), weights(dqn.policy)))
    assert current == [False, False, True] * 2


def test_epsilon_falls_in_a_line_after_the_warm_up():
    hotlap.train(Echo, **tiny("dqn", warmup_steps=40, epsilon_steps=128, epsilon_end=0.2), steps=160, out="run")
    assert [line["epsilon"] for line in read_metrics("run")] == pytest.approx([1, 0.6, 0.4, 0.2, 0.2])


class Narrow(gym.Env):
    """Two steps and a time limit, with one legal action of 1,400 in each of three states. Every step pays 1."""

    observation_space, action_space = box(1), spaces.Discrete(1400)

    def reset(self, *, seed=None, options=None):
        self.age = -1
        return self.step(-700 + 1)[::4]

    def step(self, action):
        assert action == 700 * self.age + 1
        self.age += 1
        mask = np.arange(1400) == min(700 * self.age + 1, 1399)
        return np.float32([self.age]), 1.0, False, self.age == 2, {"action_mask": mask}


@pytest.mark.parametrize("temperature", [None, 1.0])
def test_masks_hold_in_exploration_and_reach_targets_even_at_a_time_limit(temperature):
    collector, dqn = off_policy(Narrow, "dqn", n_step=1, temperature=temperature)
    assert math.isfinite(iterate(collector, dqn)["value_loss"])
    following = dqn.replay.sample(50, torch.Generator().manual_seed(0)).next_obs
    pairs = zip(following["obs"].flatten().tolist(), following[MASK_COLUMN].int().argmax(1).tolist(), strict=True)
    assert set(pairs) == {(1, 701), (2, 1399)}


class Lamp(Echo):
    """Shows its number as one bright column."""

    observation_space = spaces.Box(0, 255, (10, 9, 1), np.uint8)

    @staticmethod
    def picture(number):
        return np.uint8(255 * (np.arange(9) == 4 + 3 * number))[None, :, None].repeat(10, 0)

    def reset(self, *, seed=None, options=None):
        return self.picture(super().reset(seed=seed)[0]), {}

    def step(self, action):
        return self.picture(0), *super().step(action)[1:]


def test_it_learns_from_pixels():
    agent = hotlap.train(Lamp, **tiny("dqn", lr=3e-3, updates_per_step=1), steps=600)
    pictures = np.array([Lamp.picture(number) for number in (-1, 0, 1)])
    assert agent.act(pictures).tolist() == [-1, 0, 1]
    assert agent.value(pictures) == pytest.approx([1] * 3, abs=0.15)


def test_mistakes_are_named():
    with pytest.raises(hotlap.ConfigError, match="one Discrete action"):
        hotlap.train(Aim, algo="dqn")
    with pytest.raises(hotlap.ConfigError, match=r"needs algo\.temperature"):
        hotlap.train(Echo, algo={"name": "dqn", "top_p": 0.5})
