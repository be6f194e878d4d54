"""The `model.*` settings."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from hotlap.envs.spec import MASK, DiscreteAction, Group, Spec
from hotlap.errors import ConfigError, suggest
from hotlap.nn.layers import Activation
from hotlap.settings import Count, Integer, Listed, Real, Settings

Width = Annotated[Count, Field(le=16384)]
Names = Annotated[tuple[str, ...], Listed]
GroupNames = Annotated[Names, Field(min_length=1)]
Reach = Annotated[Count, Field(le=64)]
ConvLayer = Annotated[tuple[Width, Reach, Reach], Listed]  # These are the channels, the kernel and the stride.
NoneAsWord = BeforeValidator(lambda value: "none" if value is None or value is False else value)


class CNNConfig(Settings):
    """The `model.cnn.*` settings. What is left unset follows from each image's shape."""

    groups: Names | None = None
    """The groups that are images. By default their shapes decide."""
    channels: Literal["auto", "first", "last"] = "auto"
    """Which end of an image has its channels."""
    layers: Annotated[tuple[ConvLayer, ...], Field(min_length=1, max_length=32)] | None = None
    """The convolutions, each as `[channels, kernel, stride]`. By default the image's size decides."""
    features: Width | None = None
    """The width of the dense layer after the convolutions."""
    activation: Activation = "relu"
    """The activation after each of the CNN's layers."""
    layer_norm: bool = False
    """Whether each of its layers has LayerNorm, over the channels of each pixel, before the activation."""


class SetsConfig(Settings):
    """The `model.sets.*` settings. The defaults are the encoders of PufferDrive's GIGAFLOW policy."""

    groups: Names | None = None
    """The groups that a set encoder reads. By default, those that the environment declares."""
    types: dict[str, Annotated[Count, Field(le=4096)]] = Field(default_factory=dict)
    """The number of types that a set's last column can hold, by group. That column is made one-hot."""
    hidden: Annotated[tuple[Width, ...], Listed, Field(max_length=32)] = (64,)
    """The widths of the layers that each element passes through."""
    features: Width = 64
    """The number of features whose maximum over the elements is kept."""
    activation: Activation = "tanh"
    """The activation in the layers that each element passes through."""
    layer_norm: bool = True
    """Whether those layers have LayerNorm before each activation."""
    dropout: dict[str, Annotated[Real, Field(ge=0, lt=1)]] = Field(default_factory=dict)
    """The share of a set's elements that are hidden in training, by group."""

    def resolved(self, groups: Mapping[str, Group], images: Iterable[str]) -> Self:
        """Return these settings with the groups and types that the environment declares filled in."""
        names = self.groups
        if names is None:
            names = tuple(name for name in groups if groups[name].unordered)
        for name in names:
            if groups[name].classes or len(groups[name].shape) > 2 or name in images:
                raise ConfigError(f"model.sets.groups: '{name}' is not a vector or an array [elements, features].")
        sets = [name for name in names if len(groups[name].shape) == 2]
        for key, chosen in {"types": list(self.types), "dropout": list(self.dropout)}.items():
            if strays := [name for name in chosen if name not in sets]:
                raise ConfigError(f"model.sets.{key}: '{strays[0]}' is not a set that model.sets.groups names.")
        declared = {name: types for name in sets if (types := groups[name].types)}
        return self.model_copy(update={"groups": names, "types": declared | self.types})


class ResNetConfig(Settings):
    """The `model.resnet.*` settings."""

    groups: Names = ()
    """The groups `[channels, positions]` that a residual network reads."""
    blocks: Annotated[Integer, Field(ge=0, le=128)] = 8
    """The number of residual blocks."""
    channels: Annotated[Count, Field(le=2048)] = 128
    """The number of channels in each block."""
    features: Width = 256
    """The width of the dense layer after the blocks."""
    scores: bool = False
    """Whether position i adds a score of its own to the output for action i."""


class ModelConfig(Settings):
    """The `model.*` settings."""

    hidden: Annotated[tuple[Width, ...], Listed, Field(max_length=32)] = (64, 64)
    """The widths of the hidden layers."""
    critic_hidden: Annotated[tuple[Width, ...], Listed, Field(max_length=32)] | None = None
    """The widths of the critic's hidden layers. By default they are `hidden`."""
    activation: Activation = "tanh"
    """The activation after each hidden layer. With `elu`, some seeds never find Acrobot's sparse reward."""
    layer_norm: bool = False
    """Whether each hidden layer has LayerNorm before its activation."""
    memory: Annotated[Literal["none", "lstm", "gru"], NoneAsWord] = "none"
    """A recurrent layer before `hidden`. It needs PPO."""
    memory_size: Annotated[Count, Field(le=4096)] = 64
    """The width of the recurrent layer."""
    shared: bool = False
    """Whether the actor and the critic share all layers but the last. They then read the same groups."""
    share_encoders: bool = True
    """Whether the actor and the critic use one encoder for a group that both read."""
    actor_groups: GroupNames | None = None
    """The observation groups that the actor reads. By default, all but privileged ones."""
    critic_groups: GroupNames | None = None
    """The observation groups that the critic reads. By default it reads all."""
    cnn: CNNConfig = Field(default_factory=CNNConfig)
    sets: SetsConfig = Field(default_factory=SetsConfig)
    resnet: ResNetConfig = Field(default_factory=ResNetConfig)
    encoder: Any = None
    """Your own module, its class, or `package.module:Class`. Only the name is saved."""
    encoder_groups: GroupNames | None = None
    """The observation groups that your own encoder reads. By default they are the actor's."""
    normalize_obs: bool = True
    """Whether observations are standardised with running statistics, and clipped at ±10."""
    initial_std: Annotated[Real, Field(ge=1e-4, le=50)] = 0.6
    """A Gaussian policy's first spread, in raw action units."""

    @field_validator("encoder")
    @classmethod
    def _module_or_name(cls, encoder: Any) -> Any:
        if not (encoder is None or callable(encoder) or (isinstance(encoder, str) and ":" in encoder)):
            raise ValueError("expected package.module:Class, or an nn.Module")
        return encoder

    @property
    def critic_widths(self) -> tuple[int, ...]:
        """The widths of the critic's hidden layers, whether or not it has its own."""
        return self.hidden if self.critic_hidden is None else self.critic_hidden

    def resolved(self, spec: Spec) -> Self:
        """Name the groups that each part reads."""
        groups = spec.observations
        readable = _or_all([name for name in groups if name.partition("/")[0] != MASK or not spec.mask_width], groups)
        actor = self.actor_groups or _or_all([name for name in readable if not groups[name].privileged], readable)
        critic = self.critic_groups or (actor if self.shared else readable)
        encoded = self.encoder_groups or (actor if self.encoder else None)
        images = self.cnn.groups
        if images is None:
            taken = (*(self.sets.groups or ()), *self.resnet.groups)
            images = tuple(name for name in groups if groups[name].image and name not in taken)
        lists = {"actor_groups": actor, "critic_groups": critic, "encoder_groups": encoded or (), "cnn.groups": images}
        for key, names in (
            lists | {"sets.groups": self.sets.groups or (), "resnet.groups": self.resnet.groups}
        ).items():
            for name in names:
                if name not in groups:
                    raise ConfigError(f"model.{key}: no observation group '{name}'. {suggest(name, groups)}")
        for name in images:
            if groups[name].classes or len(groups[name].shape) not in (2, 3, 4):
                raise ConfigError(f"model.cnn.groups: '{name}' is not an array of two to four dimensions.")
        self._check_resnet(spec, actor, encoded or ())
        if self.shared and (actor != critic or self.critic_widths != self.hidden):
            raise ConfigError("model.shared=true needs the same groups and widths for actor and critic.")
        if encoded and not (self.encoder and (set(encoded) <= set(actor) or set(encoded) <= set(critic))):
            raise ConfigError("model.encoder_groups needs a model.encoder, and a network that reads all of them.")
        named: dict[str, Any] = {"actor_groups": actor, "critic_groups": critic, "encoder_groups": encoded}
        named |= {"sets": self.sets.resolved(groups, (*images, *self.resnet.groups))}
        return self.model_copy(update={**named, "cnn": self.cnn.model_copy(update={"groups": images})})

    def _check_resnet(self, spec: Spec, actor: Iterable[str], encoded: Iterable[str]) -> None:
        names = self.resnet.groups
        for name in names:
            if spec.observations[name].classes or len(spec.observations[name].shape) != 2:
                raise ConfigError(f"model.resnet.groups: '{name}' is not an array [channels, positions].")
        if self.resnet.scores and not (
            len(names) == 1
            and names[0] in set(actor) - set(encoded)
            and isinstance(spec.action, DiscreteAction)
            and spec.observations[names[0]].shape[1] <= spec.action.classes
        ):
            raise ConfigError(
                "model.resnet.scores needs one group in model.resnet.groups that the actor reads through it, and one "
                "Discrete action with a class for each position."
            )


def _or_all(chosen: list[str], everything: Iterable[str]) -> tuple[str, ...]:
    return tuple(chosen or everything)
