"""The road users that a script moves. They have no slot, so they are in no batch and no metric."""

import math

import numpy as np

from hotlap.tasks.driving.maps.packing import LONGEST_SEGMENT
from hotlap.tasks.driving.simulator.chance import fixed_share, pick, uniform
from hotlap.tasks.driving.simulator.districts import is_clear, node_in_district
from hotlap.tasks.driving.simulator.dynamics import point
from hotlap.tasks.driving.simulator.geometry import (
    boxes_overlap,
    clip,
    in_frame,
    indicate,
    nearest_point,
    norm,
    on_level,
    window,
)
from hotlap.tasks.driving.simulator.records import (
    ABSENT,
    BLIND,
    BRAKING,
    CYCLIST,
    PARKED,
    PEDESTRIAN,
    SCRIPTED,
    Record,
    Scratch,
    inlined,
    kernel,
)
from hotlap.tasks.driving.simulator.searching import touches_edge
from hotlap.tasks.driving.simulator.signals import RED, SIGN, YELLOW, approach, gap_to, shown_at
from hotlap.tasks.driving.simulator.tables import Boxes, Maps, boxes_at, others_than, segment_at
from hotlap.tasks.driving.simulator.vectors import LANES

# For each kind, these are the ranges of its length and width in metres, and of its speed in m/s.
KINDS = np.array(
    [
        [(6.5, 8.5), (2.2, 2.5), (6.0, 9.0)],
        [(1.6, 1.9), (0.6, 0.8), (4.0, 6.5)],
        [(0.5, 0.8), (0.5, 0.8), (0.8, 2.0)],
        [(3.8, 5.2), (1.7, 2.1), (0.0, 0.0)],
        [(3.8, 5.2), (1.7, 2.1), (6.0, 11.0)],
        [(3.8, 5.2), (1.7, 2.1), (7.0, 12.0)],
    ]
)
LIFETIME, WAIT = (20.0, 60.0), (2.0, 8.0)  # These are the seconds that a body stays, and that a pedestrian waits.
STAYING, RUNNING, RUNNING_SPEED = 0.45, 0.25, 4.0  # These shares of pedestrians never cross, and run across.
KERB, KERB_REACH = 0.8, 6.0  # A pedestrian waits these metres off a road edge that is within these of a lane.
CYCLE_LANE = 0.7  # A cyclist keeps this many metres to the right of the lane's middle.
EASY_BRAKING, HARD_BRAKING, PULLING = 2.5, 6.0, 2.0  # m/s²
INDICATING = 5  # A driver indicates a turn that is this many nodes beyond the one that it steers at.
CORNER_SPEED = 4.0  # m/s
BRAKINGS_PER_SECOND, BRAKING_SECONDS = 0.1, 3.0
STANDING_GAP, SIDE_GAP = 2.0, 0.15  # These are the metres that a driver keeps to a body ahead, and beside.
FORESIGHT = 0.8  # A driver also keeps clear of where those ahead will be after this many seconds.


@kernel
def add_traffic(maps: Maps, rules: Record, world: Record, bodies: np.ndarray) -> None:
    """Give a new world its scripted bodies, after the cars' slots. Those that find no room try again at each step."""
    for kind in range(len(rules.traffic)):
        for _ in range(int(rules.traffic[kind] * world.cars + uniform(world, 0.0, 1.0))):
            bodies[rules.most_cars + world.scripted].kind = kind
            world.scripted += 1
    for _ in range(8):
        for body in bodies[rules.most_cars : rules.most_cars + world.scripted]:
            if body.status == ABSENT:
                _place(maps, rules, world, bodies, body)


@kernel
def steer_traffic(maps: Maps, rules: Record, world: Record, bodies: np.ndarray, scratch: Scratch, count: int) -> None:
    """Set the controls of each scripted body for the next step. The scratch table has all `count` bodies."""
    for own in range(count):
        body = bodies[scratch.slots[own]]
        if body.status != SCRIPTED or body.kind == PARKED:
            continue
        body.steps, body.pause = body.steps - 1, body.pause - rules.step_seconds
        if body.kind == PEDESTRIAN:
            wanted = _walk(maps, world, body, scratch.bodies, count, own)
        else:
            wanted = _drive(maps, rules, world, body, scratch.bodies, count, own)
        body.pedal = clip((wanted - body.speed) / max(rules.step_seconds, 0.3), -HARD_BRAKING, PULLING)
        body.pedal = -HARD_BRAKING if wanted == 0 and body.speed < 1 else body.pedal


@kernel
def renew_traffic(maps: Maps, rules: Record, world: Record, bodies: np.ndarray) -> None:
    """Remove the scripted bodies whose time is up, which also ends any deadlock, and place absent ones anew."""
    for body in bodies[rules.most_cars : rules.most_cars + world.scripted]:
        if body.status == ABSENT and body.kind != PARKED:
            _place(maps, rules, world, bodies, body)
        elif body.steps <= 0:
            body.status = ABSENT


@kernel
def _place(maps: Maps, rules: Record, world: Record, bodies: np.ndarray, body: Record) -> None:
    """Try one random place for an absent body."""
    ranges, network = KINDS[body.kind], maps.network
    body.length, body.width = uniform(world, ranges[0, 0], ranges[0, 1]), uniform(world, ranges[1, 0], ranges[1, 1])
    body.cruise, body.node = uniform(world, ranges[2, 0], ranges[2, 1]), node_in_district(maps, world)
    body.speed = body.vx = body.vy = body.pedal = body.wheel = body.pause = body.metres = body.indicator = 0.0
    body.steps, body.seed = int(uniform(world, LIFETIME[0], LIFETIME[1]) / rules.step_seconds), pick(world, 2**62)
    approach(body, -1)
    node = maps.nodes[body.node]
    body.x, body.y, body.z = node.x, node.y, node.z
    point(body, node.heading)
    found = network.waypoints[body.node].junction < 0
    if body.kind == PARKED:
        first, stop = network.parking_starts[world.map], network.parking_starts[world.map + 1]
        found = first < stop
        if found:
            place = network.parking[first + pick(world, stop - first)]
            body.x, body.y, body.z = place.x, place.y, place.z
            point(body, place.heading)
            found = max(abs(body.x - world.x), abs(body.y - world.y)) <= world.reach + 20
    elif body.kind == PEDESTRIAN:
        found, habit = found and _move_to_kerb(maps, world, body), uniform(world, 0.0, 1.0)
        body.cruise = 0.0 if habit < STAYING else RUNNING_SPEED if habit < STAYING + RUNNING else body.cruise
        body.pause = uniform(world, WAIT[0], WAIT[1])
    if found and is_clear(bodies, body):
        body.status = SCRIPTED


@inlined
def _move_to_kerb(maps: Maps, world: Record, body: Record) -> bool:
    """Move a body from its lane to just beyond the nearest road edge, facing the road. Return False if none is near."""
    grid, best, to_x, to_y = maps.grids[world.map], KERB_REACH, 0.0, 0.0
    first, stop, width = window(grid, body.x, body.y, KERB_REACH + LONGEST_SEGMENT / 2)
    for cell in range(first, stop, grid.columns):
        for index in range(maps.edges.cells[cell], maps.edges.cells[cell + width]):
            x, y, z, _ = nearest_point(body, segment_at(maps.edges.table, index))
            if 0.5 < norm(x, y) < best and on_level(body, body.z + z):
                best, to_x, to_y = norm(x, y), x, y
    body.x, body.y = body.x + to_x * (1 + KERB / best), body.y + to_y * (1 + KERB / best)
    point(body, math.atan2(-to_y, -to_x))
    return best < KERB_REACH and not touches_edge(maps.edges, grid, body)


@inlined
def _walk(maps: Maps, world: Record, body: Record, table: np.ndarray, count: int, own: int) -> float:
    """Return the speed that a pedestrian wants. It sets off when all who are coming could still stop."""
    if body.metres > 3 * KERB and touches_edge(maps.edges, maps.grids[world.map], body):
        body.steps = 0  # It has reached the other side.
    step = 0.6 + body.speed * 0.6
    x, y = body.x + step * body.cos, body.y + step * body.sin
    ahead, blocked = Boxes(x, y, body.z, body.cos, body.sin, body.length, body.width, 0.0, 0.0, 0.0), 0
    for start in range(0, count, LANES):
        others = boxes_at(table, start)
        blocking = boxes_overlap(ahead, others, 0.2)
        if body.metres < KERB / 2:
            speed = math.sqrt(others.vx * others.vx + others.vy * others.vy)
            along, across = in_frame(others, body.x - others.x, body.y - others.y)
            stopping = others.length / 2 + speed * (FORESIGHT + speed / 8)
            blocking |= (speed > 1) & (along > 0) & (along < stopping) & (abs(across) < 8) & on_level(body, others.z)
        blocked |= blocking & others_than(own, start)
    return 0.0 if blocked or body.pause > 0 else body.cruise


@inlined
def _drive(maps: Maps, rules: Record, world: Record, body: Record, table: np.ndarray, count: int, own: int) -> float:
    """Steer a vehicle at a node just ahead, by pure pursuit (Coulter, 1992), and return the speed that it wants."""
    nodes, aside = maps.nodes, CYCLE_LANE * (body.kind == CYCLIST)
    for _ in range(16):
        if norm(nodes[body.node].x - body.x, nodes[body.node].y - body.y) > body.length / 2 + 2 + body.speed / 4:
            break
        if body.line < 0:
            approach(body, maps.network.waypoints[body.node].line)
        body.z, body.node = nodes[body.node].z, _after(nodes, body, body.node)
    if not nodes[body.node].branches:
        body.steps = 0
    x, y = _beside(maps, body.node, aside)
    ahead, left = in_frame(body, x - body.x, y - body.y)
    body.wheel = clip(math.atan(2 * body.length * left / max(ahead * (ahead + body.length) + left**2, 0.1)), -1.0, 1.0)

    # It looks along its way, at points about 2 m apart, as far as it takes to stop.
    wanted, node, covered = body.cruise, body.node, norm(ahead, left) - body.length / 2
    if _is_blocked(
        body,
        (x + body.x + body.cos * body.length / 2) / 2,
        (y + body.y + body.sin * body.length / 2) / 2,
        table,
        count,
        own,
    ):
        wanted = 0.0
    for _ in range(32):
        if covered > STANDING_GAP + 4 + body.speed**2 / (2 * EASY_BRAKING):
            break
        if body.line < 0:
            approach(body, maps.network.waypoints[node].line)
        if math.cos(nodes[node].heading - body.heading) < 0.93:
            wanted = min(wanted, norm(CORNER_SPEED, _stoppable(covered)))
        if _is_blocked(body, x, y, table, count, own):
            wanted = min(wanted, _stoppable(covered - STANDING_GAP - 2))
            break
        node, last_x, last_y = _after(nodes, body, node), x, y
        x, y = _beside(maps, node, aside)
        covered += norm(x - last_x, y - last_y)
    node = body.node
    for _ in range(INDICATING):
        node = _after(nodes, body, node)
    indicate(body, nodes[node].x, nodes[node].y)
    if body.line >= 0:
        line = maps.network.lines[body.line]
        gap, shown = gap_to(line, body), shown_at(rules, world, line)
        can_stop = body.speed**2 < HARD_BRAKING * gap
        if gap <= 0:
            approach(body, -1)
        elif shown == RED or (shown == YELLOW and can_stop) or (shown == SIGN and not body.has_stopped):
            wanted = min(wanted, _stoppable(gap - 1.5 - 0.3 * body.speed))
    if body.kind == BRAKING and body.pause <= 0 and uniform(world, 0.0, 1.0) < BRAKINGS_PER_SECOND * rules.step_seconds:
        body.pause = BRAKING_SECONDS
    return 0.0 if body.pause > 0 else wanted


@inlined
def _after(nodes: np.ndarray, body: Record, node: int) -> int:
    """Return the next node of a body's way. Its turns follow from its seed, so it can look ahead along them."""
    here = nodes[node]
    return here.next[int(fixed_share(body.seed, node) * here.branches)] if here.branches else node


@inlined
def _beside(maps: Maps, node: int, right: float) -> tuple[float, float]:
    here = segment_at(maps.node_layer.table, node)
    return here.x + right * here.sin, here.y - right * here.cos


@inlined
def _stoppable(metres: float) -> float:
    """Return the speed from which easy braking stops within that distance."""
    return math.sqrt(2 * EASY_BRAKING * max(metres, 0.0))


@kernel
def _is_blocked(body: Record, x: float, y: float, table: np.ndarray, count: int, own: int) -> bool:
    """Tell whether a driver sees another body at that point of its way, now or in a moment."""
    margin, blocked = body.width / 2 + SIDE_GAP, 0
    for start in range(0, count, LANES):
        others = boxes_at(table, start)
        ahead = (in_frame(body, others.x - body.x, others.y - body.y)[0] > 0) & on_level(body, others.z)
        for seconds in (0.0, FORESIGHT):
            along, across = in_frame(others, x - others.x - seconds * others.vx, y - others.y - seconds * others.vy)
            inside = (abs(along) < others.length / 2 + margin) & (abs(across) < others.width / 2 + margin)
            blocked |= inside & ahead & others_than(own, start)
    return blocked != 0 and body.kind != BLIND
