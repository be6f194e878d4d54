"""Dropping the statements that only copy, and those whose result is never read."""

from collections import defaultdict

from hotlap.accel.kernels.program import COPY, Buffer, Statement, View


def simplify(statements: list[Statement]) -> list[Statement]:
    _read_through_copies(statements)
    read: set[Buffer] = set()
    kept = []
    for statement in reversed(statements):
        if statement.out.buffer.kind == "given" or statement.out.buffer in read:
            read.update(view.buffer for view in statement.inputs)
            kept.append(statement)
    return kept[::-1]


def _read_through_copies(statements: list[Statement]) -> None:
    """Point the readers of a copy at its source, as long as neither has been written again."""
    copies: dict[Buffer, Statement] = {}
    copied_to: dict[Buffer, list[Buffer]] = defaultdict(list)
    for statement in statements:
        out = statement.out.buffer
        for stale in (out, *copied_to.pop(out, ())):
            copies.pop(stale, None)
        statement.inputs = [_at_source(view, copies.get(view.buffer), statement) for view in statement.inputs]
        if statement.formula == COPY and not statement.reduction and out.kind == "made" and statement.size == out.size:
            copies[out] = statement
            copied_to[statement.inputs[0].buffer].append(out)


def _at_source(view: View, copy: Statement | None, reader: Statement) -> View:
    if copy is None:
        return view
    source = copy.inputs[0]
    if source.strides == copy.out.strides:
        return view._replace(buffer=source.buffer, offset=source.offset + view.offset)
    if not any(source.strides) and not reader.call:  # Every element is the same one.
        return View(source.buffer, source.offset, (0,) * len(view.strides))
    return view
