"""Vectors of LANES floats for Numba, with which searches test many things at once on any CPU.

Numba's own vectoriser gives up on loops that select or reorder. These vectors take arithmetic, `abs`, `min`, `max` and
`math.sqrt`, also together with single numbers, so one formula serves both. A comparison gives a whole number with a
bit for each lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16  # An array that is read in vectors needs this many spare elements at its end.
HALF = LANES // 2

Floats = Any  # This is a vector, or a single number where a formula takes either.

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR, _BITS = ir.VectorType(_FLOAT, LANES), ir.IntType(LANES)


class _FloatsType(types.Type):
    pass


_FLOATS = _FloatsType("Floats")


@register_model(_FloatsType)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _shuffled(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _spread(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined), value, _INT(0))
    return _shuffled(builder, one, one, [0] * LANES)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == _FLOATS else _spread(builder, context.cast(builder, value, kind, types.float32))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _unary(function: Any, name: str) -> None:
    type_callable(function)(lambda context: lambda x: _FLOATS if x == _FLOATS else None)
    lower_builtin(function, _FloatsType)(lambda _, builder, __, x: _call(builder, f"{name}.v{LANES}f32", _VECTOR, *x))


def _binary(function: Any, result: Any, build: Callable[[Any, Any, Any], Any]) -> None:
    def typer(x: Any, y: Any) -> Any:
        return result if _FLOATS in (x, y) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return build(
            builder, *(_as_vector(context, builder, *each) for each in zip(values, signature.args, strict=True))
        )

    type_callable(function)(lambda context: typer)
    for kinds in ((_FloatsType, _FloatsType), (_FloatsType, types.Number), (types.Number, _FloatsType)):
        lower_builtin(function, *kinds)(lower)


def _compared(relation: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, x, y: builder.zext(builder.bitcast(builder.fcmp_ordered(relation, x, y), _BITS), _LONG)


_unary(abs, "llvm.fabs")
_unary(math.sqrt, "llvm.sqrt")
_unary(math.floor, "llvm.floor")
_binary(operator.add, _FLOATS, lambda builder, x, y: builder.fadd(x, y, flags=("contract",)))
_binary(operator.sub, _FLOATS, lambda builder, x, y: builder.fsub(x, y, flags=("contract",)))
_binary(operator.mul, _FLOATS, lambda builder, x, y: builder.fmul(x, y, flags=("contract",)))
_binary(operator.truediv, _FLOATS, lambda builder, x, y: builder.fdiv(x, y, flags=("arcp",)))
_binary(min, _FLOATS, lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))
_binary(max, _FLOATS, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
for _name, _relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _binary(getattr(operator, _name), types.int64, _compared(_relation))


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _vector_at(builder: Any, data: Any, start: Any, element: Any, length: int = LANES) -> Any:
    return builder.bitcast(builder.gep(data, [start]), ir.VectorType(element, length).as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """Read LANES elements of a float32 or uint16 array, from `start` on."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element, data = context.get_data_type(array.dtype), _data(context, builder, array, values[0])
        loaded = builder.load(_vector_at(builder, data, values[1], element), align=1)
        return loaded if element == _FLOAT else builder.uitofp(loaded, _VECTOR)

    return _FLOATS(array, types.int64), build


@intrinsic
def copy_chosen(
    typing: Any, source: Any, start: Any, orders: Any, order: Any, target: Any, first: Any, rows: Any
) -> Any:
    """Copy HALF columns of a table from `start` on to another from `first` on, as that row of `orders` sorts them.

    Only the tuple of `rows` is copied. Gathering the columns one by one would take several times as long.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old, table, new = (context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 2, 4))
        lanes = builder.load(_vector_at(builder, table.data, builder.mul(values[3], _LONG(HALF)), _INT, HALF), align=1)

        def place(array: Any, row: Any, column: Any) -> Any:
            index = builder.add(builder.mul(builder.extract_value(array.shape, 1), row), column)
            return _vector_at(builder, array.data, index, _FLOAT, HALF)

        for row in cgutils.unpack_tuple(builder, values[6]):
            result = given = builder.load(place(old, row, values[1]), align=1)
            if "+avx2" in context.codegen().magic_tuple()[2]:  # LLVM doesn't find this instruction by itself.
                result = _call(builder, "llvm.x86.avx2.permps", given.type, given, lanes)
            else:
                for lane in map(_INT, range(HALF)):
                    chosen = builder.extract_element(given, builder.extract_element(lanes, lane))
                    result = builder.insert_element(result, chosen, lane)
            builder.store(result, place(new, row, values[5]), align=1)
        return context.get_dummy_value()

    return types.none(source, types.int64, orders, types.int64, target, types.int64, rows), build


@intrinsic
def store(typing: Any, array: Any, start: Any, columns: Any) -> Any:
    """Write a tuple of vectors as LANES rows of a float32 array, from its flat element `start` on.

    What would lie beyond the array's end is left out.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[2]), columns, strict=True)
        vectors, width = [_as_vector(context, builder, *each) for each in given], len(columns)
        whole = context.make_array(array)(context, builder, values[0])
        room = builder.trunc(builder.sub(whole.nitems, values[1]), _INT)
        for part in range(width):
            # Each vector that is written takes a few lanes from every column, and from two columns at a time.
            wanted = [divmod(part * LANES + lane, width) for lane in range(LANES)]
            result = None
            for pair in range(0, width, 2):
                order = [row + LANES * (column == pair + 1) for row, column in wanted]
                picked = _shuffled(builder, vectors[pair], vectors[min(pair + 1, width - 1)], order)
                keep = [lane + LANES * (column >= pair) for lane, (_, column) in enumerate(wanted)]
                result = picked if result is None else _shuffled(builder, result, picked, keep)
            place = _vector_at(builder, whole.data, builder.add(values[1], _LONG(part * LANES)), _FLOAT)
            ends = ir.Constant(ir.VectorType(_INT, LANES), list(range(part * LANES, (part + 1) * LANES)))
            inside = builder.icmp_signed("<", ends, _spread(builder, room))
            _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), result, place, _INT(4), inside)
        return context.get_dummy_value()

    return types.none(array, types.int64, columns), build


@intrinsic
def where(typing: Any, bits: Any, chosen: Any, other: Any) -> Any:
    """Take the lanes of `chosen` whose bit is set, and the others from `other`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.bitcast(builder.trunc(values[0], _BITS), ir.VectorType(ir.IntType(1), LANES))
        return builder.select(lanes, *(_as_vector(context, builder, values[i], signature.args[i]) for i in (1, 2)))

    return _FLOATS(types.int64, chosen, other), build


@intrinsic
def smallest(typing: Any, vector: Any) -> Any:
    """Return the least of a vector's lanes."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        least = values[0]
        for shift in (LANES >> halving for halving in range(1, LANES.bit_length())):
            other = _shuffled(builder, least, least, [lane ^ shift for lane in range(LANES)])
            least = builder.select(builder.fcmp_ordered("<", least, other), least, other)
        return builder.extract_element(least, _INT(0))

    return types.float32(vector), build


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def first_lane(typing: Any, bits: Any) -> Any:
    """Return the number of the lowest bit that is set."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.false_bit)
