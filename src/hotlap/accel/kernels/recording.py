"""Recording one eager call of a step, its backward pass included, without changing anything."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hotlap.accel.kernels.composites import COMPOSITES
from hotlap.accel.kernels.lowering import IN_PLACE, LOWERED, Lowering
from hotlap.accel.kernels.program import RECORDING, Program, Unsupported

UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
MOST_STATEMENTS = 20_000  # A step with more, such as a long loop in Python, would take minutes to build.


def record(step: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> Program:
    """Return the step's program for arguments of these shapes, or raise `Unsupported`."""
    recorder = _Recorder()
    # Each argument gets a storage of its own over the same memory, as two that overlap now may not in the next call.
    apart = [torch.from_dlpack(each.detach()).as_strided(each.shape, each.stride()) for each in arguments]
    for argument in apart:
        recorder.lowering.add_argument(argument)
    try:
        with _reads_refused(), recorder:
            results = step(*apart)
    finally:
        for tensor, before in reversed(recorder.changed):
            tensor.copy_(before)
    program = recorder.lowering.finish(results)
    _require_apart(program, arguments)
    return program


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True  # so that they are refused by name

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports Dynamo, which takes seconds.

    def __init__(self) -> None:
        super().__init__()
        self.lowering = Lowering()
        self.changed: list[tuple[Tensor, Tensor]] = []  # These existed before the step, each with its earlier values.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        options, (name, is_view, decomposes) = kwargs or {}, _described(op)
        if "out" in options or name in COMPOSITES or decomposes or not (is_view or name in LOWERED):
            with self:
                result = _simpler(op, name, decomposes, args, options)
            if result is not NotImplemented:
                return result
            if name not in LOWERED:
                raise Unsupported("reading a tensor's value" if name == "_local_scalar_dense" else name)
        if name in IN_PLACE and self.lowering.is_given(args[0]):
            self.changed.append((args[0].detach(), args[0].detach().clone()))
        result = op(*args, **options)
        if not is_view:
            self.lowering.lower(name, args, options, result)
        if len(self.lowering.program.statements) > MOST_STATEMENTS:
            raise Unsupported(f"more than {MOST_STATEMENTS:,} operations")
        return result


@cache
def _described(op: Any) -> tuple[str, bool, bool]:
    """Return an operator's name, whether it only views memory, and whether PyTorch defines it by other operators."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        raise Unsupported(str(op))
    name = op.overloadpacket.__name__
    is_view = op.is_view or name in UNDECLARED_VIEWS or (torch.Tag.inplace_view in op.tags and "set_" not in name)
    return (
        name,
        is_view and "resize" not in name,
        op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
    )


def _simpler(op: Any, name: str, decomposes: bool, args: tuple, options: dict[str, Any]) -> Any:
    """Compute an operation by simpler ones, or return NotImplemented."""
    if "out" in options:
        return options.pop("out").copy_(op.overloadpacket(*args, **options))
    if decomposes:
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **options)
    if name in COMPOSITES:
        return COMPOSITES[name](*args, **options)
    if name.endswith("_") and (name[:-1] in COMPOSITES or name[:-1] in LOWERED):
        return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **options))
    return NotImplemented


@contextmanager
def _reads_refused() -> Iterator[None]:
    """These methods go around the dispatcher, so the values of the recorded call would be built into the code."""
    token, names = RECORDING.set(True), ("numpy", "tolist")

    def read(tensor: Tensor, name: str, *args: Any, **options: Any) -> Any:
        if RECORDING.get():
            raise Unsupported("reading a tensor's value")
        return getattr(torch._C.TensorBase, name)(tensor, *args, **options)

    for name in names:
        setattr(Tensor, name, partialmethod(read, name))
    try:
        yield
    finally:
        RECORDING.reset(token)
        for name in names:
            delattr(Tensor, name)


def _require_apart(program: Program, arguments: Sequence[Tensor]) -> None:
    """Statements are reordered as if different buffers never overlapped."""
    written = {statement.out.buffer for statement in program.statements}
    given = [*zip(program.arguments, arguments, strict=True), *program.state.items()]
    spans = [(tensor.data_ptr(), tensor.data_ptr() + buffer.size * tensor.itemsize, buffer) for buffer, tensor in given]
    for start, end, buffer in spans:
        if buffer in written and any(other is not buffer and start < to and at < end for at, to, other in spans):
            raise Unsupported("changing a tensor that it also reaches in another way")
