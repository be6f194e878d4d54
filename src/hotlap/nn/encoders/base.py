"""Encoders: from the prepared inputs of one or more groups to features [n, width]."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from hotlap.errors import ConfigError

Shape = tuple[int, ...]
EncoderSource = nn.Module | Callable[..., nn.Module]


class Flat(nn.Module):
    """The encoder of plain numbers, which only flattens them."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.width = math.prod(shape)

    def forward(self, values: Tensor) -> Tensor:
        return values.flatten(1)


class UserEncoder(nn.Module):
    """A user's module, which gets one tensor or, for several groups, a dict of them.

    It stays in evaluation mode. Dropout or batch statistics would make the policy that learns differ from the one
    that acted.
    """

    def __init__(self, source: EncoderSource, shapes: dict[str, Shape]) -> None:
        super().__init__()
        self._names = tuple(shapes)
        self.module = _instance(source, shapes if len(shapes) > 1 else shapes[self._names[0]]).cpu()
        self.eval()
        wanted = "model.encoder must turn inputs of the shapes " + str({k: ("n", *v) for k, v in shapes.items()})
        try:
            with torch.no_grad():
                features = self(*(torch.zeros(2, *shape) for shape in shapes.values()))
        except Exception as error:
            raise ConfigError(f"{wanted} into features, but it raised {type(error).__name__}: {error}") from error
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ConfigError(f"{wanted} into one tensor (n, features), but for n = 2 it returned {found}.")
        if features.dtype != torch.float32:
            raise ConfigError(f"model.encoder must return float32 features, not {features.dtype}.")
        for name, value in self.module.state_dict().items():
            if not isinstance(value, Tensor):
                raise ConfigError(f"model.encoder's state is saved as tensors, and '{name}' is not one.")
        self.width = features.shape[1]

    def forward(self, *inputs: Tensor) -> Tensor:
        # The module may work in place, and these may be the rollout's own tensors.
        inputs = tuple(each.clone() for each in inputs)
        return self.module(inputs[0] if len(inputs) == 1 else dict(zip(self._names, inputs, strict=True)))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def _instance(source: EncoderSource, shape: Shape | dict[str, Shape]) -> nn.Module:
    """Return a new module from what the user gave: a module to copy, or a class or function to call."""
    if isinstance(source, nn.Module):
        try:
            return copy.deepcopy(source)  # Training then leaves the caller's own module alone.
        except Exception as error:
            raise ConfigError(f"model.encoder can't be copied, so pass a function that makes it: {error}") from error
    takes_shape = _has_required_argument(source)
    try:
        made = source(shape) if takes_shape else source()
    except Exception as error:
        raise ConfigError(
            f"model.encoder is made with {f'the shape of its input, {shape}' if takes_shape else 'no arguments'}, "
            f"and raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(made, nn.Module):
        raise ConfigError(f"model.encoder must be an nn.Module, not a {type(made).__name__}.")
    return made


def _has_required_argument(source: Callable[..., object]) -> bool:
    try:
        parameters = inspect.signature(source).parameters.values()
    except ValueError:  # A function that is written in C may have no signature.
        return False
    return any(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
