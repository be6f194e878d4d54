"""Two critics of observation and action, whose layers are stacked so that one batched matmul serves both."""

import torch
from torch import Tensor, nn

from hotlap.nn.config import ModelConfig
from hotlap.nn.layers import ACTIVATIONS

TWINS = 2


class TwinLinear(nn.Module):
    """[2, n, inputs] -> [2, n, outputs]"""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(TWINS, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(TWINS, 1, outputs).uniform_(-bound, bound))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.shape[-1] == 1:  # a value needs more digits than bf16 has, and this fuses with the layer before
            return (inputs * self.weight.mT).sum(-1, keepdim=True) + self.bias
        product = torch.bmm(inputs, self.weight)
        return product + self.bias.to(product.dtype)


class TwinNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(TWINS, 1, width))
        self.bias = nn.Parameter(torch.zeros(TWINS, 1, width))

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.layer_norm(inputs, inputs.shape[-1:]) * self.weight + self.bias


class TwinCritic(nn.Module):
    """With one atom its outputs are values. With more, they are logits of returns from -limit to limit.

    Those returns are multiplied by `stretch`, so the atoms can follow the values without compiling a step again.
    """

    support: Tensor
    stretch: Tensor

    def __init__(self, features: int, actions: int, config: ModelConfig, atoms: int, limit: float) -> None:
        super().__init__()
        self.atoms, self.limit, self.layers, inputs = atoms, limit, nn.Sequential(), features + actions
        for width in config.critic_widths:
            norm = [TwinNorm(width)] if config.layer_norm else []
            self.layers.extend([TwinLinear(inputs, width), *norm, ACTIVATIONS[config.activation]()])
            inputs = width
        self.layers.append(TwinLinear(inputs, atoms))
        self.register_buffer("support", torch.linspace(-limit, limit, atoms), persistent=False)
        self.register_buffer("stretch", torch.ones(()), persistent=atoms > 1)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[2, n, atoms]"""
        return self.layers(torch.cat([features, action], -1).expand(TWINS, -1, -1)).float()

    def expected(self, outputs: Tensor) -> Tensor:
        """[2, n]"""
        return outputs.squeeze(-1) if self.atoms == 1 else (outputs.softmax(-1) * self.support).sum(-1) * self.stretch
