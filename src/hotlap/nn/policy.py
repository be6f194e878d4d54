"""The network that is trained, saved and exported: inputs, encoders, memory, layers and heads, in that order."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from hotlap.envs import guard
from hotlap.envs.protocol import Observations
from hotlap.envs.spaces import channels_come_first
from hotlap.envs.spec import Spec
from hotlap.nn.config import Design, ModelConfig
from hotlap.nn.encoders.base import EncoderSource, Flat, UserEncoder
from hotlap.nn.encoders.cnn import CNN
from hotlap.nn.encoders.resnet import ResNet
from hotlap.nn.encoders.sets import SetEncoder, SetInput, present_rows
from hotlap.nn.heads import make_head
from hotlap.nn.inputs import ClassInput, GroupInput, ImageInput
from hotlap.nn.layers import linear, mlp
from hotlap.nn.memory import Memory
from hotlap.nn.normalizer import ReturnScale

ACTOR, CRITIC = 0, 1


class Branch(NamedTuple):
    groups: tuple[str, ...]
    encoder: Flat | CNN | ResNet | SetEncoder | UserEncoder


class Policy(nn.Module):
    """An actor and a critic over raw observations. Normalisers and action scaling are part of its state.

    With memory, `state` is [n, width]: the actor's, and then the critic's. `first` marks the rows that begin an
    episode. It is [n] for one step, or [T, n] for a sequence, whose observations are then [T * n, ...].
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, encoder: EncoderSource | None = None, design: Design | None = None
    ) -> None:
        super().__init__()
        self.spec, self.config, self.design = spec, (config := config.resolved(spec)), design or Design()
        self.actor_groups, self.critic_groups = config.actor_groups or (), config.critic_groups or ()
        self.groups = tuple(dict.fromkeys(self.actor_groups + self.critic_groups))
        self.input_of = {name: self._input(name) for name in self.groups}
        self.inputs = nn.ModuleList(self.input_of.values())  # by position: a group's name may not be a legal attribute
        self.encoders, self.memories = nn.ModuleList(), nn.ModuleList()
        self._branches: list[list[Branch]] = []
        self._scores = slice(0)  # of the actor's encoded features: those that go straight to the head too
        self._add_networks(encoder)
        if count := self._scores.stop - (self._scores.start or 0):
            nn.init.eye_(self.get_parameter("head.output.weight")[:count, -count:])
        self.return_scale = ReturnScale()
        self.state_widths = [memory.state_width for memory in self.memories.children() if isinstance(memory, Memory)]

    def _add_networks(self, encoder: EncoderSource | None) -> None:
        config = self.config
        self.actor, features = self._network(self.actor_groups, encoder, config.hidden)
        self.head = make_head(features, self.spec.action, config.initial_std)
        self.critic: nn.Sequential | None = None
        if not config.shared:
            self.critic, features = self._network(self.critic_groups, encoder, config.critic_widths)
        self.value_head = linear(features, 1, gain=1.0)

    @classmethod
    def seeded(
        cls,
        spec: Spec,
        config: ModelConfig,
        seed: int,
        encoder: EncoderSource | None = None,
        design: Design | None = None,
    ) -> Self:
        """Build without touching the caller's random state."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(spec, config, encoder, design)

    @property
    def recorded(self) -> tuple[str, ...]:
        """What acting keeps for learning. An MLP's values are cheaper in one pass afterwards."""
        return ("log_prob", "value") if self.encoders or self.memories else ("log_prob",)

    @property
    def value_groups(self) -> tuple[str, ...]:
        return self.critic_groups

    @property
    def actor_encoders(self) -> list[nn.Module]:
        return [branch.encoder for branch in self._branches[ACTOR]]

    def acting_state(self) -> dict[str, Tensor]:
        """The part of `state_dict` that a collector needs."""
        unused = () if "value" in self.recorded else ("critic.", "value_head.")
        return {name: values for name, values in self.state_dict().items() if not name.startswith(unused)}

    def initial_state(self, rows: int) -> Tensor | None:
        return self.return_scale.unit.new_zeros(rows, sum(self.state_widths)) if self.memories else None

    def forward(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The action distribution's parameters [n, head.width], and the actor's part of the next state."""
        features, state = self._features(ACTOR, self._encode(ACTOR, obs, {}), state, first)
        return self.head(features, mask), state

    def value(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """The critic's estimate in units of `return_scale`: [n]."""
        network = ACTOR if self.critic is None else CRITIC
        return self._value_of(self._features(network, self._encode(network, obs, {}), state, first)[0])

    def forward_with_value(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The parameters, the value and the whole next state, doing only once what the networks have in common."""
        known: dict[object, Tensor] = {}
        features, next_state = self._features(ACTOR, self._encode(ACTOR, obs, known), state, first)
        parameters = self.head(features, mask)
        if self.critic is not None:
            features, critic_state = self._features(CRITIC, self._encode(CRITIC, obs, known), state, first)
            if next_state is not None and critic_state is not None:
                next_state = torch.cat([next_state, critic_state], -1)
        return parameters, self._value_of(features), next_state

    def input_fields(self, obs: Observations, mask: Tensor | None, valid: Tensor | None = None) -> dict[str, Tensor]:
        """What the guard judges of a step's inputs."""
        faults = {
            f"Observation '{name}' is outside its classes": group_input.strays(obs[name])
            for name, group_input in self.input_of.items()
            if isinstance(group_input, ClassInput | SetInput) and group_input.has_classes and name in obs
        }
        if mask is not None:
            faults["The action mask has no legal action"] = self.head.no_legal_action(mask)
        return guard.observation_fields(obs) | {
            fault: rows if valid is None else rows & valid for fault, rows in faults.items()
        }

    def observe(self, obs: Observations, valid: Tensor) -> None:
        """Count these observations in the normalisers' statistics. Outputs change only when they are refreshed."""
        for name, group_input in self.input_of.items():
            group_input.observe(obs[name], valid)

    def refresh_normalizers(self) -> None:
        for group_input in self.input_of.values():
            if group_input.normalizer is not None:
                group_input.normalizer.refresh()

    def _input(self, name: str) -> GroupInput:
        group, config = self.spec.observations[name], self.config
        if name in (config.sets.groups or ()) and len(group.shape) == 2:
            return SetInput(group, config.normalize_obs, config.sets.types.get(name, 0))
        if name not in (*(config.cnn.groups or ()), *config.resnet.groups):
            return ClassInput(group) if group.classes else GroupInput(group, config.normalize_obs)
        guess = len(group.shape) == 2 or channels_come_first(group.shape)
        return ImageInput(
            group, config.normalize_obs, {"auto": guess, "first": True, "last": False}[config.cnn.channels]
        )

    def _network(
        self, groups: Sequence[str], encoder: EncoderSource | None, hidden: Sequence[int]
    ) -> tuple[nn.Sequential, int]:
        """Adds its encoders and memory, and returns its layers and their last width."""
        config, width, skipping = self.config, self._add_encoders(groups, encoder), 0
        if len(self._branches) == 1:  # the actor's
            ends = itertools.accumulate(branch.encoder.width for branch in self._branches[ACTOR])
            for end, (_, each) in zip(ends, self._branches[ACTOR], strict=True):
                if isinstance(each, ResNet) and each.scores:
                    self._scores, skipping = slice(end - each.scores, end), each.scores
        if config.memory != "none":
            self.memories.append(Memory(config.memory, width, config.memory_size))
            width = config.memory_size
        return mlp(width, hidden, config.activation, config.layer_norm), (width, *hidden)[-1] + skipping

    def _add_encoders(self, groups: Sequence[str], encoder: EncoderSource | None) -> int:
        """For one network. Returns the width of its features."""
        together = self.config.encoder_groups or ()
        if not set(together) <= set(groups):
            together = ()
        branches = [self._branch(together, encoder)] if together else []
        branches += [self._branch((name,), None) for name in groups if name not in together]
        self._branches.append(branches)
        return sum(branch.encoder.width for branch in branches)

    def _branch(self, groups: tuple[str, ...], source: EncoderSource | None) -> Branch:
        for branch in self._branches[ACTOR] if self._branches else ():
            same = branch.groups == groups and isinstance(branch.encoder, UserEncoder) == (source is not None)
            if same and (self.config.share_encoders or isinstance(branch.encoder, Flat)):
                return branch
        first_input = self.input_of[groups[0]]
        encoder: CNN | ResNet | SetEncoder | UserEncoder
        if source is not None:
            encoder = UserEncoder(source, {name: self.input_of[name].shape for name in groups})
        elif groups[0] in self.config.resnet.groups:
            encoder = ResNet(first_input.shape, self.config.resnet)
        elif isinstance(first_input, ImageInput):
            encoder = CNN(first_input.shape, first_input.channels_first, self.config.cnn)
        elif groups[0] in (self.config.sets.groups or ()):
            encoder = SetEncoder(first_input.shape[-1], self.config.sets, self.config.activation)
        else:
            return Branch(groups, Flat(first_input.shape))
        self.encoders.append(encoder)
        return Branch(groups, encoder)

    def _encode(self, network: int, obs: Observations, known: dict[object, Tensor]) -> Tensor:
        """`known` keeps what the other network may use again."""
        branches = tuple(self._branches[network])
        if branches not in known:
            for branch in branches:
                if branch not in known:
                    inputs = [self.input_of[name](obs[name]) for name in branch.groups]
                    if isinstance(branch.encoder, SetEncoder) and inputs[0].ndim == 3:
                        inputs.append(present_rows(obs[branch.groups[0]]))
                    known[branch] = branch.encoder(*inputs)
            parts = [known[branch] for branch in branches]
            known[branches] = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        return known[branches]

    def _features(
        self, network: int, encoded: Tensor, state: Tensor | None, first: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        scores = encoded[:, self._scores] if network == ACTOR and self._scores.stop else None
        if state is not None:
            width = self.state_widths[network]
            encoded, state = self.memories[network](encoded, state[:, network * width : (network + 1) * width], first)
        elif self.memories:
            raise ValueError("A policy with memory needs its state.")
        features = (self.critic if network == CRITIC and self.critic is not None else self.actor)(encoded)
        return features if scores is None else torch.cat([features, scores.to(features.dtype)], -1), state

    def _value_of(self, features: Tensor) -> Tensor:
        return self.value_head(features).squeeze(-1).float()
