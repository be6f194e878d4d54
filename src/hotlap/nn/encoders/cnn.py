"""The convolutional encoder. Saved runs are rebuilt from these defaults, so changing them needs a migration."""

import math

import torch
from torch import Tensor, nn

from hotlap.nn.config import CNNConfig
from hotlap.nn.layers import ACTIVATIONS, HIDDEN_GAIN, mlp, orthogonal

NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # These are from Mnih et al. (2015).
NATURE_MIN_SIDE = 36
MAX_CELLS = 144  # The default layers leave at most this many cells in the last feature map.


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel of feature maps [n, channels, height, width]."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class CNN(nn.Module):
    """Encodes images [n, *shape] as features [n, width]. The frames of a stack count as channels."""

    def __init__(self, shape: tuple[int, ...], channels_first: bool, config: CNNConfig) -> None:
        super().__init__()
        self._channels_first = channels_first
        self._sides = sides = shape[-2:] if channels_first else shape[-3:-1]
        self._channels = channels = math.prod(shape) // math.prod(sides)
        large = min(sides) >= NATURE_MIN_SIDE
        self.convolutions = nn.Sequential()
        for width, kernel, stride in config.layers or default_layers(sides):
            padding = (_padding(sides[0], kernel, stride), _padding(sides[1], kernel, stride))
            layer = orthogonal(nn.Conv2d(channels, width, kernel, stride, padding), HIDDEN_GAIN)
            norm = [ChannelNorm(width)] if config.layer_norm else []
            self.convolutions.extend([layer, *norm, ACTIVATIONS[config.activation]()])
            channels, sides = width, _after(sides, kernel, stride)
        self.width = config.features or (512 if large else 128)
        self.dense = mlp(channels * math.prod(sides), [self.width], config.activation, config.layer_norm)

    def forward(self, images: Tensor) -> Tensor:
        if not self._channels_first:
            images = images.movedim(-1, -3)
        if torch.is_autocast_enabled(images.device.type):  # Casting comes first, so that there is less to move.
            images = images.to(torch.get_autocast_dtype(images.device.type))
        # With channels last in memory, convolutions run without reordering their inputs and outputs.
        images = images.reshape(-1, self._channels, *self._sides).contiguous(memory_format=torch.channels_last)
        return self.dense(self.convolutions(images).permute(0, 2, 3, 1).flatten(1))


def default_layers(sides: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """Return each layer's channels, kernel and stride, with as many halvings as leave a small feature map."""
    large = min(sides) >= NATURE_MIN_SIDE
    layers = list(NATURE_LAYERS) if large else [(16, 3, 1), (32, 3, 1 if max(sides) <= 12 else 2)]
    for _, kernel, stride in layers:
        sides = _after(sides, kernel, stride)
    while math.prod(sides) > MAX_CELLS:
        layers.append((layers[-1][0], 3, 2))
        sides = _after(sides, 3, 2)
    return layers


def _padding(side: int, kernel: int, stride: int) -> int:
    """Return the least padding with which the last window reaches the image's edge, so that no pixel goes unseen."""
    padding = 0
    while (spare := side + 2 * padding - kernel) < 0 or spare % stride > padding:
        padding += 1
    return padding


def _after(sides: tuple[int, ...], kernel: int, stride: int) -> tuple[int, ...]:
    """Return the sides of the feature map that a layer makes from one with these sides."""
    return tuple((side + 2 * _padding(side, kernel, stride) - kernel) // stride + 1 for side in sides)
