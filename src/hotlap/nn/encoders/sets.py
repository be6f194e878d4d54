"""Sets: groups [elements, features] whose order means nothing, and in which a row of zeros is padding."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hotlap.envs.spec import Group
from hotlap.nn.config import SetsConfig
from hotlap.nn.inputs import GroupInput
from hotlap.nn.layers import ACTIVATIONS, HIDDEN_GAIN, linear, mlp
from hotlap.nn.normalizer import Normalizer

SAMPLED_SETS = 1024  # The normaliser counts about this many sets of each rollout.
ABSENT = -1e30


def present_rows(values: Tensor) -> Tensor:
    """Mark the elements [..., elements] of sets [..., elements, features] that are not padding."""
    return values.float().abs().sum(-1) > 0


class SetInput(GroupInput):
    """Normalises all elements alike, and makes the last column one-hot if it holds one of `types`."""

    def __init__(self, group: Group, normalize: bool, types: int) -> None:
        super().__init__(group, normalize=False)
        self.types, self.numbers = types, group.shape[1] - bool(types)
        self.shape, self.has_classes = (group.shape[0], self.numbers + types), bool(types)
        if normalize and self.numbers:
            self.normalizer = Normalizer(self.numbers)

    def forward(self, values: Tensor) -> Tensor:
        values = values.float()
        numbers = values[..., : self.numbers]
        if self.normalizer is not None:
            numbers = self.normalizer(numbers)
        if not self.types:
            return numbers
        return torch.cat([numbers, (values[..., -1:] == torch.arange(self.types, device=values.device)).float()], -1)

    def strays(self, values: Tensor) -> Tensor:
        """Mark the rows [n] with an element whose last column is not one of the types."""
        kind = values[..., -1].float()
        return ((kind < 0) | (kind >= self.types) | (kind.floor() < kind)).any(-1)

    def observe(self, values: Tensor, valid: Tensor) -> None:
        if self.normalizer is not None:
            stride = valid.numel() // SAMPLED_SETS | 1
            sets, valid = values.flatten(0, -3)[::stride].float(), valid.flatten()[::stride]
            counted = present_rows(sets) & valid[:, None]
            self.normalizer.observe(sets[..., : self.numbers].flatten(0, 1), counted.flatten())


class SetEncoder(nn.Module):
    """Passes every element through one small network, and keeps each feature's maximum (Qi et al., 2017).

    An empty set gives zeros. A group that is a plain vector gets the same network, with nothing to pool.
    """

    def __init__(self, inputs: int, config: SetsConfig, activation: str) -> None:
        super().__init__()
        self.width = config.features
        self.layers = mlp(inputs, config.hidden, config.activation, config.layer_norm)
        self.layers.append(linear((inputs, *config.hidden)[-1], self.width, HIDDEN_GAIN))
        self.activation = ACTIVATIONS[activation]()

    def forward(self, elements: Tensor, present: Tensor | None = None) -> Tensor:
        """Encode sets [n, elements, inputs] with `present` [n, elements], or vectors [n, inputs], as [n, width]."""
        features = self.layers(elements)
        if present is not None:
            pooled = torch.where(present[..., None], features.float(), ABSENT).amax(1)
            features = torch.where(pooled > ABSENT, pooled, 0 * pooled)
        return self.activation(features)


def drop_elements(obs: Mapping[str, Tensor], shares: Mapping[str, float], generator: torch.Generator) -> None:
    """Turn elements of the sets [n, elements, features] into padding in place, each with its group's chance."""
    for name, share in shares.items():
        if name in obs:
            kept = torch.rand(*obs[name].shape[:2], 1, generator=generator, device=generator.device) >= share
            obs[name].mul_(kept.to(obs[name].device))
