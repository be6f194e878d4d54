"""The values that a rollout bootstraps from."""

import torch
from torch import Tensor

from hotlap.data.batch import Batch
from hotlap.data.offload import on_device
from hotlap.nn.policy import Policy

MAX_ENCODED_ROWS = 128  # at once, as images are four times their size as floats


def bootstrap_values(policy: Policy, batch: Batch) -> dict[str, Tensor]:
    """`final` [T, slots] has the values of final observations, and `every` [T + 1, slots] all that acting recorded.

    Memory is read and never advanced. The number of final observations varies, so this is not compiled.
    """
    memories, known = batch.memories, {"final": torch.zeros_like(batch.reward)}
    if len(batch.final_rows):
        context = {"state": memories.final} if memories else {}
        known["final"].view(-1)[batch.final_rows] = _values(policy, batch.final_obs, context)
    if "value" in batch.extras:
        context = {"state": memories.starts[-1], "first": memories.first[-1]} if memories else {}
        obs = on_device({name: values[-1] for name, values in batch.obs.items()}, batch.reward.device)
        last = _values(policy, obs, context)
        known["every"] = torch.cat([batch.extras["value"], last[None]])
    return known


def visit_offloaded(policy: Policy, batch: Batch, max_inputs: int, with_values: bool) -> dict[str, Tensor]:
    """Brings observations to the device a few steps at a time, for the normalisers and, if asked, for `every`."""
    steps, values = max(1, max_inputs // sum(each[0].numel() for each in batch.obs.values())), []
    for start in range(0, len(batch.valid) + 1, steps):
        obs = on_device({name: each[start : start + steps] for name, each in batch.obs.items()}, batch.valid.device)
        if len(valid := batch.valid[start : start + steps]):
            policy.observe({name: each[: len(valid)] for name, each in obs.items()}, valid)
        if with_values:
            values.append(policy.value({name: each.flatten(0, 1) for name, each in obs.items()}))
    return {"every": torch.cat(values).view(len(batch.valid) + 1, -1)} if with_values else {}


def _values(policy: Policy, obs: dict[str, Tensor], context: dict[str, Tensor]) -> Tensor:
    rows = len(next(iter(obs.values())))
    size = MAX_ENCODED_ROWS if policy.encoders else rows

    def piece(columns: dict[str, Tensor], start: int) -> dict[str, Tensor]:
        return {name: column[start : start + size] for name, column in columns.items()}

    return torch.cat([policy.value(piece(obs, start), **piece(context, start)) for start in range(0, rows, size)])
