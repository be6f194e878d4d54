"""Shuffling rows, or segments of them, into minibatches of one fixed size."""

import math

import torch
from torch import Tensor


def shuffled_minibatches(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """Return every row's index once, as [count, size]. Where `count` doesn't divide `rows`, `rows` pads them."""
    order = torch.randperm(rows, generator=generator, device=generator.device)
    return dealt(order, count, math.ceil(rows / count), rows)


def dealt(order: Tensor, count: int, size: int, padding: int) -> Tensor:
    """Deal the indices out like cards into minibatches [count, size], which so share the padding evenly."""
    if missing := count * size - len(order):
        order = torch.nn.functional.pad(order, (0, missing), value=padding)
    return order.view(size, count).T.contiguous()


def segment_rows(index: Tensor, length: int, slots: int) -> Tensor:
    """Return the rows [length, n] of the segments `index` [n]. Both are numbered by time first: t * slots + slot."""
    steps = index // slots * length + torch.arange(length, device=index.device)[:, None]
    return steps * slots + index % slots


def gather(columns: dict[str, Tensor], index: Tensor) -> dict[str, Tensor]:
    """Return the rows `index` of every column."""
    return {name: column.index_select(0, index) for name, column in columns.items()}
