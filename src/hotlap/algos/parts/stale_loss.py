"""Noticing that a user's loss has changed in a way that its compiled step would ignore."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotlap.accel.compiler import Argument
from hotlap.accel.fingerprint import Fingerprint, fingerprint
from hotlap.errors import ConfigError

CHECK_EVERY = 512  # At most about this many optimiser steps pass between two checks.


class StaleLossCheck:
    """Compares the operations of an eager call, with all their constants, to those at the time of compiling.

    That sees any Python value that the loss reads, be it a global variable, an item of a dict or a random number from
    NumPy. It takes milliseconds, so the gaps between the checks double until they reach `CHECK_EVERY`.
    """

    def __init__(self, step: Callable[..., Sequence[Tensor]]) -> None:
        self._step, self._steps, self._next_check = step, 0, 0
        self._arguments: Sequence[Argument] = ()
        self._compiled: Fingerprint | None = None

    def after_steps(self, steps: int, arguments: Sequence[Argument]) -> None:
        """`arguments` are those of one of the steps. The first are kept, so that only the loss itself can differ."""
        self._steps += steps
        if self._steps < self._next_check:
            return
        # The dicts are copied, as their owner may put new tensors into them.
        self._arguments = self._arguments or [dict(each) if isinstance(each, dict) else each for each in arguments]
        with torch.random.fork_rng(devices=[]):
            now = fingerprint(lambda: self._step(*self._arguments), [])
        self._compiled = self._compiled or now
        if not now.matches(self._compiled):
            raise ConfigError(
                "A Python value that the loss reads has changed, but the compiled update would keep its first value. "
                "Keep what varies in a tensor that you change in place, with `fill_` or `copy_`, or train with "
                "compile=off."
            )
        self._next_check = self._steps + min(self._steps, CHECK_EVERY)
