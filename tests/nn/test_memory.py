import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, assert_same_state, engine, iterate, slow
from torch.testing import assert_close
from toys import Aim, Scripted

import hotlap
from hotlap.algos.parts.estimator import bootstrap_values
from hotlap.nn.memory import Memory

KINDS = pytest.mark.parametrize("kind", ["lstm", "gru"])


class Recall(gym.Env):
    """Shows a sign once, and pays for naming it three steps later."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.age = self.np_random.integers(2), 0
        return self.sign, {}

    def step(self, action):
        self.age += 1
        return 2, float(self.age == 4 and action == self.sign), self.age == 4, False, {}


def uneven():
    """Slot 0 terminates at step 3, slot 1 is truncated at step 6, and slot 2 is absent from step 2 to step 4."""

    def tamper(number, step):
        if number:
            step.truncated = torch.tensor([False, number == 6, False, False])
            step.terminated = torch.tensor([number == 3, False, number == 2, False])
            step.valid = torch.tensor([True, True, number not in (2, 3), True])

    return Scripted(tamper)


@KINDS
def test_a_cell_matches_pytorchs(kind):
    torch.manual_seed(0)
    ours, theirs = Memory(kind, 3, 5), {"lstm": torch.nn.LSTMCell, "gru": torch.nn.GRUCell}[kind](3, 5)
    weights = {"weight_ih": ours.input.weight, "bias_ih": ours.input.bias, "weight_hh": ours.recurrent.T}
    theirs.load_state_dict(weights | {"bias_hh": torch.zeros_like(ours.input.bias)})
    inputs, state = torch.randn(4, 3), torch.randn(4, ours.state_width)
    expected = torch.cat(theirs(inputs, state.chunk(2, -1)), -1) if kind == "lstm" else theirs(inputs, state)
    assert_close(ours(inputs, state, None), (expected[:, :5], expected))


@KINDS
def test_a_sequence_has_the_outputs_and_gradients_of_its_steps(kind):
    torch.manual_seed(0)
    memory, inputs, first = Memory(kind, 3, 5), torch.randn(7, 4, 3, requires_grad=True), torch.rand(7, 4) < 0.3
    start, weights = torch.randn(4, memory.state_width), torch.randn(28, 5)
    state, steps = start, []
    for row, begins in zip(inputs, first, strict=True):
        output, state = memory(row, state, begins)
        steps.append(output)
    outputs, last = memory(inputs.flatten(0, 1), start, first)
    assert_close((outputs, last), (torch.cat(steps), state))
    leaves = [inputs, *memory.parameters()]
    assert_close(*(torch.autograd.grad((each * weights).sum(), leaves) for each in (outputs, torch.cat(steps))))


@KINDS
def test_only_the_slot_that_ended_forgets_and_bootstrapping_advances_nothing(kind):
    collector, ppo = engine(uneven, model={"memory": kind}, segment=4)
    policy, batch = ppo.policy, collector.next()
    assert batch.memories.first.nonzero().tolist() == [
        *([0, slot] for slot in range(4)),
        *([2, 2], [3, 0], [3, 2], [4, 2], [6, 1]),
    ]

    def remembered(slot, start, end):
        """The state and the value after reading only these steps, from nothing."""
        state, value = policy.initial_state(1), None
        for t in range(start, end):
            _, value, state = policy.forward_with_value({k: v[t, slot, None] for k, v in batch.obs.items()}, state)
        return state, value

    starts = batch.memories.starts.clone()
    assert_close(starts[1, [0, 1, 3]], torch.cat([remembered(*span)[0] for span in [(0, 3, 4), (1, 0, 4), (3, 0, 4)]]))
    assert_close(starts[2], torch.cat([remembered(slot, start, 8)[0] for slot, start in enumerate([3, 6, 4, 0])]))

    with torch.no_grad():
        bootstrap = bootstrap_values(policy, batch)
    (row,) = (batch.final_rows == 5 * 4 + 1).nonzero()
    final = policy.value({name: values[row] for name, values in batch.final_obs.items()}, remembered(1, 0, 6)[0])
    assert_close(bootstrap["final"][5, 1], final[0])
    assert_close(bootstrap["every"][8, 3], remembered(3, 0, 9)[1][0])
    ppo.observe(batch)
    assert_close(collector.next().memories.starts[0], starts[2], rtol=0, atol=0)


@KINDS
@pytest.mark.parametrize("settings", [{"segment": 2}, {"model": {"shared": True}}])
def test_learning_replays_the_states_that_acted(kind, settings):
    settings = settings | {"model": {"memory": kind, **settings.get("model", {})}}
    collector, ppo = engine(uneven, **settings, epochs=1, minibatches=1, lr=0.05)
    for _ in range(3):
        metrics = iterate(collector, ppo)
        assert abs(metrics["kl"]) < 1e-6 and metrics["clip_fraction"] == 0


@pytest.mark.parametrize(("kind", "low", "high"), [("lstm", 1, 1), slow("gru", 1, 1), ("none", 0.3, 0.7)])
def test_only_memory_recalls_a_sign(kind, low, high):
    settings = {"algo": {"horizon": 8, "lr": 0.01}, "model": {"memory": kind}}
    settings["model"] |= {} if kind == "none" else {"memory_size": 16}
    agent = hotlap.train(Recall, **settings, steps=2500, quiet=True)
    assert low <= hotlap.evaluate(agent, episodes=200)["return_mean"] <= high


@KINDS
def test_an_agent_keeps_its_state_row_by_row(kind):
    agent = hotlap.train(Aim, **TINY, **{"model.memory": kind, "algo.lr": 0.02}, steps=96)
    obs, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 2, 2)), copy.deepcopy(agent)
    agent.act(obs[0])
    np.testing.assert_array_equal(agent.value(obs[1]), agent.value(obs[1]))
    same = np.isclose(agent.act(obs[1], first=[True, False]), fresh.act(obs[1]), rtol=0, atol=1e-6)
    assert same.tolist() == [[True, True], [False, False]]


def test_a_run_with_memory_resumes_bit_for_bit():
    settings = {**TINY, "model.memory": "lstm"}
    hotlap.train(Aim, **settings, steps=64, out="halves")
    assert_same_state(hotlap.resume("halves", steps=128, quiet=True), hotlap.train(Aim, **settings, steps=128))


@pytest.mark.parametrize(
    ("algo", "message"), [({"granularity": "transition"}, "learns from segments"), ({"segment": 3}, "must divide")]
)
def test_settings_that_break_sequences_are_refused(algo, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        hotlap.train(Aim, model={"memory": "gru"}, algo=algo)
