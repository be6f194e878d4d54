"""Copying the many small tensors of one step into their places in a rollout."""

from collections.abc import Sequence
from operator import is_

import numpy as np
import torch
from torch import Tensor

from hotlap.data.offload import uploaded
from hotlap.errors import RunError


class RowWriter:
    """Writes one tensor into row t of each of its columns [T, ...]. `names` are what errors call the columns.

    Adapters and generated kernels give the very same tensors at every step. On the CPU, those are checked once and
    then copied through NumPy views, which costs a fraction of what PyTorch's copies do.
    """

    def __init__(self, names: Sequence[str], columns: Sequence[Tensor]) -> None:
        self._names, self._columns = names, columns
        self._rows_at = [list(row) for row in zip(*columns, strict=True)]  # Indexing costs as much as a small copy.
        self._shapes = [row.shape for row in self._rows_at[0]]
        self._on_cpu = all(column.is_cpu for column in columns)
        self._last: list[Tensor | None] = [None]
        self._addresses: list[int] = []  # Assigning to a tensor's `data` moves it, and would leave its view behind.
        self._views: list[tuple[np.ndarray, np.ndarray]] = []

    def write(self, t: int, given: list[Tensor]) -> None:
        addresses = list(map(Tensor.data_ptr, given)) if self._on_cpu and all(map(is_, given, self._last)) else []
        if addresses != self._addresses:
            self._addresses, self._views = addresses, self._viewed(given) if addresses else []
        if self._views:
            for column, values in self._views:
                column[t] = values
            return
        self._require_shapes(given)
        if self._on_cpu:
            self._last = list(given)
        else:
            given = [uploaded(values, row.device) for values, row in zip(given, self._rows_at[t], strict=True)]
        torch._foreach_copy_(self._rows_at[t], given)

    def _viewed(self, given: list[Tensor]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return views of each column and its tensor, or none at all if one of the tensors has to be converted."""
        self._require_shapes(given)
        pairs = list(zip(self._columns, given, strict=True))
        if not all(values.is_cpu and values.dtype == column.dtype for column, values in pairs):
            return []
        return [(column.numpy(), values.detach().numpy()) for column, values in pairs]

    def _require_shapes(self, given: list[Tensor]) -> None:
        if [values.shape for values in given] != self._shapes:
            for field in zip(self._names, given, self._shapes, strict=False):
                require_shape(*field)


def require_shape(name: str, values: Tensor, shape: torch.Size) -> Tensor:
    if values.shape != shape:  # A copy would silently broadcast.
        raise RunError(f"The environment's '{name}' has shape {tuple(values.shape)}, not {tuple(shape)}.")
    return values
