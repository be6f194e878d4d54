import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from hotlap.ops.losses import clipped_policy_loss, clipped_value_loss, sampled_kl
from hotlap.ops.masked import explained_variance, masked_mean, standardize
from hotlap.ops.returns import episode_sums, generalized_advantages
from hotlap.ops.schedules import adapt_to_kl, cosine_decay, linear_decay

NAN = math.nan


def column(*values):
    return tensor(values).unsqueeze(1)


def test_gae_by_hand():
    never = column(False, False, False)
    advantage = generalized_advantages(
        column(1.0, 2.0, 3.0), column(0.5, 1.0, 1.5, 2.0), column(NAN, NAN, NAN), never, never, ~never, 0.9, 0.5
    )
    # The errors are 1.4, 2.35 and 3.3, and the trace decays by 0.45.
    assert_close(advantage, column(3.12575, 3.835, 3.3))


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10.0), (True, True, 1.0), (True, False, 1.0)]
)
def test_a_time_limit_bootstraps_from_the_final_observation_and_stops_the_trace(terminated, truncated, target):
    advantage = generalized_advantages(
        reward=column(1.0, 500.0),
        value=column(0.0, -100.0, 0.0),
        final_value=column(10.0, NAN),
        terminated=column(terminated, False),
        truncated=column(truncated, False),
        valid=column(True, True),
        gamma=0.9,
        gae_lambda=0.95,
    )
    assert advantage[0].item() == pytest.approx(target)


@given(st.integers(1, 40), st.integers(0, 1000))
def test_gae_matches_the_plain_recursion(horizon, seed):
    rng = torch.Generator().manual_seed(seed)
    reward, final_value = torch.randn(2, horizon, 3, generator=rng)
    value = torch.randn(horizon + 1, 3, generator=rng)
    terminated, truncated, invalid = torch.rand(3, horizon, 3, generator=rng) < 0.15
    reward[invalid] = NAN
    advantage = generalized_advantages(reward, value, final_value, terminated, truncated, ~invalid, 0.9, 0.8)
    for slot in range(3):
        running = 0.0
        for t in reversed(range(horizon)):
            if invalid[t, slot]:
                running = 0.0
            elif terminated[t, slot]:
                running = reward[t, slot] - value[t, slot]
            elif truncated[t, slot]:
                running = reward[t, slot] + 0.9 * final_value[t, slot] - value[t, slot]
            else:
                running = reward[t, slot] + 0.9 * value[t + 1, slot] - value[t, slot] + 0.72 * running
            assert advantage[t, slot].item() == pytest.approx(float(running), abs=1e-4)


def test_episode_sums_restart_and_carry():
    sums, carry = episode_sums(column(1.0, 2.0, 4.0, 8.0), column(False, True, False, False), tensor([10.0]), 0.5)
    assert_close(sums, column(6.0, 5.0, 4.0, 10.0))
    assert carry.item() == 10
    assert episode_sums(column(1.0), column(True), tensor([3.0]))[1].item() == 0


def test_policy_loss_clips_only_where_the_ratio_would_gain():
    ratio = tensor([1.5, 0.5, 1.5, 0.5, 1.1], requires_grad=True)
    loss = clipped_policy_loss(ratio, tensor([2.0, 2.0, -2.0, -2.0, 1.0]), 0.2)
    assert_close(loss, tensor([-2.4, -1.0, 3.0, 1.6, -1.1]))
    assert torch.autograd.grad(loss.sum(), ratio)[0].tolist() == [0, -2, 2, 0, -1]


def test_value_loss_takes_the_worse_of_clipped_and_unclipped():
    value, old, target = tensor([1.0, -1.0, 0.1], requires_grad=True), torch.zeros(3), torch.ones(3)
    loss = clipped_value_loss(value, old, target, 0.2)
    assert_close(loss, tensor([0.64, 4.0, 0.81]))
    assert_close(torch.autograd.grad(loss.sum(), value)[0], tensor([0.0, -4.0, -1.8]))
    assert_close(clipped_value_loss(value, old, target, None), tensor([0.0, 4.0, 0.81]))


def test_sampled_kl_is_unbiased():
    old, new = tensor([0.5, 0.5]), tensor([0.25, 0.75])
    assert (old * sampled_kl((new / old).log())).sum().item() == pytest.approx(0.143841, abs=1e-6)


def test_masked_statistics_ignore_garbage():
    values, valid = tensor([1.0, NAN, 3.0]), tensor([True, False, True])
    assert masked_mean(values, valid).item() == 2
    assert_close(standardize(values, valid), tensor([-1.0, 0.0, 1.0]))
    assert explained_variance(tensor([1.5, NAN, 2.5]), values, valid).item() == 0.75


@pytest.mark.parametrize("valid", [[True, False], [False, False]])
def test_one_row_or_none_gives_zeros(valid):
    assert standardize(tensor([5.0, 7.0]), tensor(valid)).tolist() == [0, 0]
    assert explained_variance(tensor([1.0, 2.0]), tensor([5.0, 7.0]), tensor(valid)).item() == 0


def test_decays():
    assert [linear_decay(share) for share in (0, 0.25, 1)] == [1, 0.75, 0]
    assert [cosine_decay(share) for share in (0, 1 / 3, 1)] == pytest.approx([1, 0.75, 0])


@pytest.mark.parametrize(
    ("lr", "kl", "expected"),
    [
        (3e-3, 0.03, 2e-3),
        (3e-3, 0.01, 3e-3),
        (2e-3, 0.004, 3e-3),
        (2e-3, 0, 2e-3),
        (9e-3, 0.001, 1e-2),
        (1.2e-5, 1, 1e-5),
        (0, 1, 0),
        (0, 0.001, 0),
    ],
)
def test_adaptive_rate(lr, kl, expected):
    assert adapt_to_kl(tensor(float(lr)), tensor(float(kl)), target=0.01).item() == pytest.approx(expected)
