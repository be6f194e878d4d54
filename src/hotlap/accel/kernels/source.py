"""Writing a whole step as C++: its loops, where each buffer lies, and the order of the calls."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hotlap.accel.kernels.fusing import Loop, fuse, start_of
from hotlap.accel.kernels.loops import LoopWriter, stored_type
from hotlap.accel.kernels.machine import Machine
from hotlap.accel.kernels.products import lower_products
from hotlap.accel.kernels.program import Buffer, Program, Statement, View, rounded_up
from hotlap.accel.kernels.simplifying import simplify
from hotlap.accel.kernels.tiling import Phase, Rows, into_phases

ALIGNMENT = 64  # the bytes of a cache line


class Source(NamedTuple):
    functions: list[str]
    """The loops, which can be compiled apart."""
    main: str
    """The function `step`, which calls them."""
    memory: int
    """The bytes that `step` needs to work in."""


class _Call(NamedTuple):
    code: str  # This has a {} for each address.
    addresses: list[View]


def generate(program: Program, machine: Machine) -> Source:
    phases = into_phases(simplify(program.statements), machine)
    partial = [_start_reductions(phase, machine) for phase in phases]
    fused = [(fuse(phase.before), fuse(phase.statements)) for phase in phases]
    loops = [loop for before, each_tile in fused for loop in before + each_tile]
    uses = Counter(buffer for loop in loops for buffer in {view.buffer for each in loop for view in each.views})
    stored = {buffer for buffer, count in uses.items() if count > 1 or buffer.kind == "given"}
    names: dict[str, str] = {}

    def call_of(loop: Loop, rows: Rows | None) -> _Call:
        if loop[0].call:
            return _Call(loop[0].formula.format(*(f"{{{n + 1}}}" for n in range(3)), out="{0}"), loop[0].views)
        writer = LoopWriter(loop, rows, stored, machine.lanes)
        name = names.setdefault(writer.text, f"loop{len(names)}")
        return _Call(f"{name}({'rows' if rows else 0}{', {}' * len(writer.addresses)})", writer.addresses)

    calls = [
        ([call_of(loop, None) for loop in before], [call_of(loop, phase.rows) for loop in each_tile])
        for phase, (before, each_tile) in zip(phases, fused, strict=True)
    ]
    main, memory = _main(program, phases, calls, partial, machine.threads)
    declarations = "".join(f"void {name}{text.partition(' {')[0]};\n" for text, name in names.items())
    return Source([f"void {name}{text}" for text, name in names.items()], declarations + main, memory)


def _start_reductions(phase: Phase, machine: Machine) -> set[Buffer]:
    """Lower the products, and start each other reduction from its identity. Return those that threads keep apart."""
    over_rows = {
        each.out.buffer for each in phase.statements if each.row is not None and not each.out.strides[each.row]
    }
    lower_products(phase, machine)
    statements: list[Statement] = []
    for statement in phase.statements:
        if statement.reduction and not statement.call:
            (phase.before if statement.out.buffer in over_rows else statements).append(start_of(statement))
        statements.append(statement)
    phase.statements = statements
    return over_rows


def _main(
    program: Program,
    phases: list[Phase],
    calls: list[tuple[list[_Call], list[_Call]]],
    partial: list[set[Buffer]],
    threads: int,
) -> tuple[str, int]:
    given = {buffer: n for n, buffer in enumerate([*program.arguments, *dict(program.results), *program.state])}
    # While threads run, all that their phase touches is in use. One thread alone can reuse memory from call to call.
    moments = [
        moment
        for phase, (before, each_tile) in zip(phases, calls, strict=True)
        for moment in ([before + each_tile] if phase.rows else [[call] for call in each_tile])
    ]
    places, shared_bytes = _placed(moments, "made")
    tile_bytes = 0
    for before, each_tile in calls:
        own, size = _placed([before, *([call] for call in each_tile), before], "tile")
        places, tile_bytes = places | own, max(tile_bytes, size)

    def written(calls: list[_Call], rows: Rows | None, apart: set[Buffer], in_tile: bool) -> str:
        def address(view: View) -> str:
            buffer, offset = view.buffer, str(view.offset)
            start = f"given[{given[buffer]}]" if buffer.kind == "given" else f"{buffer.kind} + {places[buffer]}"
            if rows and buffer in apart:
                offset += f" + share * {buffer.size // rows.shares}"
            elif in_tile and buffer.kind != "tile" and view.strides[0]:
                offset += f" + first * {view.strides[0]}"
            return f"({stored_type(buffer)}*)({start}) + {offset}"

        return "".join(call.code.format(*map(address, call.addresses)) + ";\n" for call in calls)

    functions, body = [], []
    for number, (phase, (before, each_tile), apart) in enumerate(zip(phases, calls, partial, strict=True)):
        if (rows := phase.rows) is None:
            body.append(written(each_tile, None, apart, False))
            continue
        functions.append(
            f"static void phase{number}(char** given, char* made, long share) {{\n"
            f"char* tile = made + {shared_bytes} + share * {tile_bytes};\n{written(before, rows, apart, False)}"
            f"long end = Smallest::of((share + 1) * {rows.share}, {rows.count}L);\n"
            f"for (long first = share * {rows.share}, later = 0; first < end; first += {rows.tile}, later = 1) {{\n"
            f"long rows = Smallest::of(end - first, {rows.tile}L);\n{written(each_tile, rows, apart, True)}}}}}\n"
        )
        body.append(f"in_parallel(phase{number}, {rows.shares}, {threads}, given, made);\n")
    shares = max((phase.rows.shares for phase in phases if phase.rows), default=0)
    step = f"void step(char** given, char* made) {{\n{''.join(body)}}}\n"
    return "".join([*functions, step]), shared_bytes + shares * tile_bytes


def _placed(moments: Iterable[list[_Call]], kind: str) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's first byte, and the bytes of all. Each takes the place freed last, as it is cached."""
    used = [
        dict.fromkeys(view.buffer for call in calls for view in call.addresses if view.buffer.kind == kind)
        for calls in moments
    ]
    last = {buffer: moment for moment, buffers in enumerate(used) for buffer in buffers}
    sizes = {
        each: rounded_up(each.size * (4 if each.dtype == torch.bool else each.dtype.itemsize), ALIGNMENT)
        for each in last
    }
    places: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for moment, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in places and free[sizes[buffer]]:
                places[buffer] = free[sizes[buffer]].pop()
            elif buffer not in places:
                places[buffer], end = end, end + sizes[buffer]
        for buffer in buffers:
            if last[buffer] == moment:
                free[sizes[buffer]].append(places[buffer])
    return places, end
