"""The network of DQN: a value for each action."""

import torch
from torch import Tensor

from hotlap.envs.protocol import Observations
from hotlap.envs.spec import DiscreteAction
from hotlap.errors import ConfigError
from hotlap.nn.config import Design
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.heads import ILLEGAL_LOGIT, CategoricalHead
from hotlap.nn.layers import linear
from hotlap.nn.policy import Policy
from hotlap.ops.sampling import explore


class QHead(CategoricalHead):
    """Outputs action values. A dueling one adds advantages, centred over legal actions, to a state's value."""

    epsilon: Tensor

    def __init__(self, features: int, action: DiscreteAction, design: Design) -> None:
        super().__init__(features, action)
        self.state_value = linear(features, 1, gain=0.01) if design.dueling else None
        self._temperature, self._top_p = design.temperature, design.top_p
        self.register_buffer("epsilon", torch.zeros(()))

    @property
    def noise_width(self) -> int:
        return self.width + 1

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        if torch.is_autocast_enabled(features.device.type):  # actions' values differ by less than bf16 resolves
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

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.uniform_(generator=generator)

    def sample(self, values: Tensor, noise: Tensor) -> Tensor:
        return explore(values, values > ILLEGAL_LOGIT, noise, self.epsilon, self._temperature, self._top_p)


class QPolicy(Policy):
    head: QHead

    def _add_networks(self, encoder: EncoderSource | None) -> None:
        if not isinstance(self.spec.action, DiscreteAction):
            raise ConfigError("DQN needs one Discrete action. Use algo=ppo for any other, or algo=sac for a Box.")
        self.actor, features = self._network(self.actor_groups, encoder, self.config.hidden)
        self.head, self.critic = QHead(features, self.spec.action, self.design), None

    @property
    def recorded(self) -> tuple[str, ...]:
        return ()

    def value(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Of the best legal action."""
        return self(obs, mask=mask)[0].amax(-1)
