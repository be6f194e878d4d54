"""Shuffling into minibatches of one fixed size."""

import math

import torch
from torch import Tensor


def shuffled_minibatches(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """Every row once, as indices [count, size]. Where `count` doesn't divide `rows`, indices >= rows are padding."""
    size = math.ceil(rows / count)
    return torch.randperm(count * size, generator=generator, device=generator.device).view(count, size)


def gather(columns: dict[str, Tensor], index: Tensor) -> dict[str, Tensor]:
    return {name: column.index_select(0, index) for name, column in columns.items()}
