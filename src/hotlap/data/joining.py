"""Joining the batches of several collectors, and their metrics, into one."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hotlap.data.batch import Batch, Memories
from hotlap.data.offload import uploaded

BY_TIME_AND_SLOT = ("action", "reward", "terminated", "truncated", "valid", "extras", "action_mask")
BY_ROW = ("valid_after", "final_obs", "final_action_mask")
COUNTS = ("deadlocks", "decisions", "restarts")
# The names that collectors and the loop log. An algorithm's are known only once it has updated.
OWN_METRICS = frozenset(
    (
        *COUNTS,
        "return_mean",
        "length_mean",
        "episodes",
        "policy_lag",
        "step",
        "seconds",
        "steps_per_second",
        "compile_seconds",
    )
)


def side_by_side(batches: Sequence[Batch], device: torch.device, offload: bool = False) -> Batch:
    """Return one batch on `device` that has the slots of the first batch, then those of the second, and so on."""

    def joined(parts: Sequence[Any], dim: int, on_host: bool = False) -> Any:
        if isinstance(parts[0], Tensor):
            whole = parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
            return whole.pin_memory() if on_host and device.type == "cuda" else uploaded(whole, device)
        return parts[0] and {name: joined([part[name] for part in parts], dim, on_host) for name in parts[0]}

    def fields(owners: Sequence[Any], names: Sequence[str], dim: int) -> dict[str, Any]:
        return {name: joined([getattr(owner, name) for owner in owners], dim) for name in names}

    widths = [batch.valid.shape[1] for batch in batches]
    final_rows = [
        batch.final_rows // width * sum(widths) + start + batch.final_rows % width
        for batch, width, start in zip(batches, widths, itertools.accumulate(widths, initial=0), strict=False)
    ]
    states = [batch.memories for batch in batches if batch.memories]
    return Batch(
        obs=joined([batch.obs for batch in batches], 1, offload),
        **fields(batches, BY_TIME_AND_SLOT, 1),
        **fields(batches, BY_ROW, 0),
        final_rows=joined(final_rows, 0),
        memories=Memories(**fields(states, ("first", "starts"), 1), **fields(states, ("final",), 0))
        if states
        else None,
        continues=all(batch.continues for batch in batches),
        steps=sum(batch.steps for batch in batches),
        metrics=mean_metrics([(batch.metrics, batch.steps) for batch in batches]),
    )


def apart_from(taken: Collection[str], metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return an environment's metrics, with `env/` before each name that is taken."""
    kept = {}
    for given, value in metrics.items():
        name = given
        while name in taken or (name != given and name in metrics):
            name = f"env/{name}"
        kept[name] = value
    return kept


def mean_metrics(reports: Sequence[tuple[dict[str, float | None], int]]) -> dict[str, float | None]:
    """Combine pairs of a batch's metrics and its valid steps. COUNTS are summed, and the rest averaged by steps."""
    reported: dict[str, list[tuple[float, int]]] = {}
    for metrics, steps in reports:
        for name, value in metrics.items():
            if value is not None and (steps or name in COUNTS):
                reported.setdefault(name, []).append((value, steps))
    return {
        name: sum(value for value, _ in each)
        if name in COUNTS
        else sum(value * steps for value, steps in each) / sum(steps for _, steps in each)
        for name, each in reported.items()
    }
