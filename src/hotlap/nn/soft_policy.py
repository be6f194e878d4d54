"""The networks of SAC: a squashed Gaussian actor, and twin critics of observation and action."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from hotlap.envs.protocol import Observations
from hotlap.envs.spec import CLIPS, UNBOUNDED, ContinuousAction
from hotlap.errors import ConfigError
from hotlap.nn.critics import TwinCritic
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.heads import ContinuousHead, MixedHead
from hotlap.nn.layers import linear
from hotlap.nn.policy import ACTOR, CRITIC, Policy
from hotlap.ops.sampling import squashed_gaussian

LOG_STD_RANGE = (-5.0, 1.0)
FIRST_LOG_STD_RANGE = (-4.94, 0.94)  # all but the last hundredth at each end, where the sigmoid would hardly learn


class SquashedHead(ContinuousHead):
    """Raw actions lie in [-1, 1]. Its parameters are the mean, and then the log of the spread, before the tanh."""

    warming_up: Tensor

    def __init__(self, features: int, action: ContinuousAction, initial_std: float, bounds: np.ndarray) -> None:
        super().__init__(action)
        self.scale.mul_(torch.from_numpy(bounds))
        self.width, self._size = 2 * len(action.low), len(action.low)
        self.output = linear(features, self.width, gain=0.01)
        low, high = LOG_STD_RANGE
        start = torch.tensor((math.log(initial_std) - low) / (high - low)).logit(0.01)
        nn.init.constant_(self.output.bias[self._size :], float(start))
        self.register_buffer("warming_up", torch.tensor(False))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        mean, spread = self.output(features).float().chunk(2, -1)
        low, high = LOG_STD_RANGE
        return torch.cat([mean, low + (high - low) * spread.sigmoid()], -1)

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = parameters.chunk(2, -1)
        normal = noise[:, : self._size]
        uniform = (normal * math.sqrt(0.5)).erf()
        return torch.where(self.warming_up, uniform, squashed_gaussian(mean, log_std, normal)[0])

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters[:, : self._size].tanh()

    def control(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        control, fields = super().control(parameters, action)
        return control, {"action": parameters[:, : self._size], "control": fields["control"]}  # tanh hides infinity


class SoftPolicy(Policy):
    """An encoder that both networks read is trained by the critics alone."""

    def _add_networks(self, encoder: EncoderSource | None) -> None:
        config, design, bounds = self.config, self.design, self._bounds()
        if config.shared:
            raise ConfigError("SAC's critics read the action, so model.shared=true is not possible.")
        self.actor, features = self._network(self.actor_groups, encoder, config.hidden)

        def squashed(name: str, action: ContinuousAction) -> SquashedHead:
            return SquashedHead(features, action, config.initial_std, bounds[name])

        self.parts = [squashed(name, action) for name, action in self._continuous().items()]
        by_name = dict(zip(self.spec.action_parts, self.parts, strict=True))
        self.head = MixedHead(by_name, self.spec.action) if isinstance(self.spec.action, dict) else self.parts[0]
        self.action_size, self.critic = self.head.width // 2, None
        observed = self._add_encoders(self.critic_groups, encoder)
        self.twins = TwinCritic(observed, self.action_size, config, design.atoms, design.value_range)

    @property
    def value_groups(self) -> tuple[str, ...]:
        return self.groups

    @property
    def recorded(self) -> tuple[str, ...]:
        return ()

    def acting_state(self) -> dict[str, Tensor]:
        return {name: values for name, values in self.state_dict().items() if not name.startswith("twins.")}

    def critic_parameters(self) -> list[nn.Parameter]:
        encoders = [branch.encoder for branch in self._branches[CRITIC]]
        return list(nn.ModuleList([self.twins, *encoders]).parameters())

    def critic_features(self, obs: Observations, known: dict[object, Tensor]) -> Tensor:
        return self._encode(CRITIC, obs, known)

    def sample(self, obs: Observations, normal: Tensor, known: dict[object, Tensor]) -> tuple[Tensor, Tensor]:
        """Raw actions and their log-density, with gradients. `known` is shared with `critic_features`."""
        parameters = self.head(self.actor(self._encode(ACTOR, obs, known)))
        halves = [own.chunk(2, -1) for own in parameters.split([part.width for part in self.parts], -1)]
        mean, log_std = (torch.cat(half, -1) for half in zip(*halves, strict=True))
        return squashed_gaussian(mean, log_std, normal)

    def value(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Of the deterministic action, as the mean of the twins."""
        outputs = self.twins(self.critic_features(obs, {}), self.head.mode(self(obs)[0]))
        return self.twins.expected(outputs).mean(0)

    def _continuous(self) -> dict[str, ContinuousAction]:
        parts = {name: part for name, part in self.spec.action_parts.items() if isinstance(part, ContinuousAction)}
        if others := set(self.spec.action_parts) - set(parts):
            raise ConfigError(f"SAC needs continuous actions, but '{min(others)}' is discrete. Use algo=ppo or dqn.")
        return parts

    def _bounds(self) -> dict[str, np.ndarray]:
        """How many of its own raw units each dimension reaches to either side."""
        parts, given = self._continuous(), self.design.action_bounds
        clips = self.spec.deployment.get(CLIPS)  # such a limit may lie far beyond any useful action
        for name, part in parts.items():
            if given is None and (clips or np.abs([part.low, part.high]).max() >= UNBOUNDED):
                raise ConfigError(
                    f"SAC needs finite action bounds, and '{name}' lacks some. Give the action space its real bounds, "
                    "or say how far actions may reach with algo.action_bounds."
                )
        edges = np.cumsum([len(part.low) for part in parts.values()])
        if given is not None and len(given) not in (1, edges[-1]):
            raise ConfigError(f"algo.action_bounds needs one number, or {edges[-1]}, not {len(given)}.")
        bounds = np.resize(given or 1.0, edges[-1])
        unbounded = np.concatenate([np.abs([part.low, part.high]).max(0) >= UNBOUNDED for part in parts.values()])
        if given is not None and len(given) == 1 and unbounded.any():
            bounds[~unbounded] = 1
        return dict(zip(parts, np.split(bounds, edges[:-1]), strict=True))
