"""An optimiser step in three parts: gradients, their sum over the learners, and applying that."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hotlap.accel.compiler import Argument, Compiler, Step, flatten, nesting, unflatten
from hotlap.distributed.group import LearnerGroup


class FusedUpdate:
    """Runs the three parts as one compiled step. Several learners need two steps, with an all-reduce between them."""

    def __init__(self, gradients: Step, apply: Step, compiler: Compiler, group: LearnerGroup) -> None:
        """`gradients` returns float32 sums over its rows, which become the arguments of `apply`."""
        self._gradients, self._apply, self._group, self._compiler = gradients, apply, group, compiler
        self._nesting: list[Any] = []
        self._shapes: list[torch.Size] = []
        self._fused_step = compiler(self._fused, "updating")
        self._packed_step = compiler(self._packed, "computing gradients")
        self._apply_step = compiler(self._unpack, "applying gradients")

    def __call__(self, *arguments: Argument) -> tuple[Any, ...]:
        return self._fused_step(*arguments) if self._group.world_size == 1 else self.in_pieces([arguments])

    def repeat(self, each: Tensor, *fixed: Argument) -> tuple[Any, ...]:
        """Take an optimiser step for every row of `each`, which is its first argument. Return the results stacked."""
        return self._compiler.repeat(self._fused_step if self._group.world_size == 1 else self, [each], *fixed)

    def in_pieces(self, pieces: Iterable[tuple[Argument, ...]]) -> tuple[Any, ...]:
        """Take one optimiser step on the summed gradients of several pieces, each of which is a call's arguments."""
        sums = (self._packed_step(*arguments)[0] for arguments in pieces)
        total = next(sums)
        for each in sums:
            total += each
        return self._apply_step(self._group.all_reduce(total))

    def _fused(self, *arguments: Argument) -> tuple[Any, ...]:
        return self._apply(*self._gradients(*arguments))

    def _packed(self, *arguments: Argument) -> tuple[Tensor]:
        """Return all the sums as one flat tensor, so that a single all-reduce serves them."""
        sums = self._gradients(*arguments)
        self._nesting = nesting(sums)
        self._shapes = [each.shape for each in flatten(sums)]
        return (torch.cat([each.flatten() for each in flatten(sums)]),)

    def _unpack(self, packed: Tensor) -> tuple[Any, ...]:
        """Split that flat tensor up again, and apply it."""
        pieces = packed.split([shape.numel() for shape in self._shapes])
        return self._apply(*unflatten(map(Tensor.view, pieces, self._shapes), self._nesting))
