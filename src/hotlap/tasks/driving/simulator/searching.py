"""Searches among the segments around a car, a vector of them at a time."""

import math

import numpy as np

from hotlap.tasks.driving.config import ROAD_TYPES
from hotlap.tasks.driving.maps.packing import LONGEST_SEGMENT
from hotlap.tasks.driving.maps.roadmap import LEVEL_GAP
from hotlap.tasks.driving.simulator.geometry import box_touches, in_frame, nearest_point, window
from hotlap.tasks.driving.simulator.records import Record, Scratch, inlined, kernel
from hotlap.tasks.driving.simulator.tables import SEEN_ROWS, Layer, lanes_before, segment_at, segments_at
from hotlap.tasks.driving.simulator.vectors import (
    HALF,
    LANES,
    Floats,
    copy_chosen,
    count_bits,
    first_lane,
    load,
    smallest,
    store,
    where,
)

LANE = ROAD_TYPES.index("lane")
LANE_REACH = 5.0  # m
# A candidate's key is its squared distance in whole units of 1 / KEYS m². Of those that tie, the first are kept.
KEYS = 50.0
EXCLUDED = 1e9
# Row b lists the bits that are set in the byte b. With it, the chosen lanes are copied without a branch.
SET_BITS = np.argsort(~np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little"), 1, "stable")
SET_BITS = SET_BITS.astype(np.int32)


@kernel
def touches_edge(edges: Layer, grid: Record, body: Record) -> bool:
    """Tell whether a body's box crosses any road edge."""
    first, stop, width = window(grid, body.x, body.y, (body.length + body.width + LONGEST_SEGMENT) / 2)
    touching = 0
    for cell in range(first, stop, grid.columns):
        end = edges.cells[cell + width]
        for start in range(edges.cells[cell], end, LANES):
            touching |= box_touches(body, segments_at(edges.table, start)) & lanes_before(start, end)
    return touching != 0


@kernel
def find_lane(markings: Layer, grid: Record, car: Record) -> None:
    """Set a car's height and its place in the nearest lane. Where lanes cross, the one that goes its way is taken."""
    best, lane = EXCLUDED, -1
    first, stop, width = window(grid, car.x, car.y, LANE_REACH + LONGEST_SEGMENT / 2)
    for cell in range(first, stop, grid.columns):
        end = markings.cells[cell + width]
        for start in range(markings.cells[cell], end, LANES):
            segments = segments_at(markings.table, start)
            x, y, z, _ = nearest_point(car, segments)
            near = (segments.type == LANE) & (x * x + y * y <= LANE_REACH**2) & (abs(z) <= LEVEL_GAP)
            if near := near & lanes_before(start, end):
                costs = math.sqrt(x * x + y * y + z * z) - in_frame(car, segments.cos, segments.sin)[0]
                best, lane = cheapest(costs, near, start, best, lane)
    car.lane_cos = car.lane_sin = car.lane_offset = 0.0
    if lane >= 0:
        segment = segment_at(markings.table, lane)
        to_x, to_y, climb, _ = nearest_point(car, segment)
        car.lane_cos, car.lane_sin = in_frame(car, segment.cos, segment.sin)
        car.lane_offset, car.z = -in_frame(segment, to_x, to_y)[1], car.z + climb


@inlined
def cheapest(costs: Floats, allowed: int, start: int, best: float, index: int) -> tuple[float, int]:
    """Return the least cost and its index: `best` at `index`, or an allowed lane of the vector at `start`."""
    costs = where(allowed, costs, EXCLUDED)
    least = smallest(costs)
    return (float(least), start + first_lane(costs == least)) if least < best else (best, index)


@inlined
def nearest_segments(
    layer: Layer, grid: Record, car: Record, hidden: int, wanted: int, reach: float, guess: float, scratch: Scratch
) -> tuple[int, float]:
    """Copy to `scratch.found` the `wanted` nearest segments within `reach` whose type is not `hidden`.

    Return how many there are, and the distance within which they lie. The search looks as far as `guess` first, which
    changes no result.
    """
    vectors, count, limit = 0, 0, 0.0
    for radius in (min(guess, reach), reach):
        vectors, count, limit = 0, 0, np.floor(radius**2 * KEYS)
        first, stop, width = window(grid, car.x, car.y, math.sqrt((limit + 1) / KEYS) + LONGEST_SEGMENT / 2)
        for cell in range(first, stop, grid.columns):
            end = layer.cells[cell + width]
            for start in range(layer.cells[cell], end, LANES):
                segments = segments_at(layer.table, start)
                x, y, z, _ = nearest_point(car, segments)
                allowed = (abs(z) <= LEVEL_GAP) & (segments.type != hidden) & lanes_before(start, end)
                vectors, count = add_candidates(scratch, vectors, count, start, x * x + y * y, allowed, limit)
        if count >= wanted or radius == reach:
            break
    kept, bound = keep_nearest(layer.table, SEEN_ROWS, scratch, vectors, count, wanted, limit)
    return kept, math.sqrt(max(bound, 0.0) / KEYS)


@inlined
def add_candidates(
    scratch: Scratch, vectors: int, count: int, start: int, squares: Floats, allowed: int, limit: float
) -> tuple[int, int]:
    """Note the allowed lanes whose key is within `limit`. Return the new numbers of vectors and of candidates."""
    keys = math.floor(squares * KEYS)
    near = allowed & (keys <= limit)
    store(scratch.keys, vectors * LANES, (where(near, keys, EXCLUDED),))
    scratch.starts[vectors] = start
    return vectors + 1, count + count_bits(near)


@inlined
def keep_nearest(
    table: np.ndarray, rows: tuple, scratch: Scratch, vectors: int, count: int, wanted: int, limit: float
) -> tuple[int, float]:
    """Copy the `wanted` nearest of a table's candidates to `scratch.found`. Return how many, and a bound on their keys.

    Narrowing down the last key needs only counting, where sorting would mispredict at every other step.
    """
    low, high, below, above = (limit, limit, count, count) if count <= wanted else (-1.0, limit, 0, count)
    while below < wanted and high - low > 1:
        share = min(max((wanted - below) / (above - below), 0.125), 0.875)
        middle, inside = max(np.floor(low + share * (high - low)), low + 1), 0
        for vector in range(vectors):
            inside += count_bits(load(scratch.keys, vector * LANES) <= middle)
        if inside > wanted:
            high, above = middle, inside
        else:
            low, below = middle, inside
    kept, ties = 0, min(wanted, count) - below
    bound = high if ties else low
    for vector in range(vectors):
        keys = load(scratch.keys, vector * LANES)
        chosen, tied = keys <= low, (keys == high) if ties else 0
        while tied and ties:
            chosen, tied, ties = chosen | (tied & -tied), tied & (tied - 1), ties - 1
        if not chosen:
            continue
        for shift in range(0, LANES, HALF):
            byte, start = chosen >> shift & 255, scratch.starts[vector] + shift
            copy_chosen(table, start, SET_BITS, byte, scratch.found, kept, rows)
            kept += count_bits(byte)
    return kept, bound
