"""Recognising a step without tracing it. Tracing needs seconds of imports, and this needs one eager call."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Fingerprint:
    """What identifies a step, and where its state lies."""

    digest: str
    """A hash of every operation with its constants and shapes, and of which result goes into which operation."""
    reached: list[torch.UntypedStorage]
    """The memory that the step uses and that existed before it, in order of first use."""

    def matches(self, other: "Fingerprint") -> bool:
        """Tell whether both have the same operations on the same memory. A replaced tensor shows only in the latter."""
        own, theirs = ([storage.data_ptr() for storage in each.reached] for each in (self, other))
        return self.digest == other.digest and own == theirs


def fingerprint(step: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> Fingerprint:
    """Run the step once while recording its operations, and then undo whatever it changed."""
    recorder = _Recorder(arguments)
    try:
        with recorder:
            outputs = step(*arguments)
        recorder.note(outputs)
    finally:
        for storage, before in recorder.changed.values():
            storage.copy_(before)
    return Fingerprint(recorder.digest.hexdigest(), recorder.reached)


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports Dynamo, which takes seconds.

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self.reached: list[torch.UntypedStorage] = []
        self.changed: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        # Each address has a number: positive if the step made it, negative if it existed before, and 0 if it is empty.
        self._names: dict[int, int] = {0: 0}
        self._made = 0
        # Arguments may share memory, so they are told apart by identity.
        self._arguments = {id(tensor): index for index, tensor in enumerate(arguments)}
        self.note(arguments)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:  # This is a constant, which was made outside the dispatcher.
            self._name_as_made(args[0])
            self.note(args[0].tolist())
        self.note((op, args, list(kwargs.items())))
        if op._schema.is_mutable:
            for schema, value in zip(op._schema.arguments, args, strict=False):
                self._keep(value if schema.is_write else ())
            self._keep(list(kwargs.values()))
        result = op(*args, **kwargs)
        given = {_address(tensor) for tensor in _tensors((args, list(kwargs.values())))}
        for tensor in _tensors(result):
            if _address(tensor) not in given:
                self._name_as_made(tensor)
        return result

    def note(self, value: Any) -> None:
        """Add a value to the hash. A tensor counts by its layout and origin, and never by its contents."""
        self.digest.update(repr(self._described(value)).encode())

    def _described(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._described(each) for each in value]
        if not isinstance(value, Tensor):
            return value
        if _address(value) not in self._names:
            self.reached.append(value.untyped_storage())
            self._names[_address(value)] = -len(self.reached)
        place = (self._names[_address(value)], self._arguments.get(id(value)), value.storage_offset())
        return *place, value.shape, value.stride(), value.dtype, value.untyped_storage().nbytes()

    def _name_as_made(self, tensor: Tensor) -> None:
        if _address(tensor):
            self._made += 1
            self._names[_address(tensor)] = self._made

    def _keep(self, written: Any) -> None:
        """Copy the memory of the tensors that are about to be written, if it existed before the step."""
        for tensor in _tensors(written):
            if self._names[address := _address(tensor)] < 0 and address not in self.changed:
                self.changed[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []
