"""The network that is trained, saved and exported."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from hotlap.envs.protocol import ContinuousAction, Observations, Spec
from hotlap.errors import ConfigError, suggest
from hotlap.nn.encoders import GroupInput, linear, mlp
from hotlap.nn.heads import CategoricalHead, GaussianHead, Head
from hotlap.nn.normalizer import ReturnScale
from hotlap.settings import Count, Listed, Real, Settings

GroupNames = Annotated[tuple[str, ...], Listed, Field(min_length=1)]


class ModelConfig(Settings):
    """The `model.*` settings."""

    hidden: Annotated[tuple[Annotated[Count, Field(le=16384)], ...], Listed, Field(max_length=32)] = (64, 64)
    activation: Literal["elu", "relu", "leaky_relu", "tanh", "silu", "gelu"] = "tanh"
    memory: Literal["none"] = "none"
    shared: bool = False
    actor_groups: GroupNames | None = None
    critic_groups: GroupNames | None = None
    normalize_obs: bool = True
    initial_std: Annotated[Real, Field(ge=1e-4, le=50)] = 0.6

    def resolved(self, spec: Spec) -> Self:
        """Name the groups that each network reads: by default, all of them."""
        actor = self.actor_groups or tuple(spec.observations)
        critic = self.critic_groups or (actor if self.shared else tuple(spec.observations))
        for key, names in (("actor_groups", actor), ("critic_groups", critic)):
            for name in names:
                if name not in spec.observations:
                    raise ConfigError(f"model.{key}: no observation group '{name}'. {suggest(name, spec.observations)}")
        if self.shared and actor != critic:
            raise ConfigError("model.shared=true needs the same model.actor_groups and model.critic_groups.")
        return self.model_copy(update={"actor_groups": actor, "critic_groups": critic})


class Policy(nn.Module):
    """An actor and a critic over raw observations. Normalisers and action scaling are part of its state."""

    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        super().__init__()
        self.spec, self.config = spec, config.resolved(spec)
        self.actor_groups, self.critic_groups = self.config.actor_groups or (), self.config.critic_groups or ()
        self.groups = tuple(dict.fromkeys(self.actor_groups + self.critic_groups))
        self.input_of = {name: GroupInput(spec.observations[name], config.normalize_obs) for name in self.groups}
        self.inputs = nn.ModuleList(self.input_of.values())  # by position: a group's name may not be a legal attribute

        self.actor, actor_features = self._trunk(self.actor_groups)
        self.head: Head = (
            GaussianHead(actor_features, spec.action, config.initial_std)
            if isinstance(spec.action, ContinuousAction)
            else CategoricalHead(actor_features, spec.action)
        )
        self.critic: nn.Sequential | None
        self.critic, critic_features = (None, actor_features) if config.shared else self._trunk(self.critic_groups)
        self.value_head = linear(critic_features, 1, gain=1.0)
        self.return_scale = ReturnScale()

    @classmethod
    def seeded(cls, spec: Spec, config: ModelConfig, seed: int) -> Self:
        """Build without touching the caller's random state."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(spec, config)

    def forward(self, obs: Observations) -> Tensor:
        """The action distribution's parameters: [n, head.width]."""
        return self.head(self.actor(self._encode(obs, self.actor_groups)))

    def value(self, obs: Observations) -> Tensor:
        """The critic's estimate in units of `return_scale`: [n]."""
        trunk = self.actor if self.critic is None else self.critic
        return self._value_of(trunk(self._encode(obs, self.critic_groups)))

    def forward_with_value(self, obs: Observations) -> tuple[Tensor, Tensor]:
        """`forward` and `value`, doing only once what they have in common."""
        inputs = self._encode(obs, self.actor_groups)
        features = self.actor(inputs)
        parameters = self.head(features)
        if self.critic is not None:
            same_inputs = self.critic_groups == self.actor_groups
            features = self.critic(inputs if same_inputs else self._encode(obs, self.critic_groups))
        return parameters, self._value_of(features)

    def observe(self, obs: Observations, valid: Tensor) -> None:
        """Count these observations in the normalisers' statistics. Outputs change only when they are refreshed."""
        for name, group_input in self.input_of.items():
            group_input.observe(obs[name], valid)

    def refresh_normalizers(self) -> None:
        for group_input in self.input_of.values():
            if group_input.normalizer is not None:
                group_input.normalizer.refresh()

    def _trunk(self, groups: Sequence[str]) -> tuple[nn.Sequential, int]:
        width = sum(self.input_of[name].width for name in groups)
        return mlp(width, self.config.hidden, self.config.activation), (width, *self.config.hidden)[-1]

    def _encode(self, obs: Observations, groups: Sequence[str]) -> Tensor:
        parts = [self.input_of[name](obs[name]) for name in groups]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _value_of(self, features: Tensor) -> Tensor:
        return self.value_head(features).squeeze(-1).float()
