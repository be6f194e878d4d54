"""The network that is trained, saved and exported: inputs, encoders, memory, layers and heads, in that order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotlap.envs import guard
from hotlap.envs.protocol import Observations
from hotlap.envs.spaces import channels_come_first
from hotlap.envs.spec import ContinuousAction, DiscreteAction, Spec
from hotlap.errors import ConfigError
from hotlap.nn.config import ModelConfig
from hotlap.nn.critics import TwinCritic
from hotlap.nn.encoders.base import EncoderSource, Flat, UserEncoder
from hotlap.nn.encoders.cnn import CNN
from hotlap.nn.encoders.resnet import ResNet
from hotlap.nn.encoders.sets import SetEncoder, SetInput, present_rows
from hotlap.nn.heads.action_values import ActionValueHead
from hotlap.nn.heads.bounded import continuous_parts, make_bounded_head
from hotlap.nn.heads.stochastic import Head, MixedHead, make_stochastic_head
from hotlap.nn.inputs import ClassInput, GroupInput, ImageInput
from hotlap.nn.layers import linear, mlp
from hotlap.nn.memory import Memory
from hotlap.nn.networks import Networks
from hotlap.nn.normalizer import ReturnScale
from hotlap.ops.sampling import squashed_gaussian

ACTOR, CRITIC = 0, 1

# The encoded features of one batch of observations, which the actor and the critic can share.
Cache = dict[object, Tensor]


class Branch(NamedTuple):
    """An encoder, with the observation groups that it reads."""

    groups: tuple[str, ...]
    encoder: Flat | CNN | ResNet | SetEncoder | UserEncoder


class Policy(nn.Module):
    """An actor and a critic over raw observations. Normalisers and action scaling are part of its state.

    A run builds it from the `model.*` settings and the algorithm's `Networks`. Its methods share these arguments:

    `obs` is a dict of observation groups, each [n, ...]. `mask` [n, actions] is true for the legal actions. A raw
    action is one before scaling and clipping, with classes counted from 0.

    With memory, `state` is [n, width]: the actor's, and then the critic's. `first` marks the rows that begin an
    episode. It is [n] for one step, or [T, n] for a sequence, whose observations are then [T * n, ...].

    Attributes:
        spec: The environment's observation groups, action and number of slots.
        config: The `model.*` settings, with the groups that each part reads filled in.
        networks: Which head and which critic it has.
        groups: The names of all the observation groups that it reads.
        head: The last layer of the actor. It does the maths on the actor's outputs, such as `log_prob` and `mode`.
        twins: The `TwinCritic`, if `networks.critic` is `twin`.
        action_size: The number of dimensions of a raw action, if it is continuous.
        return_scale: Its `unit` is the reward that a value of 1 stands for.
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, encoder: EncoderSource | None = None, networks: Networks | None = None
    ) -> None:
        super().__init__()
        self.spec, self.networks = spec, networks or Networks()
        self.config = config = resolve_model(config, spec, self.networks)
        self.actor_groups, self.critic_groups = config.actor_groups or (), config.critic_groups or ()
        self.groups = tuple(dict.fromkeys(self.actor_groups + self.critic_groups))
        self.input_of = {name: self._input(name) for name in self.groups}
        # They are stored by position, as a group's name may not be a legal attribute.
        self.inputs = nn.ModuleList(self.input_of.values())
        self.encoders, self.memories = nn.ModuleList(), nn.ModuleList()
        self._branches: list[list[Branch]] = []
        self._scores = slice(0)  # These of the actor's encoded features also go straight to the head.
        self._add_networks(encoder)
        if count := self._scores.stop - (self._scores.start or 0):
            nn.init.eye_(self.get_parameter("head.output.weight")[:count, -count:])
        self.return_scale = ReturnScale()
        self.state_widths = [memory.state_width for memory in self.memories.children() if isinstance(memory, Memory)]

    def _add_networks(self, encoder: EncoderSource | None) -> None:
        config, networks = self.config, self.networks
        self.actor, features = self._network(self.actor_groups, encoder, config.hidden)
        self.head: Any = _make_head(features, self.spec, config, networks)
        self.critic: nn.Sequential | None = None
        if networks.critic == "twin" or all(
            isinstance(each, ContinuousAction) for each in self.spec.action_parts.values()
        ):
            self.action_size = sum(len(part.low) for part in continuous_parts(self.spec).values())
        if networks.critic == "value":
            if not config.shared:
                self.critic, features = self._network(self.critic_groups, encoder, config.critic_widths)
            self.value_head = linear(features, 1, gain=1.0)
        elif networks.critic == "twin":
            observed = self._add_encoders(self.critic_groups, encoder)
            self.twins = TwinCritic(observed, self.action_size, config, networks.atoms, networks.value_range)

    @property
    def recorded(self) -> tuple[str, ...]:
        """The names of what acting keeps for learning. An MLP's values are cheaper to compute afterwards, at once."""
        if self.networks.head != "stochastic":
            return ()
        costly = self.networks.critic == "value" and (self.encoders or self.memories)
        return ("log_prob", "value") if costly else ("log_prob",)

    @property
    def value_groups(self) -> tuple[str, ...]:
        """The names of the groups that `value` reads. Twin critics need the actor's too, for its action."""
        return self.groups if self.networks.critic == "twin" else self.critic_groups

    @property
    def actor_encoders(self) -> list[nn.Module]:
        """The encoders that the actor reads its groups through."""
        return [branch.encoder for branch in self._branches[ACTOR]]

    def acting_state(self) -> dict[str, Tensor]:
        """Return the part of `state_dict` that a collector needs."""
        unused = () if "value" in self.recorded else ("critic.", "value_head.", "twins.")
        return {name: values for name, values in self.state_dict().items() if not name.startswith(unused)}

    def critic_parameters(self) -> dict[str, nn.Parameter]:
        """Return the twin critics' parameters by name, with those of every encoder that they read."""
        if self.networks.critic != "twin":
            raise ConfigError("Only a policy with twin critics divides its parameters. Give hotlap.Adam the policy.")
        names = {parameter: name for name, parameter in self.named_parameters()}
        modules = nn.ModuleList([self.twins, *(branch.encoder for branch in self._branches[CRITIC])])
        return {names[parameter]: parameter for parameter in modules.parameters()}

    def actor_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that `critic_parameters` lacks, by name. Only critics train a shared encoder."""
        critic = self.critic_parameters()
        return {name: parameter for name, parameter in self.named_parameters() if name not in critic}

    def set_exploration(self, **values: float) -> None:
        """Set how the head explores while collecting: its `epsilon`, its `noise_std`, or whether it is `warming_up`."""
        for name, value in values.items():
            if not hasattr(self.head_parts[0], name):
                raise ConfigError(f"A head of the kind '{self.networks.head}' has no '{name}' to explore with.")
            for part in self.head_parts:
                getattr(part, name).fill_(value)

    @property
    def head_parts(self) -> list[Head]:
        """The head of each part of the action."""
        return list(self.head.part_of.values()) if isinstance(self.head, MixedHead) else [self.head]

    def initial_state(self, rows: int) -> Tensor | None:
        """Return the recurrent state [rows, width] at the start of an episode, or None for a policy without memory."""
        return self.return_scale.unit.new_zeros(rows, sum(self.state_widths)) if self.memories else None

    def forward(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the head's outputs [n, head.width], such as means or logits, and the actor's next state."""
        features, state = self._features(ACTOR, self._encode(ACTOR, obs, {}), state, first)
        return self.head(features, mask), state

    def value(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return the critic's estimate [n], in units of `return_scale`.

        Critics of actions give that of the deterministic action: the twins' mean, or the best legal action's value.
        """
        if self.networks.head == "action_values":
            best = self(obs, mask=mask)[0].amax(-1)
            return best if mask is None else torch.where(mask.any(-1), best, 0.0)
        if self.networks.critic == "twin":
            return self.q_values(obs, self.action(obs)).mean(0)
        if self.networks.critic == "none":
            raise ConfigError("This policy has no critic, so it has no value to give.")
        network = ACTOR if self.critic is None else CRITIC
        return self._value_of(self._features(network, self._encode(network, obs, {}), state, first)[0])

    def action(self, obs: Observations) -> Tensor:
        """Return the deterministic raw action [n, ...]. A continuous one has a gradient."""
        return self.head.mode(self(obs)[0])

    def sample(self, obs: Observations, normal: Tensor, cache: Cache | None = None) -> tuple[Tensor, Tensor]:
        """Turn standard normal noise [n, size] into raw actions and their log-density [n]. It needs a squashed head.

        Both have gradients. Give this and `critic_features` the same dict as `cache`, empty at first, and an encoder
        that both read runs only once.
        """
        if self.networks.head != "squashed":
            raise ConfigError(f"`policy.sample` needs a squashed head, and this one is '{self.networks.head}'.")
        parameters = self.head(self._features(ACTOR, self._encode(ACTOR, obs, cache), None, None)[0])
        halves = [own.chunk(2, -1) for own in parameters.split([part.width for part in self.head_parts], -1)]
        mean, log_std = (torch.cat(half, -1) for half in zip(*halves, strict=True))
        return squashed_gaussian(mean, log_std, normal)

    def critic_features(self, obs: Observations, cache: Cache | None = None) -> Tensor:
        """Return the observations as the critic reads them, normalised and encoded: [n, features]."""
        return self._encode(len(self._branches) - 1, obs, cache)

    @property
    def critic_width(self) -> int:
        """The number of those features."""
        return sum(branch.encoder.width for branch in self._branches[-1])

    def q_values(self, obs: Observations, action: Tensor) -> Tensor:
        """Return each twin critic's value [2, n] of the raw actions, in units of `return_scale`."""
        return self.twins.expected(self.twins(self.critic_features(obs), action))

    def forward_with_value(
        self, obs: Observations, state: Tensor | None = None, first: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the head's outputs, the value and the whole next state. What the networks share is done once."""
        cache: Cache = {}
        features, next_state = self._features(ACTOR, self._encode(ACTOR, obs, cache), state, first)
        parameters = self.head(features, mask)
        if self.critic is not None:
            features, critic_state = self._features(CRITIC, self._encode(CRITIC, obs, cache), state, first)
            if next_state is not None and critic_state is not None:
                next_state = torch.cat([next_state, critic_state], -1)
        return parameters, self._value_of(features), next_state

    def input_fields(self, obs: Observations, mask: Tensor | None, valid: Tensor | None = None) -> dict[str, Tensor]:
        """Return what the guard judges of a step's inputs, by the name that its message would give each."""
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
        """Count observations [..., *shape] where `valid` [...] in the normalisers' statistics.

        Outputs change only at `refresh_normalizers`. An `Algorithm` has both called for it.
        """
        for name, group_input in self.input_of.items():
            group_input.observe(obs[name], valid)

    def refresh_normalizers(self) -> None:
        """Start to normalise with the statistics of everything observed so far."""
        for group_input in self.input_of.values():
            if group_input.normalizer is not None:
                group_input.normalizer.refresh()

    def _input(self, name: str) -> GroupInput:
        """Make the module that turns a raw observation group into floats of a sensible size."""
        group, config = self.spec.observations[name], self.config
        if name in (config.sets.groups or ()) and len(group.shape) == 2:
            return SetInput(group, config.normalize_obs, config.sets.types.get(name, 0))
        if name not in (*(config.cnn.groups or ()), *config.resnet.groups):
            return ClassInput(group) if group.classes else GroupInput(group, config.normalize_obs)
        guess = len(group.shape) == 2 or channels_come_first(group.shape)
        channels_first = {"auto": guess, "first": True, "last": False}[config.cnn.channels]
        return ImageInput(group, config.normalize_obs, channels_first, name not in (config.encoder_groups or ()))

    def _network(
        self, groups: Sequence[str], encoder: EncoderSource | None, hidden: Sequence[int]
    ) -> tuple[nn.Sequential, int]:
        """Add the encoders and memory of the actor or the critic. Return its hidden layers and their output's width."""
        config, width, skipping = self.config, self._add_encoders(groups, encoder), 0
        if len(self._branches) == 1:  # The first network is the actor.
            ends = itertools.accumulate(branch.encoder.width for branch in self._branches[ACTOR])
            for end, (_, each) in zip(ends, self._branches[ACTOR], strict=True):
                if isinstance(each, ResNet) and each.scores:
                    self._scores, skipping = slice(end - each.scores, end), each.scores
        if config.memory != "none":
            self.memories.append(Memory(config.memory, width, config.memory_size))
            width = config.memory_size
        return mlp(width, hidden, config.activation, config.layer_norm), (width, *hidden)[-1] + skipping

    def _add_encoders(self, groups: Sequence[str], encoder: EncoderSource | None) -> int:
        """Add the encoders of the actor or the critic, and return the width of their joined features."""
        together = self.config.encoder_groups or ()
        if not set(together) <= set(groups):
            together = ()
        branches = [self._branch(together, encoder)] if together else []
        branches += [self._branch((name,), None) for name in groups if name not in together]
        self._branches.append(branches)
        return sum(branch.encoder.width for branch in branches)

    def _branch(self, groups: tuple[str, ...], source: EncoderSource | None) -> Branch:
        """Return the actor's encoder of these groups if it is to be shared, and otherwise make one."""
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

    def _encode(self, network: int, obs: Observations, cache: Cache | None) -> Tensor:
        """Return the joined features [n, width] of a network's encoders, running only those that `cache` lacks."""
        branches, cache = tuple(self._branches[network]), {} if cache is None else cache
        if branches not in cache:
            for branch in branches:
                if branch not in cache:
                    inputs = [self.input_of[name](obs[name]) for name in branch.groups]
                    if isinstance(branch.encoder, SetEncoder) and inputs[0].ndim == 3:
                        inputs.append(present_rows(obs[branch.groups[0]]))
                    cache[branch] = branch.encoder(*inputs)
            parts = [cache[branch] for branch in branches]
            cache[branches] = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        return cache[branches]

    def _features(
        self, network: int, encoded: Tensor, state: Tensor | None, first: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Pass encoded features through a network's memory and hidden layers. Return the result and its next state."""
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


def build_policy(
    spec: Spec, config: ModelConfig, networks: Networks, seed: int, encoder: EncoderSource | None = None
) -> Policy:
    """Build a policy whose weights follow from `seed`, without touching the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Policy(spec, config, encoder, networks)


def resolve_model(config: ModelConfig, spec: Spec, networks: Networks) -> ModelConfig:
    """Name the groups that each network reads, after refusing the settings that these networks can't follow."""
    if config.memory != "none" and (networks.head, networks.critic) != ("stochastic", "value"):
        raise ConfigError("model.memory needs algo=ppo, which learns from sequences of steps.")
    if networks.critic == "twin" and config.shared:
        raise ConfigError("The critics of SAC and TD3 read the action, so model.shared=true is not possible.")
    if networks.critic == "none":
        if config.critic_hidden is not None or config.critic_groups not in (None, config.actor_groups):
            raise ConfigError(
                "DQN and PQN have one network, so model.critic_groups and model.critic_hidden don't apply."
            )
        config = config.model_copy(update={"shared": True})
    return config.resolved(spec)


def _make_head(features: int, spec: Spec, config: ModelConfig, networks: Networks) -> Head:
    if networks.is_bounded:
        return make_bounded_head(features, spec, networks, config.initial_std)
    if networks.head == "stochastic":
        return make_stochastic_head(features, spec.action, config.initial_std)
    if not isinstance(spec.action, DiscreteAction):
        raise ConfigError("DQN needs one Discrete action, as does PQN. Use algo=ppo for others, or algo=sac for a Box.")
    return ActionValueHead(features, spec.action, networks)
