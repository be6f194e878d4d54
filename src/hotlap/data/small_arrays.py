"""Bookkeeping that is written once, and runs in NumPy on the CPU and in PyTorch on an accelerator.

On a few numbers, an operation costs several times less in NumPy. The two libraries share their operators, indexing and
most methods, so code that starts from `cheap_view` needs only the functions here for the rest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # a NumPy array or scalar on the CPU, and a tensor elsewhere


def cheap_view(values: Tensor) -> Array:
    """Return an array that shares the tensor's memory, or the tensor itself if it is on an accelerator."""
    return values.numpy(force=True) if values.is_cpu else values


def count(flags: Array) -> Array:
    """Return how many of the flags are set."""
    return np.count_nonzero(flags) if isinstance(flags, np.ndarray) else flags.sum()


def known_to_be_clear(flags: Array) -> bool:
    """Return whether no flag is set. On an accelerator the answer is always no, as the host would have to wait."""
    return isinstance(flags, np.ndarray) and not np.count_nonzero(flags)


def stacked_as_float64(parts: Sequence[Array]) -> Array:
    return np.array(parts, np.float64) if isinstance(parts[0], np.ndarray) else torch.stack(list(parts)).double()


def read_numbers(scalars: Sequence[Array]) -> list[float]:
    """Bring scalars to the host. Those of an accelerator come in one transfer."""
    if isinstance(scalars[0], Tensor):
        return torch.stack([scalar.double() for scalar in scalars]).tolist()
    return list(map(float, scalars))
