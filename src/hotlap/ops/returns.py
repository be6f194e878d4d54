"""Returns and advantages. Time is the first dimension throughout."""

import torch
from torch import Tensor


def sum_backward(terms: Tensor, discounts: Tensor) -> Tensor:
    """y[t] = terms[t] + discounts[t] * y[t + 1], with y[T] = 0."""
    return sum_forward(terms.flip(0), discounts.flip(0)).flip(0)


def sum_forward(terms: Tensor, discounts: Tensor) -> Tensor:
    """y[t] = terms[t] + discounts[t] * y[t - 1], with y[-1] = 0.

    Each pass doubles the span that a row has summed, so it takes log2(T) passes instead of T.
    """
    sums, discounts = terms.clone(), discounts.to(terms.dtype, copy=True)
    span = 1
    while span < len(sums):
        sums[span:].add_(discounts[span:] * sums[:-span])
        discounts[span:].copy_(discounts[span:] * discounts[:-span])
        span *= 2
    return sums


def episode_sums(terms: Tensor, done: Tensor, carry: Tensor, discount: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each slot's discounted sum since its episode began, and the carry for the next rollout.

    terms, done: [T, ...]; carry: [...], the sums that the previous rollout left unfinished.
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
    """GAE (Schulman et al., 2016), zero in invalid rows.

    value is [T + 1, slots] and the rest [T, slots]. A truncated step bootstraps from final_value, the value of the
    observation before the reset. Termination wins over truncation, and the trace stops at both.
    With rho and c, the clipped ratios of new to old probability, it is V-trace (Espeholt et al., 2018).
    """
    next_value = torch.where(terminated, 0.0, torch.where(truncated, final_value, value[1:]))
    errors = torch.where(valid, rho * (reward + gamma * next_value - value[:-1]), 0.0)
    continues = valid & ~(terminated | truncated)
    return sum_backward(errors, gamma * gae_lambda * torch.where(continues, c, 0.0).to(errors.dtype))


def n_step_returns(reward: Tensor, terminated: Tensor, done: Tensor, gamma: float, n: int) -> tuple[Tensor, ...]:
    """From [T + n - 1, slots], for each of the first T rows: what its next n steps, or those before an end, add up to.

    Returns the discounted sum, the discount of whatever follows (zero after termination), and the last row summed.
    """
    rows = len(reward) - n + 1
    total, length, running = reward[:rows], torch.ones_like(reward[:rows], dtype=torch.int64), ~done[:rows]
    for ahead in range(1, n):
        total = total + torch.where(running, gamma**ahead * reward[ahead : ahead + rows], 0.0)
        length, running = length + running, running & ~done[ahead : ahead + rows]
    last = torch.arange(rows, device=reward.device)[:, None] + length - 1
    return total, torch.where(terminated.gather(0, last), 0.0, gamma**length), last


def whole_returns(reward: Tensor, terminated: Tensor, done: Tensor, gamma: float) -> tuple[Tensor, ...]:
    """`n_step_returns` to the end of each episode, for all rows [T, slots]. With no end in sight, the last row is T."""
    steps = torch.arange(len(reward), device=reward.device)[:, None]
    last = torch.where(done, steps, len(reward)).flip(0).cummin(0).values.flip(0)
    ended = terminated.gather(0, last.clamp(max=len(reward) - 1))
    return sum_backward(reward, gamma * ~done), torch.where(ended, 0.0, gamma ** (last - steps + 1)), last
