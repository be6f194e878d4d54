"""A step as generated machine code, and the ways to call it."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from hotlap.accel.kernels.building import library
from hotlap.accel.kernels.machine import this_machine
from hotlap.accel.kernels.recording import record
from hotlap.accel.kernels.source import generate


class Kernel:
    """Records a step and builds it, or raises `Unsupported`. Each call must give tensors laid out as `arguments`."""

    def __init__(self, step: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> None:
        program, machine = record(step, arguments), this_machine()
        source = generate(program, machine)
        self._run = library(source, machine).run
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_void_p]
        # The code knows these only by their addresses, so they must be kept alive.
        self._state = list(program.state.values())
        self._memory = torch.zeros(source.memory, dtype=torch.uint8, device="cpu")
        self._work = self._memory.data_ptr()
        self.results = [torch.empty(shape, dtype=buffer.dtype, device="cpu") for buffer, shape in program.results]
        """The tensors that every bound call writes its results to."""
        self._table = self._addresses([*arguments, *self.results])

    def __call__(self, arguments: list[Tensor]) -> list[Tensor]:
        results = [torch.empty_like(each) for each in self.results]
        self._table[:] = [*map(Tensor.data_ptr, arguments + results + self._state)]
        if fault := self._run(self._table, self._work, 1, 0, None):
            _raise(fault)
        return results

    def bind(self, arguments: list[Tensor]) -> Callable[[], None]:
        """Return a call that reads those very tensors, which the caller must keep, and writes `results`."""
        table, known = self._addresses(arguments + self.results), [*map(Tensor.data_ptr, self._state)]

        def call() -> None:
            if (now := [*map(Tensor.data_ptr, self._state)]) != known:  # Sending one to another process moves it.
                table[-len(now) :], known[:] = [*now], now
            if fault := self._run(table, self._work, 1, 0, None):
                _raise(fault)

        return call

    def repeat(self, each: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
        """Run once for every row of the tensors in `each`, and return the results stacked."""
        times = len(each[0])
        results = [like.new_empty(times, *like.shape) for like in self.results]
        moves = [[tensor.stride(0) * tensor.itemsize for tensor in tensors] for tensors in (each, results)]
        advance = (ctypes.c_long * (count := len(each + fixed + results)))(*moves[0], *[0] * len(fixed), *moves[1])
        self._table[:] = [*map(Tensor.data_ptr, each + fixed + results + self._state)]
        if fault := self._run(self._table, self._work, times, count, advance):
            _raise(fault)
        return results

    def _addresses(self, tensors: list[Tensor]) -> ctypes.Array[ctypes.c_void_p]:
        tensors = tensors + self._state
        return (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))


def _raise(fault: int) -> NoReturn:
    """The numbers are those of `Fault` in vectors.h."""
    if fault == 1:
        raise IndexError("An index in a compiled step is out of range. With compile=off, PyTorch says which.")
    raise ZeroDivisionError("A compiled step divided a whole number by zero. With compile=off, PyTorch says where.")
