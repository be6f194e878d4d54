"""What a car sees, in its own frame: x ahead and y to the left. Rows that are left over are zero."""

import math

import numpy as np

from hotlap.tasks.driving.maps.packing import LONGEST_SEGMENT, PackedMaps
from hotlap.tasks.driving.maps.roadmap import LEVEL_GAP
from hotlap.tasks.driving.simulator.geometry import LANE, in_frame, keep_nearest, nearest_point, window
from hotlap.tasks.driving.simulator.records import ABSENT, TERMS, Record, Scratch, kernel

PARTNER_RANGE, ROAD_RANGE = 50.0, 40.0  # m
CAR_FEATURES = 13
EGO_FEATURES, PARTNER_FEATURES, ROAD_FEATURES = CAR_FEATURES + len(TERMS), 9, 8
# These units are fixed, so that a weight looks the same whatever range it was drawn from.
WEIGHT_UNITS = tuple(
    {"comfort": 0.1, "wrong_way": 0.5, "centring": 0.1, "reversing": 0.1}.get(term, 3.0) for term in TERMS
)


@kernel
def observe_ego(car: Record, row: np.ndarray) -> None:
    """Fill `row` [EGO_FEATURES] with the car's goal, motion, size, place in its lane, incident and reward weights."""
    row[0], row[1], _ = _position(car, car.goal_x - car.x, car.goal_y - car.y)
    row[2], row[3] = min(car.distance, 200.0) / 50, car.speed / 5
    row[4], row[5] = car.length - 4.5, car.width - 1.9
    row[6], row[7], row[8] = car.steering, car.along / 5, car.across / 10
    row[9], row[10], row[11] = car.lane_cos, 2 * car.lane_sin, car.lane_offset
    row[12] = car.collided or car.offroad
    for term in range(len(TERMS)):
        row[CAR_FEATURES + term] = car.weights[term] / WEIGHT_UNITS[term]


@kernel
def observe_partners(bodies: np.ndarray, slot: int, scratch: Scratch, rows: np.ndarray) -> None:
    """Fill `rows` [partners, PARTNER_FEATURES] with the nearest bodies' place, velocity, heading and size."""
    car, count = bodies[slot], 0
    for index, other in enumerate(bodies):
        square = (other.x - car.x) ** 2 + (other.y - car.y) ** 2
        scratch.squares[count], scratch.found[count] = square, index
        present = (other.status != ABSENT) & (index != slot)
        count += present & (square <= PARTNER_RANGE**2) & (abs(other.z - car.z) <= LEVEL_GAP)
    count = keep_nearest(scratch.squares, scratch.found, count, len(rows), PARTNER_RANGE**2)
    for number in range(count):
        other, row = bodies[scratch.found[number]], rows[number]
        row[0], row[1], row[2] = _position(car, other.x - car.x, other.y - car.y)
        row[3], row[4] = in_frame(car, (other.vx - car.vx) / 5, (other.vy - car.vy) / 5)
        row[5], row[6] = in_frame(car, other.cos, other.sin)
        row[7], row[8] = other.length - 4.5, other.width - 1.9
    rows[count:] = 0


@kernel
def observe_road(
    maps: PackedMaps, grid: Record, rules: Record, car: Record, scratch: Scratch, rows: np.ndarray
) -> None:
    """Fill `rows` [segments, ROAD_FEATURES] with the nearest segments of the road.

    Edges have rows of their own, or the many lanes of a junction would crowd them out.
    """
    count = _observe_layer(maps.edges, maps.edge_cells, grid, car, -1, scratch, rows[: rules.edge_rows])
    hidden = -1 if rules.sees_lanes else LANE
    rest = rows[count : count + len(rows) - rules.edge_rows]
    count += _observe_layer(maps.markings, maps.marking_cells, grid, car, hidden, scratch, rest)
    rows[count:] = 0


@kernel
def _observe_layer(
    segments: np.ndarray, cells: np.ndarray, grid: Record, car: Record, hidden: int, scratch: Scratch, rows: np.ndarray
) -> int:
    """Fill `rows` with the nearest segments whose type is not `hidden`, and return how many were filled."""
    count = 0
    for reach in (ROAD_RANGE / 4, ROAD_RANGE):  # A short look is often enough.
        count = 0
        first, stop, width = window(grid, car.x, car.y, reach + LONGEST_SEGMENT / 2)
        for cell in range(first, stop, grid.columns):
            for index in range(cells[cell], cells[cell + width]):
                x, y, z, _ = nearest_point(car, segments[index])
                scratch.squares[count], scratch.found[count] = x * x + y * y, index
                count += (x * x + y * y <= reach * reach) & (abs(z) <= LEVEL_GAP) & (segments[index].type != hidden)
        if count >= len(rows):
            break
    count = keep_nearest(scratch.squares, scratch.found, count, len(rows), ROAD_RANGE**2)
    for number in range(count):
        segment, row = segments[scratch.found[number]], rows[number]
        x, y, _, along = nearest_point(car, segment)
        row[0], row[1], row[2] = _position(car, x, y)
        row[3], row[4] = in_frame(car, segment.cos, segment.sin)
        row[5], row[6], row[7] = along / LONGEST_SEGMENT, (segment.length - along) / LONGEST_SEGMENT, segment.type
    return count


@kernel
def _position(car: Record, x: float, y: float) -> tuple[float, float, float]:
    """Return an offset in the car's frame, and its closeness. It shrinks with distance, so nearby centimetres show."""
    closeness = 4 / (math.sqrt(x * x + y * y) + 8)
    ahead, left = in_frame(car, x, y)
    return ahead * closeness, left * closeness, 8 * closeness - 2
