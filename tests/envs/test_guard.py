import math

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import TINY, as_on_an_accelerator, engine, iterate, read_metrics, weights
from torch.overrides import TorchFunctionMode
from toys import Aim, Echo, Scripted

import hotlap
from hotlap import ContinuousAction, DiscreteAction, GuardError, RunError
from hotlap.algos.parts.adam import Adam

BAD = [math.nan, math.inf, -math.inf]


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize(("action", "field"), [(None, "action"), (DiscreteAction(classes=2), "action logit")])
def test_a_non_finite_action_never_reaches_the_simulator_even_if_clipping_would_hide_it(bad, action, field):
    env = Scripted(action=action)
    collector, ppo = engine(lambda: env)
    collector.next()
    ppo.policy.head.output.bias.data[1] = bad
    with pytest.raises(GuardError, match=f"Non-finite {field} at step 8, slot 0, element 1"):
        collector.next()
    assert len(env.actions) == 8

    ppo.policy.head.output.bias.data[1] = 0  # no verdict is left over
    collector.next()
    assert len(env.actions) == 16


def test_a_finite_action_whose_control_overflows_is_stopped():
    env = Scripted(action=ContinuousAction(shape=(1,), low=[-1], high=[1], offset=[0], scale=[1e38]))
    collector, ppo = engine(lambda: env)
    ppo.policy.head.output.bias.data[0] = 100
    with pytest.raises(GuardError, match="Non-finite control at step 0, slot 0: inf"):
        collector.next()
    assert not env.actions


def spoil(field, value, when):
    def tamper(number, step):
        if number == when:
            {
                "reward": step.reward,
                "observation 'secret'": step.obs["secret"],
                "final observation 'seen'": step.final_obs["seen"],
            }[field][2] = value

    return lambda number, step: number and tamper(number, step)


@pytest.mark.parametrize("bad", [*BAD, 1e30])
@pytest.mark.parametrize(
    ("field", "when"),
    [
        ("reward", 19),
        ("reward", 24),
        ("observation 'secret'", 19),
        ("observation 'secret'", 24),
        ("final observation 'seen'", 20),
    ],
)
def test_bad_numbers_from_the_environment_stop_the_run_and_spoil_nothing(field, when, bad, tmp_path):
    env = Scripted(spoil(field, bad, when))
    with pytest.raises(GuardError, match=f"{field} at step {when}, slot 2"):
        hotlap.train(lambda: env, **TINY, steps=1000, checkpoint_seconds=0, out="run")
    assert env.closed and torch.stack(env.actions).isfinite().all()
    assert [line["step"] for line in read_metrics("run")] == [32, 64]
    assert hotlap.load("run").state_dict()["inputs.0.normalizer.moments.count"] == 64
    for path in tmp_path.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(path).values())


def test_garbage_in_invalid_rows_changes_nothing():
    def absent_for_a_while(garbage):
        def tamper(number, step):
            if 5 <= number < 10:  # slot 1 is truncated at step 5, and comes back at step 10
                step.valid[1] = False
                step.obs["seen"][1] = step.obs["secret"][1] = garbage
            if 5 < number <= 10:
                step.reward[1] = step.final_obs["seen"][1] = garbage
                step.terminated[1] = garbage != 0
            step.metrics = {"probe": step.reward}

        return lambda: Scripted(tamper)

    outcomes = []
    for garbage in (0, math.nan, 1e30):
        agent = hotlap.train(absent_for_a_while(garbage), **TINY, steps=59)
        lines = [
            {**line, "seconds": 0, "steps_per_second": 0, "compile_seconds": 0} for line in read_metrics(agent.folder)
        ]
        outcomes.append((agent.state_dict(), lines))
    assert [line["step"] for line in outcomes[0][1]] == [29, 59]
    for other in outcomes[1:]:
        torch.testing.assert_close(other, outcomes[0], rtol=0, atol=0)


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    READS = frozenset({"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"})
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.READS
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("horizon", [8, 40])
def test_the_host_reads_once_per_step_and_never_in_an_update(horizon):
    with as_on_an_accelerator():
        collector, ppo = engine(Scripted, horizon=horizon, schedule="adaptive")
        with HostReads() as collecting:
            batch = collector.next()
    with HostReads() as learning:
        ppo.observe(batch)
        ppo.update(0.0)
    assert collecting.count == horizon + 1  # The last is for the rollout's statistics.
    assert learning.count == 0


def test_non_finite_gradients_are_skipped_and_stop_the_run(monkeypatch):
    apply = Adam.apply
    monkeypatch.setattr(Adam, "apply", lambda self, gradient, wanted: apply(self, gradient * math.inf, wanted))
    collector, ppo = engine(Scripted)
    before = weights(ppo.policy)
    metrics = iterate(collector, ppo)
    assert (metrics["updates"], metrics["skipped_updates"]) == (0, 4)
    assert torch.equal(weights(ppo.policy), before)
    with pytest.raises(RunError, match="Every gradient was non-finite"):
        hotlap.train(Scripted, **TINY, steps=100)


def test_a_loaded_agent_is_guarded_too():
    agent = hotlap.train(Aim, **TINY, steps=1)
    with pytest.raises(GuardError, match="observation 'obs' in row 1, element 0: inf"):
        agent.act([[0, 0], [np.inf, 0]])
    with pytest.raises(GuardError, match="observation 'obs' at step 0, slot 0"):
        hotlap.evaluate(agent, env={"center": np.nan})


@pytest.mark.parametrize("bad", [math.nan, 7, -2])
def test_a_discrete_observation_outside_its_space_is_caught(bad):
    class Stray(Echo):
        def step(self, action):
            return bad, 0.0, False, False, {}

    with pytest.raises(GuardError, match=f"At step 1: Observation 'obs' in slot 0 is {bad}, outside -1 to 1"):
        engine(Stray)[0].next()
