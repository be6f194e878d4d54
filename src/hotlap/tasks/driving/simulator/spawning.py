"""Starting worlds and trips."""

import math

import numpy as np

from hotlap.tasks.driving.maps.packing import CELL, NODE_SPACING, PackedMaps
from hotlap.tasks.driving.maps.roadmap import LOG_SECONDS
from hotlap.tasks.driving.simulator.dynamics import point
from hotlap.tasks.driving.simulator.geometry import boxes_overlap, find_lane, in_frame, touches_edge, window
from hotlap.tasks.driving.simulator.records import ABSENT, DRIVING, REPLAYED, Record, kernel

LENGTH, WIDTH = (3.8, 5.2), (1.7, 2.1)  # m
GAP = 1.0  # A new car keeps this many metres from any other.
# No car appears where another, with this braking in m/s² and this reaction in seconds, could not stop.
BRAKING, REACTION = 4.0, 0.6
RUN_OFF = 6.0  # A goal has this many metres of lane beyond it, so that none lies against a dead end.
FIRST_TRIES, LATER_TRIES = 300, 3


@kernel
def uniform(world: Record, low: float, high: float) -> float:
    """Draw a number by SplitMix64 (Steele et al., 2014). Each world has its own stream, so threads change no result."""
    world.random += np.uint64(0x9E3779B97F4A7C15)
    bits = (world.random ^ (world.random >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return low + (high - low) * ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


@kernel
def pick(world: Record, count: int) -> int:
    """Draw a whole number from 0 to count - 1."""
    return min(int(uniform(world, 0.0, count)), count - 1)


@kernel
def start_world(maps: PackedMaps, rules: Record, world: Record, bodies: np.ndarray) -> None:
    """Empty a world, and place new cars on the map that `world.map` names.

    They start in a square district around a random point, which grows until it has enough lane for them all.
    """
    grid = maps.grids[world.map]
    world.ticks = world.cars = 0
    for body in bodies:
        body.status, body.acted = ABSENT, False
    if grid.tracks:
        _start_scene(maps, rules, world, bodies)
        return
    first, stop = maps.node_cells[grid.first_cell], maps.node_cells[grid.first_cell + grid.columns * grid.rows]
    if first == stop:
        return
    world.cars = rules.fewest_cars + pick(world, rules.most_cars - rules.fewest_cars + 1)
    centre, wanted = maps.nodes[first + pick(world, stop - first)], world.cars * rules.lane_per_car / NODE_SPACING
    world.x, world.y, world.reach = centre.x, centre.y, CELL
    while _nodes_in_district(maps, world) < min(wanted, stop - first):
        world.reach *= 1.1
    for slot in range(world.cars):
        while not start_trip(maps, rules, world, bodies, bodies[slot], FIRST_TRIES):
            if _nodes_in_district(maps, world) == stop - first:  # The map is full.
                world.cars = slot
                return
            world.reach *= 1.5


@kernel
def start_trip(maps: PackedMaps, rules: Record, world: Record, bodies: np.ndarray, car: Record, tries: int) -> bool:
    """Put an absent car on a lane, at rest and clear of everything, with a goal. Return whether a place was found."""
    grid = maps.grids[world.map]
    for _ in range(tries):
        start = _node_in_district(maps, world, pick(world, _nodes_in_district(maps, world)))
        node = maps.nodes[start]
        car.x, car.y, car.z = node.x, node.y, node.z
        car.length, car.width = uniform(world, LENGTH[0], LENGTH[1]), uniform(world, WIDTH[0], WIDTH[1])
        point(car, node.heading)
        if _is_clear(bodies, car) and not touches_edge(maps, grid, car) and _find_goal(maps, rules, world, car, start):
            car.speed = car.vx = car.vy = 0.0
            _begin(maps, rules, world, car)
            return True
    return False


@kernel
def replay(maps: PackedMaps, body: Record, seconds: float) -> None:
    """Move a body to where its log has it at `seconds`. After the log's end it stays only if it was standing."""
    track, number = maps.tracks[body.track], round(seconds / LOG_SECONDS)
    frame = maps.frames[track.first_frame + min(number, track.frames - 1)]
    body.x, body.y, body.z, body.vx, body.vy = frame.x, frame.y, frame.z, frame.vx, frame.vy
    point(body, frame.heading)
    present = frame.valid and (number < track.frames or math.hypot(frame.vx, frame.vy) < 0.5)
    body.status = REPLAYED if present else ABSENT


@kernel
def _start_scene(maps: PackedMaps, rules: Record, world: Record, bodies: np.ndarray) -> None:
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
            replay(maps, body, 0.0)
            if slot < world.cars:
                body.goal_x, body.goal_y, body.goal_z = logged.goal_x, logged.goal_y, logged.goal_z
                body.speed = in_frame(body, body.vx, body.vy)[0]
                _begin(maps, rules, world, body)


@kernel
def _begin(maps: PackedMaps, rules: Record, world: Record, car: Record) -> None:
    """Start the trip of a car that has its place and its goal, and draw its reward weights."""
    car.status, car.steps = DRIVING, 0
    car.collided = car.offroad = car.arrived = car.charged_collision = car.charged_offroad = False
    car.steering = car.along = car.across = 0.0
    car.distance = math.hypot(car.goal_x - car.x, car.goal_y - car.y)
    for term in range(len(car.weights)):
        car.weights[term] = uniform(world, rules.weights[term, 0], rules.weights[term, 1])
    find_lane(maps, maps.grids[world.map], car)


@kernel
def _nodes_in_district(maps: PackedMaps, world: Record) -> int:
    grid, count = maps.grids[world.map], 0
    first, stop, width = window(grid, world.x, world.y, world.reach)
    for cell in range(first, stop, grid.columns):
        count += maps.node_cells[cell + width] - maps.node_cells[cell]
    return count


@kernel
def _node_in_district(maps: PackedMaps, world: Record, number: int) -> int:
    grid = maps.grids[world.map]
    cell, _, width = window(grid, world.x, world.y, world.reach)
    while maps.node_cells[cell] + number >= maps.node_cells[cell + width]:
        number -= maps.node_cells[cell + width] - maps.node_cells[cell]
        cell += grid.columns
    return maps.node_cells[cell] + number


@kernel
def _is_clear(bodies: np.ndarray, car: Record) -> bool:
    """Tell whether a new car keeps its distance from every body, including the distance that each needs to stop."""
    for other in bodies:
        if other.status != ABSENT:
            ahead = in_frame(other, car.x - other.x, car.y - other.y)[0] > 0
            stopping = abs(other.speed) * (REACTION + abs(other.speed) / (2 * BRAKING))
            if boxes_overlap(car, other, GAP + (stopping if ahead == (other.speed > 0) else 0.0)):
                return False
    return True


@kernel
def _find_goal(maps: PackedMaps, rules: Record, world: Record, car: Record, start: int) -> bool:
    """Set a car's goal by following the lanes for a random distance, with random turns. Return False at a dead end."""
    wanted, covered = uniform(world, rules.nearest_goal, rules.farthest_goal), 0.0
    node = maps.nodes[start]
    for _ in range(int(20 * (wanted + RUN_OFF))):  # The walk is bounded, as a loop of tiny lanes leads nowhere.
        if not node.branches:
            break
        after = maps.nodes[node.next[pick(world, node.branches)]]
        step = math.hypot(after.x - node.x, after.y - node.y)
        if covered < wanted <= covered + step:
            share = (wanted - covered) / step
            car.goal_x, car.goal_y = node.x + share * (after.x - node.x), node.y + share * (after.y - node.y)
            car.goal_z = after.z
        node, covered = after, covered + step
        if covered >= wanted + RUN_OFF:
            return True
    return False
