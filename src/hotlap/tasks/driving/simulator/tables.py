"""Maps and bodies as the searches read them: a row of floats for each field, so that a vector holds many things."""

from typing import NamedTuple

import numpy as np

from hotlap.tasks.driving.maps.network import Network
from hotlap.tasks.driving.maps.packing import SEGMENT, PackedMaps
from hotlap.tasks.driving.simulator.records import ABSENT, Record, Scratch, inlined, kernel
from hotlap.tasks.driving.simulator.vectors import LANES, Floats, load

NODE_ROW = 8  # For a lane, this row of its table has the number, within its map, of the node at its middle.
BOX_ROWS, SEEN_ROWS = (0, 1, 3, 4, 5, 6, 7, 8, 9), (0, 1, 3, 4, 5, 7, NODE_ROW)  # Observations show no height.
FAR = 1e9  # The spare columns of the table of bodies lie this many metres above all others.


class Layer(NamedTuple):
    """One kind of segment. Those of cell c are the columns from cells[c] up to cells[c + 1]."""

    table: np.ndarray
    """A row for each field of `Segments`, and then the row NODE_ROW."""
    cells: np.ndarray


class Maps(NamedTuple):
    """All that kernels know of the maps. `PackedMaps` explains the fields that it has too."""

    grids: np.ndarray
    edges: Layer
    markings: Layer
    nodes: np.ndarray
    node_layer: Layer
    """The nodes, as segments of no length."""
    tracks: np.ndarray
    frames: np.ndarray
    network: Network


class Segments(NamedTuple):
    x: Floats
    y: Floats
    z: Floats
    cos: Floats
    sin: Floats
    length: Floats
    slope: Floats
    type: Floats


class Boxes(NamedTuple):
    x: Floats
    y: Floats
    z: Floats
    cos: Floats
    sin: Floats
    length: Floats
    width: Floats
    vx: Floats
    vy: Floats
    indicator: Floats


def maps_of(packed: PackedMaps, network: Network) -> Maps:
    nodes = np.zeros(len(network.waypoints), SEGMENT)  # Only routes search among the nodes.
    if len(nodes):
        nodes["x"], nodes["y"], nodes["z"] = (packed.nodes[axis] for axis in "xyz")
        nodes["cos"], nodes["sin"] = np.cos(packed.nodes["heading"]), np.sin(packed.nodes["heading"])
    edges, markings = _layer(packed.edges, packed.edge_cells), _layer(packed.markings, packed.marking_cells)
    markings.table[NODE_ROW, : len(network.marking_nodes)] = network.marking_nodes
    node_layer = _layer(nodes, packed.node_cells)
    return Maps(packed.grids, edges, markings, packed.nodes, node_layer, packed.tracks, packed.frames, network)


def _layer(segments: np.ndarray, cells: np.ndarray) -> Layer:
    table = np.zeros((NODE_ROW + 1, len(segments) + LANES), np.float32)
    for row, name in zip(table, Segments._fields, strict=False):
        row[: len(segments)] = segments[name]
    return Layer(table, cells)


def scratch_for(maps: PackedMaps, network: Network, threads: int, bodies: int, rows: int, buckets: int) -> Scratch:
    """Return memory that is enough for any search in the largest map.

    A search keeps at most `rows` things, and that for a route needs `buckets`.
    """
    bounds = np.append(maps.grids["first_cell"], len(maps.edge_cells) - 1)
    items = max(bodies, *(np.diff(cells[bounds]).max() for cells in (maps.edge_cells, maps.marking_cells)))
    vectors = items // LANES + maps.grids["rows"].max() + 2  # Each row of cells may end with a part of a vector.
    links = np.diff(network.link_starts[maps.node_cells[bounds]]).max() if len(network.waypoints) else 0
    return Scratch(
        keys=np.zeros((threads, vectors * LANES), np.float32),
        starts=np.zeros((threads, vectors), np.int32),
        found=np.zeros((threads, len(Boxes._fields), rows + 2 * LANES), np.float32),
        bodies=np.zeros((threads, len(Boxes._fields), bodies + LANES), np.float32),
        slots=np.zeros((threads, bodies + LANES), np.int32),
        queue=np.zeros((threads, buckets + 2 * links + 4), np.int32),
    )


@inlined
def lanes_before(start: int, stop: int) -> int:
    """Return the bits of those lanes of the vector at `start` that lie before `stop`."""
    return (1 << min(stop - start, LANES)) - 1


@inlined
def segments_at(t: np.ndarray, start: int) -> Segments:
    """Read LANES segments from the table `t`. The compiler drops the reads whose result is not used."""
    return Segments(
        load(t[0], start), load(t[1], start), load(t[2], start), load(t[3], start),
        load(t[4], start), load(t[5], start), load(t[6], start), load(t[7], start),
    )  # fmt: skip


@inlined
def segment_at(t: np.ndarray, i: int) -> Segments:
    return Segments(t[0, i], t[1, i], t[2, i], t[3, i], t[4, i], t[5, i], t[6, i], t[7, i])


@inlined
def boxes_at(t: np.ndarray, start: int) -> Boxes:
    return Boxes(
        load(t[0], start), load(t[1], start), load(t[2], start), load(t[3], start), load(t[4], start),
        load(t[5], start), load(t[6], start), load(t[7], start), load(t[8], start), load(t[9], start),
    )  # fmt: skip


@inlined
def box_of(body: Record) -> Boxes:
    """Copy a body's box. It can stay in registers, where a record is read again after every write to any array."""
    return Boxes(body.x, body.y, body.z, body.cos, body.sin, body.length, body.width, body.vx, body.vy, body.indicator)


@kernel
def list_bodies(bodies: np.ndarray, table: np.ndarray, slots: np.ndarray) -> int:
    """Write the bodies that are present into a table of `Boxes`, and their slots into `slots`. Return their number."""
    count = 0
    for slot in range(len(bodies)):
        body = bodies[slot]
        if body.status != ABSENT:
            column = table[:, np.uint64(count)]
            column[0], column[1], column[2], column[3], column[4] = body.x, body.y, body.z, body.cos, body.sin
            column[5], column[6], column[7], column[8] = body.length, body.width, body.vx, body.vy
            column[9] = body.indicator
            slots[count] = slot
            count += 1
    for spare in range(count, count + LANES):
        table[2, spare] = FAR
    return count


@inlined
def others_than(own: int, start: int) -> int:
    """Return the bits of the lanes of the vector at `start`, without that of column `own`."""
    return (1 << LANES) - 1 - (1 << (own - start) if 0 <= own - start < LANES else 0)
