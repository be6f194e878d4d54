"""From the matrix products of a phase to calls of runtime.cpp, which multiplies along padded rows of vectors."""

import itertools
from typing import NamedTuple

import torch

from hotlap.accel.kernels.machine import Machine
from hotlap.accel.kernels.program import COPY, Buffer, Statement, View, contiguous_strides, rounded_up
from hotlap.accel.kernels.tiling import Phase, Rows

NARROWEST_BF16 = 12  # With a shorter side, rounding the factors takes longer than multiplying them as they are.


class Side(NamedTuple):
    """One axis of a matrix. That of a tile's rows has the length `rows`, which is less than `most` in the last tile."""

    length: str
    most: int
    stride: int


def lower_products(phase: Phase, machine: Machine) -> None:
    if phase.rows is not None:
        phase.statements = _Products(phase, phase.rows, machine).lowered()


class _Products:
    def __init__(self, phase: Phase, rows: Rows, machine: Machine) -> None:
        self._phase, self._rows, self._machine = phase, rows, machine
        self._statements: list[Statement] = []
        self._packed: dict[Buffer, dict[tuple, tuple[View, int]]] = {}

    def lowered(self) -> list[Statement]:
        for statement in self._phase.statements:
            if statement.product and statement.row is not None:
                self._lower(statement, statement.row - len(statement.shape))
            else:
                self._statements.append(statement)
            self._packed.pop(statement.out.buffer, None)
        return self._statements

    def _lower(self, product: Statement, row: int) -> None:
        """Vectors run along a tile's rows. If those are summed, as for a weight's gradient, they run along columns."""
        shape, rows, lanes, out = product.shape, self._rows, self._machine.lanes, product.out
        (left, right), (down, across) = (product.inputs[::-1], (-2, -3)) if row == -3 else (product.inputs, (-3, -2))
        weights = [shape[axis] for axis in (-3, -2, -1) if axis != row]
        bf16 = product.product == torch.bfloat16 and self._machine.bf16 and min(weights) >= NARROWEST_BF16
        if row != -1 and out.buffer.kind != "tile":
            strides = [0] * len(shape)
            columns = [axis for axis in range(-len(shape), -1) if axis != row]
            for axis, stride in zip(columns, contiguous_strides(shape[each] for each in columns), strict=True):
                strides[axis] = stride * rows.pitch
            strides[row] = 1
            out = View(Buffer(torch.float32, out.buffer.size // rows.count * rows.pitch, "tile"), 0, tuple(strides))
        if row != -1 and bf16:
            out.buffer.size += -shape[down] % lanes * rows.pitch  # AMX writes whole squares.

        def side(view: View, axis: int) -> Side:
            return Side(*(("rows", rows.tile) if axis == row else (str(shape[axis]), shape[axis])), view.strides[axis])

        for batch in itertools.product(*map(range, shape[:-3])):
            a, b, c = (_matrix(view, batch, row) for view in (left, right, out))
            height, inner, width = side(left, down), side(left, -1), side(right, across)
            a_strides, b_stride = (height.stride, inner.stride), right.strides[-1]
            if bf16:
                a, pitch = self._pack(a, height, inner, paired=1)
                a_strides = (pitch, 1)
            if bf16 or row == -1 or b.buffer.kind != "tile":
                b, b_stride = self._pack(b, side(right, -1), width, paired=0 if bf16 else None)
            code = (
                f"multiply({int(bf16)}, {height.length}, {width.length}, {inner.length}, {{0}}, {a_strides[0]}, "
                f"{a_strides[1]}, {{1}}, {b_stride}, {{out}}, {out.strides[down]}, {'later' if row == -1 else 0})"
            )
            self._statements.append(Statement((), code, c, [a, b], "Sum" if row == -1 else None, call=True, row=0))
        if out is not product.out:
            result, staged = (view._replace(strides=view.strides[:-1]) for view in (product.out, out))
            self._statements.append(Statement(shape[:-1], COPY, result, [staged], row=product.row))

    def _pack(self, matrix: View, down: Side, across: Side, paired: int | None) -> tuple[View, int]:
        """Copy a matrix into padded rows, and return those with their pitch.

        With `paired`, each two neighbours along that axis are rounded to bf16 and share a word.
        """
        known, key = self._packed.setdefault(matrix.buffer, {}), (matrix, down, across, paired)
        if key not in known:
            lanes, sides = self._machine.lanes, (down, across)
            height, width = (
                rounded_up(-(-each.most // (1 + (paired == axis))), lanes) for axis, each in enumerate(sides)
            )
            pitch = width + lanes * (width % 128 == 0)
            turned = down.stride == 1 and across.stride != 1  # The source is read along its own rows.
            lines, along = sides[::-1] if turned else sides
            pairing = "SINGLE" if paired is None else "WITHIN_LINES" if paired != turned else "BETWEEN_LINES"
            source = f"{{0}}, {lines.length}, {lines.stride}, {along.length}, {along.stride}"
            code = f"pack({pairing}, {int(turned)}, {source}, {{out}}, {pitch})"
            out = View(Buffer(torch.float32, height * pitch, "tile"), 0, (1,))
            each_tile = "rows" in (down.length, across.length)  # Weights are packed once for all tiles.
            (self._statements if each_tile else self._phase.before).append(
                Statement((), code, out, [matrix], call=True, row=0)
            )
            known[key] = out, pitch
        return known[key]


def _matrix(view: View, batch: tuple[int, ...], row: int) -> View:
    """Return where one matrix of a batch starts. Its only stride is that from one row of the step to the next."""
    offset = view.offset + sum(index * stride for index, stride in zip(batch, view.strides, strict=False))
    return View(view.buffer, offset, (view.strides[row],))
