"""One step of every world."""

import math
import pickle
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np

from hotlap.tasks.driving.maps.packing import PackedMaps
from hotlap.tasks.driving.maps.roadmap import LEVEL_GAP
from hotlap.tasks.driving.simulator.dynamics import move_classic, move_jerk
from hotlap.tasks.driving.simulator.geometry import clip, find_lane, mark_collisions, touches_edge
from hotlap.tasks.driving.simulator.observing import observe_ego, observe_partners, observe_road
from hotlap.tasks.driving.simulator.records import (
    ABSENT,
    DRIVING,
    IGNORE,
    LEAVING,
    REMOVE,
    TERMS,
    WRECKED,
    Outputs,
    Record,
    Scratch,
    kernel,
)
from hotlap.tasks.driving.simulator.spawning import LATER_TRIES, pick, replay, start_trip, start_world

GOAL, PROGRESS, COLLISION, OFFROAD, COMFORT, WRONG_WAY, CENTRING, REVERSING = range(len(TERMS))
PROGRESS_UNIT = 50.0  # m
IMPACT_COST = 0.05  # per m/s
HARSH = 3.0  # m/s²

STEP, START, OBSERVE = range(3)  # These are the tasks that `run_worlds` can be given.


@kernel
def running_reward(car: Record, gained: float, seconds: float) -> float:
    """Return the reward for progress, less the costs per second, of a step that `gained` metres on the goal."""
    weights = car.weights
    cost = weights[COMFORT] * ((abs(car.along) > HARSH) + (abs(car.across) > HARSH))
    cost += weights[WRONG_WAY] * max(-car.lane_cos, 0.0) + weights[CENTRING] * abs(car.lane_offset)
    cost += weights[REVERSING] * (car.speed < 0)
    return weights[PROGRESS] * gained / PROGRESS_UNIT - cost * seconds


@kernel
def _passed_goal(car: Record, radius: float, dt: float) -> bool:
    """Tell whether the car was within `radius` of its goal at any moment of the last tick."""
    x, y = car.goal_x - car.x, car.goal_y - car.y
    ago = clip(-(x * car.vx + y * car.vy) / max(car.vx**2 + car.vy**2, 1e-12), 0.0, dt)
    return (x + ago * car.vx) ** 2 + (y + ago * car.vy) ** 2 <= radius**2 and abs(car.goal_z - car.z) <= LEVEL_GAP


@kernel
def _tick(
    maps: PackedMaps, rules: Record, world: Record, bodies: np.ndarray, actions: np.ndarray, cells: np.ndarray
) -> None:
    """Move every body for one tick, and then check the cars for incidents and arrivals."""
    grid = maps.grids[world.map]
    world.ticks += 1
    for slot, body in enumerate(bodies):
        if body.status == DRIVING and rules.jerk:
            move_jerk(body, actions[slot, 0], actions[slot, 1], rules.tick)
        elif body.status == DRIVING:
            move_classic(body, actions[slot, 0], actions[slot, 1], rules.tick)
        elif grid.tracks and slot >= world.cars and body.track >= 0:
            replay(maps, body, world.ticks * rules.tick)
    mark_collisions(bodies, cells)
    for car in bodies[: world.cars]:
        if car.status != DRIVING:
            continue
        car.offroad |= touches_edge(maps, grid, car)
        car.arrived = _passed_goal(car, rules.goal_radius, rules.tick)
        if (car.collided or car.offroad) and rules.incidents != IGNORE:
            car.status, car.steps = ABSENT if rules.incidents == REMOVE else WRECKED, 0
        elif car.arrived:
            car.status = ABSENT


@kernel
def _settle(maps: PackedMaps, rules: Record, world: Record, car: Record) -> float:
    """Return the reward of a car that acted, and end its trip if time is up. Each kind of incident costs once."""
    find_lane(maps, maps.grids[world.map], car)
    before, car.distance = car.distance, math.hypot(car.goal_x - car.x, car.goal_y - car.y)
    reward = running_reward(car, before - car.distance, rules.step_seconds)
    if car.collided and not car.charged_collision:
        reward -= car.weights[COLLISION] + IMPACT_COST * abs(car.speed)
    if car.offroad and not car.charged_offroad:
        reward -= car.weights[OFFROAD]
    car.charged_collision, car.charged_offroad = car.collided, car.offroad
    car.steps += 1
    if car.status == WRECKED:
        car.speed = car.vx = car.vy = 0.0
    elif car.status == DRIVING and car.steps >= rules.trip_steps:
        car.status = LEAVING
    return reward + car.weights[GOAL] * car.arrived


@kernel
def _step(
    maps: PackedMaps, rules: Record, world: Record, bodies: np.ndarray, actions: np.ndarray, cells: np.ndarray
) -> bool:
    """Move everything for one step, and start new trips. Return False if the world is over."""
    refilling, active = world.ticks < rules.world_ticks and not maps.grids[world.map].tracks, False
    for car in bodies[: world.cars]:
        car.acted = car.status == DRIVING
        active |= car.status == DRIVING
        car.steps += car.status == WRECKED
        if car.status == LEAVING or (car.status == WRECKED and car.steps > rules.wreck_steps):
            car.status = ABSENT
    for _ in range(rules.ticks):
        _tick(maps, rules, world, bodies, actions, cells)
    for car in bodies[: world.cars]:
        if refilling and car.status == ABSENT and not car.acted:
            start_trip(maps, rules, world, bodies, car, LATER_TRIES)
    return active or (refilling and world.cars > 0)


@kernel
def _run_world(
    task: int, maps: PackedMaps, rules: Record, world: Record, bodies: np.ndarray, actions: np.ndarray,
    scratch: Scratch, out: Outputs, number: int,
) -> None:  # fmt: skip
    """Do the task for world `number`, and write its rows of `out`. A world that is over starts again on a new map."""
    if task == STEP and not _step(maps, rules, world, bodies, actions, scratch.cells):
        world.map, task = pick(world, len(maps.grids)), START
    if task == START:
        start_world(maps, rules, world, bodies)
    for slot in range(len(actions)):
        car, at = bodies[slot], (number, slot)
        acted = task == STEP and slot < world.cars and car.acted
        out.reward[at] = _settle(maps, rules, world, car) if acted else 0.0
        ended = acted and car.status != DRIVING
        out.terminated[at], out.truncated[at] = ended and car.status != LEAVING, ended and car.status == LEAVING
        out.valid[at] = car.status == DRIVING
        out.score[at] = (car.arrived and not (car.collided or car.offroad)) if ended else math.nan
        out.collision_rate[at] = car.collided if ended else math.nan
        out.offroad_rate[at] = car.offroad if ended else math.nan
        out.completion_rate[at] = car.arrived if ended else math.nan
    for slot in range(world.cars):
        if bodies[slot].status in (DRIVING, LEAVING):
            observe_ego(bodies[slot], out.ego[number, slot])
            observe_partners(bodies, slot, scratch, out.partners[number, slot])
            observe_road(maps, maps.grids[world.map], rules, bodies[slot], scratch, out.road[number, slot])


def _compiled(sources: int) -> Any:
    """Return the function that runs all worlds in parallel. `sources` is a checksum of the simulator's files.

    Numba's cache watches only this file and the closure, so the checksum makes it watch the other files too.
    """

    @numba.njit(parallel=True)
    def run_worlds(
        task: int, threads: int, maps: PackedMaps, rules: np.ndarray, worlds: np.ndarray, bodies: np.ndarray,
        actions: np.ndarray, scratch: Scratch, out: Outputs,
    ) -> int:  # fmt: skip
        for thread in numba.prange(threads):
            _run_share(task, thread, threads, maps, rules, worlds, bodies, actions, scratch, out)
        return sources

    with suppress(RuntimeError):  # If Numba finds no folder that it can write to, each process compiles for itself.
        run_worlds.enable_caching()
    return run_worlds


def prepare_worlds(*arguments: Any) -> None:
    """Compile `run_worlds` for these arguments, whatever state its cache is in."""
    signature = tuple(map(numba.typeof, arguments))
    with suppress(OSError):  # The disk may be too full for the cache, which is written only once the code is ready.
        try:
            run_worlds.compile(signature)
        except (pickle.UnpicklingError, EOFError):
            run_worlds.recompile()  # This empties the damaged cache.
            run_worlds.compile(signature)


@kernel
def _run_share(
    task: int, thread: int, threads: int, maps: PackedMaps, rules: np.ndarray, worlds: np.ndarray, bodies: np.ndarray,
    actions: np.ndarray, scratch: Scratch, out: Outputs,
) -> None:  # fmt: skip
    """Run one thread's share of the worlds."""
    own = Scratch(scratch.squares[thread], scratch.found[thread], scratch.cells[thread])
    for number in range(len(worlds) * int(thread) // threads, len(worlds) * (int(thread) + 1) // threads):
        _run_world(task, maps, rules[0], worlds[number], bodies[number], actions[number], own, out, number)


_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))  # Kernels also read constants of the maps and settings.
run_worlds = _compiled(zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES)))
