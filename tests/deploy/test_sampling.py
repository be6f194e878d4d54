"""`agent.act(obs, deterministic=False)`, against the distributions that hand-set weights stand for."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, tiny
from toys import Aim, Echo, box

import hotlap
from hotlap.nn.policy import build_policy

ROWS = 20_000
OBS = np.zeros((ROWS, 1), np.float32)
THREE, SPAN = hotlap.DiscreteAction(classes=3, start=-1), hotlap.ContinuousAction.between([-10], [10])


def agent_with(action, biases, model=None, **networks):
    """Return an agent whose head ignores the observation, and outputs these biases."""
    spec = hotlap.Spec(slots=1, observations={"obs": hotlap.Group(shape=(1,))}, action=action)
    config = hotlap.ModelConfig(hidden=(4,), initial_std=0.1, **model or {})
    policy = build_policy(spec, config, hotlap.Networks(**networks), 0).requires_grad_(False)
    outputs = [module.output for module in policy.head.modules() if hasattr(module, "output")]
    for output, bias in zip(outputs, biases, strict=True):
        output.weight.zero_()
        output.bias[: len(bias)] = torch.tensor(bias)
    agent = hotlap.Agent(policy, None)
    agent.seed(0)
    return agent


def shares(actions, start=-1):
    return (np.bincount(actions - start, minlength=3) / len(actions)).tolist()


def test_a_categorical_policy_draws_legal_actions_by_their_probabilities():
    agent = agent_with(THREE, [np.log([0.2, 0.3, 0.5]).tolist()])
    assert shares(agent.act(OBS)) == [0, 0, 1]
    assert shares(agent.act(OBS, deterministic=False)) == pytest.approx([0.2, 0.3, 0.5], abs=0.015)
    masked = shares(agent.act(OBS, np.tile([True, True, False], (ROWS, 1)), deterministic=False))
    assert masked == pytest.approx([0.4, 0.6, 0], abs=0.015) and masked[2] == 0


def test_each_part_of_a_mixed_action_draws_from_its_own_distribution():
    pair = hotlap.MultiDiscreteAction(shape=(2,), classes=(3, 2), start=(0, 0))
    agent = agent_with({"gears": pair, "steer": SPAN}, [[0, 0, math.log(2), 0, math.log(3)], [0.5]])
    drawn = agent.act(OBS, deterministic=False)
    assert shares(drawn["gears"][:, 0], 0) == pytest.approx([0.25, 0.25, 0.5], abs=0.015)
    assert shares(drawn["gears"][:, 1], 0) == pytest.approx([0.25, 0.75, 0], abs=0.015)
    assert (drawn["steer"].mean(), drawn["steer"].std()) == pytest.approx((5, 1), abs=0.03)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("head", ["squashed", "deterministic"])
def test_a_bounded_policy_draws_around_its_action_even_in_the_warm_up(head, named):
    agent = agent_with({"steer": SPAN} if named else SPAN, [[0.0]], head=head, critic="twin")
    agent._policy.set_exploration(warming_up=True, **{"noise_std": 0.1} if head == "deterministic" else {})
    before = {name: values.clone() for name, values in agent.state_dict().items()}
    drawn = agent.act(OBS, deterministic=False)
    drawn = drawn["steer"] if named else drawn
    assert (drawn.mean(), drawn.std()) == pytest.approx((0, 1), abs=0.03)  # uniform actions would spread by 5.8
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("warmup", "epsilon"), [(100, 0.3), (0, 0.6)])
def test_action_values_explore_by_the_epsilon_reached_but_not_by_the_warm_ups(warmup, epsilon):
    settings = tiny("dqn", warmup_steps=warmup, epsilon_start=0.9, epsilon_end=0.3, epsilon_steps=128)
    agent = hotlap.train(Echo, **settings, steps=256, callback=lambda line: line["step"] < 64)
    obs = np.zeros(ROWS, int)
    agent.seed(0)
    others = (agent.act(obs, deterministic=False) != agent.act(obs)).mean()
    assert others == pytest.approx(epsilon * 2 / 3, abs=0.015)


def test_drawing_advances_memory_as_acting_does():
    hotlap.train(Aim, **TINY | {"model": {"hidden": [4], "memory": "gru", "memory_size": 4}}, steps=32, out="run")
    drawing, plain, fresh = (hotlap.load("run") for _ in range(3))
    obs = np.float32([[1, -1]])
    drawing.act(obs, deterministic=False)
    plain.act(obs)
    assert drawing.act(obs).tolist() == plain.act(obs).tolist() != fresh.act(obs).tolist()


def test_draws_follow_the_agents_seed_or_else_pytorchs():
    class Flat(gym.Env):
        observation_space, action_space = box(1), spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return OBS[0], {}

        def step(self, action):
            return OBS[0], 0.0, True, False, {}

    agent = hotlap.train(Flat, **TINY, steps=32)

    def drawn(seed_with, seed):
        seed_with(seed)
        return [agent.act(OBS[:50], deterministic=False).tolist() for _ in range(2)]

    for seed_with in (torch.manual_seed, agent.seed):
        first = drawn(seed_with, 1)
        assert first == drawn(seed_with, 1) != drawn(seed_with, 2) and first[0] != first[1]
    state = torch.get_rng_state()
    drawn(agent.seed, 3)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(hotlap.ConfigError, match="whole number"):
        agent.seed(0.5)
