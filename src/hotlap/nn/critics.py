"""Two critics of observation and action, whose layers are stacked so that one batched matmul serves both."""

import torch
from torch import Tensor, nn

from hotlap.nn.config import ModelConfig
from hotlap.nn.layers import ACTIVATIONS

TWINS = 2


class TwinLinear(nn.Module):
    """Two independent linear layers, which map [2, n, inputs] to [2, n, outputs]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(TWINS, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(TWINS, 1, outputs).uniform_(-bound, bound))

    def forward(self, inputs: Tensor) -> Tensor:
        # A value needs more digits than bf16 has, and this form fuses with the layer before it.
        if self.weight.shape[-1] == 1:
            return (inputs * self.weight.mT).sum(-1, keepdim=True) + self.bias
        product = torch.bmm(inputs, self.weight)
        return product + self.bias.to(product.dtype)


class TwinNorm(nn.Module):
    """Two independent LayerNorms over [2, n, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(TWINS, 1, width))
        self.bias = nn.Parameter(torch.zeros(TWINS, 1, width))

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.layer_norm(inputs, inputs.shape[-1:]) * self.weight + self.bias


class TwinCritic(nn.Module):
    """Two independent estimates of Q(s, a), whose minimum counters overestimation (Fujimoto et al., 2018).

    A policy with `Networks(critic="twin")` has one as `policy.twins`. With one atom, each outputs a value. With more,
    each outputs the logits of a distribution over that many returns (Bellemare et al., 2017).

    Args:
        features: The width of the encoded observations, which `policy.critic_features` returns.
        actions: The number of dimensions of a raw action.
        config: The `model.*` settings, which give the widths, the activation and whether there is LayerNorm.
        atoms: The number of outputs of each critic.
        limit: With several atoms, their returns lie evenly from minus this to this.
    """

    support: Tensor
    """The atoms' returns [atoms], before they are multiplied by `stretch`."""
    stretch: Tensor
    """A factor on those returns. It is a tensor, so the atoms can follow the values without compiling again."""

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
        """Return both critics' outputs [2, n, atoms] for features [n, features] and raw actions [n, actions]."""
        return self.layers(torch.cat([features, action], -1).expand(TWINS, -1, -1)).float()

    def expected(self, outputs: Tensor) -> Tensor:
        """Turn those outputs into values [2, n]. With atoms, Q = stretch * sum of softmax(outputs) * support."""
        return outputs.squeeze(-1) if self.atoms == 1 else (outputs.softmax(-1) * self.support).sum(-1) * self.stretch
