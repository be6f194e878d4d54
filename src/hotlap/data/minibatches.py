"""Shuffling rows, or segments of them, into minibatches of one fixed size."""

import math

import torch
from torch import Tensor


def shuffled_minibatches(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """Every row once, as indices [count, size]. Where `count` doesn't divide `rows`, the index `rows` is padding."""
    order = torch.randperm(rows, generator=generator, device=generator.device)
    return dealt(order, count, math.ceil(rows / count), rows)


def dealt(order: Tensor, count: int, size: int, padding: int) -> Tensor:
    """[count, size], dealt out like cards, so that the minibatches share the padding evenly."""
    if missing := count * size - len(order):
        order = torch.nn.functional.pad(order, (0, missing), value=padding)
    return order.view(size, count).T.contiguous()


def segment_rows(index: Tensor, length: int, slots: int) -> Tensor:
    """The rows [length, n] of segments [n]. Both are numbered by time first: t * slots + slot."""
    steps = index // slots * length + torch.arange(length, device=index.device)[:, None]
    return steps * slots + index % slots


def gather(columns: dict[str, Tensor], index: Tensor) -> dict[str, Tensor]:
    return {name: column.index_select(0, index) for name, column in columns.items()}
