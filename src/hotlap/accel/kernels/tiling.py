"""Finding the statements that can run together on a tile of rows, which stays in the cache, and on several threads.

Nothing is assumed about a step. Two statements share a phase only if each row of one touches just the same row of the
other. So a loss that mixes its rows, say by their mean, takes more phases, and is still right.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from hotlap.accel.kernels.machine import Machine
from hotlap.accel.kernels.program import Buffer, Statement, View, conflicts, contiguous_strides, rounded_up

TILE = 128  # This many rows repay reading the weights, and their activations still fit in the L2 cache.
# A row that is a set has activations for each of its elements, so fewer rows fit. Twin critics are no such set.
SET_TILE, SMALLEST_SET = 32, 5
FEWEST_ROWS = 32  # Each thread has its own gradient, and with fewer rows it would mostly add that to the others.
LONG_VECTOR = 1 << 15  # A vector of this many elements, such as all the weights, is cut into tiles too.
VECTOR_TILE = 1024
STEPS_PER_THREAD = (
    40_000  # With fewer steps, each an operation on one vector, to do, a thread costs more than it saves.
)
LONG_CHAIN = 64  # This many statements repay turning their inputs into tiles, and their results back.
MOST_BATCHES = 32  # A batched product is a call for each matrix, and beyond this a plain loop.


@dataclass(eq=False)
class Rows:
    """An axis that many statements have in common. Each thread takes a share of it, one tile after another."""

    count: int
    tile: int
    share: int
    pitch: int
    """In a tile's own buffers, the rows of one column lie together, and the next column starts this far on."""

    @property
    def shares(self) -> int:
        return -(-self.count // self.share)


@dataclass
class Phase:
    """Statements that run on each tile of `rows`, or else once on one thread."""

    rows: Rows | None
    statements: list[Statement] = field(default_factory=list)
    before: list[Statement] = field(default_factory=list)
    """What each thread does once, before its first tile."""


def into_phases(statements: list[Statement], machine: Machine) -> list[Phase]:
    has_products = any(statement.product for statement in statements)
    rows_of = (_rows_of_products if has_products else _leading_rows)(statements, machine)
    statements = [each for statement in statements for each in _summed_by_share(statement, rows_of, machine)]
    vectors: dict[int, Rows] = {}
    for statement in statements:
        if statement.row is None and len(statement.shape) == 1 and statement.size >= LONG_VECTOR:
            if statement.size not in vectors:
                vectors[statement.size] = _divided(statement.size, VECTOR_TILE, statement.size * 4, machine)
            _take_rows(statement, 0, vectors[statement.size], rows_of)
    long = set(vectors.values())
    statements = [
        each
        for statement in statements
        for each in (_summed_by_share(statement, rows_of, machine) if rows_of.get(statement) in long else [statement])
    ]
    phases = _schedule(statements, rows_of)
    _keep_in_tiles(phases)
    return phases


def _rows_of_products(statements: list[Statement], machine: Machine) -> dict[Statement, Rows]:
    """Choose the axis to cut in each statement: the one that leads, through shared buffers, to the most products.

    Lengths alone would not tell, as a minibatch often has as many rows as a layer has units.
    """
    leader: dict[Any, Any] = {}  # This is a union-find forest, over the axes of statements and those of buffers.

    def find(axis: Any) -> Any:
        while (above := leader.setdefault(axis, axis)) != axis:
            leader[axis], axis = leader[above], above
        return axis

    for statement in statements:
        for view in statement.views:
            for axis, stride in enumerate(view.strides):
                if stride and view.buffer.kind == "made":
                    leader[find((statement, axis))] = find((view.buffer, stride, statement.shape[axis]))

    products = [statement for statement in statements if statement.product]
    weight: dict[Any, int] = defaultdict(int)
    for product in products:
        for kind in dict.fromkeys(find((product, axis)) for axis in range(len(product.shape))[-3:]):
            weight[kind] += product.size
    rank = {kind: place for place, kind in enumerate(sorted(weight, key=lambda kind: -weight[kind]))}

    def best(statement: Statement, among: Any) -> tuple[Any, int] | None:
        kinds = [(find((statement, axis)), axis) for axis in range(len(statement.shape))]
        kinds = [each for each in kinds[-3 if statement.product else 0 :] if each[0] in among]
        return min(kinds, key=lambda each: rank[each[0]], default=None)

    chosen = {found[0] for product in products if (found := best(product, rank))}
    members: dict[Any, list[tuple[Statement, int]]] = defaultdict(list)
    for statement in statements:
        if found := best(statement, chosen):
            members[found[0]].append((statement, found[1]))
    rows_of: dict[Statement, Rows] = {}
    for group in members.values():
        count = group[0][0].shape[group[0][1]]
        steps = sum(each.size // (2 if each.product else 1) for each, _ in group) // machine.lanes
        elements = max(math.prod(each.shape[:-3]) for each, _ in group if each.product)
        rows = _divided(count, TILE if elements < SMALLEST_SET else SET_TILE, steps, machine)
        for statement, axis in group:
            _take_rows(statement, axis, rows, rows_of)
    return rows_of


def _leading_rows(statements: list[Statement], machine: Machine) -> dict[Statement, Rows]:
    """Cut a step with no products along its first axis, if it is a long chain of work on the same narrow rows.

    A simulator's step is one. Its tensors are a few numbers wide, and would fill no vector in their own layout.
    """
    lengths = Counter(statement.shape[0] for statement in statements if statement.shape)
    rows_of: dict[Statement, Rows] = {}
    for count, uses in lengths.most_common(1):
        if count >= FEWEST_ROWS and uses >= max(LONG_CHAIN, len(statements) / 2):
            members = [statement for statement in statements if statement.shape[:1] == (count,)]
            rows = _divided(count, TILE, sum(each.size for each in members) // machine.lanes, machine)
            for statement in members:
                _take_rows(statement, 0, rows, rows_of)
    return rows_of


def _divided(count: int, tile: int, steps: int, machine: Machine) -> Rows:
    shares = max(1, min(machine.threads, steps // STEPS_PER_THREAD, count // FEWEST_ROWS))
    share = rounded_up(-(-count // shares), machine.lanes)
    tile = min(tile, share)
    # Columns that are a large power of two apart would compete for a few of the cache's sets.
    return Rows(count, tile, share, tile + machine.lanes * (tile % 128 == 0))


def _take_rows(statement: Statement, axis: int, rows: Rows, rows_of: dict[Statement, Rows]) -> None:
    if statement.out.strides[axis] or statement.reduction:  # Otherwise it scatters all rows into the same memory.
        statement.row, rows_of[statement] = axis, rows
    if statement.product and math.prod(statement.shape[:-3]) > MOST_BATCHES:
        statement.product = None


def _summed_by_share(statement: Statement, rows_of: dict[Statement, Rows], machine: Machine) -> list[Statement]:
    """Let each thread reduce its own rows, and then combine the shares in order, so that timing changes nothing."""
    if statement.row is None or statement.out.strides[statement.row]:
        return [statement]
    out, shares = statement.out, rows_of[statement].shares
    kept = [axis for axis, stride in enumerate(out.strides) if stride]
    shape = tuple(statement.shape[axis] for axis in kept)
    # A product writes whole vectors, and with AMX whole squares of them.
    room = [*shape[:-2], *(rounded_up(length, machine.lanes) for length in shape[-2:])] if statement.product else shape
    strides = contiguous_strides(room)
    size = rounded_up(room[0] * strides[0] if room else 1, 16)
    partial = Buffer(out.buffer.dtype, shares * size)
    own = dict(zip(kept, strides, strict=True))
    statement.out = View(partial, 0, tuple(own.get(axis, 0) for axis in range(len(statement.shape))))
    formula = "{0}"
    for share in range(1, shares):
        formula = f"{statement.reduction}::of({formula}, {{{share}}})"
    whole = tuple(out.strides[axis] for axis in kept)
    if statement.product and whole == strides:  # As one vector, it fuses with joining the gradients.
        shape, whole, strides = (out.buffer.size,), (1,), (1,)
    inputs = [View(partial, share * size, strides) for share in range(shares)]
    return [statement, Statement(shape, formula, out._replace(strides=whole), inputs)]


def _schedule(statements: list[Statement], rows_of: dict[Statement, Rows]) -> list[Phase]:
    """Put each statement in the first phase over its rows in which everything that it must follow has been done."""
    phases = [Phase(None)]
    place: dict[Statement, int] = {}
    for statement, earlier in conflicts(statements):
        rows, first = rows_of.get(statement), 0
        for other, theirs, own in earlier:
            together = rows_of.get(other) is rows
            if together and rows is not None:
                together = _row_stride(statement, own) == (_row_stride(other, theirs) or -1)
            first = max(first, place[other] + (not together))
        place[statement] = next((at for at in range(first, len(phases)) if phases[at].rows is rows), len(phases))
        if place[statement] == len(phases):
            phases += [Phase(rows), Phase(None)]
        phases[place[statement]].statements.append(statement)
    return [phase for phase in phases if phase.statements]


def _row_stride(statement: Statement, view: View) -> int | None:
    """Return s if the buffer can be read as [..., rows, s], with each row of the statement within its own row."""
    if statement.row is None or (stride := view.strides[statement.row]) <= 0:
        return None
    period = stride * statement.shape[statement.row]
    inner = [each for axis, each in enumerate(statement.axes(view)) if axis != statement.row and each[1] % period]
    reach = view.offset % period + sum((length - 1) * abs(step) for length, step in inner)
    return stride if reach < stride and all(step > 0 for _, step in inner) else None


def _keep_in_tiles(phases: list[Phase]) -> None:
    """Shrink each buffer that only one phase uses to a tile, as [columns, rows], so that vectors run along the rows.

    Then narrow tensors fill the vectors as well as wide ones, and sums over a row's columns need no shuffling.
    """
    uses: dict[Buffer, set[tuple[int, int | None]]] = defaultdict(set)
    for number, phase in enumerate(phases):
        for statement in phase.statements:
            for view in statement.views:
                if view.buffer.kind == "made":
                    uses[view.buffer].add((number, _row_stride(statement, view)))
    tiles: dict[Buffer, Buffer] = {}

    def in_tile(view: View, row: int, rows: Rows) -> View:
        if len(uses[view.buffer]) != 1 or not (stride := next(iter(uses[view.buffer]))[1]):
            return view
        period = stride * rows.count
        if view.buffer not in tiles:
            columns = -(-view.buffer.size // period) * stride
            tiles[view.buffer] = replace(view.buffer, size=columns * rows.pitch, kind="tile")

        def moved(step: int) -> int:
            return (step // period * stride + step % period) * rows.pitch

        strides = tuple(1 if axis == row else moved(step) for axis, step in enumerate(view.strides))
        lookup = view.lookup and (view.lookup[0], moved(view.lookup[1]))
        return View(tiles[view.buffer], moved(view.offset), strides, lookup)

    for phase in phases:
        for statement in phase.statements:
            if phase.rows and statement.row is not None:
                statement.out, *statement.inputs = (
                    in_tile(view, statement.row, phase.rows) for view in statement.views
                )
