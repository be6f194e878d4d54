import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import read_metrics, tiny
from toys import Constant, Counter, Echo, box

import hotlap
from hotlap.accel.accelerator import Accelerator
from hotlap.collect.collector import Collector
from hotlap.envs.adapters.adapt import adapt
from hotlap.nn.policy import build_policy


def first_rows(make_env, values, slope=0.0, **settings):
    """The rows of one slot's first rollout, for a network that gives values + slope * observation."""
    env, accel = adapt(make_env, 1), Accelerator()
    config = hotlap.PQNConfig(minibatches=1, normalize_reward=False, gamma=0.5, **settings)
    policy = build_policy(env.spec, hotlap.ModelConfig(hidden=(), normalize_obs=False), config.networks, seed=0)
    policy.head.output.weight.data.fill_(slope)
    policy.head.output.bias.data.copy_(torch.tensor(values))
    collector, learner = Collector(env, policy, config.horizon, accel, 0), hotlap.PQN(policy, config, accel, 0)
    learner.observe(collector.next())
    (selection,) = learner.minibatches()
    selection.index = selection.index.sort().values
    return learner, selection.unpack(*next(selection.pieces()[1]))[0][0]


@pytest.mark.parametrize(("ending", "expected"), [("terminated", [3.921875, 5.375, 3]), ("truncated", [4, 6, 8])])
def test_targets_and_loss_by_hand(ending, expected):
    """The best values at 0, 1, 2 and the final 3 are 4, 6, 8 and 10, and the rewards are 1, 2 and 3."""
    learner, rows = first_rows(lambda: Counter(ending, 3), [1.0, 4], slope=2, horizon=3, q_lambda=0.25)
    assert rows.columns["target"].tolist() == pytest.approx(expected)
    taken = [[1, 4][action] + 2 * step for step, action in enumerate(rows.action.tolist())]
    assert learner.loss(rows)[0].tolist() == pytest.approx((np.subtract(taken, expected) ** 2 / 2).tolist())


class FirstOnly(Counter):
    def action_masks(self):
        return np.array([True, False])


def test_targets_bootstrap_from_legal_actions_alone():
    _, rows = first_rows(FirstOnly, [2.0, 100], horizon=2, q_lambda=0)
    assert rows.columns["target"].tolist() == [1 + 0.5 * 2, 2 + 0.5 * 2]


@pytest.mark.parametrize(("ending", "value"), [("truncated", 6), ("terminated", 3)])
def test_it_learns_the_true_value_in_reward_units(ending, value):
    agent = hotlap.train(
        lambda: Constant(3.0, ending),
        **tiny("pqn", gamma=0.5, lr=0.01, schedule="linear"),
        **{"model.activation": "tanh"},
        steps=2000,
    )
    assert agent.value(np.zeros((1, 1))).item() == pytest.approx(value, rel=0.05)


def test_it_learns_as_epsilon_falls():
    agent = hotlap.train(Echo, **tiny("pqn", lr=0.01, epsilon_share=0.5, epsilon_end=0.2), steps=640)
    assert agent.act([-1, 0, 1]).tolist() == [-1, 0, 1]
    assert [line["epsilon"] for line in read_metrics(agent.folder)][:15:5] == pytest.approx([1, 0.6, 0.2])


def test_it_reads_images():
    def make_env():
        camera = box(1, 12, 12, bound=1)
        return gym.wrappers.TransformObservation(Echo(), lambda shown: np.full(camera.shape, shown, "f"), camera)

    agent = hotlap.train(
        make_env, **tiny("pqn", lr=0.003, epsilon_end=0.5), **{"model.cnn.groups": ["obs"]}, steps=1600
    )
    assert agent.act(np.float32([-1, 0, 1]).reshape(3, 1, 1, 1) * np.ones((1, 12, 12))).tolist() == [-1, 0, 1]
