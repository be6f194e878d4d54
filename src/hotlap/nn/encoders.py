"""From raw observation groups to features."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hotlap.envs.protocol import Group
from hotlap.nn.normalizer import Normalizer

# In place, ELU and ReLU take their derivative from their output, which saves a tensor and an exponential.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "elu": partial(nn.ELU, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: Sequence[int], activation: str) -> nn.Sequential:
    layers = nn.Sequential()
    for width in hidden:
        layers.extend([linear(inputs, width, math.sqrt(2)), ACTIVATIONS[activation]()])
        inputs = width
    return layers


class GroupInput(nn.Module):
    """One observation group as a flat float vector: one-hot if it is a class, else optionally normalised."""

    def __init__(self, group: Group, normalize: bool) -> None:
        super().__init__()
        self.classes, self.start = group.classes, group.start
        self.width = math.prod(group.shape) * (group.classes or 1)
        self.normalizer = Normalizer(self.width) if normalize and group.classes is None else None

    def forward(self, values: Tensor) -> Tensor:
        """[n, *shape] -> [n, width]"""
        if self.classes is not None:
            values = values.unsqueeze(-1) == torch.arange(self.start, self.start + self.classes, device=values.device)
        rows = values.reshape(-1, self.width).float()
        return rows if self.normalizer is None else self.normalizer(rows)

    def observe(self, values: Tensor, valid: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.moments.update(values.reshape(-1, self.width).float(), valid.flatten())
