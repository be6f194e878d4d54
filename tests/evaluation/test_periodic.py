"""What happens between iterations: the callback, and evaluation."""

import random

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_state, read_metrics
from toys import Aim, Constant

import hotlap
from hotlap import ConfigError


@pytest.mark.parametrize("no", [False, np.False_])
def test_a_callback_sees_each_iteration_and_stops_a_run_that_can_go_on(no):
    seen = []

    def callback(metrics):
        seen.append(dict(metrics))
        metrics.clear()
        return no if len(seen) == 3 else [None, True][len(seen) % 2]

    stopped = hotlap.train(Aim, **TINY, steps=160, callback=callback, out="run")
    assert seen == read_metrics("run") and seen[-1]["step"] == 96
    assert_same_state(stopped, hotlap.train(Aim, **TINY, steps=96))
    assert_same_state(hotlap.resume("run", callback=callback, quiet=True), hotlap.train(Aim, **TINY, steps=160))
    assert seen == read_metrics("run")


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        hotlap.train(Aim, **TINY, steps=160, callback=lambda metrics: 1 / (metrics["step"] - 64), out="run")
    assert_same_state(hotlap.load("run"), hotlap.train(Aim, **TINY, steps=64))


class Careless(Aim):
    """Seeds the global generators and draws from them, as many environments do."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            for seed_with in (random.seed, np.random.seed, torch.manual_seed):
                seed_with(seed % 2**32)
        return super().reset(seed=seed)

    def _observe(self):
        return super()._observe() + np.float32(random.random() + np.random.rand() + torch.rand(()).item())


@pytest.mark.parametrize(("make_env", "memory"), [(Aim, "none"), (Aim, "lstm"), (Careless, "none")])
def test_evaluating_changes_nothing_that_is_trained(make_env, memory):
    settings = {**TINY, "model.memory": memory, "steps": 224}
    agent = hotlap.train(make_env, **settings, eval_every=80, eval_episodes=3, out="run")
    assert_same_state(agent, hotlap.train(make_env, **settings))
    scores = {line["step"]: line["eval_return_mean"] for line in read_metrics("run") if "eval_return_mean" in line}
    assert list(scores) == [96, 160, 224]
    assert scores[224] == hotlap.evaluate(agent, episodes=3)["return_mean"]


def test_the_best_evaluation_is_kept_through_pruning_and_resuming():
    pay = [1.0]

    def next_pay(metrics):
        pay[0] = 5.0 if metrics["step"] == 32 else -metrics["step"]

    def make_env():
        return Constant(pay[0])  # training's copies keep paying 1, which beats every later evaluation

    options = {"callback": next_pay, "checkpoint_seconds": 0}
    hotlap.train(make_env, **TINY, **options, steps=256, eval_every=64, eval_episodes=1, out="run")
    hotlap.resume("run", make_env, **options, steps=384, quiet=True)
    assert [line.get("eval_return_mean") for line in read_metrics("run")[:4]] == [None, 5, None, -96]
    assert_same_state(hotlap.load("run", checkpoint="best"), hotlap.train(Constant, **TINY, steps=64))


def test_a_failing_evaluation_loses_nothing():
    class Flaky(Aim):
        def step(self, action):
            assert not (broken and self not in training), "the second simulator is down"
            training.add(self)
            return super().step(action)

    training, broken = set(), []
    with pytest.raises(AssertionError, match="is down"):
        hotlap.train(Flaky, **TINY, steps=128, eval_every=64, callback=broken.append, out="run")
    assert_same_state(hotlap.resume("run", Aim, quiet=True), hotlap.train(Aim, **TINY, steps=128))
    assert [line["step"] for line in read_metrics("run")] == [32, 64, 96, 128]


def test_evaluation_needs_an_environment_of_its_own(tmp_path):
    only = Aim()
    with pytest.raises(ConfigError, match="needs a second environment"):
        hotlap.train(lambda: only, num_envs=1, eval_every=10)
    assert not list(tmp_path.iterdir())


def test_every_environment_is_closed_once():
    class Counted(Aim):
        closes = 0

        def close(self):
            self.closes += 1

    made = []
    hotlap.train(lambda: made.append(Counted()) or made[-1], **TINY, steps=64, eval_every=32, eval_episodes=2)
    assert {env.closes for env in made} == {1}
