"""Writing one fused loop as a C++ function of its buffers' addresses."""

import math
from collections.abc import Container

import torch

from hotlap.accel.kernels.fusing import Loop, identity, on_vectors
from hotlap.accel.kernels.program import Buffer, Statement, View
from hotlap.accel.kernels.tiling import Rows

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
}
VECTOR_TYPES = {torch.float32: "Floats", torch.bool: "Mask"}
WORTH_VECTORISING = 1024  # The C++ compiler is asked to vectorise a loop over other types from this many points on.


def stored_type(buffer: Buffer) -> str:
    """The step's own booleans are stored as the lanes of a `Mask`, which are 0 or -1."""
    return "int" if buffer.dtype == torch.bool and buffer.kind != "given" else TYPES[buffer.dtype]


class LoopWriter:
    """Loops that differ only in their addresses get the same text, and so are compiled once.

    Attributes:
        text: The function, from its parameters on. The first is the number of rows in the tile.
        addresses: What to pass for the others. The only stride of each is that from one row to the next.
    """

    def __init__(self, loop: Loop, rows: Rows | None, stored: Container[Buffer], lanes: int) -> None:
        """Only the buffers in `stored` are written to memory, as no other loop uses the rest."""
        self._tiled, self._stored = rows is not None, stored
        self._lengths, self._axes = _loop_order(loop, self._tiled, lanes)
        self._vector = on_vectors(loop[0]) and (self._tiled or self._lengths[-1] >= lanes // 2)
        self._count = "count" if self._vector and self._lengths[-1] % lanes else "LANES"
        self._values: dict[View, str] = {}
        self._parameters: dict[tuple[Buffer, tuple[int, ...]], tuple[str, int]] = {}
        self._body: list[str] = []
        self._before: list[str] = []
        self._after: list[str] = []
        for statement in loop:
            self._write(statement)
        self.addresses = [View(buffer, offset, row) for (buffer, row), (_, offset) in self._parameters.items()]
        self.text = self._function(loop)

    def _function(self, loop: Loop) -> str:
        ends = [*map(str, self._lengths[:-1]), "rows" if self._tiled else str(self._lengths[-1])]
        inner = f"i{len(ends) - 1}"
        heads = [f"for (long i{axis} = 0; i{axis} < {end}; i{axis}++)" for axis, end in enumerate(ends)]
        independent = all(each.vector and (not each.reduction or self._step(each.out)) for each in loop)
        if self._vector:
            heads[-1] = heads[-1].replace("++", " += LANES")
            if self._count == "count":
                self._body.insert(0, f"long count = Smallest::of({ends[-1]} - {inner}, LANES);")
        elif independent and math.prod(self._lengths) >= WORTH_VECTORISING:
            heads[-1] = f"\n#pragma omp simd\n{heads[-1]}"
        parameters = "".join(f", {stored_type(buffer)}* {name}" for (buffer, _), (name, _) in self._parameters.items())
        lines = [f"(long rows{parameters}) {{", *heads[:-1], "{", *self._before, heads[-1] + " {", *self._body, "}"]
        return "\n".join([*lines, *self._after, "}}"])

    def _write(self, statement: Statement) -> None:
        out, dtype = statement.out, statement.out.buffer.dtype
        index = self._load(statement.inputs[0]) if any(view.lookup for view in statement.views) else ""
        formula = statement.formula.format(*(self._load(view, index) for view in statement.inputs))
        value = self._named(dtype, formula.replace("Same(", "splat(" if self._vector else "("))
        if statement.reduction is None:
            if not out.lookup:
                self._values[out] = value
            if out.buffer in self._stored:
                self._store(out, value, index)
        elif self._step(out):
            self._store(out, self._named(dtype, f"{statement.reduction}::of({self._load(out)}, {value})"))
        else:
            self._total(statement.reduction, out, value)

    def _total(self, reduction: str, out: View, value: str) -> None:
        """Reduce along the innermost loop. Each lane keeps its own total, and those are combined afterwards."""
        start, element = identity(reduction, out.buffer.dtype), self._element(out)
        start = f"splat({start})" if self._vector else start
        total = self._named(out.buffer.dtype, start, self._before)
        value = f"lanes_below(count) ? {value} : {start}" if self._count == "count" else value
        self._body.append(f"{total} = {reduction}::of({total}, {value});")
        total = f"fold<{reduction}>({total})" if self._vector else self._as_stored(out, total)
        self._after.append(f"{element} = {reduction}::of<{stored_type(out.buffer)}>({element}, {total});")

    def _load(self, view: View, index: str = "") -> str:
        if view in self._values:
            return self._values[view]
        element, step = self._element(view, index), self._step(view)
        if self._vector and step:
            element = f"load(&{element}, {part})" if (part := self._part(view)) else f"at(&{element})"
        elif self._vector:
            element = f"splat({element})"
        # The C++ compiler vectorises a loop only if what doesn't vary in it is read beforehand.
        value = self._named(
            view.buffer.dtype, element, self._body if self._vector or step or view.lookup else self._before
        )
        if not view.lookup:
            self._values[view] = value
        return value

    def _store(self, view: View, value: str, index: str = "") -> None:
        element = self._element(view, index)
        if not self._vector:
            self._body.append(f"{element} = {self._as_stored(view, value)};")
        elif part := self._part(view):
            self._body.append(f"store(&{element}, {part}, {value});")
        else:
            self._body.append(f"at(&{element}) = {value};")

    def _as_stored(self, view: View, value: str) -> str:
        return value if stored_type(view.buffer) == TYPES[view.buffer.dtype] else f"-{value}"

    def _named(self, dtype: torch.dtype, expression: str, lines: list[str] | None = None) -> str:
        name, kind = f"v{len(self._before) + len(self._body)}", (VECTOR_TYPES if self._vector else TYPES)[dtype]
        (self._body if lines is None else lines).append(f"{kind} {name} = {expression};")
        return name

    def _step(self, view: View) -> int:
        """Return the view's stride in the innermost loop."""
        return view.strides[self._axes[-1]] if self._axes else 0

    def _part(self, view: View) -> str:
        """Return which lanes `load` and `store` are to move, or nothing if a whole vector lies there as it is."""
        if self._step(view) != 1 or stored_type(view.buffer) == "bool":
            return f"{self._step(view)}, {self._count}"
        return "count" if self._count == "count" and view.buffer.kind != "tile" else ""  # A tile has room to spare.

    def _element(self, view: View, index: str = "") -> str:
        key = (view.buffer, view.strides[-1:] if self._tiled else ())
        name, start = self._parameters.setdefault(key, (f"p{len(self._parameters)}", view.offset))
        terms = [f"i{depth} * {view.strides[axis]}" for depth, axis in enumerate(self._axes) if view.strides[axis]]
        terms += [f"{index} * {view.lookup[1]}"] if view.lookup else []
        return f"{name}[{' + '.join([str(view.offset - start), *terms])}]"


def _loop_order(loop: Loop, tiled: bool, lanes: int) -> tuple[list[int], list[int]]:
    """Return the lengths of the nested loops and the axis of each, joining axes where memory runs straight on."""
    shape, strides = loop[0].shape, {view.strides for statement in loop for view in statement.views}
    nest: list[tuple[int, int]] = []
    for axis, length in enumerate(shape):
        is_row = tiled and axis == len(shape) - 1
        if nest and not is_row and all(each[axis - 1] == each[axis] * length for each in strides):
            length *= nest.pop()[0]
        nest.append((length, axis))
    if nest and not tiled:
        inner = max(
            nest[::-1], key=lambda each: (min(each[0], lanes), sum(steps[each[1]] in (0, 1) for steps in strides))
        )
        nest.append(nest.pop(nest.index(inner)))
    return [length for length, _ in nest] or [1], [axis for _, axis in nest]
