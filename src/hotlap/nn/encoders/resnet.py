"""A residual network over planes [channels, positions], with channel gates (Woo et al., 2018).

It has no batch statistics, which would make the policy that learns differ from the one that acted. Instead each
block starts as the identity (Zhang et al., 2019).
"""

import torch
from torch import Tensor, nn

from hotlap.nn.config import ResNetConfig
from hotlap.nn.layers import HIDDEN_GAIN, linear, mlp

GATE_REDUCTION = 16
EMBEDDING_STD = 0.3


class Convolution(nn.Module):
    """A convolution of kernel 3 over [n, positions, channels]. At these sizes, one matmul is the fastest way."""

    def __init__(self, channels: int, gain: float) -> None:
        super().__init__()
        self.linear = linear(3 * channels, channels, gain)

    def forward(self, features: Tensor) -> Tensor:
        padded = nn.functional.pad(features, (0, 0, 1, 1))
        return self.linear(torch.cat([padded[:, :-2], features, padded[:, 2:]], -1))


class Block(nn.Module):
    """Computes relu(x + g * c), where c is two convolutions of x, and g gates each channel by c's mean and maximum."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = Convolution(channels, HIDDEN_GAIN), Convolution(channels, 0.0)
        squeezed = max(channels // GATE_REDUCTION, 8)
        self.gate = mlp(channels, [squeezed], "relu").append(linear(squeezed, channels, 0.1))

    def forward(self, features: Tensor) -> Tensor:
        change = self.second(self.first(features).relu())
        gate = self.gate(torch.stack([change.mean(1), change.amax(1)])).sum(0).sigmoid()
        return (features + change * gate[:, None]).relu()


class ResNet(nn.Module):
    """Encodes planes [n, channels, positions] as [n, width]. The last `scores` features are one for each position."""

    def __init__(self, shape: tuple[int, ...], config: ResNetConfig) -> None:
        super().__init__()
        planes, positions = shape
        self.stem = linear(planes, config.channels, HIDDEN_GAIN)
        self.embedding = nn.Parameter(EMBEDDING_STD * torch.randn(positions * config.channels))
        self.blocks = nn.Sequential(*(Block(config.channels) for _ in range(config.blocks)))
        self.dense = mlp(positions * config.channels, [config.features], "relu")
        self.scorer = linear(config.channels, 1, 0.01) if config.scores else None
        self.scores = positions if config.scores else 0
        self.width = config.features + self.scores

    def forward(self, planes: Tensor) -> Tensor:
        features = self.stem(planes.mT)
        features = self.blocks((features + self.embedding.view(-1, features.shape[-1]).to(features.dtype)).relu())
        dense = self.dense(features.flatten(1))
        return dense if self.scorer is None else torch.cat([dense, self.scorer(features).squeeze(-1)], -1)
