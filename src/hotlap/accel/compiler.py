"""Turn a step, written as ordinary PyTorch, into one compiled function."""

import gc
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from hotlap.accel import libraries
from hotlap.accel.constants import Constants
from hotlap.accel.cuda_graphs import GRAPH_MODES, Code, Replayed, refusal, summary
from hotlap.accel.fingerprint import fingerprint
from hotlap.accel.kernels.program import RECORDING, Unsupported
from hotlap.errors import ConfigError

if TYPE_CHECKING:
    from hotlap.accel.kernels.kernel import Kernel

logger = logging.getLogger(__name__)

STRICT_VARIABLE = "HOTLAP_STRICT_COMPILE"  # Set to 1, it makes a failure to compile an error, with no fallback.

Argument = Tensor | dict[str, Tensor]
Step = Callable[..., tuple[Any, ...]]
StepFunction = TypeVar("StepFunction", bound=Step)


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
        # These are the steps that generated kernels don't cover, by name, each with the operation that is the cause.
        self.left_to_inductor: dict[str, str] = {}
        # This is told "compiling" and then "working", so that other learners know why they wait.
        self.announce: Callable[[str], None] = lambda state: None
        # A compiled step is stale once an attribute of these, which it read, has been given another value.
        self.watched: list[object] = []
        self.stale = False

    def __call__(self, step: StepFunction, name: str | None = None) -> StepFunction:
        """`name` is what messages call the step."""
        name = name or getattr(step, "__qualname__", "a step")
        return step if self.mode == "off" else cast(StepFunction, _CompiledStep(step, str(name), self))

    def found_stale(self, error: ConfigError) -> None:
        """Raise the error, or with generated kernels, which a run gets unasked, warn and run every step eagerly."""
        if self.mode not in ("kernels", "off") or _is_strict():
            raise error
        self.mode, self.stale = "off", True
        logger.warning("This run continues eagerly, which is slower. %s", error)

    def bind(self, step: Step, *arguments: Argument) -> Callable[[], tuple[Any, ...]]:
        """Return a cheaper way to call a compiled step on arguments that stay in place, and only change their values.

        The results of a call may be overwritten by the next bound call of the same step.
        """
        return _BoundStep(step, arguments) if isinstance(step, _CompiledStep) else partial(step, *arguments)

    def repeat(
        self, step: Step, each: Sequence[Argument], *fixed: Argument, same_count: bool = False
    ) -> tuple[Any, ...]:
        """Call a compiled step once for every row of `each`, in order, and return its results stacked.

        Call i is `step(*each[i], *fixed)`. One call passes values to the next in tensors that it changes in place.
        `same_count` promises as many rows each time, so that in a mode with CUDA graphs all the calls are one graph.
        """
        rows = flatten(each)
        if len({len(tensor) for tensor in rows}) != 1:
            raise ValueError(f"A step is repeated over tensors of different lengths: {_layout(rows)}")
        first = (*unflatten([tensor[0] for tensor in rows], each), *fixed)
        if isinstance(step, _CompiledStep) and same_count and self.mode in GRAPH_MODES:
            return step.replayed_for_rows(first, rows, flatten(fixed))
        if isinstance(step, _CompiledStep) and (kernel := step.kernel_for(first)):
            return unflatten(kernel.repeat(rows, flatten(fixed)), step.outputs)
        results = [step(*unflatten(row, each), *fixed) for row in zip(*rows, strict=True)]
        return unflatten(map(torch.stack, zip(*map(flatten, results), strict=True)), results[0])


class _CompiledStep:
    """Stands in for a step: it compiles at the first call, and runs the compiled code from then on."""

    def __init__(self, step: Step, name: str, compiler: Compiler) -> None:
        self._step, self._name, self._compiler = step, name, compiler
        self._code: Code | None = None
        self._kernel: Kernel | None = None
        self._all_rows: tuple[Replayed, list[Tensor]] | None = None  # This is the graph of `repeat`, and its state.
        self._tries_kernel = compiler.mode == "kernels"
        self._failure: Exception | None = None  # This is still to be reported.
        self._state: list[Tensor] = []
        self._layout: list[tuple] = []
        self.outputs: list[Any] = []  # This is how the outputs are nested, from `nesting`.
        self._constants = Constants()

    def __call__(self, *arguments: Argument) -> tuple[Argument, ...]:
        # Called from within another step, this one becomes part of that one's kernel.
        if RECORDING.get() or self.is_stale():
            return self._step(*arguments)
        if self._code is not None or self.kernel_for(arguments):
            return unflatten(cast(Code, self._code)(self._checked(arguments) + self._state), self.outputs)
        if self._compiler.mode != "off":
            with self._compiling():
                return self._through_inductor(arguments)
        outputs = self._step(*arguments)  # This comes first, as a mistake in the step itself is no compiler's failure.
        if self._failure is not None:
            logger.warning("Compiling failed, so this run continues eagerly. %s", summary(self._failure))
            logger.debug("The compiler's traceback:", exc_info=self._failure)
            self._failure = None
        return outputs

    def kernel_for(self, arguments: tuple[Argument, ...]) -> "Kernel | None":
        """Return the step's generated kernel if it has one, which the first call builds."""
        if RECORDING.get() or self.is_stale():
            return None
        if self._tries_kernel and self._compiler.mode != "off":
            from hotlap.accel.kernels.kernel import Kernel

            with self._compiling():
                try:
                    self._code = self._kernel = Kernel(self._flat(arguments), flatten(arguments))
                    self._layout = _layout(flatten(arguments))
                except Unsupported as error:
                    self._compiler.left_to_inductor[self._name] = str(error)
            self._tries_kernel = False
        if self._kernel is not None:
            self._checked(arguments)
        return self._kernel

    def replayed_for_rows(
        self, first: tuple[Argument, ...], rows: list[Tensor], fixed: list[Tensor]
    ) -> tuple[Argument, ...]:
        """Do `Compiler.repeat` as one CUDA graph. `first` has the first call's arguments."""
        if self._all_rows is None:
            from hotlap.accel.inductor import torch_compile
            from hotlap.accel.trace import trace

            with self._compiling():
                graph, state = trace(self._flat(first), flatten(first), {})
                code = torch_compile(graph, flatten(first) + state, GRAPH_MODES[self._compiler.mode])
                replayed = Replayed(partial(_for_each_row, code, len(rows)), len(rows) + len(fixed))
                outputs = replayed(rows + fixed + state)
            self._all_rows, self._compiler.graphs = (replayed, state), self._compiler.graphs + 1
            return unflatten(outputs, self.outputs)
        replayed, state = self._all_rows
        return unflatten(replayed(rows + fixed + state), self.outputs)

    def is_stale(self) -> bool:
        if not self._compiler.stale and self._code is not None and (error := self._constants.complaint()):
            self._compiler.found_stale(error)
        return self._compiler.stale

    def _checked(self, arguments: tuple[Argument, ...]) -> list[Tensor]:
        tensors = flatten(arguments)
        if _layout(tensors) != self._layout:  # The generated code would not notice.
            raise ValueError(f"{self._name} was compiled for {self._layout}, not {_layout(tensors)}")
        return tensors

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Time an attempt to compile. If it fails, and may, go on after the block with compiling turned off."""
        started, compiler = time.perf_counter(), self._compiler
        compiler.announce("compiling")
        try:
            with garbage_kept(), self._constants.recorded(compiler.watched):
                yield
            compiler.graphs += self._code is not None
        except ConfigError:
            raise
        except Exception as error:
            if compiler.mode in GRAPH_MODES:
                raise refusal(error) from error
            if _is_strict():
                raise
            compiler.mode, self._failure = "off", error
        finally:
            compiler.seconds += time.perf_counter() - started
            compiler.announce("working")

    def _flat(self, like: tuple[Argument, ...]) -> Callable[..., tuple[Tensor, ...]]:
        """Return the step as a function from tensors to tensors."""

        def flat_step(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = self._step(*unflatten(tensors, like))
            self.outputs = nesting(outputs)
            return tuple(flatten(outputs))

        return flat_step

    def _through_inductor(self, arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
        """Try the cache, then building a library for the CPU, and then `torch.compile`. Run the result once."""
        flat_step, tensors = self._flat(arguments), flatten(arguments)
        mode = "default" if self._compiler.mode == "kernels" else self._compiler.mode
        as_library = tensors[0].is_cpu and mode not in GRAPH_MODES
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
        code = torch_compile(graph, tensors + state, GRAPH_MODES.get(mode, mode))
        return self._adopt(Replayed(code, len(tensors)) if mode in GRAPH_MODES else code, state, tensors)

    def _adopt(self, code: Code, state: list[Tensor], tensors: list[Tensor]) -> tuple[Argument, ...]:
        """Run the code once and, if that works, keep it for all later calls."""
        with _restored_on_failure(state):
            outputs = unflatten(code(tensors + state), self.outputs)
        self._code, self._state, self._layout = code, state, _layout(tensors)
        return outputs


class _BoundStep:
    """A step with its arguments. If it has a kernel, all but running that is done once, at the first call."""

    def __init__(self, step: _CompiledStep, arguments: tuple[Argument, ...]) -> None:
        self._step, self._arguments = step, arguments
        self._run: Callable[[], None] | None = None

    def __call__(self) -> tuple[Argument, ...]:
        if self._run is None or RECORDING.get():
            if (kernel := self._step.kernel_for(self._arguments)) is None:
                return self._step(*self._arguments)
            self._run = kernel.bind(flatten(self._arguments))
            self._results = unflatten(kernel.results, self._step.outputs)
        if self._step.is_stale():
            return self._step(*self._arguments)
        self._run()
        return self._results


def _for_each_row(code: Code, count: int, inputs: list[Tensor]) -> list[Tensor]:
    """Run the code on each row of the first `count` inputs, together with the others, and stack its results."""
    # A result may be a view of the state, which the next call changes.
    results = [[each.clone() for each in code([*row, *inputs[count:]])] for row in zip(*inputs[:count], strict=True)]
    return [torch.stack(column) for column in zip(*results, strict=True)]


def _is_strict() -> bool:
    return os.environ.get(STRICT_VARIABLE) == "1"


@contextmanager
def garbage_kept() -> Iterator[None]:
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
