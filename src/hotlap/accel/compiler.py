"""Turn a step, written as ordinary PyTorch, into one compiled function."""

import gc
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hotlap.accel import libraries
from hotlap.accel.constants import Constants
from hotlap.accel.cuda_graphs import KERNEL_MODES, Code, Replayed, refusal, summary
from hotlap.accel.fingerprint import fingerprint
from hotlap.errors import ConfigError

logger = logging.getLogger(__name__)

STRICT_VARIABLE = "HOTLAP_STRICT_COMPILE"  # Set to 1, it makes a failure to compile an error, with no fallback.

Argument = Tensor | dict[str, Tensor]
StepFunction = TypeVar("StepFunction", bound=Callable[..., tuple[Any, ...]])


class Compiler:
    """Compiles each step at its first call. After one failure, the steps still to come run eagerly.

    A mode that asks for CUDA graphs is never chosen by `auto`, so there a failure is an error.

    A step takes tensors or dicts of tensors, always of the same shapes, and returns a tuple of those. It may use
    autograd and any tensor that it can reach, provided those are only ever changed in place. Python values are
    fixed at the first call, so whatever varies must be a tensor, random numbers included.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.seconds = 0.0
        self.graphs = 0
        # This is told "compiling" and then "working", so that other learners know why they wait.
        self.announce: Callable[[str], None] = lambda state: None
        # A compiled step refuses to run once an attribute of these, which it read, has been given another value.
        self.watched: list[object] = []

    def __call__(self, step: StepFunction) -> StepFunction:
        return step if self.mode == "off" else cast(StepFunction, _CompiledStep(step, self))

    def bind(self, step: Callable[..., tuple[Any, ...]], *arguments: Argument) -> Callable[[], tuple[Any, ...]]:
        """Return a cheaper way to call a compiled step on arguments that stay in place, and only change their values.

        The results of a call may be overwritten by the next bound call of the same step.
        """
        return partial(step, *arguments)

    def repeat(
        self, step: Callable[..., tuple[Any, ...]], each: Sequence[Argument], *fixed: Argument
    ) -> tuple[Any, ...]:
        """Call a compiled step once for every row of `each`, in order, and return its results stacked.

        Call i is `step(*each[i], *fixed)`. One call passes values to the next through tensors that it changes in place.
        """
        results = [step(*unflatten(row, each), *fixed) for row in zip(*flatten(each), strict=True)]
        return unflatten(map(torch.stack, zip(*map(flatten, results), strict=True)), results[0])


class _CompiledStep:
    """Stands in for a step: it compiles at the first call, and runs the compiled code from then on."""

    def __init__(self, step: Callable[..., tuple[Argument, ...]], compiler: Compiler) -> None:
        self._step, self._compiler = step, compiler
        self._code: Callable[..., Any] | None = None
        self._state: list[Tensor] = []
        self._layout: list[tuple] = []
        self._outputs: list[Any] = []  # This is how the outputs are nested, from `nesting`.
        self._constants = Constants()

    def __call__(self, *arguments: Argument) -> tuple[Argument, ...]:
        if self._code is None:
            return self._step(*arguments) if self._compiler.mode == "off" else self._first_call(arguments)
        self._constants.require_unchanged()
        tensors = flatten(arguments)
        if _layout(tensors) != self._layout:  # The generated code would not notice.
            raise ValueError(f"{self._step.__qualname__} was compiled for {self._layout}, not {_layout(tensors)}")
        return unflatten(self._code(tensors + self._state), self._outputs)

    def _first_call(self, arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
        started = time.perf_counter()
        self._compiler.announce("compiling")
        try:
            with _garbage_kept(), self._constants.recorded(self._compiler.watched):
                outputs = self._compile_and_run(arguments)
        except ConfigError:
            raise
        except Exception as error:
            if self._compiler.mode in KERNEL_MODES:
                raise refusal(error) from error
            if _is_strict():
                raise
            self._compiler.mode = "off"
            logger.warning("Compiling failed, so this run continues eagerly. %s", summary(error))
            logger.debug("The compiler's traceback:", exc_info=True)
            return self._step(*arguments)
        finally:
            self._compiler.seconds += time.perf_counter() - started
            self._compiler.announce("working")
        self._compiler.graphs += 1
        return outputs

    def _compile_and_run(self, arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
        """Try the cache, then building a library for the CPU, and then `torch.compile`."""

        def flat_step(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = self._step(*unflatten(tensors, arguments))
            self._outputs = nesting(outputs)
            return tuple(flatten(outputs))

        tensors, mode = flatten(arguments), self._compiler.mode
        as_library = tensors[0].is_cpu and mode not in KERNEL_MODES
        identity = fingerprint(flat_step, tensors) if as_library else None
        if identity and (cached := libraries.recall(identity, mode)):
            return self._adopt(*cached, tensors)

        # These take seconds to import, which neither an eager run nor a cached one should pay.
        from hotlap.accel.inductor import library_path, shared_library, torch_compile
        from hotlap.accel.rewrites import CPU_REWRITES
        from hotlap.accel.trace import trace

        graph, state = trace(flat_step, tensors, CPU_REWRITES if as_library else {})
        if identity:
            try:
                library = shared_library(graph, tensors + state, mode)
                libraries.remember(identity, mode, library_path(graph, tensors + state, mode), state)
                return self._adopt(library, state, tensors)
            except Exception:
                if _is_strict():
                    raise
                logger.debug("Building a library failed; trying torch.compile.", exc_info=True)
        code = torch_compile(graph, tensors + state, KERNEL_MODES.get(mode, mode))
        return self._adopt(Replayed(code, len(tensors)) if mode in KERNEL_MODES else code, state, tensors)

    def _adopt(self, code: Code, state: list[Tensor], tensors: list[Tensor]) -> tuple[Argument, ...]:
        """Run the code once and, if that works, keep it for all later calls."""
        with _restored_on_failure(state):
            outputs = unflatten(code(tensors + state), self._outputs)
        self._code, self._state, self._layout = code, state, _layout(tensors)
        return outputs


def _is_strict() -> bool:
    return os.environ.get(STRICT_VARIABLE) == "1"


@contextmanager
def _garbage_kept() -> Iterator[None]:
    """Pause the garbage collector, which would search the compiler's millions of small objects again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _restored_on_failure(state: list[Tensor]) -> Iterator[None]:
    """Put the tensors' values back if the block raises, so that code that failed halfway leaves no trace."""
    copies = [tensor.clone() for tensor in state]
    try:
        yield
    except Exception:
        for tensor, copy in zip(state, copies, strict=True):
            tensor.copy_(copy)
        raise


def flatten(arguments: Iterable[Argument]) -> list[Tensor]:
    """List the tensors of the arguments in order, with those of each dict in its place."""
    tensors: list[Tensor] = []
    for argument in arguments:
        tensors += argument.values() if isinstance(argument, dict) else (argument,)
    return tensors


def nesting(arguments: Iterable[Argument]) -> list[Any]:
    """Return the arguments' structure without their tensors, which is all that `unflatten` needs."""
    return [dict.fromkeys(each) if isinstance(each, dict) else None for each in arguments]


def unflatten(tensors: Iterable[Tensor], like: Iterable[Any]) -> tuple[Argument, ...]:
    """Undo `flatten`: arrange the tensors as the arguments, or the nesting, in `like` are arranged."""
    rest = iter(tensors)
    return tuple([{key: next(rest) for key in each} if isinstance(each, dict) else next(rest) for each in like])


def _layout(tensors: Iterable[Tensor]) -> list[tuple]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
