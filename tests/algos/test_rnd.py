"""Random network distillation."""

import math
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    TINY_ARGUMENTS,
    as_on_an_accelerator,
    assert_same_state,
    engine,
    iterate,
    read_metrics,
    slow,
    tiny,
    weights,
)
from toys import Aim, Counter, Scripted

import hotlap
from hotlap.accel.accelerator import Accelerator

RND = {"weight": 0.5, "hidden": [8], "features": 4}


class Corridor(gym.Env):
    """Pays 1 at the far end of 30 cells, within 40 steps. Which action leads forward is drawn for each cell."""

    observation_space, action_space = spaces.Discrete(31), spaces.Discrete(2)
    forward = np.random.default_rng(0).integers(2, size=30)

    def reset(self, *, seed=None, options=None):
        self.cell = self.steps = 0
        return 0, {}

    def step(self, action):
        self.cell, self.steps = max(0, self.cell + (1 if action == self.forward[self.cell] else -1)), self.steps + 1
        return self.cell, float(self.cell == 30), self.cell == 30, self.steps == 40, {}


def linear_rnd(make_env, horizon, **rnd):
    """The target gives (3x, 4x) and the predictor zero, so the error is 5|x| of the normalised state x."""
    collector, ppo = engine(
        make_env, copies=1, horizon=horizon, epochs=1, minibatches=1, gamma=0.5, normalize_reward=False,
        rnd={"hidden": [], "features": 2, **rnd},
    )  # fmt: skip
    networks = ppo._rnd.networks
    networks.target.layers[0].weight.data.copy_(torch.tensor([[3.0], [4.0]]))
    networks.predictor.layers[0].weight.data.zero_()
    return collector.next(), ppo


# The three steps lead to 1, to the final observation 2, and to 1 again. Their mean is 4/3 and their variance 2/9.
ERRORS = 5 * np.array([1, 2, 1]) / math.sqrt(2)
SUMS = np.array([ERRORS[0], ERRORS[1] + 0.5 * ERRORS[0], ERRORS[2]])


@pytest.mark.parametrize(
    ("rnd", "bonus"),
    [
        ({"weight": 0.1, "normalize_bonus": False}, 0.1 * ERRORS),
        ({"weight": 0.1}, 0.1 * ERRORS / math.sqrt(np.mean(SUMS**2))),
        ({"weight": {"start": 0.4, "end": 0}, "normalize_bonus": False}, 0.3 * ERRORS),
    ],
)
def test_the_bonus_and_the_predictors_step_by_hand(rnd, bonus):
    batch, ppo = linear_rnd(Counter, 3, lr=0.01, **rnd)
    seen, estimate = [], ppo._estimator._estimate
    ppo._estimator._estimate = lambda outcomes: seen.append(outcomes.reward) or estimate(outcomes)
    metrics = ppo.run_iteration(batch, 0.25)
    assert seen[0].flatten().tolist() == pytest.approx(np.add([1, 2, 1], bonus))
    assert batch.reward.flatten().tolist() == [1, 2, 1]
    assert (float(metrics["rnd/bonus"]), float(metrics["rnd/loss"])) == pytest.approx((bonus.mean(), (9 + 16) / 2))
    # Adam's first step is its rate, towards the target.
    networks = ppo._rnd.networks
    assert networks.predictor.layers[0].weight.flatten().tolist() == pytest.approx([0.01, 0.01])
    assert networks.target.layers[0].weight.flatten().tolist() == [3, 4]


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_only_a_step_that_leads_to_a_state_earns_a_bonus(on_accelerator):
    def tamper(number, step):
        step.valid[1] = number != 2  # This agent vanishes in the second step, and its third row is invalid.
        step.terminated[2] = number == 1
        step.obs["seen"][:] = number
        for values in (step.final_obs or {}).values():
            values[:] = 50

    with as_on_an_accelerator() if on_accelerator else nullcontext():
        collector, ppo = engine(partial(Scripted, tamper), horizon=6, rnd=RND | {"groups": "seen"})
        batch = collector.next()
    paid = ppo._rnd.rewarded(batch).reward != batch.reward
    assert (~paid).nonzero().tolist() == [[0, 2], [1, 1], [2, 1]]
    moments = ppo._rnd.networks.inputs[0].normalizer.moments
    assert moments.mean.tolist() == pytest.approx([(4 * (1 + 2 + 3 + 4 + 50 + 6) - 1 - 2 - 3) / 21] * 3)


def test_the_bonus_is_in_no_return_and_the_networks_are_in_no_policy():
    plain = hotlap.train(Counter, **tiny("ppo"), steps=32, out="plain")
    curious = hotlap.train(Counter, **tiny("ppo", rnd=RND), steps=32, out="curious")
    (line,) = read_metrics("curious")
    assert line["return_mean"] == 3 and line["rnd/bonus"] > 0.1
    assert plain.state_dict().keys() == curious.state_dict().keys()


@pytest.mark.parametrize("extra", [{}, slow({"learners": 2}), slow({"model": {"memory": "gru", "memory_size": 4}})])
def test_resuming_is_exact(extra):
    symmetry = {"augment": True, "observations": {"obs": {"signs": -1}}, "action": {"signs": -1}}
    settings = tiny(
        "ppo",
        rnd=RND | {"weight": {"start": 1, "end": 0}},
        horizon=7,
        **{} if "model" in extra else {"symmetry": symmetry},
    )
    settings |= extra | {"steps": 112}
    whole = hotlap.train(Aim, **settings)
    hotlap.train(Aim, **settings, out="run", callback=lambda metrics: metrics["step"] < 56)
    assert_same_state(whole, hotlap.resume("run", quiet=True))


@pytest.mark.slow
def test_workers_get_the_bonus_too():
    hotlap.train(Counter, **tiny("ppo", rnd=RND), workers=2, steps=96, out="run")
    assert [(line["return_mean"], line["rnd/bonus"] > 0.1) for line in read_metrics("run")] == [(3, True)] * 3


@pytest.mark.parametrize(("change", "kept"), [({"lr": 1e-9}, True), ({"hidden": [8, 8]}, False)])
def test_a_branch_keeps_the_networks_if_they_fit(caplog, change, kept):
    hotlap.train(Counter, **tiny("ppo", rnd=RND | {"lr": 0.05}), steps=256, out="old")
    hotlap.train(Counter, branch="old", algo={"rnd": change}, steps=32, out="new", quiet=True)
    first, last, new = (read_metrics(run)[at]["rnd/loss"] for run, at in (("old", 0), ("old", -1), ("new", 0)))
    assert last < first / 10 and (new < first / 10) == kept
    assert ("the RND networks" in caplog.text) != kept


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo.rnd.hidden=8", "algo.rnd.hidden has no effect, as it needs algo.rnd.weight"),
        ("algo.rnd.weight=1 algo.rnd.groups=sen", "Did you mean 'seen'"),
        (
            "algo.rnd.weight=1 algo.rnd.groups=secret model.actor_groups=seen model.critic_groups=seen",
            "no network reads",
        ),
        ("algo.rnd.weight=1 algo.cpu_offload=true", "can't go with algo.cpu_offload"),
        ("algo.rnd.weight=1 algo=pqn", "so it needs algo=ppo"),
        ("algo.rnd.weight=-1", "'algo.rnd.weight'"),
    ],
)
def test_bad_settings_are_refused(command, arguments, message):
    result = command("train", "toys:Scripted", *TINY_ARGUMENTS, *arguments.split())
    assert result.returncode and message in result.stderr


class Pictures(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (3, 12, 12), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(3, 12, 12), dtype=np.uint8), 0.0, False, False, {}


def test_images_go_through_a_cnn_and_may_be_taken_in_pieces():
    results = []
    for max_inputs in (10**7, 4000):
        accel = Accelerator()
        accel.max_inputs = max_inputs
        collector, ppo = engine(Pictures, accel=accel, model={"cnn": {"features": 8}}, rnd=RND)
        metrics = iterate(collector, ppo)
        results.append([metrics["rnd/bonus"], metrics["rnd/loss"]])
    assert results[0] == pytest.approx(results[1], rel=1e-4)
    assert any(isinstance(each, torch.nn.Conv2d) for each in ppo._rnd.networks.predictor.modules())


@pytest.mark.slow
@pytest.mark.parametrize("make_env", [Scripted, Corridor])
def test_generated_kernels_give_the_eager_weights(make_env):
    results = []
    for mode in ("off", "kernels"):
        rnd = RND | {"weight": {"start": 1, "end": 0}}
        collector, ppo = engine(make_env, accel=Accelerator(compile_mode=mode), rnd=rnd)
        bonuses = [iterate(collector, ppo, progress)["rnd/bonus"] for progress in (0, 0.4, 0.8)]
        results.append((weights(ppo.policy), weights(ppo._rnd.networks), torch.tensor(bonuses)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "solved"), [(0, 0), (0.1, 1)])
def test_it_finds_a_reward_that_plain_ppo_never_does(weight, solved):
    agent = hotlap.train(Corridor, algo={"rnd": {"weight": weight}}, steps=60_000, quiet=True)
    assert hotlap.evaluate(agent, episodes=2)["return_mean"] == solved
