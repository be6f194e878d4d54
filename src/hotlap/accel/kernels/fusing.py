"""Gathering statements into loops, within which their results stay in registers."""

import torch

from hotlap.accel.kernels.program import Statement, View, conflicts

Loop = list[Statement]

VECTOR_DTYPES = (torch.float32, torch.bool)


def identity(reduction: str, dtype: torch.dtype) -> str:
    """Return the value that a reduction starts from, in C++."""
    if reduction in ("Sum", "Either", "Both"):
        return "true" if reduction == "Both" else "false" if dtype == torch.bool else "0.f"
    if dtype.is_floating_point:
        return "-INFINITE" if reduction == "Largest" else "INFINITE"
    return f"{torch.iinfo(dtype).min + 1}L - 1" if reduction == "Largest" else f"{torch.iinfo(dtype).max}L"


def start_of(statement: Statement) -> Statement:
    """Return the statement that sets a reduction's result to its identity."""
    out, row = statement.out, statement.row
    kept = [axis for axis, stride in enumerate(out.strides) if stride]
    value = f"Same({identity(str(statement.reduction), out.buffer.dtype)})"
    view = out._replace(strides=tuple(out.strides[axis] for axis in kept))
    shape = tuple(statement.shape[axis] for axis in kept)
    return Statement(shape, value, view, [], row=kept.index(row) if row in kept else None)


def on_vectors(statement: Statement) -> bool:
    plain = all(view.buffer.dtype in VECTOR_DTYPES and not view.lookup for view in statement.views)
    return statement.vector and plain and bool(statement.shape)


def fuse(statements: list[Statement]) -> list[Loop]:
    """Let each statement join the latest loop of its kind, if all that it must follow is done by then.

    None moves back past a call. Otherwise the forward pass would work out parts of the backward one, and store them.
    """
    loops: list[Loop] = []
    kinds: list[object] = []
    place: dict[Statement, int] = {}
    after_calls = 0
    for statement, earlier in conflicts(map(_rows_last, statements)):
        kind = statement if statement.call else (statement.shape, on_vectors(statement))
        first = max([after_calls, *(place[other] + _needs_whole(theirs, own) for other, theirs, own in earlier)])
        fitting = [at for at in range(first, len(loops)) if kinds[at] == kind]
        place[statement] = fitting[-1] if fitting else len(loops)
        if not fitting:
            loops.append([])
            kinds.append(kind)
        loops[place[statement]].append(statement)
        after_calls = len(loops) if statement.call else after_calls
    return loops


def _needs_whole(theirs: View, own: View) -> bool:
    """Tell whether an earlier statement must have finished, and not only have reached the same point."""
    return theirs != own or bool(own.lookup) or not all(own.strides)


def _rows_last(statement: Statement) -> Statement:
    """Order the axes so that a tile's rows are the innermost, as they are in its buffers."""
    if (row := statement.row) is not None and not statement.call:
        order = [*(axis for axis in range(len(statement.shape)) if axis != row), row]
        statement.out, *statement.inputs = (
            view._replace(strides=tuple(view.strides[axis] for axis in order)) for view in statement.views
        )
        statement.shape, statement.row = tuple(statement.shape[axis] for axis in order), len(order) - 1
    return statement
