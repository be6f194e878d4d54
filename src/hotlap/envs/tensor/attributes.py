"""A `TensorEnv`'s own attributes, which its functions read and a curriculum may change."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

NUMBER = bool | int | float | None


def attributes_of(env: object) -> dict[str, Any]:
    """Return the attributes of the object and of its classes by name, apart from Python's own."""
    owners = (*reversed(type(env).__mro__[:-1]), env)
    return {name: value for owner in owners for name, value in vars(owner).items() if not name.startswith("__")}


def reassigned(env: object, before: Mapping[str, Any]) -> list[str]:
    """Name the attributes that hold another object or number than they did when `attributes_of` returned `before`."""
    return [
        name
        for name, now in attributes_of(env).items()
        if name not in before or not (now is before[name] or _equal_numbers(now, before[name]))
    ]


def _equal_numbers(first: Any, second: Any) -> bool:
    return isinstance(first, NUMBER) and isinstance(second, NUMBER) and first == second


def move_attributes(env: object, device: torch.device) -> None:
    """Move the tensors and modules among the attributes, including those in lists, tuples and dicts."""
    for name, value in attributes_of(env).items():
        if any(tensor.device != device for tensor in tensors_in(name, value).values()):
            setattr(env, name, tree_map_only((Tensor, nn.Module), lambda each: each.to(device), value))


def tensors_in(name: str, value: Any) -> dict[str, Tensor]:
    """Return an attribute's tensors by their paths. They may lie in lists, tuples, dicts and modules."""
    found = {}
    for path, leaf in tree_flatten_with_path(value)[0]:
        if isinstance(leaf, Tensor):
            found[name + keystr(path)] = leaf
        elif isinstance(leaf, nn.Module):
            own = (*leaf.named_parameters(), *leaf.named_buffers())
            found |= {f"{name}{keystr(path)}.{key}": tensor for key, tensor in own}
    return found


class ChangedAttributes:
    """Saves and restores those of an environment's tensors and numbers that have changed since now.

    The others are left out, so that tables don't fill checkpoints, and a resumed run gets them from its factory.
    """

    def __init__(self, env: object) -> None:
        self._env = env
        self._first = {path: _copy(value) for path, value in self._values().items()}

    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in attributes_of(self._env).items():
            values |= {name: value} if isinstance(value, NUMBER) else tensors_in(name, value)
        return values

    def state_dict(self) -> dict[str, Any]:
        now = self._values()
        changed = [path for path, first in self._first.items() if path in now and not _equal(now[path], first)]
        return {path: _copy(now[path]) for path in changed}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        now = self._values()
        for path in now.keys() & state.keys():
            own, saved = now[path], state[path]
            if isinstance(own, Tensor) and isinstance(saved, Tensor) and own.shape == saved.shape:
                own.copy_(saved)  # A compiled step reads it in this place.
            elif path.isidentifier() and isinstance(saved, Tensor | NUMBER):
                setattr(self._env, path, saved.to(device) if isinstance(saved, Tensor) else saved)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _equal(first: Any, second: Any) -> bool:
    both_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return torch.equal(first, second) if both_tensors else first is second or _equal_numbers(first, second)
