"""The simulator's geometry: overlaps of boxes and segments, and searches for the nearest ones."""

import math

import numpy as np

from hotlap.tasks.driving.config import ROAD_TYPES
from hotlap.tasks.driving.maps.packing import CELL, LONGEST_SEGMENT, PackedMaps
from hotlap.tasks.driving.maps.roadmap import LEVEL_GAP
from hotlap.tasks.driving.simulator.records import ABSENT, CAR_CELLS, DRIVING, Record, kernel

LANE = ROAD_TYPES.index("lane")
LANE_REACH = 5.0  # m
TIE = 0.01  # Squared distances within this many m² count as equal.


@kernel
def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@kernel
def in_frame(body: Record, x: float, y: float) -> tuple[float, float]:
    """Return a vector's components ahead of and to the left of a body or a segment."""
    return x * body.cos + y * body.sin, y * body.cos - x * body.sin


@kernel
def boxes_overlap(first: Record, second: Record, margin: float) -> bool:
    """Two boxes overlap unless a side of one separates them. `margin` is the gap that they must keep."""
    if abs(first.z - second.z) > LEVEL_GAP:
        return False
    cos, sin = in_frame(first, second.cos, second.sin)
    for own, other in ((first, second), (second, first)):
        ahead, left = in_frame(own, other.x - own.x, other.y - own.y)
        if abs(ahead) > margin + (own.length + other.length * abs(cos) + other.width * abs(sin)) / 2:
            return False
        if abs(left) > margin + (own.width + other.length * abs(sin) + other.width * abs(cos)) / 2:
            return False
    return True


@kernel
def box_touches(body: Record, segment: Record) -> bool:
    """Tell whether a segment on the body's own level crosses its box, by the separating axis test."""
    half = segment.length / 2
    x, y = in_frame(body, segment.x + segment.cos * half - body.x, segment.y + segment.sin * half - body.y)
    cos, sin = in_frame(body, segment.cos, segment.sin)
    return (
        abs(x) <= body.length / 2 + half * abs(cos)
        and abs(y) <= body.width / 2 + half * abs(sin)
        and abs(x * sin - y * cos) <= (body.length * abs(sin) + body.width * abs(cos)) / 2
        and abs(nearest_point(body, segment)[2]) <= LEVEL_GAP
    )


@kernel
def nearest_point(body: Record, segment: Record) -> tuple[float, float, float, float]:
    """Find a segment's point that is nearest from above. Return x, y and z from the body, and how far along it lies."""
    x, y = segment.x - body.x, segment.y - body.y
    along = clip(-x * segment.cos - y * segment.sin, 0.0, segment.length)
    return x + along * segment.cos, y + along * segment.sin, segment.z + along * segment.slope - body.z, along


@kernel
def window(grid: Record, x: float, y: float, reach: float) -> tuple[int, int, int]:
    """Return the square of cells within `reach` of a point, as `first`, `stop` and `width`.

    Its rows start at the cells in range(first, stop, grid.columns), and each is `width` cells long.
    """
    left, right = int(clip((x - reach) / CELL, 0, grid.columns)), int(clip((x + reach) / CELL + 1, 0, grid.columns))
    low, high = int(clip((y - reach) / CELL, 0, grid.rows)), int(clip((y + reach) / CELL + 1, 0, grid.rows))
    return grid.first_cell + low * grid.columns + left, grid.first_cell + high * grid.columns + left, right - left


@kernel
def touches_edge(maps: PackedMaps, grid: Record, body: Record) -> bool:
    """Tell whether a body's box crosses any road edge."""
    first, stop, width = window(grid, body.x, body.y, (body.length + body.width + LONGEST_SEGMENT) / 2)
    for cell in range(first, stop, grid.columns):
        for index in range(maps.edge_cells[cell], maps.edge_cells[cell + width]):
            if box_touches(body, maps.edges[index]):
                return True
    return False


@kernel
def mark_collisions(bodies: np.ndarray, cells: np.ndarray) -> None:
    """Set `collided` on each driving car that overlaps any body.

    Bodies are hashed into a grid whose cells are as wide as the largest body, so only neighbouring cells are compared.
    `cells` holds the first body of each cell, and `next_in_cell` links the rest.
    """
    size = 1.0
    for body in bodies:
        if body.status != ABSENT:
            size = max(size, body.length + body.width)
    cells[:] = -1
    for index, body in enumerate(bodies):
        if body.status == ABSENT:
            continue
        column, row = math.floor(body.x / size), math.floor(body.y / size)
        for near_row in range(row - 1, row + 2):
            for near_column in range(column - 1, column + 2):
                neighbour = cells[near_row % CAR_CELLS * CAR_CELLS + near_column % CAR_CELLS]
                while neighbour >= 0:
                    other = bodies[neighbour]
                    if boxes_overlap(body, other, 0.0):
                        body.collided |= body.status == DRIVING
                        other.collided |= other.status == DRIVING
                    neighbour = other.next_in_cell
        cell = row % CAR_CELLS * CAR_CELLS + column % CAR_CELLS
        body.next_in_cell, cells[cell] = cells[cell], index


@kernel
def find_lane(maps: PackedMaps, grid: Record, car: Record) -> None:
    """Set a car's height and its place in the nearest lane. Where lanes cross, the one that goes its way is taken."""
    best, climb = LANE_REACH + 2, 0.0
    car.lane_cos = car.lane_sin = car.lane_offset = 0.0
    first, stop, width = window(grid, car.x, car.y, LANE_REACH + LONGEST_SEGMENT / 2)
    for cell in range(first, stop, grid.columns):
        for index in range(maps.marking_cells[cell], maps.marking_cells[cell + width]):
            segment = maps.markings[index]
            x, y, z, _ = nearest_point(car, segment)
            if segment.type == LANE and x * x + y * y <= LANE_REACH**2 and abs(z) <= LEVEL_GAP:
                cos, sin = in_frame(car, segment.cos, segment.sin)
                cost = math.sqrt(x * x + y * y + z * z) + 1 - cos
                if cost < best:
                    best, climb = cost, z
                    car.lane_cos, car.lane_sin, car.lane_offset = cos, sin, -in_frame(segment, x, y)[1]
    car.z += climb


@kernel
def keep_nearest(squares: np.ndarray, found: np.ndarray, count: int, wanted: int, limit: float) -> int:
    """Move the `wanted` nearest of the first `count` items in `found` to the front, and return how many there are.

    `squares` has their squared distances, none above `limit`, and the result is in no order. Bisecting for the radius
    needs only counting, which vectorises, where sorting would mispredict at every other step.
    """
    if count <= wanted:
        return count
    low, high, below = np.float32(-TIE), np.float32(limit), 0
    while high - low > TIE and below < wanted:
        middle, inside = np.float32((low + high) / 2), 0
        for index in range(count):
            inside += squares[index] <= middle
        if inside > wanted:
            high = middle
        else:
            low, below = middle, inside
    kept, ties = 0, wanted - below
    for index in range(count):
        tied = (squares[index] > low) & (squares[index] <= high) & (ties > 0)
        found[kept] = found[index]
        kept, ties = kept + ((squares[index] <= low) | tied), ties - tied
    return kept
