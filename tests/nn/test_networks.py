import copy

import numpy as np
import pytest
import torch
from helpers import weights
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal
from torch.testing import assert_close
from toys import Scripted

from hotlap import ConfigError, ContinuousAction, DiscreteAction, ModelConfig
from hotlap.algos.parts.adam import Adam
from hotlap.nn.heads.stochastic import CategoricalHead, GaussianHead
from hotlap.nn.networks import Networks
from hotlap.nn.normalizer import Normalizer, ReturnScale
from hotlap.nn.policy import Policy, build_policy

YES = torch.tensor(True)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.sampled_from([0, 1000]))
def test_normalizer_matches_numpy_over_the_valid_rows(sizes, center):
    rng, normalizer, seen = np.random.default_rng(sum(sizes)), Normalizer(2), []
    for size in [*sizes, 2]:
        rows = rng.normal(center, 3, (size + 3, 2)).astype(np.float32)
        rows[size:] = np.nan
        normalizer.moments.update(torch.from_numpy(rows), torch.arange(size + 3) < size)
        seen.append(rows[:size].astype(float))
    everything = np.concatenate(seen)
    assert normalizer.moments.count == len(everything)
    np.testing.assert_allclose(normalizer.moments.mean, everything.mean(0), atol=1e-3)
    np.testing.assert_allclose(normalizer.moments.variance, everything.var(0), rtol=1e-3)


def test_normalizer_standardises_and_clips():
    normalizer = Normalizer(1)
    normalizer.moments.update(torch.tensor([[8.0], [12.0]]), torch.ones(2, dtype=torch.bool))
    assert normalizer(torch.tensor([[3.0]])).item() == 3
    normalizer.refresh()
    assert_close(normalizer(torch.tensor([[10.0], [13.0], [1e9]])), torch.tensor([[0.0], [1.5], [10.0]]))


@pytest.mark.parametrize(("returns", "unit"), [([1.0, 7.0], 5), ([3.0, 3.0], 3), ([0.0, 0.0], 1)])
def test_return_scale(returns, unit):
    scale = ReturnScale()
    scale.update(torch.tensor(returns), torch.ones(2, dtype=torch.bool))
    assert scale.unit.item() == pytest.approx(unit)


def test_gaussian_head_matches_torch():
    head = GaussianHead(4, ContinuousAction.between([0, -5], [1, 20]), initial_std=0.5)
    mean, action = torch.randn(2, 7, 2, generator=torch.Generator().manual_seed(0))
    assert_close(head.log_prob(mean, action), Normal(mean, 0.5).log_prob(action).sum(-1))
    assert_close(head.entropy(mean), Normal(mean, 0.5).entropy().sum(-1))
    assert_close(head.sample(mean, action), mean + 0.5 * action)


@pytest.mark.parametrize("log_std", [-1e30, 1e30])
def test_the_spread_is_positive_and_finite_whatever_its_parameter(log_std):
    head = GaussianHead(4, ContinuousAction.between([-1], [1]), initial_std=1)
    head.log_std.data.fill_(log_std)
    action = head.sample(torch.zeros(1, 1), torch.ones(1, 1))
    assert 0 < action.item() < 100
    assert head.log_prob(torch.zeros(1, 1), action).isfinite()


def test_categorical_head_matches_torch_and_samples_in_proportion():
    head, logits = CategoricalHead(4, DiscreteAction(classes=3)), torch.tensor([[0.1, 0.2, 0.7]]).log() + 3
    noise = torch.empty(20_000, 3)
    head.fill_noise(noise, torch.Generator().manual_seed(0))
    action = head.sample(logits, noise)
    assert_close(action.bincount() / len(action), torch.tensor([0.1, 0.2, 0.7]), atol=0.01, rtol=0)
    assert_close(head.log_prob(logits, action), Categorical(logits=logits).log_prob(action))
    assert_close(head.entropy(logits), Categorical(logits=logits).entropy())


def test_each_network_reads_its_own_groups():
    env = Scripted()
    policy, obs = build_policy(env.spec, ModelConfig(actor_groups=["seen"]), Networks(), 0), env.reset(0).obs
    other = {**obs, "secret": obs["secret"] + 1}
    assert torch.equal(policy(obs)[0], policy(other)[0])
    assert not torch.equal(policy.value(obs), policy.value(other))


@pytest.mark.parametrize("settings", [{}, {"shared": True}, {"actor_groups": ["seen"]}, {"hidden": []}])
def test_the_joint_forward_pass_matches_the_separate_ones(settings):
    env = Scripted()
    policy, obs = build_policy(env.spec, ModelConfig(**settings), Networks(), 0), env.reset(0).obs
    assert_close(policy.forward_with_value(obs), (policy(obs)[0], policy.value(obs), None))


@pytest.mark.parametrize("shared", [True, False])
def test_the_critic_trains_the_actors_layers_only_when_shared(shared):
    env = Scripted()
    policy = build_policy(env.spec, ModelConfig(shared=shared), Networks(), 0)
    policy.value(env.reset(0).obs).sum().backward()
    assert (policy.actor[0].weight.grad is not None) == shared


def test_a_shared_network_needs_the_same_groups():
    with pytest.raises(ConfigError, match="same"):
        Policy(Scripted().spec, ModelConfig(shared=True, actor_groups=["seen"], critic_groups=["secret"]))


def test_flat_adam_matches_torch_with_clipping():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    theirs = copy.deepcopy(ours)
    flat, adam = Adam(ours, 0.01, 0.5, epsilon=1e-5), torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for size in (0.01, 10, 0.1, 3, 1) * 4:
        inputs = torch.randn(8, 3)
        gradients = torch.autograd.grad(size * ours(inputs).square().mean(), list(ours.parameters()))
        norm, _ = flat.apply(torch.nn.utils.parameters_to_vector(gradients), YES)
        adam.zero_grad()
        (size * theirs(inputs).square().mean()).backward()
        assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5))
        adam.step()
    assert_close(weights(ours), weights(theirs))


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(("gradient", "wanted"), [(np.nan, True), (np.inf, True), (1e30, True), (1.0, False)])
def test_a_skipped_step_changes_nothing(gradient, wanted, steps_before):
    layer = torch.nn.Linear(1, 1)
    optimizer = Adam(layer, 0.1, 1.0)
    for _ in range(steps_before):
        optimizer.apply(torch.ones(2), YES)
    before = copy.deepcopy([layer.state_dict(), optimizer.state_dict()])
    assert not optimizer.apply(torch.tensor([1.0, gradient]), torch.tensor(wanted))[1]
    assert_close([layer.state_dict(), optimizer.state_dict()], before, rtol=0, atol=0)
