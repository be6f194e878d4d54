"""Fitting an algorithm's saved state to a new instance, whose settings may differ.

This works on what `state_dict` returns, and recognises optimisers and replay buffers by their keys. So it finds them
wherever a user's class has put them.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from hotlap.data import replay_transfer

# The sums over unfinished episodes end with those, and the teacher is the one that the new run names.
ALWAYS_NEW = ("running_return", "_teacher")
# The settings that decide a piece of state which is not named after them.
DECIDED_BY = {"lr": "schedule", "mode": "value_range"}
LABELS = {"target": "the target networks", "log_alpha": "the temperature", "anchor": "the anchor"}

Tree = dict[Any, Any]


@dataclass(kw_only=True)
class StateTransfer:
    """Takes from a saved state whatever still holds, and notes what it kept, and what it lost and why."""

    changed: Set[str]  # These are the keys of the `algo.*` settings that differ.
    same_networks: bool  # Whether every weight of the policy was kept. If not, nothing that mirrors them is.
    stale_replay: str | None  # This is the reason, if the saved transitions are not of the new environment.
    former_slots: int | None  # This is the saved run's number of slots, if that differs.
    rebase: Callable[[Tree], Tree]  # It fits the algorithm's counters to the new settings.
    kept: list[str] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)

    def merged(self, own: Any, saved: Any, name: str = "") -> Any:
        """Return the state to load. `own` is the new instance's, and `name` is the key that both lie under."""
        if saved is None or name in ALWAYS_NEW or self._is_set_anew(name, own):
            return own
        if isinstance(own, dict) and isinstance(saved, dict):
            return self._merged_dict(own, saved, name)
        if isinstance(own, list | tuple) and isinstance(saved, list | tuple) and len(own) == len(saved):
            return type(saved)(self.merged(*pair, name) for pair in zip(own, saved, strict=True))
        if isinstance(own, Tensor | np.ndarray) and isinstance(saved, Tensor | np.ndarray):
            # Older formats saved weights flat.
            if saved.shape not in (own.shape, (np.prod(own.shape),)):
                return self._lose(own, f"`{name}`", "it has another size now")
            return saved.reshape(own.shape)
        return saved

    def _merged_dict(self, own: Tree, saved: Tree, name: str) -> Tree:
        if own.keys() >= {"parts", "numbers"} <= saved.keys():
            others = {key: value for key, value in own.items() if key not in ("parts", "numbers")}
            return self._merged_items(others, saved) | self._merged_parts(own, saved)
        if replay_transfer.is_replay(own) and replay_transfer.is_replay(saved):
            return self._merged_replay(own, saved)
        if "novelty_networks" in own:
            if _novelty_layout(own) != _novelty_layout(saved):
                return self._lose(own, "the RND networks", "their groups or sizes differ")
            self.kept.append("the RND networks")
        if "beta_powers" in own or "param_groups" in own:
            return self._merged_optimizer(own, saved)
        if "last_epoch" in own:  # One of PyTorch's schedules starts anew, as hotlap's own do.
            return own
        if own.keys() == {"weights", "state"}:  # The memory of a frozen policy belongs to episodes that have ended.
            saved = saved | {"state": None}
        if name.strip("_") in LABELS and not self.same_networks:
            return self._lose(own, LABELS[name.strip("_")], "the networks differ")
        return self._merged_items(own, saved)

    def _merged_items(self, own: Tree, saved: Tree) -> Tree:
        return saved | {key: self.merged(value, saved.get(key), str(key)) for key, value in own.items()}

    def _merged_parts(self, own: Tree, saved: Tree) -> Tree:
        """Merge what `Parts` saved, by the names of the algorithm's attributes."""
        parts = {name: self.merged(part, saved["parts"].get(name), name) for name, part in own["parts"].items()}
        for name, part in saved["parts"].items():
            label = "the replay buffer" if replay_transfer.is_replay(part) else LABELS.get(name.strip("_"))
            if name not in parts and isinstance(part, dict) and "optimizer" in part:
                label = "the optimiser's state"
            if label is None or part is None:
                continue
            if name not in parts:
                self._lose(None, label, "this run has no place for it")
            elif name.strip("_") in LABELS and parts[name] is not own["parts"][name]:
                self.kept.append(label)
        numbers = {}
        for name, value in saved["numbers"].items():
            if getattr(value, "shape", ())[:1] == (self.former_slots,):
                self._lose(None, f"`{name}`", "it has a row for each of the old run's slots")
            elif not self._is_set_anew(name, value):
                numbers[name] = value
        return {"parts": parts, "numbers": self.rebase(numbers)}

    def _merged_optimizer(self, own: Tree, saved: Tree) -> Tree:
        """The moments are kept. The rate and the other settings of a PyTorch optimiser are those of the new run."""
        if not self.same_networks or _parameters(own) != _parameters(saved):
            return self._lose(own, "the optimiser's state", "it was for other parameters")
        self.kept.append("the optimiser's state")
        return (
            saved | {"param_groups": own["param_groups"]} if "param_groups" in own else self._merged_items(own, saved)
        )

    def _merged_replay(self, own: Tree, saved: Tree) -> Tree:
        if reason := self.stale_replay or replay_transfer.obstacle(saved, own):
            return self._lose(own, "the replay buffer", reason)
        state, count, left_out = replay_transfer.fitted(saved, own)
        self.kept.append(f"the replay buffer's {count:,} transitions")
        if left_out:
            self._lose(None, f"the {left_out:,} oldest transitions", "algo.buffer_size has no room for them")
        return state

    def _is_set_anew(self, name: str, value: Any) -> bool:
        """Tell by its name whether it starts from a changed setting, as `log_alpha` does from `initial_alpha`."""
        stem = name.strip("_").removeprefix("log_")
        return not isinstance(value, dict) and bool({stem, f"initial_{stem}", DECIDED_BY.get(name)} & self.changed)

    def _lose(self, own: Any, what: str, reason: str) -> Any:
        self.lost.setdefault(what, reason)
        return own


def _parameters(optimizer: Tree) -> object:
    """Return what tells which parameters an optimiser's state is for."""
    if "param_groups" in optimizer:
        return [group["params"] for group in optimizer["param_groups"]]
    return {name: moment.numel() for name, moment in optimizer.get("mean", {}).items()}


def _novelty_layout(state: Tree) -> object:
    """Return what tells whether RND's saved networks fit: the groups that they read, and their shapes."""
    return state.get("groups"), {name: each.shape for name, each in state.get("novelty_networks", {}).items()}
