"""Choosing actions. Noise is an argument, so that eager and compiled code choose alike."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def explore(
    values: Tensor, legal: Tensor, uniform: Tensor, epsilon: Tensor, temperature: float | None, top_p: float
) -> Tensor:
    """Choose actions [n]: each row takes its best legal action or, with probability `epsilon`, draws one.

    The draw is from softmax(values / temperature), cut to the likeliest actions that together reach `top_p`. With no
    temperature it is uniform. `values` and `legal` are [n, actions], the noise `uniform` is [n, actions + 1] and lies
    in [0, 1), and `epsilon` is a scalar or [n].
    """
    logits = torch.where(legal, torch.zeros_like(values) if temperature is None else values / temperature, -torch.inf)
    if top_p < 1:
        ranked = logits.sort(descending=True).values
        shares = ranked.softmax(-1)
        least = torch.where(shares.cumsum(-1) - shares < top_p, ranked, torch.inf).amin(-1, keepdim=True)
        logits = torch.where(logits >= least, logits, -torch.inf)
    gumbel = -(-uniform[:, 1:].clamp(min=1e-30).log()).log()
    best = torch.where(legal, values, -torch.inf).argmax(-1)
    return torch.where(uniform[:, 0] < epsilon, (logits + gumbel).argmax(-1), best)


def squashed_gaussian(mean: Tensor, log_std: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
    """Return the action a = tanh(u) [n, size] for u = mean + std * normal, and its log-density [n].

    That is log N(u) - sum of log(1 - tanh(u)^2) (Haarnoja et al., 2018, appendix C). The second term is computed as 2
    (log 2 - u - softplus(-2 u)), which stays finite where tanh saturates.
    """
    raw = mean + log_std.exp() * normal
    log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return raw.tanh(), (-0.5 * normal.square() - log_std - HALF_LOG_TWO_PI - log_slope).sum(-1)
