"""The district of a world, which is the square where its bodies start, and finding room in it."""

import numpy as np

from hotlap.tasks.driving.simulator.chance import pick
from hotlap.tasks.driving.simulator.geometry import boxes_overlap, in_frame, window
from hotlap.tasks.driving.simulator.records import ABSENT, Record, inlined, kernel
from hotlap.tasks.driving.simulator.tables import Maps

GAP = 1.0  # A new body keeps this many metres from any other.
# No body appears where another, with this braking in m/s² and this reaction in seconds, could not stop.
BRAKING, REACTION = 4.0, 0.6


@inlined
def nodes_in_district(maps: Maps, world: Record) -> int:
    grid, cells, count = maps.grids[world.map], maps.node_layer.cells, 0
    first, stop, width = window(grid, world.x, world.y, world.reach)
    for cell in range(first, stop, grid.columns):
        count += cells[cell + width] - cells[cell]
    return count


@inlined
def node_in_district(maps: Maps, world: Record) -> int:
    """Draw one of the district's nodes."""
    grid, cells, number = maps.grids[world.map], maps.node_layer.cells, pick(world, nodes_in_district(maps, world))
    cell, _, width = window(grid, world.x, world.y, world.reach)
    while cells[cell] + number >= cells[cell + width]:
        number -= cells[cell + width] - cells[cell]
        cell += grid.columns
    return cells[cell] + number


@kernel
def is_clear(bodies: np.ndarray, body: Record) -> bool:
    """Tell whether a new body keeps its distance from every other, including the distance that each needs to stop."""
    for other in bodies:
        if other.status != ABSENT:
            ahead = in_frame(other, body.x - other.x, body.y - other.y)[0] > 0
            stopping = abs(other.speed) * (REACTION + abs(other.speed) / (2 * BRAKING))
            if boxes_overlap(body, other, GAP + (stopping if ahead == (other.speed > 0) else 0.0)):
                return False
    return True
