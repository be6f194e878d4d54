"""Transfers to the device, and observations that stay in the host's memory and visit it a piece at a time."""

import torch
from torch import Tensor

from hotlap.envs.protocol import Observations


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros in the host's memory. They are pinned if `device` is a GPU, which can then fetch them by itself."""
    return torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")


def uploaded(values: Tensor, device: torch.device) -> Tensor:
    """Return the values on `device`. A copy to a GPU goes through pinned memory, so the host needn't wait for it."""
    if values.is_cpu and device.type == "cuda":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def on_device(obs: Observations, device: torch.device) -> Observations:
    return {name: uploaded(values, device) for name, values in obs.items()}


def fetch(obs: Observations, index: Tensor) -> Observations:
    """Gather the rows `index` of observations in the host's memory, and return them on the device of `index`."""
    rows, picked = index.cpu(), {}
    for name, values in obs.items():
        staging = torch.empty(len(rows), *values.shape[1:], dtype=values.dtype, pin_memory=index.is_cuda)
        picked[name] = torch.index_select(values, 0, rows, out=staging)
    return on_device(picked, index.device)
