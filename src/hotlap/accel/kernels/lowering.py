"""From the basic tensor operations to statements. `composites` reduces all the others to these."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hotlap.accel.kernels import formulas
from hotlap.accel.kernels.program import COPY, Buffer, Program, Statement, Unsupported, View, contiguous_strides

DTYPES = {torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
# The value that each of these fills its result with, or where that stands among its arguments.
FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
FILL_POSITIONS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}
UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
TABLES = {"arange", "linspace", "eye"}
IN_PLACE = {"copy_", "scatter_", "scatter_add_"}
BASIC = {"clone", "_to_copy", "flip", "sum", "amax", "amin", "mm", "bmm", "gather", "sort"}
LOWERED = {*formulas.FORMULAS, *FILLS, *FILL_POSITIONS, *UNFILLED, *TABLES, *IN_PLACE, *BASIC}

Operand = tuple[View, Sequence[int]]  # This is a view with its own shape, before any broadcasting.


def held_as(dtype: torch.dtype) -> torch.dtype:
    """Only the factors of matrix products are rounded to bf16. Everything else that is bf16 stays in float32."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


class Lowering:
    """Adds statements to a program, and knows which buffer stands for each tensor's memory."""

    def __init__(self) -> None:
        self.program = Program()
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, tuple[Buffer, torch.dtype]] = WeakKeyDictionary()
        self._constants: dict[torch.dtype, tuple[Buffer, list[Any]]] = {}

    def add_argument(self, tensor: Tensor) -> None:
        self.program.arguments.append(self._allocate(tensor, given=True))

    def finish(self, results: Sequence[Tensor]) -> Program:
        for result in results:
            operand, out = self._operand(result), torch.empty(result.shape, dtype=result.dtype)
            self.program.results.append((self._allocate(out, given=True), result.shape))
            self._assign(self._operand(out), COPY, [operand])
        for dtype, (buffer, values) in self._constants.items():
            widest = torch.float64 if dtype.is_floating_point or dtype == torch.bool else torch.int64
            buffer.size, self.program.state[buffer] = len(values), torch.tensor(values, dtype=widest).to(dtype)
        return self.program

    def is_given(self, tensor: Tensor) -> bool:
        return self._operand(tensor)[0].buffer.kind == "given"

    def any_made_alive(self) -> bool:
        return any(buffer.kind == "made" for buffer, _ in self._buffers.values())

    def lower(self, name: str, args: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        """Add the statements of one operation from LOWERED, which has just given that result."""
        if name in TABLES:
            self._assign(self._new(result), COPY, [self._operand(result.to(held_as(result.dtype), copy=True))])
        elif name in FILLS or name in FILL_POSITIONS:
            value = FILLS[name] if name in FILLS else args[FILL_POSITIONS[name]]
            self._assign(self._new(result), COPY, [self._as(value, result.dtype)])
        elif name in UNFILLED:
            self._new(result)
        elif name in formulas.FORMULAS:
            self._elementwise(name, args, options, result)
        elif name in ("clone", "_to_copy", "copy_"):
            source = self._as(args[name == "copy_"], result.dtype)
            # Overwriting all of a temporary makes a new one, so that nearly every buffer is written only once.
            whole = result.nbytes == result.untyped_storage().nbytes()
            fresh = name != "copy_" or (whole and not self.is_given(result))
            self._assign(self._new(result) if fresh else self._operand(result), COPY, [source])
        elif name == "flip":
            self._flip(args[0], args[1], result)
        elif name in ("sum", "amax", "amin"):
            self._reduce(name, args[0], args[1] if len(args) > 1 else None, result)
        elif name in ("mm", "bmm"):
            self._multiply(args[0], args[1], result)
        elif name == "sort":
            self._sort(result, *args, **options)
        elif options.get("reduce"):
            raise Unsupported(f"{name} with `reduce`")
        else:
            self._look_up(name, result, *args)

    def _elementwise(self, name: str, args: Sequence[Any], options: dict[str, Any], result: Tensor) -> None:
        if any(value not in (None, 1) for value in options.values()) or options.get("decimals"):
            raise Unsupported(f"{name} with `{min(options)}`")
        dtype = torch.result_type(*args) if name in formulas.COMPARISONS else result.dtype
        dtypes = [torch.bool if name == "where" and not position else dtype for position in range(len(args))]
        operands = list(map(self._as, args, dtypes))
        vector = name in formulas.LOGIC if dtype == torch.bool else name not in formulas.ONE_AT_A_TIME
        self._assign(self._new(result), formulas.FORMULAS[name], operands, vector=vector)

    def _flip(self, x: Tensor, dims: Sequence[int], result: Tensor) -> None:
        view, dims = self._operand(x)[0], [dim % max(x.ndim, 1) for dim in dims]
        offset = view.offset + sum((x.size(dim) - 1) * x.stride(dim) for dim in range(x.ndim) if dim in dims)
        strides = tuple(-stride if dim in dims else stride for dim, stride in enumerate(view.strides))
        self._assign(self._new(result), COPY, [(View(view.buffer, offset, strides), x.shape)])

    def _reduce(self, name: str, x: Tensor, dims: Sequence[int] | None, result: Tensor) -> None:
        dims = [dim % max(x.ndim, 1) for dim in dims or range(x.ndim)]
        kept = [1 if dim in dims else length for dim, length in enumerate(x.shape)]
        source, out = self._as(x if x.numel() else 0, result.dtype), self._new(result)[0]
        kinds = {"sum": ("Sum", "Either"), "amax": ("Largest", "Either"), "amin": ("Smallest", "Both")}
        reduction = kinds[name][result.dtype == torch.bool] if x.numel() > result.numel() else None
        out = out._replace(strides=result.view(kept).stride())
        self._assign((out, kept), COPY, [source], x.shape if reduction else kept, reduction=reduction)

    def _multiply(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        """The shape is [batch, rows, columns, summed]. With a side of 1, plain loops are as good as anything."""
        if not left.numel():
            return self._assign(self._new(result), COPY, [self._as(0, result.dtype)])
        factors = [self._operand(left.unsqueeze(-2)), self._operand(right.mT.unsqueeze(-3))]
        shape = (*result.shape, left.shape[-1])
        product = result.dtype if min(shape[-3:]) > 1 and held_as(result.dtype) == torch.float32 else None
        self._new(result)
        out, reduction = self._operand(result.unsqueeze(-1)), "Sum" if shape[-1] > 1 else None
        self._assign(out, "{0} * {1}", factors, shape, reduction=reduction, product=product)

    def _look_up(self, name: str, result: Tensor, x: Tensor, dim: int, index: Tensor, values: Any = None) -> None:
        """Gather from `x`, or scatter into it. Each position is checked once, however far it is broadcast."""
        if not x.ndim:
            raise Unsupported(f"{name} on a tensor with no dimensions")
        distinct = [
            length if stride else min(length, 1) for length, stride in zip(index.shape, index.stride(), strict=True)
        ]
        checked = self._temporary(torch.int64, distinct)
        self._assign(checked, f"within({{0}}, {x.size(dim)})", [(self._operand(index)[0], distinct)], vector=False)
        view = self._operand(x)[0]
        strides = tuple(0 if axis == dim % x.ndim else stride for axis, stride in enumerate(view.strides))
        place = (View(view.buffer, view.offset, strides, (x.size(dim), x.stride(dim))), index.shape)
        if name == "gather":
            return self._assign(self._new(result), "{1}", [checked, place], vector=False)
        source = self._as(values, x.dtype)
        inputs = [checked, (source[0], index.shape) if source[1] else source, *[place] * (name == "scatter_add_")]
        self._assign(place, "{1}" if name == "scatter_" else "{1} + {2}", inputs, vector=False)

    def _sort(self, result: Any, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> None:
        if held_as(x.dtype) != torch.float32 or not x.ndim or not x.numel():
            raise Unsupported(f"sort of {x.dtype}")
        (values, order), last = result, x.movedim(dim, -1)
        keys, ranks = self._temporary(torch.float32, last.shape), self._temporary(torch.int64, last.shape)
        self._assign(keys, COPY, [self._operand(last)])
        call = f"sort_rows({{0}}, {{out}}, {x.numel() // x.size(dim)}, {x.size(dim)}, {int(descending)})"
        self.program.statements.append(Statement((), call, View(ranks[0].buffer), [View(keys[0].buffer)], call=True))
        self._new(order)
        self._assign(self._operand(order.movedim(dim, -1)), COPY, [ranks])
        self._look_up("gather", values, x, dim, order)

    def _assign(self, out: Operand, formula: str, inputs: list[Operand], shape: Any = None, **kind: Any) -> None:
        """Add a statement over `shape`, to which all operands are broadcast. Axes of length 1 are left out."""
        shape = out[1] if shape is None else shape
        if 0 in shape:
            return
        axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]

        def broadcast(view: View, own: Sequence[int]) -> View:
            strides = tuple(view.strides[axis] if -axis <= len(own) and own[axis] > 1 else 0 for axis in axes)
            return View(view.buffer, view.offset, strides, view.lookup)

        first, *others = (broadcast(*operand) for operand in (out, *inputs))
        self.program.statements.append(Statement(tuple(shape[axis] for axis in axes), formula, first, others, **kind))

    def _as(self, value: Any, dtype: torch.dtype) -> Operand:
        """Return a tensor or a number in that type. Numbers become data, so that another value needs no other code."""
        dtype = held_as(dtype)
        if not isinstance(value, Tensor):
            buffer, values = self._constants.setdefault(dtype, (Buffer(dtype, 0, "given"), []))
            values.append(value)
            return View(buffer, len(values) - 1), ()
        operand = self._operand(value)
        if (own := operand[0].buffer.dtype) == dtype:
            return operand
        cast = self._temporary(dtype, value.shape)
        formula = (
            "{0} != 0"
            if dtype == torch.bool
            else "{0} ? 1.f : 0.f"
            if (own, dtype) == (torch.bool, torch.float32)
            else "+{0}"
        )
        self._assign(cast, formula, [operand])
        return cast

    def _operand(self, tensor: Tensor) -> Operand:
        if (storage := tensor.untyped_storage()) not in self._buffers:
            start = torch.empty(0, dtype=tensor.dtype).set_(storage)
            self.program.state[self._allocate(tensor, given=True)] = start
        buffer, dtype = self._buffers[storage]
        if dtype != tensor.dtype:
            raise Unsupported(f"a view of {dtype} as {tensor.dtype}")
        return View(buffer, int(tensor.storage_offset()), tensor.stride()), tensor.shape

    def _new(self, tensor: Tensor) -> Operand:
        self._allocate(tensor, given=False)
        return self._operand(tensor)

    def _temporary(self, dtype: torch.dtype, shape: Sequence[int]) -> Operand:
        return View(Buffer(dtype, torch.Size(shape).numel()), 0, contiguous_strides(shape)), shape

    def _allocate(self, tensor: Tensor, given: bool) -> Buffer:
        dtype, storage = tensor.dtype if given else held_as(tensor.dtype), tensor.untyped_storage()
        if dtype not in DTYPES or not tensor.is_cpu:
            raise Unsupported(f"a tensor of {dtype} on {tensor.device}")
        buffer = Buffer(dtype, storage.nbytes() // tensor.itemsize, "given" if given else "made")
        self._buffers[storage] = buffer, tensor.dtype
        return buffer
