"""Holding a continuous actor near the weights that it started with."""

import copy

import torch
from torch import Tensor, nn

from hotlap.algos.schedule import Schedule
from hotlap.envs.protocol import Observations
from hotlap.nn.policy import Policy

FIRST_WEIGHT = 0.4  # This is TD3+BC's, whose alpha of 2.5 multiplies the values instead.
HALF_LIFE, HALVINGS = 2000, 12  # The first counts updates.


def fading_anchor(updates: float) -> Schedule:
    """Return the weight for a run of so many updates that starts from a clone.

    It holds the actor while the critics are new, and then lets go, since a poor clone must not hold it back.
    """
    halvings = updates / HALF_LIFE
    end = FIRST_WEIGHT * 0.5 ** min(halvings, HALVINGS)
    return Schedule(start=FIRST_WEIGHT, end=end, shape="exponential", until=min(1, HALVINGS / halvings))


class ActionAnchor(nn.Module):
    """A frozen copy of a policy, and the penalty for acting otherwise than it does.

    New critics know nothing of the actions that a clone never takes, so an actor that follows them alone soon forgets
    what it was given. As in TD3+BC (Fujimoto and Gu, 2021), the penalty grows with the size of the values, so that one
    weight suits rewards of any scale. Make it before giving the policy to an optimiser.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.first = copy.deepcopy(policy).requires_grad_(False)

    def forward(self, obs: Observations, action: Tensor, value: Tensor) -> Tensor:
        """Return mean |Q| * mean of (action - first action)^2 [n], for raw actions [n, size] and their values [n]."""
        with torch.no_grad():
            first, size = self.first.action(obs), value.abs().mean()
        return size * (action - first).square().mean(-1)
