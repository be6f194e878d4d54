"""What a car sees, in its own frame: x ahead and y to the left. Rows that are left over are zero."""

import math

import numpy as np

from hotlap.tasks.driving.city_config import CONDITIONS, MOST_GOALS
from hotlap.tasks.driving.maps.network import ROUTE_UNIT
from hotlap.tasks.driving.maps.packing import LONGEST_SEGMENT
from hotlap.tasks.driving.simulator.geometry import CORNERS, clip, corner, in_frame, nearest_point, norm, on_level
from hotlap.tasks.driving.simulator.records import AHEAD, GOAL_SPEED, SPEED_LIMIT, TERMS, Record, Scratch, inlined
from hotlap.tasks.driving.simulator.searching import KEYS, LANE, add_candidates, keep_nearest, nearest_segments
from hotlap.tasks.driving.simulator.signals import DARK, GREEN, RED, SIGN, YELLOW, shown_at
from hotlap.tasks.driving.simulator.tables import (
    BOX_ROWS,
    NODE_ROW,
    Maps,
    Segments,
    box_of,
    boxes_at,
    lanes_before,
    others_than,
    segments_at,
)
from hotlap.tasks.driving.simulator.vectors import LANES, Floats, smallest, store, where

PARTNER_RANGE, ROAD_RANGE = 50.0, 40.0  # m
FARTHEST_LANE = 500.0  # A lane's distance to the goal is shown up to this many metres.
FORESIGHT = 1.5  # A car also sees how near to its path a partner will be after this many seconds.
CAR_FEATURES = 13
# These are the widths of the groups' rows, in `drive` and in `drive-city`.
PLAIN_FEATURES = {"ego": CAR_FEATURES + len(TERMS), "partners": 9, "road": 8}
CITY_FEATURES = {
    "ego": CAR_FEATURES + len(CORNERS),
    "partners": 14,
    "road": 10,
    "route": 2 * len(AHEAD) + 3 * MOST_GOALS + 2,
}
CITY_FEATURES |= {"signal": 11, "conditioning": len(CONDITIONS)}
# These units are fixed, so that a weight looks the same whatever range it was drawn from.
WEIGHT_UNITS = tuple(
    {"comfort": 0.1, "wrong_way": 0.5, "centring": 0.1, "reversing": 0.1}.get(term, 3.0) for term in TERMS
)
CENTRES, UNITS, _ = np.array(list(CONDITIONS.values())).T.copy()


@inlined
def observe_ego(rules: Record, car: Record, row: np.ndarray) -> None:
    """Fill `row` with the car's goal, motion, size, place in its lane and incident, and in `drive` its weights."""
    row[0], row[1], _ = _position(car, car.goal_x - car.x, car.goal_y - car.y)
    row[2], row[3] = min(car.distance, 200.0) / 50, car.speed / 5
    row[4], row[5] = car.length - 4.5, car.width - 1.9
    row[6], row[7], row[8] = car.steering, car.along / 5, car.across / 10
    row[9], row[10], row[11] = car.lane_cos, 2 * car.lane_sin, car.lane_offset
    row[12] = car.collided or car.offroad or car.ran_signal
    for term in range(0 if rules.city else len(TERMS)):
        row[CAR_FEATURES + term] = car.weights[term] / WEIGHT_UNITS[term]


@inlined
def observe_conditioning(car: Record, row: np.ndarray) -> None:
    for index in range(len(row)):
        value = car.weights[index] if index < len(TERMS) else car.traits[index - len(TERMS)]
        row[index] = (value - CENTRES[index]) / UNITS[index]


@inlined
def observe_route(nodes: np.ndarray, car: Record, row: np.ndarray) -> None:
    """Fill `row` with the path ahead, the goals still to come, and how much too fast the car is."""
    for index in range(len(AHEAD)):
        ahead, left = in_frame(car, car.path[index, 0] - car.x, car.path[index, 1] - car.y)
        row[2 * index], row[2 * index + 1] = 2 * (ahead / AHEAD[index] - 1), clip(4 * left / AHEAD[index], -4.0, 4.0)
    for later in range(MOST_GOALS):
        first, x, y = 2 * len(AHEAD) + 3 * later, car.goal_x, car.goal_y
        if 0 < later <= car.later_goals:
            node = nodes[car.goal_nodes[car.goals_passed + later]]
            x, y = node.x, node.y
        ahead, left, _ = _position(car, x - car.x, y - car.y)
        present = later <= car.later_goals
        row[first], row[first + 1], row[first + 2] = present * ahead / 4, present * left / 4, present
    row[-2] = clip((car.speed - car.traits[SPEED_LIMIT]) / 3, -1.0, 2.0)
    excess = max(car.speed, 0.0) ** 2 - car.traits[GOAL_SPEED] ** 2
    row[-1] = 0.0 if car.later_goals else _braking(excess, car.distance)


@inlined
def observe_signal(lines: np.ndarray, rules: Record, world: Record, car: Record, row: np.ndarray) -> None:
    """Fill `row` with what the next stop line shows, how near it is, and the braking that stopping at it takes.

    The last two numbers are the seconds for which the car has seen yellow: now, and by the time that it gets there.
    """
    shown = DARK if car.line < 0 else shown_at(rules, world, lines[car.line])
    pending = shown == SIGN and not car.has_stopped
    row[0], row[1], row[2], row[3] = shown == GREEN, shown == YELLOW, shown == RED, pending
    gap = max(car.line_distance, 0.0)
    nearness, braking = 8 / (gap + 4), _braking(max(car.speed, 0.0) ** 2, gap)
    must_stop = shown == RED or pending
    row[4], row[5] = must_stop * nearness, must_stop * braking
    row[6], row[7] = (shown == YELLOW) * nearness, (shown == YELLOW) * braking
    row[8], row[9] = (shown != DARK) * (2 - gap / 30), min(car.yellow_seconds, 4.0) / 2
    row[10] = (shown == YELLOW) * min(car.yellow_seconds + gap / max(car.speed, 0.1), 6.0) / 3


@inlined
def _braking(excess: float, metres: float) -> float:
    """Return the braking, in units of 2 m/s², that takes `excess` off the squared speed within that distance."""
    return clip(excess / (4 * (metres + 0.5)), 0.0, 3.0)


@inlined
def observe_partners(rules: Record, car: Record, scratch: Scratch, bodies: int, own: int, rows: np.ndarray) -> None:
    """Fill `rows` with the place, velocity, heading and size of the nearest of the scratch table's `bodies`.

    In the city they are the nearest to a point ahead of the car, and a row also has how near to its path one is,
    now and soon, and its speed and indicator.
    """
    lead, vectors, count = rules.city * (4 + car.speed / 2), 0, 0
    limit = PARTNER_RANGE**2 * KEYS
    for start in range(0, bodies, LANES):
        near = boxes_at(scratch.bodies, start)
        x, y = near.x - (car.x + lead * car.cos), near.y - (car.y + lead * car.sin)
        allowed = on_level(car, near.z) & others_than(own, start)
        vectors, count = add_candidates(scratch, vectors, count, start, x * x + y * y, allowed, limit)
    count, _ = keep_nearest(scratch.bodies, BOX_ROWS, scratch, vectors, count, len(rows), limit)
    for start in range(0, count, LANES):
        others = boxes_at(scratch.found, start)
        columns = (
            _position(car, others.x - car.x, others.y - car.y)
            + in_frame(car, (others.vx - car.vx) / 5, (others.vy - car.vy) / 5)
            + in_frame(car, others.cos, others.sin)
            + (others.length - 4.5, others.width - 1.9)
        )
        if rules.city:
            speed = norm(others.vx, others.vy) / 5
            now, along = _on_path(car, others.x, others.y)
            soon, _ = _on_path(car, others.x + FORESIGHT * others.vx, others.y + FORESIGHT * others.vy)
            store(rows, start * rows.shape[1], (*columns, now, soon, now * 8 / (along + 4), speed, others.indicator))
        else:
            store(rows, start * rows.shape[1], columns)
    _clear_from(rows, count)


@inlined
def _on_path(car: Record, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return how near points are to a car's path, from 2 on it to 0 far off, and at how many metres along it."""
    from_x, from_y, covered = car.x, car.y, 0.0
    least = metres = where(0, x, 1e9)
    for index in range(len(AHEAD)):
        step_x, step_y = car.path[index, 0] - from_x, car.path[index, 1] - from_y
        off_x, off_y = x - from_x, y - from_y
        share = clip((off_x * step_x + off_y * step_y) / max(step_x**2 + step_y**2, 1e-6), 0.0, 1.0)
        off_x, off_y = off_x - share * step_x, off_y - share * step_y
        square = off_x * off_x + off_y * off_y
        metres, least = where(square < least, covered + share * (AHEAD[index] - covered), metres), min(least, square)
        from_x, from_y, covered = car.path[index, 0], car.path[index, 1], AHEAD[index]
    return 2 / (1 + least * least / 36), metres


@inlined
def observe_road(
    maps: Maps, grid: Record, rules: Record, car: Record, table: np.ndarray, scratch: Scratch, rows: np.ndarray,
    ego: np.ndarray,
) -> None:  # fmt: skip
    """Fill `rows` with the nearest segments of the road. In the city, a lane's row has its distance to the goal.

    Edges have rows of their own, or the many lanes of a junction would crowd them out. In the city, the end of
    `ego` gets how near each corner of the car is to one of those edges.
    """
    box, filled, moved = box_of(car), 0, abs(car.speed) * rules.step_seconds + 0.5
    for number in range(2):
        layer = maps.markings if number else maps.edges
        wanted = len(rows) - rules.edge_rows if number else rules.edge_rows
        hidden = LANE if number and not rules.sees_lanes else -1
        guess = car.reaches[number] + moved
        count, car.reaches[number] = nearest_segments(layer, grid, box, hidden, wanted, ROAD_RANGE, guess, scratch)
        for start in range(0, count, LANES):
            segments = segments_at(scratch.found, start)
            x, y, _, along = nearest_point(box, segments)
            columns = (
                _position(box, x, y)
                + in_frame(box, segments.cos, segments.sin)
                + (along / LONGEST_SEGMENT, (segments.length - along) / LONGEST_SEGMENT)
            )
            if rules.city:
                store(rows, (filled + start) * rows.shape[1], (*columns, 0.0, 0.0, segments.type))
            else:
                store(rows, (filled + start) * rows.shape[1], (*columns, segments.type))
        if number and rules.city:
            _add_distances(car, table, scratch.found[NODE_ROW], rows[filled : filled + count])
        elif rules.city:
            _add_clearances(box, scratch.found, count, ego[CAR_FEATURES:])
        filled += count
    _clear_from(rows, filled)


@inlined
def _add_clearances(car: Record, edges: np.ndarray, count: int, row: np.ndarray) -> None:
    for index in range(len(CORNERS)):
        (out_x, out_y), least = corner(car, CORNERS[index][0], CORNERS[index][1]), ROAD_RANGE**2
        at = Segments(car.x + out_x, car.y + out_y, car.z, 0.0, 0.0, 0.0, 0.0, 0.0)
        for start in range(0, count, LANES):
            x, y, _, _ = nearest_point(at, segments_at(edges, start))
            least = min(least, smallest(where(lanes_before(start, count), x * x + y * y, least)))
        row[index] = 1 / (math.sqrt(least) + 0.4)


@inlined
def _add_distances(car: Record, table: np.ndarray, nodes: np.ndarray, rows: np.ndarray) -> None:
    """Give each lane's row the distance to the goal from its nearest point: whole, and less the car's own."""
    for index in range(len(rows)):
        row = rows[index]
        if row[-1] == LANE:
            from_middle = table[int(nodes[index])] * ROUTE_UNIT
            metres = min(from_middle + (row[6] - row[5]) * LONGEST_SEGMENT / 2, FARTHEST_LANE)
            row[7], row[8] = metres / FARTHEST_LANE, clip((metres - car.distance) / 25, -1.0, 2.0)


@inlined
def _clear_from(rows: np.ndarray, first: int) -> None:
    for start in range(first * rows.shape[1], rows.size, LANES):
        store(rows, start, (0.0,))


@inlined
def _position(car: Record, x: Floats, y: Floats) -> tuple[Floats, Floats, Floats]:
    """Return an offset in the car's frame, and its closeness. It shrinks with distance, so nearby centimetres show."""
    closeness = 4 / (math.sqrt(x * x + y * y) + 8)
    ahead, left = in_frame(car, x, y)
    return ahead * closeness, left * closeness, 8 * closeness - 2
