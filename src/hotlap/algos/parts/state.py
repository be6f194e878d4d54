"""Finding the parts of an algorithm among its attributes, so that each is optimised and checkpointed."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.target import TargetNetwork
from hotlap.algos.parts.update import Update
from hotlap.errors import ConfigError

T = TypeVar("T")

MAX_NESTING = 4  # of the lists and dicts that are searched for parts
Scalar = bool | int | float | str | None


class Parts:
    """The tensors, and the objects with a `state_dict`, that an algorithm has when this is made, by attribute name.

    Plain data, such as a number, an array or a list of those, is saved once it differs from its first value. So a
    counter is, and a constant such as a learner's rank, which must not be restored from another learner's checkpoint,
    is not. An attribute may change its kind, as a running mean does that starts as 0.0 and becomes a tensor.
    """

    def __init__(self, owner: object, policy: nn.Module, accel: Accelerator) -> None:
        self._owner, self._accel = owner, accel
        self._of_policy = {id(each) for each in (*policy.modules(), *policy.parameters(), *policy.buffers())}
        self._names = list(dict(self._found()))
        data = {name: value for name, value in vars(owner).items() if self._is_data(value)}
        self._first_data = {name: _mapped(value, _fingerprint) for name, value in data.items()}

    def of_type(self, kind: type[T]) -> dict[str, T]:
        return {name: part for name, part in self._current().items() if isinstance(part, kind)}

    def place(self) -> None:
        """Move the networks to the device, and give every learner the first learner's weights and tensors."""
        accel = self._accel
        for part in self._current().values():
            if isinstance(part, Tensor):
                if _is_weight(part):
                    part.data = part.data.to(accel.device)
                # One with a row for each slot may be of another size on each learner.
                if (
                    accel.group.world_size > 1
                    and (first := accel.group.broadcast(part.detach().cpu)).shape == part.shape
                ):
                    part.data.copy_(first)
            elif isinstance(part, nn.Module | TargetNetwork):
                part.to(accel.device)
                if accel.group.world_size > 1:
                    part.load_state_dict(accel.group.broadcast(part.state_dict))

    def unoptimized(self) -> dict[str, dict[str, Any]]:
        """Return each part's trainable parameters that neither the policy nor an optimiser has."""
        taken, found = self._optimized(self._current().values()), {}
        for name, part in self._current().items():
            if free := {key: each for key, each in _trainable(name, part).items() if id(each) not in taken}:
                found[name] = free
                taken.update(map(id, free.values()))
        return found

    def strays(self) -> dict[Tensor, str]:
        """Return the trainable parameters that were made too late or lie within another object, with their places."""
        found = dict(self._found()) | self._held(saving=True) | self._held(saving=False)
        taken = self._optimized(found.values())
        places = {each: name for name, part in found.items() for each in _trainable(name, part).values()}
        return {each: name for each, name in places.items() if id(each) not in taken}

    def require_updates_found(self) -> None:
        """Refuse an update or an optimiser that was made too late, or lies within an object that doesn't save it."""
        known = set(map(id, self._current().values()))
        known |= {id(update.optimizer) for update in self.of_type(Update).values()}
        for name, part in (dict(self._found()) | self._held(saving=False)).items():
            if isinstance(part, Adam | Update) and id(part) not in known:
                raise ConfigError(f"`{name}` would not be checkpointed. Make it in `__init__`, as an attribute.")

    def state_dict(self) -> dict[str, Any]:
        parts = {
            name: part if isinstance(part, Tensor) else part.state_dict() for name, part in self._current().items()
        }
        changed = {}
        for name, first in self._first_data.items():
            value = getattr(self._owner, name, None)
            if name not in parts and self._is_data(value) and _mapped(value, _fingerprint) != first:
                changed[name] = _mapped(value, lambda each: each)
        return {"parts": parts, "numbers": changed}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A part that the checkpoint lacks stays as it is, as when a class has gained one since."""
        for name in state["numbers"].keys() & self._first_data.keys():
            setattr(self._owner, name, self._restored(getattr(self._owner, name, None), state["numbers"][name]))
        for name, part in self._current().items():
            if (saved := state["parts"].get(name)) is None:
                continue
            try:
                if not isinstance(part, Tensor):
                    part.load_state_dict(saved)
                elif _alike(part, saved) or part.requires_grad:
                    part.copy_(saved)
                else:  # it was replaced by one of another size, such as a history that grows
                    part.data = saved.to(part.device)
            except RuntimeError as error:
                cause = " ".join(str(error).split())
                raise ConfigError(f"The checkpoint doesn't fit the algorithm's `{name}` any more: {cause}") from None

    def _restored(self, own: Any, saved: Any) -> Any:
        """Return the saved data in the kind of container that `own` is. Tensors that a step may hold stay the same."""
        if isinstance(own, Tensor) and isinstance(saved, Tensor) and _alike(own, saved):
            return own.copy_(saved)
        if isinstance(own, dict) and isinstance(saved, dict):
            items = {key: self._restored(own.get(key), each) for key, each in saved.items()}
            own.clear()
            for key, each in items.items():
                own[key] = each
            return own
        if isinstance(own, list | deque) and isinstance(saved, list):
            olds = [*own, *[None] * len(saved)]
            own.clear()
            own.extend(map(self._restored, olds, saved))
            return own
        return _mapped(saved, lambda each: each.to(self._accel.device) if isinstance(each, Tensor) else copy.copy(each))

    def _is_data(self, value: Any, depth: int = MAX_NESTING) -> bool:
        """Tell whether a checkpoint can hold the value as it is."""
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype.kind in "biuf"
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list | deque) or type(value) is tuple:
            return depth > 0 and all(self._is_data(each, depth - 1) for each in value)
        if type(value) is Tensor:  # Tracing may leave a subclass behind, which has no values.
            return not _is_weight(value) and id(value) not in self._of_policy
        return isinstance(value, Scalar)

    def _optimized(self, parts: Iterable[Any]) -> set[int]:
        """Return the ids of the parameters that the policy has, or an optimiser among `parts`."""
        taken = set(self._of_policy)
        for part in parts:
            if isinstance(part, Adam | Update):
                taken.update(map(id, (part if isinstance(part, Adam) else part.optimizer).parameters.values()))
            elif isinstance(part, torch.optim.Optimizer):
                taken.update(id(parameter) for group in part.param_groups for parameter in group["params"])
        return taken

    def _current(self) -> dict[str, Any]:
        """They are looked up anew, as an attribute may have been assigned another tensor."""
        return {name: part for name, part in self._found() if name in self._names}

    def _found(self) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self._owner).items():
            if value is not self and not name.startswith("_all_"):
                yield from self._within(name, value, MAX_NESTING)

    def _held(self, saving: bool) -> dict[str, Any]:
        """Return the parts within the user's own objects: those that have a `state_dict`, or those that have none."""
        found: dict[str, Any] = {}
        for name, holder in vars(self._owner).items():
            is_own = not isinstance(holder, nn.Module | type | ModuleType) and type(holder).__module__[:7] != "hotlap."
            if is_own and hasattr(holder, "state_dict") == saving:
                found.update(self._within(name, getattr(holder, "__dict__", None), MAX_NESTING))
        return found

    def _within(self, name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if id(value) in self._of_policy or isinstance(value, type):
            return
        if isinstance(value, Tensor) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            yield name, value
        elif depth and isinstance(value, Mapping | list | tuple):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._within(f"{name}.{key}", each, depth - 1)


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _is_weight(tensor: Tensor) -> bool:
    """`torch.zeros(1, requires_grad=True)` is as common a way to make a weight as `nn.Parameter` is."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _trainable(name: str, part: Any) -> dict[str, Tensor]:
    """Return the weights of a part that need a gradient, by name."""
    named = dict(part.named_parameters()) if isinstance(part, nn.Module) else {name: part}
    return {
        key: each for key, each in named.items() if isinstance(each, Tensor) and each.requires_grad and each.is_leaf
    }


def _mapped(data: Any, change: Callable[[Any], Any]) -> Any:
    """Return plain data with each of its leaves changed, in plain dicts, lists and tuples."""
    if isinstance(data, dict):
        return {key: _mapped(each, change) for key, each in data.items()}
    if isinstance(data, list | deque | tuple):
        return (tuple if isinstance(data, tuple) else list)(_mapped(each, change) for each in data)
    return change(data)


def _fingerprint(leaf: Any) -> Any:
    """Return what tells whether a leaf has changed. A tensor's values are left out, as it is saved as a part."""
    if isinstance(leaf, Tensor):
        return Tensor
    if isinstance(leaf, np.generic):
        return leaf.item()
    return (leaf.shape, hash(leaf.tobytes())) if isinstance(leaf, np.ndarray) else leaf
