"""The head that gives a value to each discrete action, as DQN and PQN need."""

import torch
from torch import Tensor

from hotlap.envs.spec import DiscreteAction
from hotlap.nn.heads.stochastic import ILLEGAL_LOGIT, CategoricalHead
from hotlap.nn.layers import linear
from hotlap.nn.networks import Networks
from hotlap.ops.sampling import explore


class ActionValueHead(CategoricalHead):
    """A value Q(s, a) for each discrete action. Its parameters [n, actions] are those values.

    A dueling head computes Q = V + A - mean of A over the legal actions (Wang et al., 2016, equation 9).
    """

    epsilon: Tensor
    """The chance that a row explores while collecting. Set it with `policy.set_exploration(epsilon=...)`."""

    def __init__(self, features: int, action: DiscreteAction, networks: Networks) -> None:
        super().__init__(features, action)
        self.state_value = linear(features, 1, gain=0.01) if networks.dueling else None
        self._temperature, self._top_p = networks.temperature, networks.top_p
        self.register_buffer("epsilon", torch.zeros(()))

    @property
    def noise_width(self) -> int:
        return self.width + 1

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the values [n, actions], always in float32. An illegal action has a huge negative one."""
        if torch.is_autocast_enabled(features.device.type):  # Actions' values differ by less than bf16 resolves.
            with torch.autocast(features.device.type, enabled=False):
                return self.forward(features.float(), mask)
        values = self.output(features)
        if self.state_value is not None:
            if mask is None:
                center = values.mean(-1, keepdim=True)
            else:
                center = torch.where(mask, values, 0.0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
            values = values - center + self.state_value(features)
        return values if mask is None else torch.where(mask, values, ILLEGAL_LOGIT)

    def chosen(self, values: Tensor, action: Tensor) -> Tensor:
        """Pick each row's value [n] of `action` from `values` [n, actions]."""
        # Selecting by comparison fuses when compiled, and the backward pass of a gather doesn't.
        return torch.where(action[:, None] == torch.arange(self.width, device=action.device), values, 0.0).sum(-1)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        """Fill `noise` [n, actions + 1] with uniform numbers: one decides whether to explore, and the rest how."""
        noise.uniform_(generator=generator)

    def sample(self, values: Tensor, noise: Tensor) -> Tensor:
        """Return each row's best legal action [n] or, with the chance `epsilon`, a random legal one."""
        return explore(values, values > ILLEGAL_LOGIT, noise, self.epsilon, self._temperature, self._top_p)
