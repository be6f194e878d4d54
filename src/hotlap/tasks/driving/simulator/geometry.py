"""The simulator's geometry. A formula takes one body, and either one other thing or a vector of them."""

import math

from hotlap.tasks.driving.maps.packing import CELL
from hotlap.tasks.driving.maps.roadmap import LEVEL_GAP
from hotlap.tasks.driving.simulator.records import Record, inlined
from hotlap.tasks.driving.simulator.vectors import Floats

CORNERS = ((0.5, 0.5), (0.5, -0.5), (-0.5, 0.5), (-0.5, -0.5))  # These are shares of a box's length and its width.
TURNING = 0.15  # A path that leaves straight ahead by more than this slope is a turn, or a change of lane.


@inlined
def clip(value: Floats, low: Floats, high: Floats) -> Floats:
    return min(max(value, low), high)


@inlined
def norm(x: Floats, y: Floats) -> Floats:
    """Return a vector's length. `math.hypot` takes ten times as long, to guard against an overflow."""
    return math.sqrt(x * x + y * y)


@inlined
def in_frame(body: Record, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return a vector's components ahead of and to the left of a body or a segment."""
    return x * body.cos + y * body.sin, y * body.cos - x * body.sin


@inlined
def corner(box: Record, ahead: float, left: float) -> tuple[Floats, Floats]:
    """Return the offset from a box's centre of the point at these shares of its length and its width."""
    along, across = ahead * box.length, left * box.width
    return along * box.cos - across * box.sin, along * box.sin + across * box.cos


@inlined
def indicate(body: Record, x: float, y: float) -> None:
    """Set a body's indicator by a point some way ahead on its path."""
    ahead, left = in_frame(body, x - body.x, y - body.y)
    body.indicator = math.copysign(1.0, left) * (abs(left) > TURNING * ahead)


@inlined
def on_level(body: Record, z: Floats) -> int:
    """Tell whether something at that height neither passes over the body nor under it."""
    return abs(z - body.z) <= LEVEL_GAP


@inlined
def boxes_overlap(body: Record, other: Record, margin: float) -> int:
    """Two boxes overlap unless a side of one separates them. `margin` is the gap that they must keep."""
    cos, sin = in_frame(body, other.cos, other.sin)
    cos, sin, x, y = abs(cos), abs(sin), other.x - body.x, other.y - body.y
    (ahead, left), (its_ahead, its_left) = in_frame(body, x, y), in_frame(other, x, y)
    return (
        on_level(body, other.z)
        & (abs(ahead) <= margin + (body.length + other.length * cos + other.width * sin) / 2)
        & (abs(left) <= margin + (body.width + other.length * sin + other.width * cos) / 2)
        & (abs(its_ahead) <= margin + (other.length + body.length * cos + body.width * sin) / 2)
        & (abs(its_left) <= margin + (other.width + body.length * sin + body.width * cos) / 2)
    )


@inlined
def box_touches(body: Record, segment: Record) -> int:
    """Tell whether a segment on the body's own level crosses its box, by the separating axis test."""
    half = segment.length / 2
    x, y = in_frame(body, segment.x - body.x + segment.cos * half, segment.y - body.y + segment.sin * half)
    cos, sin = in_frame(body, segment.cos, segment.sin)
    return (
        (abs(x) <= body.length / 2 + half * abs(cos))
        & (abs(y) <= body.width / 2 + half * abs(sin))
        & (abs(x * sin - y * cos) <= (body.length * abs(sin) + body.width * abs(cos)) / 2)
        & (abs(nearest_point(body, segment)[2]) <= LEVEL_GAP)
    )


@inlined
def nearest_point(body: Record, segment: Record) -> tuple[Floats, Floats, Floats, Floats]:
    """Find a segment's point that is nearest from above. Return x, y and z from the body, and how far along it lies."""
    x, y = body.x - segment.x, body.y - segment.y
    along = clip(x * segment.cos + y * segment.sin, 0.0, segment.length)
    return along * segment.cos - x, along * segment.sin - y, segment.z - body.z + along * segment.slope, along


@inlined
def window(grid: Record, x: float, y: float, reach: float) -> tuple[int, int, int]:
    """Return the square of cells within `reach` of a point, as `first`, `stop` and `width`.

    Its rows start at the cells in range(first, stop, grid.columns), and each is `width` cells long.
    """
    left, right = int(clip((x - reach) / CELL, 0, grid.columns)), int(clip((x + reach) / CELL + 1, 0, grid.columns))
    low, high = int(clip((y - reach) / CELL, 0, grid.rows)), int(clip((y + reach) / CELL + 1, 0, grid.rows))
    return grid.first_cell + low * grid.columns + left, grid.first_cell + high * grid.columns + left, right - left
