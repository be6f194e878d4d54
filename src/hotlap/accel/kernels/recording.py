"""Recording one eager call of a step, its backward pass included, without changing anything."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partialmethod
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hotlap.accel.kernels.composites import BY_PYTORCH, COMPOSITES
from hotlap.accel.kernels.lowering import IN_PLACE, LOWERED, TABLES, Lowering
from hotlap.accel.kernels.program import RECORDING, Program, Unsupported
from hotlap.accel.kernels.tiling import MOST_BATCHES

UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# Inductor would build for a minute, and then leave out whatever Python did with the value, so this is a failure.
HOST_READ = "A step reads a tensor's value, as `item`, `print`, `if` and the checks of torch.distributions do."
MOST_STATEMENTS = 20_000  # A step with more, such as a long loop in Python, would take minutes to build.


def record(step: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> Program:
    """Return the step's program for arguments of these shapes, or raise `Unsupported`."""
    recorder = _Recorder()
    # Each argument gets a storage of its own over the same memory, as two that overlap now may not in the next call.
    apart = [torch.from_dlpack(each.detach()).as_strided(each.shape, each.stride()) for each in arguments]
    for argument in apart:
        recorder.lowering.add_argument(argument)
    try:
        with _reads_refused(), _Substitutions(), recorder:
            results = step(*apart)
    finally:
        for tensor, before in reversed(recorder.changed):
            tensor.copy_(before)
    program = recorder.lowering.finish(results)
    del results
    _require_nothing_kept(recorder.lowering)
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
        options, (name, is_view, kernel) = kwargs or {}, _described(op)
        if "out" in options or name in COMPOSITES or kernel is not None or not (is_view or name in LOWERED):
            with self:
                result = _simpler(op, name, kernel, args, options)
            if result is not NotImplemented:
                return result
            if name in ("_local_scalar_dense", "_is_all_true"):  # The second is how distributions check arguments.
                raise RuntimeError(HOST_READ)
            if name not in LOWERED:
                raise Unsupported(name)
        if name in TABLES and any(isinstance(each, Tensor) for each in args):
            raise Unsupported(f"{name} between tensors")
        if name in IN_PLACE and self.lowering.is_given(args[0]):
            self.changed.append((args[0].detach(), args[0].detach().clone()))
        result = op(*args, **options)
        if not is_view:
            self.lowering.lower(name, args, options, result)
        if len(self.lowering.program.statements) > MOST_STATEMENTS:
            raise Unsupported(f"more than {MOST_STATEMENTS:,} operations")
        return result


class _Substitutions(TorchFunctionMode):
    """Replaces the functions that PyTorch would take apart, before the recorder sees them, in a way that won't do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1 and not kwargs and _is_small_sets(*args[:2]):
            return _linear_by_element(*args)
        if func is torch.nn.functional.one_hot and args:  # It reads the classes to check their range.
            classes, count = args[0], (*args, *(kwargs or {}).values(), -1)[1]
            if count > 0:
                return classes.new_zeros(*classes.shape, count).scatter_(-1, classes.unsqueeze(-1), 1)
        return func(*args, **kwargs or {})


def _is_small_sets(x: Tensor, weight: Tensor) -> bool:
    return x.ndim == 3 and weight.ndim == 2 and x.shape[1] <= MOST_BATCHES <= len(x)


def _linear_by_element(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a layer to sets [rows, elements, features] as one product for each element.

    PyTorch would join the first two axes, and the rows could then not stay in their tiles from layer to layer.
    """
    result = x.transpose(0, 1).bmm(weight.T.expand(x.shape[1], -1, -1)).transpose(0, 1)
    return (result if bias is None else result + bias.to(result.dtype)).contiguous()


@cache
def _described(op: Any) -> tuple[str, bool, Any]:
    """Return an operator's name, whether it only views memory, and the key of any kernel made of other operators."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        raise Unsupported(str(op))
    name = op.overloadpacket.__name__
    if op._schema.is_mutable and len(op._schema.returns) > 1:
        raise Unsupported(f"{name} with `out`")
    is_view = op.is_view or name in UNDECLARED_VIEWS or (torch.Tag.inplace_view in op.tags and "set_" not in name)
    key = DispatchKey.CompositeExplicitAutograd if name in BY_PYTORCH else DispatchKey.CompositeImplicitAutograd
    # The operator's own method would count kernels written in Python too, and calling one by its key crashes.
    found = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return name, is_view and "resize" not in name, key if found else None


def _simpler(op: Any, name: str, kernel: Any, args: tuple, options: dict[str, Any]) -> Any:
    """Compute an operation by simpler ones, or return NotImplemented."""
    if kernel is not None:
        return op._op_dk(kernel, *args, **options)
    if "out" in options:
        target = options.pop("out")
    elif name in COMPOSITES:
        return COMPOSITES[name](*args, **options)
    elif name.endswith("_") and (name[:-1] in COMPOSITES or name[:-1] in LOWERED):
        target, name = args[0], name[:-1]
    else:
        return NotImplemented
    result = COMPOSITES[name](*args, **options) if name in COMPOSITES else NotImplemented
    return target.copy_(getattr(torch.ops.aten, name)(*args, **options) if result is NotImplemented else result)


@contextmanager
def _reads_refused() -> Iterator[None]:
    """These methods go around the dispatcher, so the values of the recorded call would be built into the code.

    The conversions to numbers do so when `torch.tensor` is given a list of tensors.
    """
    token, names = RECORDING.set(True), ("numpy", "tolist", "data_ptr", "__float__", "__int__", "__index__", "__bool__")

    def read(tensor: Tensor, name: str, *args: Any, **options: Any) -> Any:
        if RECORDING.get():
            raise RuntimeError(HOST_READ)
        return getattr(torch._C.TensorBase, name)(tensor, *args, **options)

    for name in names:
        setattr(Tensor, name, partialmethod(read, name))
    try:
        yield
    finally:
        RECORDING.reset(token)
        for name in names:
            delattr(Tensor, name)


def _require_nothing_kept(lowering: Lowering) -> None:
    """A tensor that the step stored would keep the recorded call's values. Inductor does no better, so this fails."""
    if lowering.any_made_alive():
        gc.collect()
    if lowering.any_made_alive():
        raise RuntimeError("A step stores a new tensor, as `self.mean = ...` does. Change it in place, with `copy_`.")


def _require_apart(program: Program, arguments: Sequence[Tensor]) -> None:
    """Statements are reordered as if different buffers never overlapped."""
    written = {statement.out.buffer for statement in program.statements}
    given = [*zip(program.arguments, arguments, strict=True), *program.state.items()]
    spans = [(tensor.data_ptr(), tensor.data_ptr() + buffer.size * tensor.itemsize, buffer) for buffer, tensor in given]
    for start, end, buffer in spans:
        if buffer in written and any(other is not buffer and start < to and at < end for at, to, other in spans):
            raise Unsupported("changing a tensor that it also reaches in another way")
