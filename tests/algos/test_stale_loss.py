"""A compiled run must not go on with values or weights that a user's algorithm has since replaced."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import hotlap
from hotlap.algos.parts import stale_loss
from hotlap.algos.parts.stale_loss import StaleLossCheck

WEIGHTS = {"effort": 0.5}


class Weighted(hotlap.PPO):
    def loss(self, rows):
        loss, metrics = super().loss(rows)
        return loss + WEIGHTS["effort"] * rows.parameters.square().mean(-1), metrics


def train(out, **settings):
    algo = {"name": Weighted, "horizon": 8, "epochs": 1, "minibatches": 2}
    fixed = {"num_envs": 2, "steps": 64, "model": {"hidden": [8]}, "compile": "kernels", "quiet": True}
    return hotlap.train("gym:CartPole-v1", algo=algo, out=out, **fixed, **settings)


@pytest.mark.slow
def test_a_run_stops_once_a_global_that_its_loss_reads_has_changed(tmp_path, monkeypatch):
    steps = []
    train(tmp_path / "steady", callback=lambda metrics: steps.append(metrics["step"]))
    assert steps == [16, 32, 48, 64]
    with pytest.raises(hotlap.ConfigError, match="A Python value that the loss reads has changed"):
        train(tmp_path / "annealed", callback=lambda metrics: monkeypatch.setitem(WEIGHTS, "effort", 0.25))


@pytest.mark.parametrize(
    "factor", [np.random.default_rng(0).random, lambda: WEIGHTS["effort"]], ids=["random", "tensor"]
)
def test_random_numbers_from_numpy_and_replaced_tensors_are_noticed(factor, monkeypatch):
    check = StaleLossCheck(lambda rows: [rows * factor()])
    monkeypatch.setitem(WEIGHTS, "effort", torch.ones(()))
    check.after_steps(1, [torch.ones(3)])
    monkeypatch.setitem(WEIGHTS, "effort", torch.zeros(()))
    with pytest.raises(hotlap.ConfigError, match="has changed"):
        check.after_steps(1, [torch.ones(3)])


def test_checks_grow_rarer_and_leave_no_trace(monkeypatch):
    monkeypatch.setattr(stale_loss, "CHECK_EVERY", 4)
    weight, checked, generator = torch.zeros(()), [], torch.get_rng_state()

    def loss(rows):
        checked.append(step)
        return [rows * weight.mul_(2) + torch.randn(3)]

    check = StaleLossCheck(loss)
    for step in range(1, 17):
        check.after_steps(1, [torch.ones(3)])
        assert weight == step - 1
        weight += 1
    assert checked == [1, 2, 4, 8, 12, 16]
    assert torch.equal(torch.get_rng_state(), generator)


def test_new_tensors_in_a_dict_of_arguments_are_no_change():
    seen, columns = [], {"advantage": torch.ones(3)}
    check = StaleLossCheck(lambda rows: seen.append(rows["advantage"].tolist()) or [-rows["advantage"]])
    check.after_steps(1, [columns])
    columns["advantage"] = torch.zeros(3)
    check.after_steps(1, [columns])
    assert seen == [[1, 1, 1]] * 2


class Doubling:
    """Assigns new memory to each weight, as PyTorch's `vector_to_parameters` does."""

    def __init__(self, policy, config, accel, seed):
        self.policy = policy

    def observe(self, batch): ...

    def update(self, progress):
        weights = list(self.policy.parameters())
        vector_to_parameters(2 * parameters_to_vector(weights), weights)
        return {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


def test_weights_that_compiled_acting_would_no_longer_see_are_refused(tmp_path):
    settings = {"algo": {"name": Doubling, "horizon": 8}, "num_envs": 2, "steps": 32, "model": {"hidden": [8]}}
    hotlap.train("gym:CartPole-v1", compile="off", out=tmp_path / "eager", quiet=True, **settings)
    with pytest.raises(hotlap.ConfigError, match=r"gave the policy's `\S+` new memory"):
        hotlap.train("gym:CartPole-v1", compile="kernels", out=tmp_path / "compiled", quiet=True, **settings)


class Annealed(hotlap.PPO):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.effort = 0.0

    def update(self, progress):
        self.effort = 100 * progress
        return super().update(progress)

    def loss(self, rows):
        loss, metrics = super().loss(rows)
        return loss, metrics | {"effort": torch.full_like(loss, self.effort)}


def test_a_run_on_kernels_continues_eagerly_with_the_new_value(fallback_allowed, caplog):
    seen = []
    algo = {"name": Annealed, "horizon": 8, "epochs": 1, "minibatches": 2}
    settings = {"num_envs": 2, "steps": 64, "model": {"hidden": [8]}, "compile": "kernels", "quiet": True}
    hotlap.train("gym:CartPole-v1", algo=algo, **settings, callback=lambda metrics: seen.append(metrics["effort"]))
    assert seen == [0, 25, 50, 75]
    assert caplog.text.count("continues eagerly") == 1 and "`effort` has changed" in caplog.text
