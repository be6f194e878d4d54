"""Returns and advantages. Time is the first dimension throughout."""

import numpy as np
import torch
from torch import Tensor


def sum_backward(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve y[t] = terms[t] + discounts[t] * y[t + 1], with y[T] = 0. Every tensor is [T, ...]."""
    return sum_forward(terms.flip(0), discounts.flip(0)).flip(0)


def sum_forward(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve y[t] = terms[t] + discounts[t] * y[t - 1], with y[-1] = 0. Every tensor is [T, ...].

    Each pass doubles the span that a row has summed, so it takes log2(T) passes instead of T (Hillis and Steele, 1986).
    """
    sums, discounts = terms.clone(), discounts.to(terms.dtype, copy=True)
    span = 1
    while span < len(sums):
        sums[span:].add_(discounts[span:] * sums[:-span])
        discounts[span:].copy_(discounts[span:] * discounts[:-span])
        span *= 2
    return sums


def episode_sums(terms: Tensor, done: Tensor, carry: Tensor, discount: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return each slot's running sum y[t] = terms[t] + discount * y[t - 1], which restarts after `done`.

    `terms`, `done` and the sums are [T, ...]. `carry` [...] has the sums that the previous rollout left unfinished, and
    the second result is the carry for the next.
    """
    discounts = discount * (~done).to(terms.dtype)
    sums = sum_forward(torch.cat([terms[:1] + discount * carry, terms[1:]]), discounts.roll(1, 0))
    return sums, torch.where(done[-1], 0.0, sums[-1])


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    final_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    valid: Tensor,
    gamma: float,
    gae_lambda: float,
    rho: Tensor | float = 1.0,
    c: Tensor | float = 1.0,
) -> Tensor:
    """Return generalised advantage estimates [T, slots], which are zero in invalid rows (Schulman et al., 2016).

    With V' the value of what follows step t:

        delta[t] = rho[t] * (reward[t] + gamma * V'[t] - value[t])
        A[t] = delta[t] + gamma * gae_lambda * c[t] * A[t + 1]

    V' is 0 if the step terminated, `final_value[t]` if it was only truncated, and otherwise `value[t + 1]`. The sum
    stops at the end of an episode and at an invalid row. `value[:-1] + A` is the λ-return, the critic's target.

    Args:
        reward: The rewards [T, slots].
        value: The values [T + 1, slots] of each observation, and of the one after the last step.
        final_value: In a truncated row of [T, slots], the value of the final observation from before the reset.
        terminated: Whether the episode ended for good at this step, [T, slots].
        truncated: Whether a time limit ended the episode at this step, [T, slots].
        valid: Whether the slot held an agent at this step, [T, slots].
        gamma: The discount.
        gae_lambda: The decay of the trace: 0 gives one-step errors, and 1 gives whole returns minus the value.
        rho: The weights [T, slots] of the errors. With clipped ratios of new to old probability here and in `c`, the
            result is V-trace (Espeholt et al., 2018).
        c: The weights [T, slots] of the trace.
    """
    next_value = torch.where(terminated, 0.0, torch.where(truncated, final_value, value[1:]))
    errors = torch.where(valid, rho * (reward + gamma * next_value - value[:-1]), 0.0)
    continues = valid & ~(terminated | truncated)
    return sum_backward(errors, gamma * gae_lambda * torch.where(continues, c, 0.0).to(errors.dtype))


def n_step_returns(
    reward: np.ndarray, terminated: np.ndarray, done: np.ndarray, successor: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, ...]:
    """Sum the next n rewards of each step, or those before its episode ends: R[t] = sum of gamma^k * reward[t + k].

    The arguments are [T + n - 1, slots], and on the host, where replay keeps its books. The three results are
    [T, slots]: the sum R, the discount of the value that follows it (zero after termination), and the `successor` of
    the last step that was summed.
    """
    rows, base = len(reward) - n + 1, np.float32(gamma)
    total, discount, following = reward[:rows], ~terminated[:rows] * base, successor[:rows]
    ended = done[:rows]
    for ahead in range(1, n):
        step = slice(ahead, ahead + rows)
        total = np.where(ended, total, total + gamma**ahead * reward[step])
        discount = np.where(ended, discount, ~terminated[step] * base ** (ahead + 1))
        following, ended = np.where(ended, following, successor[step]), ended | done[step]
    return total, discount, following


def whole_returns(
    reward: np.ndarray, terminated: np.ndarray, done: np.ndarray, successor: np.ndarray, gamma: float
) -> tuple[np.ndarray, ...]:
    """Return what `n_step_returns` does, but summed to the end of each episode. Every array is [T, slots].

    A fourth result says whether the episode ends within these steps. Where it doesn't, the others mean nothing.
    """
    steps, slots = np.arange(len(reward))[:, None], np.arange(reward.shape[1])
    last = np.minimum.accumulate(np.where(done, steps, len(reward) - 1)[::-1])[::-1]
    total = sum_backward(torch.from_numpy(reward), gamma * torch.from_numpy(~done)).numpy()
    discount = ~terminated[last, slots] * np.float32(gamma) ** (last - steps + 1)
    return total, discount, successor[last, slots], done[last, slots]
