"""Starting worlds and trips. `tables` is always a car's own pair of route tables, or those of a world's cars."""

import math

import numpy as np

from hotlap.tasks.driving.maps.packing import CELL, NODE_SPACING
from hotlap.tasks.driving.maps.roadmap import LOG_SECONDS
from hotlap.tasks.driving.simulator.chance import pick, uniform
from hotlap.tasks.driving.simulator.districts import is_clear, node_in_district, nodes_in_district
from hotlap.tasks.driving.simulator.dynamics import point
from hotlap.tasks.driving.simulator.geometry import in_frame, norm
from hotlap.tasks.driving.simulator.records import ABSENT, AHEAD, DRIVING, REPLAYED, Record, inlined, kernel
from hotlap.tasks.driving.simulator.routes import first_node, follow_route, match_node, plan
from hotlap.tasks.driving.simulator.searching import find_lane, touches_edge
from hotlap.tasks.driving.simulator.tables import Maps, Segments
from hotlap.tasks.driving.simulator.traffic import add_traffic

LENGTH, WIDTH = (3.8, 5.2), (1.7, 2.1)  # m
RUN_OFF = 6.0  # A goal has this many metres of lane beyond it, so that none lies against a dead end.
FIRST_TRIES, LATER_TRIES = 300, 3
START_BRAKING = 2.0  # A car starts no faster than it can stop from, at this many m/s², on the straight and free road.


@kernel
def start_world(
    maps: Maps, rules: Record, world: Record, bodies: np.ndarray, tables: np.ndarray, queue: np.ndarray
) -> None:
    """Empty a world, and place new cars on the map that `world.map` names.

    They start in a square district around a random point, which grows until it has enough lane for them all.
    """
    grid, cells = maps.grids[world.map], maps.node_layer.cells
    world.ticks = world.cars = world.scripted = 0
    world.seconds, world.signal_seed = 0.0, pick(world, 2**62) if rules.city else 0
    for body in bodies:
        body.status, body.acted = ABSENT, False
    if grid.tracks:
        _start_scene(maps, rules, world, bodies, tables, queue)
        return
    first, stop = cells[grid.first_cell], cells[grid.first_cell + grid.columns * grid.rows]
    if first == stop:
        return
    world.cars = rules.fewest_cars + pick(world, rules.most_cars - rules.fewest_cars + 1)
    centre, wanted = maps.nodes[first + pick(world, stop - first)], world.cars * rules.lane_per_car / NODE_SPACING
    world.x, world.y, world.reach = centre.x, centre.y, CELL
    while nodes_in_district(maps, world) < min(wanted, stop - first):
        world.reach *= 1.1
    slot = 0
    while slot < world.cars:
        if start_trip(maps, rules, world, bodies, bodies[slot], tables[slot], queue, True):
            slot += 1
        elif nodes_in_district(maps, world) == stop - first:  # The map is full.
            world.cars = slot
        else:
            world.reach *= 1.5
    if rules.city:
        add_traffic(maps, rules, world, bodies)


@kernel
def start_trip(
    maps: Maps, rules: Record, world: Record, bodies: np.ndarray, car: Record, tables: np.ndarray, queue: np.ndarray,
    is_first: bool,
) -> bool:  # fmt: skip
    """Put an absent car on a lane, clear of everything and with its goals. Return whether a place was found."""
    grid = maps.grids[world.map]
    for _ in range(FIRST_TRIES if is_first else LATER_TRIES):
        start = node_in_district(maps, world)
        node = maps.nodes[start]
        car.x, car.y, car.z = node.x, node.y, node.z
        car.length, car.width = uniform(world, LENGTH[0], LENGTH[1]), uniform(world, WIDTH[0], WIDTH[1])
        point(car, node.heading)
        if (rules.city and maps.network.waypoints[start].junction >= 0) or not is_clear(bodies, car):
            continue
        if not touches_edge(maps.edges, grid, car) and find_goals(maps.nodes, rules, world, car, start):
            car.speed = car.steering = car.along = car.across = 0.0
            car.line, car.yellow_seconds = -1, 0.0
            begin_trip(maps, rules, world, car, tables, queue)
            if rules.city:
                drawn = uniform(world, rules.start_speed[0], rules.start_speed[1])
                car.speed = min(drawn, math.sqrt(2 * START_BRAKING * _free_road(bodies, car)))
            car.vx, car.vy = car.speed * car.cos, car.speed * car.sin
            return True
    return False


@kernel
def begin_trip(maps: Maps, rules: Record, world: Record, car: Record, tables: np.ndarray, queue: np.ndarray) -> None:
    """Start the trip of a car that has its place and its goals, and draw its weights and traits."""
    car.status, car.steps, car.goals_passed = DRIVING, 0, 0
    car.collided = car.at_fault = car.offroad = car.ran_signal = car.arrived = car.passed = False
    car.charged_collision = car.charged_offroad = car.charged_signal = False
    car.metres = car.seconds_to_collision = car.collision_share = 0.0
    for index in range(len(car.signal_counts)):
        car.signal_counts[index] = 0
    for term in range(len(car.weights)):
        car.weights[term] = uniform(world, rules.weights[term, 0], rules.weights[term, 1])
    for trait in range(len(car.traits)):
        low, high = rules.traits[trait, 0], rules.traits[trait, 1]
        car.traits[trait] = uniform(world, low, high) if rules.city else low
    find_lane(maps.markings, maps.grids[world.map], car)
    car.distance = norm(car.goal_x - car.x, car.goal_y - car.y)
    if rules.city:
        plan_routes(maps, rules, world, car, tables, queue, 0)
        follow_route(maps, rules, world, car, tables)


@inlined
def plan_routes(
    maps: Maps, rules: Record, world: Record, car: Record, tables: np.ndarray, queue: np.ndarray, known: int
) -> None:
    """Fill a car's tables for its present goal and the next, apart from the first `known` of those two."""
    first = first_node(maps, maps.grids[world.map])
    for leg in range(car.goals_passed + known, car.goals_passed + 1 + min(car.later_goals, 1)):
        plan(maps.network, first, car.goal_nodes[leg], rules.farthest_goal, tables[leg % 2], queue)


@kernel
def find_goals(nodes: np.ndarray, rules: Record, world: Record, car: Record, start: int) -> bool:
    """Set a car's goals by following the lanes for random distances, with random turns. Return False at a dead end.

    A goal of a route lies on a node, and any other at exactly the distance that was drawn.
    """
    for leg in range(rules.goals):
        wanted, covered = uniform(world, rules.nearest_goal, rules.farthest_goal), 0.0
        node = nodes[start]
        for _ in range(int(20 * (wanted + RUN_OFF))):  # The walk is bounded, as a loop of tiny lanes leads nowhere.
            if not node.branches or covered >= wanted + RUN_OFF:
                break
            index = node.next[pick(world, node.branches)]
            after = nodes[index]
            step = norm(after.x - node.x, after.y - node.y)
            if covered < wanted <= covered + step:
                car.goal_nodes[leg], share = index, 1.0 if rules.city else (wanted - covered) / step
                if leg == 0:
                    car.goal_x, car.goal_y = node.x + share * (after.x - node.x), node.y + share * (after.y - node.y)
                    car.goal_z = after.z
            node, covered = after, covered + step
        if covered < wanted + RUN_OFF:
            return False
        start = car.goal_nodes[leg]
    car.later_goals = rules.goals - 1
    return True


@inlined
def _free_road(bodies: np.ndarray, car: Record) -> float:
    """Return the metres, less a car's length, to the next bend of a car's path, stop line or body near that path."""
    free = AHEAD[-1] if car.line < 0 else car.line_distance
    for index in range(len(AHEAD)):
        if abs(in_frame(car, car.path[index, 0] - car.x, car.path[index, 1] - car.y)[1]) > 0.25 * AHEAD[index]:
            free = min(free, AHEAD[index])
    for other in bodies:
        ahead, left = in_frame(car, other.x - car.x, other.y - car.y)
        if other.status != ABSENT and ahead > 0 and abs(left) < 2.5 + 0.25 * ahead:
            free = min(free, ahead - other.length / 2)
    return max(free - car.length, 0.0)


@inlined
def replay(maps: Maps, body: Record, seconds: float) -> None:
    """Move a body to where its log has it at `seconds`. After the log's end it stays only if it was standing."""
    track, number = maps.tracks[body.track], int(seconds / LOG_SECONDS + 0.5)
    frame = maps.frames[track.first_frame + min(number, track.frames - 1)]
    present = frame.valid and (number < track.frames or norm(frame.vx, frame.vy) < 0.5)
    if present:
        body.x, body.y, body.z, body.vx, body.vy = frame.x, frame.y, frame.z, frame.vx, frame.vy
        if frame.heading != body.heading:  # Most bodies of a scene are parked.
            point(body, frame.heading)
    body.status = REPLAYED if present else ABSENT


@inlined
def _start_scene(
    maps: Maps, rules: Record, world: Record, bodies: np.ndarray, tables: np.ndarray, queue: np.ndarray
) -> None:
    """Start a recorded scene. Vehicles with goals take the slots in a random order, and all else follows its log."""
    grid, scenery = maps.grids[world.map], len(bodies)
    for body in bodies:
        body.track = -1
    for track in range(grid.first_track, grid.first_track + grid.tracks):
        if maps.tracks[track].has_goal:
            other = bodies[pick(world, world.cars + 1)]
            bodies[world.cars].track, other.track = other.track, track
            world.cars += 1
        else:
            scenery -= 1
            bodies[scenery].track = track
    world.cars = min(world.cars, rules.most_cars)
    for slot, body in enumerate(bodies):
        if body.track >= 0:
            logged = maps.tracks[body.track]
            body.length, body.width = logged.length, logged.width
            body.indicator = 0.0
            point(body, 0.0)
            replay(maps, body, 0.0)
            if slot < world.cars:
                body.goal_x, body.goal_y, body.goal_z = logged.goal_x, logged.goal_y, logged.goal_z
                body.speed, body.later_goals, body.line = in_frame(body, body.vx, body.vy)[0], 0, -1
                body.steering = body.along = body.across = 0.0
                if rules.city:
                    body.goal_nodes[0] = _node_at_goal(maps, grid, body, tables[slot, 0])
                begin_trip(maps, rules, world, body, tables[slot], queue)


@inlined
def _node_at_goal(maps: Maps, grid: Record, car: Record, table: np.ndarray) -> int:
    """Return the node at a recorded goal that goes the way that the log ends in, or -1."""
    track, heading = maps.tracks[car.track], car.heading
    for frame in maps.frames[track.first_frame : track.first_frame + track.frames]:
        heading = frame.heading if frame.valid else heading
    place = Segments(car.goal_x, car.goal_y, car.goal_z, math.cos(heading), math.sin(heading), 0.0, 0.0, 0.0)
    return match_node(maps.node_layer, grid, place, table, math.inf)
