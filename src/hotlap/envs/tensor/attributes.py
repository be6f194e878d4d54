"""A `TensorEnv`'s own attributes, which its functions read and a curriculum may change."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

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


class ChangedAttributes:
    """Saves and restores the numbers and tensors among an environment's attributes that have changed since now.

    The others are left out, so that tables don't fill checkpoints, and a resumed run gets them from its factory.
    """

    def __init__(self, env: object) -> None:
        self._env = env
        found = attributes_of(env).items()
        self._first = {name: _copy(value) for name, value in found if isinstance(value, Tensor | NUMBER)}

    def state_dict(self) -> dict[str, Any]:
        now = {name: getattr(self._env, name) for name in self._first}
        return {
            name: _copy(value)
            for name, value in now.items()
            if isinstance(value, Tensor | NUMBER) and not _equal(value, self._first[name])
        }

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        for name in self._first.keys() & state.keys():
            own, saved = getattr(self._env, name), state[name]
            if isinstance(own, Tensor) and isinstance(saved, Tensor) and own.shape == saved.shape:
                own.copy_(saved)  # A compiled step reads it in this place.
            elif isinstance(saved, Tensor | NUMBER):
                setattr(self._env, name, saved.to(device) if isinstance(saved, Tensor) else saved)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _equal(first: Any, second: Any) -> bool:
    both_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return torch.equal(first, second) if both_tensors else _equal_numbers(first, second)
