import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers import TINY, engine, iterate, read_metrics, tiny
from hypothesis import given
from hypothesis import strategies as st
from toys import Aim, Constant, Counter, Echo, Scripted

import hotlap
from hotlap.data.minibatches import shuffled_minibatches


def test_the_logged_losses_by_hand():
    collector, ppo = engine(
        Counter, copies=1, horizon=2, epochs=1, minibatches=1, gamma=0.9, gae_lambda=0.5, value_coef=0.5,
        normalize_reward=False, normalize_advantage=False, entropy_coef=0.1, model={"hidden": ()},
    )  # fmt: skip
    ppo.policy.head.output.weight.data.zero_()  # both actions have probability 0.5
    ppo.policy.value_head.weight.data.fill_(5)  # V(0) = 0, V(1) = 5, and V(2) = 10 at the time limit
    batch = collector.next()
    batch.extras["log_prob"].copy_(torch.tensor([[0.25], [0.5]]).log())  # ratios of 2 and 1
    metrics = {name: value.item() for name, value in ppo.run_iteration(batch, 0.0).items()}

    # Errors: 1 + 0.9 * 5 - 0 = 5.5, and 2 + 0.9 * 10 - 5 = 6. Advantages: 8.2 and 6. Targets: 8.2 and 11.
    expected = {
        "policy_loss": -(1.2 * 8.2 + 6) / 2,
        "value_loss": (8.2**2 + 6**2) / 2,
        "entropy": math.log(2),
        "kl": (1 - math.log(2)) / 2,
        "clip_fraction": 0.5,
        "explained_variance": 1 - 1.1**2 / 1.4**2,
        # Only the second row is unclipped: the logits' weights and biases each get ±1.5. The critic's get 3 and 7.1.
        "grad_norm": math.sqrt(4 * 1.5**2 + 3**2 + 7.1**2),
        "updates": 1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@given(st.integers(1, 200), st.integers(1, 9))
def test_minibatches_hold_every_row_once(rows, count):
    index = shuffled_minibatches(rows, count, torch.Generator().manual_seed(rows))
    assert len(index) == count
    assert sorted(index[index < rows].tolist()) == list(range(rows))


@pytest.mark.parametrize(("horizon", "minibatches"), [(65, 2), (65, 64), (65, 65), (1, 1)])
def test_awkward_minibatches_stay_finite(horizon, minibatches):
    collector, ppo = engine(Aim, copies=1, horizon=horizon, minibatches=minibatches)
    metrics = iterate(collector, ppo)
    assert (
        all(map(math.isfinite, metrics.values()))
        and metrics["skipped_updates"] == 0
        and metrics["updates"] == 2 * minibatches
    )


@pytest.mark.parametrize(
    ("schedule", "shares"), [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_schedules(schedule, shares):
    hotlap.train(Aim, **tiny("ppo", schedule=schedule, lr=0.01), steps=96, out="run")
    assert [line["lr"] for line in read_metrics("run")] == pytest.approx([0.01 * share for share in shares])


@pytest.mark.parametrize(("target_kl", "lr"), [(1e-6, 4e-3 / 1.5), (1.0, 4e-3 * 1.5)])
def test_the_adaptive_rate_follows_the_kl(target_kl, lr):
    collector, ppo = engine(Scripted, schedule="adaptive", target_kl=target_kl, lr=4e-3, minibatches=1)
    assert iterate(collector, ppo)["lr"] == pytest.approx(lr)  # the first of the two updates has no KL yet


def test_an_entropy_bonus_widens_the_policy():
    collector, ppo = engine(Scripted, entropy_coef=10.0, lr=0.01)
    entropies = [iterate(collector, ppo)["entropy"] for _ in range(3)]
    assert entropies[0] < entropies[1] < entropies[2]


@pytest.mark.parametrize(
    ("ending", "reward", "normalize", "value"),
    [("truncated", 1, False, 5), ("truncated", 300, True, 1500), ("terminated", 300, True, 300)],
)
def test_the_critic_learns_the_true_value_in_reward_units(ending, reward, normalize, value):
    algo = {"gamma": 0.8, "lr": 0.01, "schedule": "linear", "normalize_reward": normalize, "horizon": 8, "epochs": 4}
    agent = hotlap.train(partial(Constant, reward, ending), **TINY | {"algo": algo}, steps=3200)
    assert agent.value([[0]]).item() == pytest.approx(value, rel=0.03)


@pytest.mark.parametrize("shared", [False, True])
def test_it_learns_discrete_actions_that_start_below_zero(shared):
    agent = hotlap.train(Echo, model={"shared": shared}, algo={"horizon": 16}, steps=3000, quiet=True)
    assert agent.act([-1, 0, 1]).tolist() == [-1, 0, 1]
    assert agent.act([-1, 1], mask=[[False, True, False], [True, False, True]]).tolist() == [0, 1]


def test_it_learns_continuous_actions_from_observations_near_1000():
    algo = {"horizon": 16, "gamma": 0, "schedule": "linear", "lr": 2e-3}
    agent = hotlap.train(partial(Aim, center=1000), algo=algo, steps=12_000, quiet=True)
    points = np.array([[-0.7, 0.7], [0.5, 0], [0, -0.5]])
    assert np.all(np.abs(agent.act(1000 + points) - Aim.best(points)) < [0.06, 1.5])


def test_the_defaults_learn_cartpole():
    agent = hotlap.train("gym:CartPole-v1", steps=80_000, quiet=True)
    assert hotlap.evaluate(agent, episodes=10)["return_mean"] >= 475


def test_a_seed_repeats_and_leaves_the_callers_state_alone():
    before = (torch.get_rng_state().tolist(), torch.get_num_threads())
    runs = [hotlap.train(Aim, **TINY, steps=64, seed=seed).state_dict()["actor.0.weight"] for seed in (1, 1, 2)]
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert (torch.get_rng_state().tolist(), torch.get_num_threads()) == before
