"""Filtered and prioritised PPO, V-trace, offloaded observations and the optimisers."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import TINY, assert_same_state, engine, iterate, read_metrics, tiny, weights
from torch import nn
from torch.testing import assert_close
from toys import Aim, Echo, Scripted

import hotlap
from hotlap import ConfigError, PPOConfig
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.muon import Muon, orthogonalize
from hotlap.algos.ppo import PPO
from hotlap.data.flat_rollout import FlatRollout
from hotlap.nn.policy import build_policy
from hotlap.ops.priorities import sample_distinct

PRIORITISED = {"granularity": "trajectory", "priority": 0.8, "vtrace": True}
MODES = {
    "plain": {},
    "filtered": {"advantage_filter": 0.3},
    "segments": {"granularity": "trajectory"},
    "vtrace": {"granularity": "trajectory", "vtrace": True},
    "prioritised": PRIORITISED,
}
every_mode = pytest.mark.parametrize("mode", MODES)


def ppo_for(reward, **settings):
    config = PPOConfig(**{"horizon": len(reward), "epochs": 1, "minibatches": 1, "gamma": 0, **settings})
    spec = Scripted().spec.model_copy(update={"slots": len(reward[0])})
    policy = build_policy(spec, hotlap.ModelConfig(hidden=()), config.networks, seed=0)
    return PPO(policy, config.resolved_for(policy, 1000), Accelerator(), seed=0)


def rows_of(ppo, reward, valid=None, progress=0):
    """With values of zero, and no episode's end."""
    reward = torch.tensor(reward, dtype=torch.float32)
    never = torch.zeros_like(reward, dtype=torch.bool)
    outcomes = {"reward": reward, "value": torch.zeros(len(reward) + 1, reward.shape[1]), "final_value": 0 * reward}
    outcomes |= {"terminated": never, "truncated": never, "valid": ~never if valid is None else torch.tensor(valid)}
    columns = {name: each for name, each in ppo.estimate(hotlap.Outcomes(**outcomes)).items() if each.ndim}
    batch = SimpleNamespace(obs={"obs": outcomes["value"]}, action=reward, extras={}, action_mask=None, memories=None)
    ppo._sampler.start(rollout := FlatRollout(batch, columns, ppo._layout))
    ppo.run_progress = progress
    return rollout.columns


def indices(ppo):
    return (rows.index for _ in range(ppo.config.epochs) for rows in ppo.minibatches())


def test_the_filter_by_hand():
    reward = [[-8, 1.9, 2, 100], [0.1, -3, 0, 0]]
    ppo = ppo_for(reward, advantage_filter=0.25, minibatches=4)
    rows_of(ppo, reward, valid=[[True, True, True, False], [True] * 4])
    assert {name: value.item() for name, value in ppo._sampler.metrics.items()} == pytest.approx(
        {"filter_threshold": 2, "kept_share": 3 / 7}
    )
    index = torch.stack(list(indices(ppo)))
    assert index.shape == (2, 2) and sorted(index.flatten().tolist()) == [0, 2, 5, 8]  # 8 is padding

    rows_of(ppo, reward, valid=[[False] * 4] * 2)  # leaves the average alone
    rows = rows_of(ppo, [[16, 2.4, 2.6, 0], [0] * 4])  # 0.75 * 8 + 0.25 * 16 = 10
    assert ppo._sampler.metrics["filter_threshold"] == 2.5 and rows["used"].nonzero().flatten().tolist() == [0, 2]


def test_dropped_steps_take_no_updates_and_no_part_in_the_advantages_statistics():
    reward = [[4, 8, *[0.01] * 8]]
    ppo = ppo_for(reward, advantage_filter=0.1, minibatches=5, epochs=3, normalize_advantage=True)
    rows = rows_of(ppo, reward)
    assert len(list(indices(ppo))) == 3 and rows["advantage"][:2].tolist() == pytest.approx([-1, 1])


def test_vtrace_by_hand_from_refreshed_values_and_ratios():
    reward = [[1]] * 4
    ppo = ppo_for(reward, gamma=0.5, gae_lambda=1, granularity="trajectory", vtrace=True, vtrace_rho=2, epochs=2)
    rows = rows_of(ppo, reward)
    minibatches = indices(ppo)
    next(minibatches)
    assert rows["advantage"].tolist() == [1.875, 1.75, 1.5, 1]
    value, ratio = torch.tensor([1.0, 0, 2, 50]), torch.tensor([3, 0.5, 1.5, 50])
    ppo._sampler.record(torch.arange(4), torch.tensor([True, True, True, False]), value, ratio)
    next(minibatches)
    # Errors 0, 2, -1, 1 times rho 2, 0.5, 1.5, 1 are 0, 1, -1.5, 1. The traces c are 1, 0.5, 1, 1.
    assert rows["advantage"].tolist() == [0.375, 0.75, -1, 1] and rows["target"].tolist() == [1.375, 0.75, 1, 1]


def test_priorities_and_annealed_weights_by_hand():
    reward = [[1, -4, 50], [0, 5, 50]]  # sizes 1 and 9, whose roots give shares of 1/4 and 3/4
    settings = {"granularity": "trajectory", "priority": 0.5, "priority_beta": 0.5, "minibatches": 3, "epochs": 200}
    ppo = ppo_for(reward, **settings)
    for progress, beta in ((0, 0.5), (1, 1)):
        rows = rows_of(ppo, reward, valid=[[True, True, False]] * 2, progress=progress)
        drawn = torch.cat(list(indices(ppo)))
        assert (drawn.bincount(minlength=3) / 600).tolist() == pytest.approx([0.25, 0.75, 0], abs=0.05)
        low, high = 0.5**-beta, 1.5**-beta
        assert rows["advantage"].tolist() == pytest.approx([low, -4 * high, 0, 0, 5 * high, 0], rel=1e-4)


def test_a_minibatch_never_holds_a_segment_twice():
    shares, generator = torch.tensor([0.97, 0.01, 0, 0.01, 0.01]), torch.Generator().manual_seed(0)
    for _ in range(20):
        assert sorted(sample_distinct(shares, torch.rand(5, generator=generator), 4).tolist()) == [0, 1, 3, 4]


def with_absences(number, step):
    step.terminated[1:3] = number % 4 == 1
    step.valid[1:3], step.valid[3] = number % 4 not in (1, 2), False


@every_mode
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_garbage_in_a_batchs_invalid_rows_gives_the_same_update(mode, memory):
    results = []
    for spoil in (False, True):
        settings = MODES[mode] | {"normalize_advantage": True, "entropy_coef": 0.1, "value_clip": 0.2}
        collector, ppo = engine(partial(Scripted, with_absences), model={"memory": memory}, **settings)
        for _ in range(2):
            batch = copy.deepcopy(collector.next())
            invalid = ~batch.valid
            assert 0.4 < invalid.float().mean() < 0.6
            columns = [batch.action, batch.reward, *batch.extras.values(), *(each[:-1] for each in batch.obs.values())]
            for column in columns if spoil else ():
                column[invalid] = 1000 * torch.randn(column[invalid].shape, generator=torch.Generator().manual_seed(0))
            metrics = {name: value.clone() for name, value in ppo.run_iteration(batch, 0.5).items()}
        results.append((metrics, ppo.policy.state_dict()))
    assert_close(*results, rtol=0, atol=0)
    assert metrics["skipped_updates"] == 0 and metrics["updates"] > 0


def test_explained_variance_is_that_of_the_values_before_the_update():
    plain, refreshed = (iterate(*engine(Aim, lr=0.1, **MODES[mode])) for mode in ("plain", "prioritised"))
    assert plain["explained_variance"] == refreshed["explained_variance"]


@pytest.mark.parametrize("settings", [MODES["filtered"] | {"minibatches": 8}, PRIORITISED | {"optimizer": "muon"}])
@pytest.mark.traced
def test_compiled_samplers_match_eager_ones_and_compile_once(settings):
    accel = Accelerator(compile_mode="default")
    fast, slow = (engine(partial(Scripted, with_absences), accel=each, **settings) for each in (accel, None))
    counts = [0]
    for progress in (0, 0.2, 0.4, 0.6):
        metrics = iterate(*fast, progress)
        assert metrics == pytest.approx(iterate(*slow, progress), rel=2e-3, abs=1e-4)
        counts.append(metrics["updates"])
    assert (accel.compile.mode, accel.compile.graphs) == ("default", 3 + ("priority" in settings))
    assert "priority" in settings or len(set(torch.tensor(counts).diff().tolist())) > 1


@every_mode
def test_each_mode_learns(mode):
    algo = MODES[mode] | {"horizon": 16, "lr": 3e-3}
    assert hotlap.train(Echo, algo=algo, steps=3000, quiet=True).act([-1, 0, 1]).tolist() == [-1, 0, 1]


@pytest.mark.parametrize("settings", [MODES["filtered"], PRIORITISED | {"priority_beta": 1, "optimizer": "muon"}])
def test_resuming_is_exact(settings):
    whole = hotlap.train(Aim, **tiny("ppo", **settings), steps=160)
    half = hotlap.train(Aim, **tiny("ppo", **settings), steps=96)
    assert_same_state(hotlap.resume(half.folder, steps=160, quiet=True), whole)
    logged = [[line.get("filter_threshold") for line in read_metrics(run.folder)] for run in (whole, half)]
    assert logged[0] == logged[1] and ("priority" in settings or len(set(logged[0])) == 5)


@pytest.mark.parametrize(
    ("mode", "model"),
    [(mode, {}) for mode in MODES] + [(mode, {"memory": "lstm"}) for mode in MODES if mode != "filtered"],
)
def test_offloading_changes_no_result(mode, model):
    runs = [
        hotlap.train(Aim, **tiny("ppo", **MODES[mode], cpu_offload=offload) | {"model": model}, steps=96, compile="off")
        for offload in (False, True)
    ]
    assert_same_state(*runs)


def test_offloaded_observations_may_visit_in_pieces():
    accel = Accelerator(offload=True)
    accel.max_inputs = 45
    pieces, whole = engine(Scripted, accel=accel), engine(Scripted)
    for _ in range(2):
        assert iterate(*pieces) == pytest.approx(iterate(*whole), rel=1e-3, abs=1e-5)
    assert_close(pieces[1].policy.state_dict(), whole[1].policy.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["filtered", "prioritised"])
def test_offloading_on_a_gpu(mode):
    away, there = (engine(Aim, accel=Accelerator("cuda", offload=offload), **MODES[mode]) for offload in (True, False))
    assert iterate(*away) == pytest.approx(iterate(*there), rel=1e-3, abs=1e-5)
    assert away[0].next().obs["obs"].is_pinned()


def test_a_setting_of_the_other_granularity_is_refused_unless_a_recipe_gave_it():
    with pytest.raises(ConfigError, match=r"algo\.priority has no effect, as it needs algo\.granularity=trajectory"):
        hotlap.train(Aim, **tiny("ppo", priority=0.5), steps=32)
    assert engine(Aim, priority=0.5)[1].config.priority == 0


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_orthogonalizing_keeps_directions_and_evens_out_sizes(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    sizes = u.T @ orthogonalize(u @ torch.diag(torch.tensor([50.0, 10, 3, 1])) @ v) @ v.T
    assert_close(sizes, torch.diag(sizes.diag()), atol=1e-4, rtol=0)
    assert sizes.diag().min() > 0.6 and sizes.diag().max() < 1.25


def test_muon_matches_pytorchs_on_hidden_matrices_and_adam_elsewhere():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))
    theirs, before = copy.deepcopy(ours), weights(ours)
    flat = Muon(ours, [ours[2]], 0.01, 1e9, 1e-5, weight_decay=0.5)
    peers = [
        torch.optim.Muon([theirs[0].weight], 0.01, weight_decay=0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs[0].bias, *theirs[2].parameters()], 0.01, eps=1e-5, weight_decay=0.5),
    ]
    for rows in torch.randn(4, 32, 5):
        gradients = torch.autograd.grad(ours(rows).square().sum(), list(ours.parameters()))
        flat.apply(nn.utils.parameters_to_vector(gradients), torch.tensor(True))
        theirs.zero_grad()
        theirs(rows).square().sum().backward()
        for peer in peers:
            peer.step()
    assert_close(weights(ours) - before, weights(theirs) - before, atol=1e-3, rtol=0)  # theirs iterates in bf16
    after = weights(ours)
    assert not flat.apply(torch.full_like(after, torch.nan), torch.tensor(True))[1] and torch.equal(
        weights(ours), after
    )


def test_adamw_shrinks_weights_and_adam_refuses_to():
    sizes = [
        hotlap.train(Aim, **tiny("ppo", lr=0.01, **settings), steps=96).state_dict()["actor.0.weight"].norm()
        for settings in ({}, {"optimizer": "adamw", "weight_decay": 1})
    ]
    assert sizes[1] / sizes[0] == pytest.approx(0.99**12, abs=0.02)
    with pytest.raises(ConfigError, match=r"needs algo\.optimizer=adamw"):
        hotlap.train(Aim, **TINY | {"algo": {"weight_decay": 0.1}})
