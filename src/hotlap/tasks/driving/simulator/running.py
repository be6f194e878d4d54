"""The compiled function that runs all worlds, which is the only way into the kernels from Python."""

import pickle
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from hotlap.tasks.driving.maps.network import Network
from hotlap.tasks.driving.simulator.chance import pick
from hotlap.tasks.driving.simulator.records import DRIVING, Observations, Outcomes, Scratch, kernel
from hotlap.tasks.driving.simulator.signals import shown_at
from hotlap.tasks.driving.simulator.spawning import plan_routes, start_world
from hotlap.tasks.driving.simulator.stepping import World, clear_outcomes, observe_world, step_world
from hotlap.tasks.driving.simulator.tables import Layer, Maps

# These are the tasks that `run_worlds` can be given. RESTORE follows a change of the state from outside, and SHOW
# fills `State.shown`.
STEP, START, RESTORE, SHOW = range(4)


class State(NamedTuple):
    """Each array but the first and the last is [worlds, ...]."""

    rules: np.ndarray
    worlds: np.ndarray
    bodies: np.ndarray
    tables: np.ndarray
    """The route tables, which follow from the rest."""
    actions: np.ndarray
    shown: np.ndarray
    """What each stop line shows in the first world, for drawing it."""


@kernel
def _run_share(
    task: int,
    thread: int,
    threads: int,
    maps: Maps,
    state: State,
    all_scratch: Scratch,
    obs: Observations,
    out: Outcomes,
) -> None:
    """Run one thread's share of the worlds. A world that is over starts again on a new map."""
    keys, starts, found, table, columns, queue = all_scratch
    scratch = Scratch(keys[thread], starts[thread], found[thread], table[thread], columns[thread], queue[thread])
    rules, (worlds, slots, _) = state.rules[0], state.actions.shape
    if task == SHOW:
        for line in range(
            maps.network.line_starts[state.worlds[0].map], maps.network.line_starts[state.worlds[0].map + 1]
        ):
            state.shown[line] = shown_at(rules, state.worlds[0], maps.network.lines[line])
        return
    for number in range(worlds * thread // threads, worlds * (thread + 1) // threads):
        world, bodies, tables = state.worlds[number], state.bodies[number], state.tables[number]
        own, starts_anew = World(world, bodies, tables, number * slots), task == START
        clear_outcomes(out, number * slots, (number + 1) * slots)
        if task == STEP and not step_world(maps, rules, own, state.actions[number], scratch, out):
            world.map, starts_anew = pick(world, len(maps.grids)), True
        if starts_anew:
            start_world(maps, rules, world, bodies, tables, scratch.queue)
        if task == RESTORE and rules.city:
            for slot in range(world.cars):
                if bodies[slot].status == DRIVING:
                    plan_routes(maps, rules, world, bodies[slot], tables[slot], scratch.queue, 0)
        observe_world(maps, rules, own, scratch, obs, out.valid)


def _compiled(sources: int) -> Any:
    """Return the function that runs all worlds in parallel. `sources` is a checksum of the simulator's files.

    Numba's cache watches only this file and the closure, so the checksum makes it watch the other files too.
    """

    # A parallel loop can't be given tuples that hold tuples, so the maps come field by field.
    @numba.njit(parallel=True)
    def run_worlds(
        task: int, threads: int, grids: np.ndarray, edges: Layer, markings: Layer, nodes: np.ndarray, node_layer: Layer,
        tracks: np.ndarray, frames: np.ndarray, network: Network, state: State, scratch: Scratch, obs: Observations,
        out: Outcomes,
    ) -> int:  # fmt: skip
        for thread in numba.prange(threads):
            maps = Maps(grids, edges, markings, nodes, node_layer, tracks, frames, network)
            _run_share(task, np.int64(thread), threads, maps, state, scratch, obs, out)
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


# Kernels also read constants of the maps and settings.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("*config.py"), *_PACKAGE.glob("*/*.py")])
run_worlds = _compiled(zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES)))
