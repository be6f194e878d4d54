"""One step of one world."""

import math
from typing import NamedTuple

import numpy as np

from hotlap.tasks.driving.maps.roadmap import LEVEL_GAP
from hotlap.tasks.driving.simulator import observing
from hotlap.tasks.driving.simulator.dynamics import FASTEST, move_car, move_classic
from hotlap.tasks.driving.simulator.geometry import clip, norm
from hotlap.tasks.driving.simulator.incidents import mark_collisions, time_to_collision
from hotlap.tasks.driving.simulator.records import (
    ABSENT,
    DRIVING,
    GOAL_RADIUS,
    GOAL_SPEED,
    IGNORE,
    LEAVING,
    METRICS,
    PARKED,
    REMOVE,
    SCRIPTED,
    WRECKED,
    Observations,
    Outcomes,
    Record,
    Scratch,
    inlined,
    kernel,
)
from hotlap.tasks.driving.simulator.rewards import GOAL, HARSH_JERK, charge_incidents, running_reward
from hotlap.tasks.driving.simulator.routes import follow_route
from hotlap.tasks.driving.simulator.searching import find_lane, touches_edge
from hotlap.tasks.driving.simulator.signals import RED_LIGHTS_RUN, STOP_SIGNS_RUN, check_line, gap_to
from hotlap.tasks.driving.simulator.spawning import begin_trip, find_goals, plan_routes, replay, start_trip
from hotlap.tasks.driving.simulator.tables import Maps, list_bodies
from hotlap.tasks.driving.simulator.traffic import renew_traffic, steer_traffic

WRONG_TURN = 25.0  # A step that lengthens a car's route loses at most this many metres of progress.


class World(NamedTuple):
    """All that belongs to one world."""

    state: Record
    bodies: np.ndarray
    """Its cars' slots come first. The others are scripted, or follow a log."""
    tables: np.ndarray
    """The route tables [slots, 2, nodes]."""
    first_row: int
    """Where its slots start among those of all worlds."""


@kernel
def step_world(maps: Maps, rules: Record, own: World, actions: np.ndarray, scratch: Scratch, out: Outcomes) -> bool:
    """Move everything for one step, write the outcomes, and start new trips. Return False if the world is over."""
    world, bodies = own.state, own.bodies
    refilling, active = world.ticks < rules.world_ticks and not maps.grids[world.map].tracks, False
    for car in bodies[: world.cars]:
        car.acted, car.jerks = car.status == DRIVING, 0.0
        active |= car.status == DRIVING
        car.steps += car.status == WRECKED
        if car.status == LEAVING or (car.status == WRECKED and car.steps > rules.wreck_steps):
            car.status = ABSENT
    if world.scripted:
        steer_traffic(maps, rules, world, bodies, scratch, list_bodies(bodies, scratch.bodies, scratch.slots))
    count = 0
    for tick in range(rules.ticks):
        _move(maps, rules, world, bodies, actions, scratch.slots, tick == 0)
        count = list_bodies(bodies, scratch.bodies, scratch.slots)
        mark_collisions(bodies, scratch, count)
        _judge(maps, rules, world, bodies)
    for slot in range(world.cars):
        car, row, tables = bodies[slot], own.first_row + slot, own.tables[slot]
        if car.acted:
            car.seconds_to_collision += time_to_collision(car, scratch.bodies, count)
            out.reward[row] = _settle(maps, rules, world, car, tables, scratch.queue)
            if car.status != DRIVING or car.arrived:
                _end_trip(car, out, row)
            if car.status == DRIVING and car.arrived:
                car.status = ABSENT
                if refilling and find_goals(maps.nodes, rules, world, car, car.goal_nodes[car.goals_passed - 1]):
                    begin_trip(maps, rules, world, car, tables, scratch.queue)
            elif car.status == WRECKED:
                car.speed = car.vx = car.vy = 0.0
                car.steps = 1
        elif refilling and car.status == ABSENT:
            start_trip(maps, rules, world, bodies, car, tables, scratch.queue, False)
    if world.scripted:
        renew_traffic(maps, rules, world, bodies)
    return active or (refilling and world.cars > 0)


@inlined
def _move(
    maps: Maps, rules: Record, world: Record, bodies: np.ndarray, actions: np.ndarray, statuses: np.ndarray,
    is_first: bool,
) -> None:  # fmt: skip
    """Move every body for one tick, and follow those that come to a stop line. `is_first` is true as a step begins."""
    world.ticks, world.seconds = world.ticks + 1, world.seconds + rules.tick
    lines, is_scene = maps.network.lines, maps.grids[world.map].tracks > 0
    for slot in range(len(bodies)):  # Without a branch, the bodies all come from memory at once.
        statuses[slot] = bodies[slot].status
    for slot in range(len(bodies)):
        body, status = bodies[slot], statuses[slot]
        if status == DRIVING or (status == SCRIPTED and body.kind != PARKED):
            watched = rules.city and body.line >= 0
            gap, along, across = gap_to(lines[body.line], body) if watched else 0.0, body.along, body.across
            if body.status == DRIVING:
                move_car(rules, body, actions[slot, 0], actions[slot, 1])
            else:
                move_classic(body, body.pedal, body.wheel, 0.0, FASTEST, rules.tick)
            if is_first:  # A classic car's accelerations jump as it acts, and those of the jerk model change evenly.
                harsh = HARSH_JERK * (rules.tick if rules.jerk else rules.step_seconds)
                body.jerks = (abs(body.along - along) > harsh) + (abs(body.across - across) > harsh)
            body.metres += abs(body.speed) * rules.tick
            if watched:
                check_line(lines, rules, world, body, gap)
        elif is_scene and slot >= world.cars and body.track >= 0:
            replay(maps, body, world.ticks * rules.tick)


@inlined
def _judge(maps: Maps, rules: Record, world: Record, bodies: np.ndarray) -> None:
    """Check the cars for incidents and goals after a tick."""
    for car in bodies[: world.cars]:
        if car.status != DRIVING:
            continue
        car.offroad = car.offroad or touches_edge(maps.edges, maps.grids[world.map], car)
        if _passed_goal(car, rules.tick) and (car.later_goals or abs(car.speed) <= car.traits[GOAL_SPEED]):
            car.passed, car.arrived = True, not car.later_goals
        if (car.collided or car.offroad or car.ran_signal) and rules.incidents != IGNORE:
            car.status = ABSENT if rules.incidents == REMOVE else WRECKED
        elif car.arrived and not rules.continues:
            car.status = ABSENT


@inlined
def _passed_goal(car: Record, dt: float) -> bool:
    """Tell whether the car was within its radius of its goal at any moment of the last tick."""
    x, y, radius = car.goal_x - car.x, car.goal_y - car.y, car.traits[GOAL_RADIUS]
    ago = clip(-(x * car.vx + y * car.vy) / max(car.vx**2 + car.vy**2, 1e-12), 0.0, dt)
    return (x + ago * car.vx) ** 2 + (y + ago * car.vy) ** 2 <= radius**2 and abs(car.goal_z - car.z) <= LEVEL_GAP


@inlined
def _settle(maps: Maps, rules: Record, world: Record, car: Record, tables: np.ndarray, queue: np.ndarray) -> float:
    """Return the reward of a car that acted. Turn it to its next goal, and end its trip if time is up."""
    find_lane(maps.markings, maps.grids[world.map], car)
    before, passed, driven = car.distance, car.passed, abs(car.speed) * rules.step_seconds
    car.goals_passed, car.passed, car.steps = car.goals_passed + passed, False, car.steps + 1
    if passed and car.later_goals:
        goal = maps.nodes[car.goal_nodes[car.goals_passed]]
        car.goal_x, car.goal_y, car.goal_z, car.later_goals = goal.x, goal.y, goal.z, car.later_goals - 1
        plan_routes(maps, rules, world, car, tables, queue, 1)
    if not rules.city:
        car.distance = norm(car.goal_x - car.x, car.goal_y - car.y)
        gained = before - car.distance
    else:
        if not car.arrived:
            follow_route(maps, rules, world, car, tables)
        # The distance jumps where a car is matched to another lane, which must not pay.
        gained = driven if passed else clip(before - car.distance, -WRONG_TURN, 1.5 * driven + 0.5)
    if car.status == DRIVING and car.steps >= rules.trip_steps and not car.arrived:
        car.status = LEAVING
    return running_reward(car, gained, rules.step_seconds) - charge_incidents(car) + car.weights[GOAL] * passed


@inlined
def _end_trip(car: Record, out: Outcomes, row: int) -> None:
    out.terminated[row], out.truncated[row] = car.status != LEAVING, car.status == LEAVING
    counts, metrics = car.signal_counts, out.metrics[row]
    goals = car.goals_passed + car.later_goals + (not car.arrived)
    metrics[0] = car.arrived and not (car.collided or car.offroad or car.ran_signal)
    metrics[1], metrics[2], metrics[3], metrics[4] = car.collided, car.offroad, car.arrived, car.goals_passed / goals
    metrics[5], metrics[6], metrics[7] = car.at_fault, car.seconds_to_collision / car.steps, car.metres / 1000
    metrics[8] = car.collision_share + car.offroad + counts[RED_LIGHTS_RUN] + counts[STOP_SIGNS_RUN]
    for index in range(len(counts)):
        metrics[len(METRICS) + index] = counts[index]


@inlined
def clear_outcomes(out: Outcomes, first: int, stop: int) -> None:
    for row in range(first, stop):
        out.reward[row], out.terminated[row], out.truncated[row], out.valid[row] = 0.0, False, False, False
        if not math.isnan(out.metrics[row, 0]):
            for index in range(out.metrics.shape[1]):
                out.metrics[row, index] = math.nan


@kernel
def observe_world(
    maps: Maps, rules: Record, own: World, scratch: Scratch, obs: Observations, valid: np.ndarray
) -> None:
    """Write the observations of a world's cars, and mark those that drive as valid."""
    world, count = own.state, list_bodies(own.bodies, scratch.bodies, scratch.slots)
    for column in range(count):
        slot = scratch.slots[column]
        car, row = own.bodies[slot], own.first_row + slot
        if car.status != DRIVING and car.status != LEAVING:
            continue
        valid[row], table = car.status == DRIVING, own.tables[slot, car.goals_passed % 2]
        observing.observe_ego(rules, car, obs.ego[row])
        observing.observe_partners(rules, car, scratch, count, column, obs.partners[row])
        observing.observe_road(maps, maps.grids[world.map], rules, car, table, scratch, obs.road[row], obs.ego[row])
        if rules.city:
            observing.observe_route(maps.nodes, car, obs.route[row])
            observing.observe_signal(maps.network.lines, rules, world, car, obs.signal[row])
            observing.observe_conditioning(car, obs.conditioning[row])
