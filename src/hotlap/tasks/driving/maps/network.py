"""The lane graph of all maps, as routes need it: with changes of lane, its links reversed, and stop lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from hotlap.tasks.driving.maps.packing import MAX_BRANCHES, MapNotes, PackedMaps
from hotlap.tasks.driving.maps.stop_lines import STOP_LINE, place_keys, stop_lines

ROUTE_UNIT = 0.05  # Distances along routes are whole numbers of this many metres, so that they fit in 16 bits.
SHORTEST_LINK = 10  # No link counts as fewer of those units.
CHANGE_NODES = 6  # A change of lane ends this many nodes further on.
CHANGE_COST = 3.0  # It counts as this many metres more than it is, so that routes change no lane needlessly.
BESIDE = (2.4, 5.2)  # The middles of neighbouring lanes are this many metres apart.

# `line` is the stop line at a node, and `sides` are the nodes that a change of lane from it leads to. -1 is none.
WAYPOINT = np.dtype([("line", "i4"), ("junction", "i4"), ("sides", "i4", 2)])
LINK = np.dtype([("source", "i4"), ("cost", "i4")])
PARKING = np.dtype([(name, "f8") for name in ("x", "y", "z", "heading")])


class Network(NamedTuple):
    """Nodes and stop lines are numbered over all maps, as in `PackedMaps`."""

    waypoints: np.ndarray
    """A WAYPOINT for each node."""
    links: np.ndarray
    """The LINKs that lead to node n are links[link_starts[n] : link_starts[n + 1]]."""
    link_starts: np.ndarray
    marking_nodes: np.ndarray
    """For each marking, the number within its map of the node that is nearest to its middle and goes its way."""
    lines: np.ndarray
    """The STOP_LINEs. Those of map m are lines[line_starts[m] : line_starts[m + 1]], and likewise for `parking`."""
    line_starts: np.ndarray
    parking: np.ndarray
    parking_starts: np.ndarray


def build_network(maps: PackedMaps, notes: Sequence[MapNotes]) -> Network:
    """Return the network of the maps that `notes` describes. With no notes, it is empty."""
    waypoints, marking_nodes = [np.zeros(0, WAYPOINT)], [np.zeros(0, np.int32)]
    lines, parking, links = [np.zeros(0, STOP_LINE)], [np.zeros(0, PARKING)], [np.zeros((3, 0), int)]
    lines_before = 0
    for grid, own in zip(maps.grids, notes, strict=False):
        cells = grid["first_cell"] + np.array([0, grid["columns"] * grid["rows"]])
        first, stop = maps.node_cells[cells]
        nodes = maps.nodes[first:stop].copy()
        nodes["next"] -= first
        sources, branches = np.nonzero(np.arange(MAX_BRANCHES) < nodes["branches"][:, None])
        onward = np.stack([sources, nodes["next"][sources, branches]])

        lines.append(stop_lines(nodes, onward, own))
        waypoints.append(table := np.zeros(len(nodes), WAYPOINT))
        table["line"], table["junction"] = -1, own.junctions
        table["line"][lines[-1]["node"]] = lines_before + np.arange(len(lines[-1]))
        lines_before += len(lines[-1])
        sides = _lane_changes(nodes, table, maps.edges[slice(*maps.edge_cells[cells])])
        table["sides"] = np.where(sides < 0, -1, sides + first)
        changes = np.stack([np.nonzero(sides >= 0)[0], sides[sides >= 0]])
        for pairs, extra in ((onward, 0.0), (changes, CHANGE_COST)):
            metres = np.hypot(*(np.diff(nodes[axis][pairs], axis=0)[0] for axis in "xy")) + extra
            links.append(np.vstack([pairs + first, np.rint(metres / ROUTE_UNIT).clip(SHORTEST_LINK).astype(int)]))
        marking_nodes.append(_nearest_nodes(nodes, maps.markings[slice(*maps.marking_cells[cells])]))
        parking.append(np.array(own.parking, PARKING))

    sources, targets, costs = np.concatenate(links, axis=1)
    reversed_links, order = np.zeros(len(sources), LINK), np.argsort(targets, kind="stable")
    reversed_links["source"], reversed_links["cost"] = sources[order], costs[order]
    return Network(
        waypoints=np.concatenate(waypoints),
        links=reversed_links,
        link_starts=np.searchsorted(targets[order], np.arange(sum(map(len, waypoints)) + 1)).astype(np.int32),
        marking_nodes=np.concatenate(marking_nodes).astype(np.int32),
        lines=np.concatenate(lines),
        line_starts=np.cumsum([len(each) for each in lines]),
        parking=np.concatenate(parking),
        parking_starts=np.cumsum([len(each) for each in parking]),
    )


def _nearest_nodes(nodes: np.ndarray, segments: np.ndarray) -> np.ndarray:
    if not len(nodes):
        return np.zeros(len(segments), int)
    half = segments["length"] / 2
    x, y = segments["x"] + half * segments["cos"], segments["y"] + half * segments["sin"]
    middles = place_keys(x, y, segments["z"], np.arctan2(segments["sin"], segments["cos"]))
    return KDTree(place_keys(nodes["x"], nodes["y"], nodes["z"], nodes["heading"])).query(middles)[1]


def _lane_changes(nodes: np.ndarray, waypoints: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return for each node those [nodes, 2] that a change to the left and to the right leads to, or -1.

    No change crosses a road edge, or passes a junction, a fork or a stop line.
    """
    sides = np.full((len(nodes), 2), -1)
    if not len(nodes):
        return sides
    later, free = np.arange(len(nodes)), np.ones(len(nodes), bool)
    for _ in range(CHANGE_NODES):
        free &= (nodes["branches"][later] == 1) & (waypoints["line"][later] < 0) & (waypoints["junction"][later] < 0)
        later = np.where(free, nodes["next"][later, 0], later)
    place, way = nodes["x"] + 1j * nodes["y"], np.exp(1j * nodes["heading"])
    tree = KDTree(place_keys(nodes["x"], nodes["y"], nodes["z"], nodes["heading"]))
    starts = edges["x"] + 1j * edges["y"]
    kerbs = shapely.STRtree(_lines(starts, starts + edges["length"] * (edges["cos"] + 1j * edges["sin"])))
    for column, sign in enumerate((1, -1)):
        guess = place + sign * 1j * way * np.mean(BESIDE)
        other = tree.query(place_keys(guess.real, guess.imag, nodes["z"], nodes["heading"]))[1]
        offset = (place[other] - place) / way
        found = free & free[other] & ((way[other] / way).real > 0.97) & (abs(nodes["z"][other] - nodes["z"]) < 1)
        found &= (abs(offset.real) < 1.5) & (sign * offset.imag > BESIDE[0]) & (sign * offset.imag < BESIDE[1])
        chosen = np.flatnonzero(found)
        change, edge = kerbs.query(_lines(place[chosen], place[later[other[chosen]]]), "intersects")
        found[chosen[change[abs(edges["z"][edge] - nodes["z"][chosen[change]]) < 2]]] = False
        sides[found, column] = later[other[found]]
    return sides


def _lines(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    points = np.stack([starts, ends], 1)
    return shapely.linestrings(np.stack([points.real, points.imag], -1))
