"""The two networks of random network distillation (Burda et al., 2019)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hotlap.envs.protocol import Observations
from hotlap.nn.encoders.cnn import CNN
from hotlap.nn.inputs import ClassInput, GroupInput, ImageInput
from hotlap.nn.layers import linear, mlp
from hotlap.nn.policy import Policy


class Embedding(nn.Module):
    """Maps prepared observation groups to features [n, features]. Images go through a CNN like the policy's."""

    def __init__(self, inputs: Sequence[GroupInput], policy: Policy, hidden: Sequence[int], features: int) -> None:
        super().__init__()
        self.encoders, width = nn.ModuleList(), 0
        for each in inputs:
            cnn = CNN(each.shape, each.channels_first, policy.config.cnn) if isinstance(each, ImageInput) else None
            self.encoders.append(cnn or nn.Flatten())
            width += cnn.width if cnn else math.prod(each.shape)
        self.layers = mlp(width, hidden, "relu").append(linear((width, *hidden)[-1], features, gain=1.0))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        encoded = [encoder(each) for encoder, each in zip(self.encoders, inputs, strict=True)]
        return self.layers(encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1)).float()


class NoveltyNetworks(nn.Module):
    """A target whose weights stay random, a predictor that learns to match it, and normalisers of their own."""

    def __init__(self, policy: Policy, groups: Sequence[str], hidden: Sequence[int], features: int) -> None:
        super().__init__()
        self.input_of = {name: _input(policy, name) for name in groups}
        inputs = list(self.input_of.values())
        self.inputs = nn.ModuleList(inputs)
        self.target = Embedding(inputs, policy, hidden, features).requires_grad_(False)
        self.predictor = Embedding(inputs, policy, hidden, features)

    def prepared(self, obs: Observations) -> list[Tensor]:
        """Return the normalised groups [n, ...] that both networks take."""
        return [group_input(obs[name]) for name, group_input in self.input_of.items()]

    def observe(self, obs: Observations, valid: Tensor) -> None:
        """Count the observations [..., *shape] that are `valid` [...] in the normalisers' statistics."""
        for name, group_input in self.input_of.items():
            group_input.observe(obs[name], valid)

    def refresh_normalizers(self) -> None:
        """Start to normalise with the statistics of everything observed so far."""
        for group_input in self.input_of.values():
            if group_input.normalizer is not None:
                group_input.normalizer.refresh()


def _input(policy: Policy, name: str) -> GroupInput:
    """Always normalise, as a frozen network can't adapt to the scale of its inputs."""
    group, of_policy = policy.spec.observations[name], policy.input_of[name]
    if isinstance(of_policy, ImageInput) and name in (policy.config.cnn.groups or ()):
        return ImageInput(group, True, of_policy.channels_first, for_cnn=True)
    return ClassInput(group) if group.classes else GroupInput(group, normalize=True)
