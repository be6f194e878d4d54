"""Layers with the initial weights that suit reinforcement learning."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeVar

from torch import nn

Activation = Literal["elu", "relu", "leaky_relu", "tanh", "silu", "gelu"]
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

HIDDEN_GAIN = math.sqrt(2)
# In place, ELU and ReLU take their derivative from their output, which saves a tensor and an exponential.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "elu": partial(nn.ELU, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}


def orthogonal(layer: Layer, gain: float) -> Layer:
    """Give the layer orthogonal weights times `gain` (Saxe et al., 2014) and a bias of zero, and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    return orthogonal(nn.Linear(inputs, outputs), gain)


def mlp(inputs: int, hidden: Sequence[int], activation: str, layer_norm: bool = False) -> nn.Sequential:
    """Return a linear layer and an activation for each width in `hidden`. It has no output layer."""
    layers = nn.Sequential()
    for width in hidden:
        norm = [nn.LayerNorm(width)] if layer_norm else []
        layers.extend([linear(inputs, width, HIDDEN_GAIN), *norm, ACTIVATIONS[activation]()])
        inputs = width
    return layers
