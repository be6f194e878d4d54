"""How large a policy will be, worked out from its settings without building it. No number is above the true one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hotlap.envs.spaces import channels_come_first
from hotlap.envs.spec import Action, ContinuousAction, Spec, mask_width
from hotlap.nn.config import ModelConfig
from hotlap.nn.critics import TWINS
from hotlap.nn.encoders.cnn import NATURE_MIN_SIDE, default_layers
from hotlap.nn.networks import Networks


@dataclass(frozen=True)
class Layer:
    """The size of one layer, or of several that one setting controls."""

    key: str
    """The setting that makes it large, for an error message to name."""
    weights: int
    outputs: int
    """The numbers that it outputs for each row."""
    inputs: int = 0
    """The numbers that it reads for each row. It is given only for the dense layers of the actor and critic."""
    critic: bool = False


def layers_of(spec: Spec | None, model: ModelConfig, networks: Networks) -> list[Layer]:
    """List the policy's layers. With a spec, `model` must be resolved. With none, there is one input and one output."""
    actions = 1 if spec is None else sum(map(_width, spec.action_parts.values()))
    actor, critic = (model.actor_groups or (), model.critic_groups or ()) if spec else ((), ())
    encoded = {name: list(_encoder(spec, model, name)) for name in {*actor, *critic} if spec is not None}

    def features(groups: Sequence[str]) -> int:
        return sum(encoded[name][-1].outputs for name in groups) or 1

    layers = [layer for name in actor for layer in encoded[name]]
    layers += _network("model.hidden", features(actor), model.hidden, actions, model)
    if model.shared or networks.critic == "none":
        return layers
    layers += [layer for name in critic if not (name in actor and model.share_encoders) for layer in encoded[name]]
    key = "model.hidden" if model.critic_hidden is None else "model.critic_hidden"
    twins, inputs = (TWINS, features(critic) + actions) if networks.critic == "twin" else (1, features(critic))
    own = list(_network(key, inputs, model.critic_widths, networks.atoms, model))
    keys = [each.key for each in own[:-1]] + ["algo.atoms" if networks.atoms > 1 else key]
    return layers + [
        Layer(name, twins * each.weights, twins * each.outputs, each.inputs, critic=True)
        for name, each in zip(keys, own, strict=True)
    ]


def _width(action: Action) -> int:
    return len(action.low) if isinstance(action, ContinuousAction) else mask_width(action)


def _network(key: str, inputs: int, hidden: Sequence[int], outputs: int, model: ModelConfig) -> Iterator[Layer]:
    if model.memory != "none":
        gates = (4 if model.memory == "lstm" else 3) * model.memory_size
        yield Layer("model.memory_size", (inputs + model.memory_size) * gates, gates)
        inputs = model.memory_size
    for width in (*hidden, outputs):
        yield Layer(key, inputs * width, width, inputs)
        inputs = width


def _encoder(spec: Spec, model: ModelConfig, name: str) -> Iterator[Layer]:
    """Yield the layers of a group's encoder. The last one's outputs are the group's features."""
    group = spec.observations[name]
    if name in (model.encoder_groups or ()):
        yield Layer("model.encoder", 0, 0)  # Only building it would tell its size.
    elif name in model.resnet.groups:
        (planes, positions), channels = group.shape, model.resnet.channels
        convolutions, key = 2 * model.resnet.blocks, "model.resnet.channels or model.resnet.blocks"
        yield Layer(key, (planes + 3 * convolutions * channels) * channels, (1 + convolutions) * positions * channels)
        yield Layer("model.resnet.features", positions * channels * model.resnet.features, model.resnet.features)
    elif name in (model.cnn.groups or ()):
        yield from _cnn(group.shape, model)
    elif name in (model.sets.groups or ()):
        inputs, elements = (group.shape or (1,))[-1], math.prod(group.shape[:-1])
        for width in model.sets.hidden:
            yield Layer("model.sets.hidden", inputs * width, elements * width)
            inputs = width
        yield Layer("model.sets.features", inputs * model.sets.features, (elements - 1) * model.sets.features)
        yield Layer("model.sets.features", 0, model.sets.features)
    elif group.classes:
        first, last = group.class_range()
        yield Layer("the number of classes in the observation", 0, int((last - first + 1).sum()))
    else:
        yield Layer("the size of the observation", 0, math.prod(group.shape))


def _cnn(shape: tuple[int, ...], model: ModelConfig) -> Iterator[Layer]:
    first = {"auto": len(shape) == 2 or channels_come_first(shape), "first": True, "last": False}[model.cnn.channels]
    sides = shape[-2:] if first or len(shape) == 2 else shape[-3:-1]
    channels, features = math.prod(shape) // math.prod(sides), 512 if min(sides) >= NATURE_MIN_SIDE else 128
    for width, kernel, stride in model.cnn.layers or default_layers(sides):
        sides = tuple(max(1, (side - kernel) // stride + 1) for side in sides)  # Padding would only add to these.
        yield Layer("model.cnn.layers", channels * width * kernel**2, width * math.prod(sides))
        channels = width
    features = model.cnn.features or features
    yield Layer("model.cnn.features or model.cnn.layers", channels * math.prod(sides) * features, features)
