"""Two real processes learn together, and each compares that with one learner on all the data."""

import math
import os
from functools import partial

import pytest
import torch
from helpers import engine, iterate, off_policy, weights
from torch.utils._pytree import tree_leaves
from toys import Aim, Echo, Scripted

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.ppo import PPO
from hotlap.data.joining import side_by_side
from hotlap.distributed.collectives import LOOPBACK
from hotlap.distributed.group import LearnerGroup
from hotlap.distributed.learners import spawned_group
from hotlap.distributed.processes import LocalWorkerGroup
from hotlap.nn.networks import Networks
from hotlap.nn.normalizer import Moments, pooled
from hotlap.nn.policy import build_policy

pytestmark = pytest.mark.skipif(os.name != "posix", reason="starts learners")

PPO_CASES = {
    "plain": {"normalize_advantage": True, "entropy_coef": 0.01},
    "adaptive": {"schedule": "adaptive", "target_kl": 1e-4, "lr": 0.005},
    "filtered": {"advantage_filter": 0.3, "normalize_advantage": True},
    "vtrace": {"vtrace": True, "granularity": "trajectory", "normalize_advantage": True},
    "offloaded": {"cpu_offload": True},
}
REPLAY_CASES = {"sac": Aim, "fastsac": Aim, "dqn": Echo}


def lopsided(rank):
    """Observations near 0 or 100, and half of the second learner's slots absent."""

    def tamper(number, step):
        step.obs["seen"] += 100 * rank
        step.valid[2:] = not rank
        step.reward *= 1 + 3 * rank

    return Scripted(tamper)


def state_of(learner):
    parts = [learner.policy, *learner._all_optimizers.values(), getattr(learner, "target", learner.policy)]
    return torch.cat([each.detach().double().flatten() for part in parts for each in tree_leaves(part.state_dict())])


def ppo_pair(group, **settings):
    """This learner, one that gets both halves, and a function that feeds them."""
    accel = partial(Accelerator, offload=settings.get("cpu_offload", False))
    engines = [engine(partial(lopsided, rank), accel=accel(), **{"minibatches": 1} | settings) for rank in range(2)]
    policy, config = engines[0][1].policy, engines[0][1].config
    whole = build_policy(policy.spec.model_copy(update={"slots": 8}), policy.config, Networks(), 0)
    own = PPO(build_policy(policy.spec, policy.config, Networks(), 0), config, accel(group=group), group.rank)
    alone = PPO(whole, config, accel(), 0)

    def feed(*learners):
        for _, acting in engines:
            acting.policy.load_state_dict(own.policy.state_dict())
        halves = [collector.next() for collector, _ in engines]
        batches = {own: halves[group.rank], alone: side_by_side(halves, torch.device("cpu"))}
        return [
            {name: value.item() for name, value in each.run_iteration(batches[each], 0).items()} for each in learners
        ]

    return own, alone, feed


def findings(group):
    found = {}
    for name, settings in PPO_CASES.items():
        own, alone, feed = ppo_pair(group, **settings)
        metrics = feed(own, alone)
        found[name] = state_of(own), state_of(alone), metrics
    for name, make_env in REPLAY_CASES.items():
        pair = [
            off_policy(make_env, name, accel=Accelerator(group=each), batch_size=15) for each in (group, LearnerGroup())
        ]
        metrics = [iterate(*each) for each in pair]
        found[name] = state_of(pair[0][1]), state_of(pair[1][1]), metrics

    own, _, feed = ppo_pair(group)
    before, loss = weights(own.policy), own.loss
    own.loss = lambda rows: (loss(rows)[0] * (math.nan if group.rank else 1), {})
    found["poisoned"] = feed(own)[0]["skipped_updates"], torch.equal(before, weights(own.policy))

    moments = Moments(1)
    for rows in ([[0.0, 2.0], [100.0]], [[], [10.0]]):
        with pooled(moments, group):
            own_rows = torch.tensor(rows[group.rank]).view(-1, 1)
            moments.update(own_rows, torch.ones(len(own_rows), dtype=torch.bool))
    found["moments"] = [each.item() for each in moments.buffers()]
    return group.all_gather(found)


def after_a_thousand_updates(group):
    own, _, feed = ppo_pair(group, schedule="adaptive", advantage_filter=0.3, minibatches=10, epochs=10)
    while feed(own)[0]["updates"] < 1000:
        pass
    states = [state_of(own)]
    for name in ("sac", "dqn"):
        collector, learner = off_policy(REPLAY_CASES[name], name, accel=Accelerator(group=group), updates_per_step=25)
        assert [iterate(collector, learner)["updates"] for _ in range(5)][-1] == 1000
        states.append(state_of(learner))
    return group.all_gather(torch.cat(states))


def in_two_processes(job):
    with spawned_group(partial(LocalWorkerGroup, ["Learner 1"], 1, math.inf), 2, LOOPBACK, 120, 0, job) as group:
        return job(group)


@pytest.fixture(scope="module")
def ranks():
    return in_two_processes(findings)


@pytest.mark.parametrize("name", [*PPO_CASES, *REPLAY_CASES])
def test_two_learners_on_unequal_halves_match_one_on_the_whole(ranks, name):
    own, alone, (metrics, expected) = ranks[0][name]
    torch.testing.assert_close(own, alone, rtol=1e-5, atol=1e-5)
    assert metrics == pytest.approx(expected, rel=1e-3, abs=1e-5) and metrics["updates"] > 0
    assert torch.equal(own, ranks[1][name][0])


@pytest.mark.slow
def test_learners_are_identical_after_a_thousand_updates():
    assert torch.equal(*in_two_processes(after_a_thousand_updates))


def test_one_learners_non_finite_gradient_makes_all_skip(ranks):
    assert ranks[0]["poisoned"] == ranks[1]["poisoned"] == (2, True)


def test_variance_includes_the_difference_between_learners(ranks):
    assert ranks[0]["moments"] == ranks[1]["moments"] == pytest.approx([4, 28, (4 + 10_000 + 100) / 4 - 28**2])


@pytest.mark.parametrize(("count", "size", "shares"), [(5, 2, [3, 2]), (8, 3, [3, 3, 2]), (2, 2, [1, 1])])
def test_shares_cover_everything_once(count, size, shares):
    teams = [type("Some", (LearnerGroup,), {"rank": rank, "world_size": size})() for rank in range(size)]
    assert [group.shard_size(count) for group in teams] == shares
    assert [each for group in teams for each in range(count)[group.shard_slice(count)]] == list(range(count))
