"""Finding the parts of an algorithm among its attributes, so that each is optimised and checkpointed."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.target import TargetNetwork
from hotlap.algos.parts.update import Update
from hotlap.errors import ConfigError

T = TypeVar("T")

MAX_NESTING = 4  # of the lists and dicts that are searched for parts
Number = bool | int | float | None


class Parts:
    """The tensors, and the objects with a `state_dict`, that an algorithm has when this is made, by attribute name.

    A number is saved once it differs from its first value. So a counter is, and a constant such as a learner's rank,
    which must not be restored from another learner's checkpoint, is not.
    """

    def __init__(self, owner: object, policy: nn.Module) -> None:
        self._owner = owner
        self._of_policy = {id(each) for each in (*policy.modules(), *policy.parameters(), *policy.buffers())}
        self._names = list(dict(self._found()))
        self._first_numbers = {name: value for name, value in vars(owner).items() if isinstance(value, Number)}

    def of_type(self, kind: type[T]) -> dict[str, T]:
        return {name: part for name, part in self._current().items() if isinstance(part, kind)}

    def place(self, accel: Accelerator) -> None:
        """Move the networks to the device, and give every learner the first learner's weights."""
        for part in self._current().values():
            if isinstance(part, nn.Parameter):
                part.data = part.data.to(accel.device)
                part.data.copy_(accel.group.broadcast(part.detach))
            elif isinstance(part, nn.Module | TargetNetwork):
                part.to(accel.device)
                if accel.group.world_size > 1:
                    part.load_state_dict(accel.group.broadcast(part.state_dict))

    def unoptimized(self) -> dict[str, dict[str, nn.Parameter]]:
        """Return each part's trainable parameters that neither the policy nor an optimiser has."""
        taken, found = set(self._of_policy), {}
        for part in self._current().values():
            if isinstance(part, Adam | Update):
                taken.update(map(id, (part if isinstance(part, Adam) else part.optimizer).parameters.values()))
            elif isinstance(part, torch.optim.Optimizer):
                taken.update(id(parameter) for group in part.param_groups for parameter in group["params"])
        for name, part in self._current().items():
            if isinstance(part, nn.Module | nn.Parameter):
                named = dict(part.named_parameters()) if isinstance(part, nn.Module) else {name: part}
                if free := {key: each for key, each in named.items() if each.requires_grad and id(each) not in taken}:
                    found[name] = free
                    taken.update(map(id, free.values()))
        return found

    def state_dict(self) -> dict[str, Any]:
        parts = {
            name: part if isinstance(part, Tensor) else part.state_dict() for name, part in self._current().items()
        }
        now = {name: getattr(self._owner, name, None) for name in self._first_numbers}
        changed = [name for name in now if isinstance(now[name], Number) and now[name] != self._first_numbers[name]]
        return {"parts": parts, "numbers": {name: now[name] for name in changed}}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A part that the checkpoint lacks stays as it is, as when a class has gained one since."""
        for name, part in self._current().items():
            if (saved := state["parts"].get(name)) is None:
                continue
            try:
                if not isinstance(part, Tensor):
                    part.load_state_dict(saved)
                elif part.shape == saved.shape or part.requires_grad:
                    part.copy_(saved)
                else:  # it was replaced by one of another size, such as a history that grows
                    part.data = saved.to(part.device)
            except RuntimeError as error:
                cause = " ".join(str(error).split())
                raise ConfigError(f"The checkpoint doesn't fit the algorithm's `{name}` any more: {cause}") from None
        for name in state["numbers"].keys() & self._first_numbers.keys():
            setattr(self._owner, name, state["numbers"][name])

    def _current(self) -> dict[str, Any]:
        """They are looked up anew, as an attribute may have been assigned another tensor."""
        return {name: part for name, part in self._found() if name in self._names}

    def _found(self) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self._owner).items():
            if value is not self and not name.startswith("_all_"):
                yield from self._within(name, value, MAX_NESTING)

    def _within(self, name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if id(value) in self._of_policy or isinstance(value, type):
            return
        if isinstance(value, Tensor) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            yield name, value
        elif depth and isinstance(value, Mapping | list | tuple):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._within(f"{name}.{key}", each, depth - 1)
