"""What a step is turned into: statements, each of which applies one formula at every point of a shape."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

COPY = "{0}"
RECORDING = ContextVar("RECORDING", default=False)  # This is true in a thread while it records a step.


class Unsupported(Exception):
    """The step has an operation that generated kernels don't cover. The message names it."""


@dataclass(eq=False)
class Buffer:
    """A block of memory: one that the caller gives, one that the step makes, or one that lasts for a single tile."""

    dtype: torch.dtype
    size: int
    kind: Literal["given", "made", "tile"] = "made"


class View(NamedTuple):
    """The element `offset + sum of strides[axis] * point[axis]` of a buffer, for each point of a statement's shape."""

    buffer: Buffer
    offset: int = 0
    strides: tuple[int, ...] = ()
    lookup: tuple[int, int] | None = None
    """The length and stride of one more axis, along which the statement's first input gives the position."""


@dataclass(eq=False)
class Statement:
    """Sets `out` to the formula, which is a C++ expression of the inputs {0}, {1} and so on."""

    shape: tuple[int, ...]
    formula: str
    out: View
    inputs: list[View]
    reduction: str | None = None
    """How to combine the points that share an element of `out`. It is a name from vectors.h, such as `Sum`."""
    vector: bool = True
    """Whether the formula also works on whole vectors of floats and booleans."""
    product: torch.dtype | None = None
    """For a matrix product, whose shape ends with rows, columns and the summed axis: the precision of its factors."""
    call: bool = False
    """Whether the formula is instead a call of a function, with the addresses {out}, {0}, {1} and so on."""
    row: int | None = None
    """The axis that is cut into tiles."""

    @property
    def views(self) -> list[View]:
        return [self.out, *self.inputs]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axes(self, view: View) -> list[tuple[int, int]]:
        """List the length and stride of each axis along which the view moves."""
        return [*zip(self.shape, view.strides, strict=True), *([view.lookup] if view.lookup else [])]

    def span(self, view: View) -> tuple[int, int]:
        """Return the first and the last element of the buffer that the view may touch."""
        if self.call:
            return 0, view.buffer.size
        first = last = view.offset
        for length, stride in self.axes(view):
            first, last = first + (length - 1) * min(stride, 0), last + (length - 1) * max(stride, 0)
        return first, last


@dataclass
class Program:
    """A whole step. Its given buffers are the arguments, then the results, and then `state`."""

    statements: list[Statement] = field(default_factory=list)
    arguments: list[Buffer] = field(default_factory=list)
    results: list[tuple[Buffer, torch.Size]] = field(default_factory=list)
    state: dict[Buffer, Tensor] = field(default_factory=dict)
    """The memory that the step reaches by itself, and its constants. Each buffer starts where its tensor does."""


def contiguous_strides(shape: Iterable[int]) -> tuple[int, ...]:
    lengths = list(shape)
    return tuple(math.prod(lengths[axis + 1 :]) for axis in range(len(lengths)))


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def conflicts(statements: Iterable[Statement]) -> Iterator[tuple[Statement, list[tuple[Statement, View, View]]]]:
    """Yield each statement with the earlier ones that it must follow, each with its own view and the statement's.

    Two statements must keep their order if they may touch the same element, and one of them writes it.
    """
    reads: dict[Buffer, list[tuple[Statement, View, int, int]]] = defaultdict(list)
    writes: dict[Buffer, list[tuple[Statement, View, int, int]]] = defaultdict(list)
    for statement in statements:
        out, *inputs = uses = [(statement, view, *statement.span(view)) for view in statement.views]
        pairs = [(earlier, use) for use in uses for earlier in writes[use[1].buffer]]
        pairs += [(earlier, out) for earlier in reads[statement.out.buffer]]
        yield statement, [(old[0], old[1], new[1]) for old, new in pairs if old[2] <= new[3] and new[2] <= old[3]]
        writes[statement.out.buffer].append(out)
        for use in inputs:
            reads[use[1].buffer].append(use)
