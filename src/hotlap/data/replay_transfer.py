"""Fitting the saved state of one replay buffer to another, of a different size or discount."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotlap.data.blocks import Blocks, Reader


def is_replay(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() >= {"observations", "transitions", "settings"}


def obstacle(saved: dict[str, Any], empty: dict[str, Any]) -> str | None:
    """Return why the saved transitions would be wrong in the buffer whose state is `empty`, or None."""
    old, new = saved["settings"], empty["settings"]
    if saved["observations"]["blocks"] is None:
        return "its files are missing or damaged, or the checkpoint was kept only for being the best"
    if old.get("her") != new.get("her"):
        return "it was kept with algo.her, or is now"
    if "her" in old:  # It holds single steps, which suit any discount, but lie in rows by their slots.
        return None if old == new else "algo.her needs the same algo.buffer_size, num_envs and keys of info for it"
    if old["n_step"] != new["n_step"]:
        return "its returns were summed over another number of steps"
    if old["gamma"] != new["gamma"] and (old["n_step"] != 1 or old["gamma"] == 0):
        return f"its returns were summed with algo.gamma={old['gamma']}"
    return None


def fitted(saved: dict[str, Any], empty: dict[str, Any]) -> tuple[dict[str, Any], int, int]:
    """Return a state with the newest rows that fit, numbered from 0, and the transitions that it has and left out.

    Steps whose returns were not complete are dropped, as their episodes don't go on.
    """
    old, new = saved["settings"], empty["settings"]
    if "her" in old:
        return saved | {"latest": None}, saved["drawable"], 0
    observations = {int(end): read for end, read in saved["observations"]["blocks"].readers.items()}
    blocks = {int(end): read() for end, read in sorted(saved["transitions"]["blocks"].readers.items())}
    if not blocks:
        return empty, 0, 0
    names = sorted(blocks[max(blocks)])
    action, rows, sums = (torch.cat([block[name] for block in blocks.values()]) for name in names)
    oldest = max(max(observations) - min(old["buffer_size"], new["buffer_size"]), 0)
    drawable = torch.arange(max(blocks) - len(rows), max(blocks)) >= saved["first"]
    kept = drawable & (rows[:, 0] >= oldest)  # Each row [2] has the numbers of an observation and of a later one.
    if old["gamma"] != new["gamma"]:  # A single reward holds no discount, which lies beside it.
        sums[:, 1] = torch.where(sums[:, 1] > 0, new["gamma"], 0.0)
    columns = dict(zip(names, (action[kept], rows[kept] - oldest, sums[kept]), strict=True))
    count = int(kept.sum())
    rings: dict[str, dict[str, Reader]] = {
        "observations": {
            f"{end - oldest:015d}": partial(_last_rows, read, end - oldest)
            for end, read in observations.items()
            if end > oldest
        },
        "transitions": {f"{count:015d}": columns.copy},
    }
    state = empty | {name: {"blocks": Blocks(readers)} for name, readers in rings.items()}
    return state, count, int(drawable.sum()) - count


def _last_rows(read: Reader, count: int) -> dict[str, Tensor]:
    return {name: column[-count:] for name, column in read().items()}
