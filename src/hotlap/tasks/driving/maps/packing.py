"""Packing all maps into a few flat arrays, with their parts sorted into the cells of a grid.

The grid is a spatial index. A row of neighbouring cells is one slice of an array, so looking around a car costs the
same on any size of map. Lengths are in metres.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from hotlap.errors import ConfigError
from hotlap.tasks.driving.config import ROAD_TYPES
from hotlap.tasks.driving.maps.roadmap import LOG_FIELDS, Pose, RoadMap, Signal, distances_along, points_at

CELL = 8.0  # m
LONGEST_SEGMENT = 12.0  # A segment is filed under its middle, so searches reach half of this further.
EDGE_TOLERANCE, MARKING_TOLERANCE = 0.1, 0.3  # Segments may stray this far from the line that they stand for.
NODE_SPACING = 2.0
JOIN_DISTANCE, JOIN_COSINE = 1.0, 0.7  # A lane leads to those that start where it ends, in its direction.
MAX_BRANCHES = 6
MAX_AREA = 4000e6  # This limits the m² of the rectangles around all maps together, as empty cells take memory too.

SEGMENT = np.dtype([(name, "f4") for name in ("x", "y", "z", "cos", "sin", "length", "slope", "type")])
NODE = np.dtype(
    [*((name, "f4") for name in ("x", "y", "z", "heading")), ("branches", "i4"), ("next", "i4", MAX_BRANCHES)]
)
FRAME = np.dtype([(name, "f4") for name in LOG_FIELDS])
TRACK = np.dtype(
    [(name, "f4") for name in ("length", "width", "goal_x", "goal_y", "goal_z")]
    + [(name, "i4") for name in ("has_goal", "first_frame", "frames")]
)
GRID = np.dtype([(name, "i8") for name in ("columns", "rows", "first_cell", "first_track", "tracks")])


class PackedMaps(NamedTuple):
    """Every map of a run, as arrays that Numba's kernels can read. Each map's grid starts at the origin.

    Cell c holds edges[edge_cells[c] : edge_cells[c + 1]], and likewise for markings and nodes.
    """

    grids: np.ndarray
    """One GRID for each map, which says where its cells and tracks are."""
    edges: np.ndarray
    """The SEGMENTs of the road edges."""
    edge_cells: np.ndarray
    markings: np.ndarray
    """The SEGMENTs of the lanes, and of the other road types that cars see."""
    marking_cells: np.ndarray
    nodes: np.ndarray
    """The NODEs, which are points along lanes where trips start and end."""
    node_cells: np.ndarray
    tracks: np.ndarray
    """A TRACK for each object of a recorded scene."""
    frames: np.ndarray
    """The FRAMEs of all tracks' logs, end to end."""


class MapNotes(NamedTuple):
    """What else is known of one packed map, in its own coordinates."""

    name: str
    junctions: np.ndarray
    """For each of its nodes, the number of the junction that it lies in, or -1."""
    signals: list[Signal]
    parking: list[Pose]


def pack_maps(
    roadmaps: Iterable[RoadMap], road_types: Sequence[str], routes: bool = False
) -> tuple[PackedMaps, list[MapNotes]]:
    """Return the packed maps. Lanes and edges are kept whatever `road_types` says, for the rules.

    Recorded scenes bring their own trips, so they get nodes only if cars follow `routes`.
    """
    marked = [kind for kind in ROAD_TYPES if kind == "lane" or (kind in road_types and kind != "road_edge")]
    tracks: list[tuple] = []
    notes, grids, frames = [], [], [np.zeros(0, FRAME)]
    # For edges, markings and nodes, this has each map's items and how many of them each cell holds.
    layers: list[list[tuple[np.ndarray, np.ndarray]]] = [[], [], []]
    cells = nodes_before = frames_before = 0
    for roadmap in roadmaps:
        points = np.concatenate([line for lines in roadmap.lines.values() for line in lines])
        origin = points.min(0)  # float32 would be too coarse for a national grid's coordinates.
        columns, rows = (np.ptp(points, axis=0)[:2] // CELL + 1).astype(int)
        if (cells + columns * rows) * CELL**2 > MAX_AREA:
            raise ConfigError(f"With {roadmap.name}, the maps cover more than the limit of {MAX_AREA / 1e6:,.0f} km².")
        lines = {kind: [line - origin for line in roadmap.lines.get(kind, [])] for kind in ROAD_TYPES}
        edges = _segments(lines, ["road_edge"], EDGE_TOLERANCE)
        markings = _segments(lines, marked, MARKING_TOLERANCE)
        nodes, lane_of = _nodes(lines["lane"] if routes or not roadmap.tracks else [], routes)
        junctions = np.array([roadmap.junctions.get(lane, -1) for lane in range(len(lines["lane"]))], np.int32)
        for layer, items in zip(layers, (edges, markings, nodes), strict=True):
            cell = _cells(items, columns, rows)
            order = np.argsort(cell, kind="stable")
            if items is nodes:
                nodes["next"], lane_of = np.argsort(order)[nodes["next"]] + nodes_before, lane_of[order]
            layer.append((items[order], np.bincount(cell, minlength=columns * rows).astype(np.int32)))
        signals = [each._replace(pose=_moved(each.pose, origin)) for each in roadmap.signals]
        notes.append(
            MapNotes(roadmap.name, junctions[lane_of], signals, [_moved(at, origin) for at in roadmap.parking])
        )
        grids.append((columns, rows, cells, len(tracks), len(roadmap.tracks)))
        cells, nodes_before = cells + columns * rows, nodes_before + len(nodes)
        for track in roadmap.tracks:
            goal = origin if track.goal is None else track.goal
            tracks.append(
                (track.length, track.width, *(goal - origin), bool(track.goal), frames_before, len(track.log))
            )
            frames.append((track.log - np.pad(origin, (0, len(LOG_FIELDS) - 3))).astype(np.float32).view(FRAME)[:, 0])
            frames_before += len(track.log)

    tables = []
    for layer in layers:
        parts, counts = zip(*layer, strict=True)
        tables += [np.concatenate(parts), np.concatenate([np.zeros(1, np.int32), *counts]).cumsum(dtype=np.int32)]
    return PackedMaps._make([np.array(grids, GRID), *tables, np.array(tracks, TRACK), np.concatenate(frames)]), notes


def _moved(pose: Pose, origin: np.ndarray) -> Pose:
    return Pose(pose.x - origin[0], pose.y - origin[1], pose.z - origin[2], pose.heading)


def _cells(items: np.ndarray, columns: int, rows: int) -> np.ndarray:
    """Return the number of the cell that each node, or each segment's middle, lies in."""
    x, y = items["x"], items["y"]
    if items.dtype == SEGMENT:
        x, y = x + items["cos"] * items["length"] / 2, y + items["sin"] * items["length"] / 2
    return (np.clip(y // CELL, 0, rows - 1) * columns + np.clip(x // CELL, 0, columns - 1)).astype(int)


def _segments(lines: dict[str, list[np.ndarray]], kinds: Sequence[str], tolerance: float) -> np.ndarray:
    """Approximate the lines of these road types by straight SEGMENTs, to within `tolerance`."""
    tables = [np.zeros((0, len(SEGMENT.names or ())))]
    for kind, line in [(each, own) for each in kinds for own in lines[each]]:
        if distances_along(line)[-1] < 0.01:  # A stop sign is one point.
            line = line[0] + [[0, 0, 0], [0.1, 0, 0]]
        whole = shapely.linestrings(line)
        corners = shapely.get_coordinates(shapely.segmentize(shapely.simplify(whole, tolerance), LONGEST_SEGMENT))
        z = line[0, 2] + np.zeros(len(corners))
        if np.ptp(line[:, 2]):  # Simplifying ignores height, and would flatten a straight bridge.
            z = points_at(line, shapely.line_locate_point(whole, shapely.points(corners)))[:, 2]
        step = np.diff(corners, axis=0)
        length = np.hypot(*step.T).clip(1e-9)
        columns = [corners[:-1], z[:-1], step / length[:, None], length, np.diff(z) / length]
        tables.append(np.column_stack([*columns, np.full(len(step), ROAD_TYPES.index(kind))])[length > 1e-3])
    return np.concatenate(tables).astype(np.float32).view(SEGMENT)[:, 0]


def _nodes(lanes: list[np.ndarray], routes: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return NODEs along the lanes, each linked to those that follow it, and the number of each one's lane.

    Lanes are joined by where they lie, as JSON maps have no links and those of OpenDRIVE files are often missing.
    """
    tables, ends = [np.zeros(0, NODE)], []
    lane_of: list[int] = []
    for number, lane in enumerate(lanes):
        if (length := distances_along(lane)[-1]) < 0.05:
            continue
        along = np.linspace(0, length, max(1, round(length / NODE_SPACING)), endpoint=False)
        ahead = points_at(lane, along + 0.1) - (points := points_at(lane, along))
        table = np.zeros(len(along), NODE)
        table["x"], table["y"], table["z"] = points.T
        table["heading"], table["branches"][:-1] = np.arctan2(ahead[:, 1], ahead[:, 0]), 1
        tables.append(table)
        lane_of += [number] * len(table)
        last = lane[-1] - points_at(lane, np.array([length - 0.1]))[0]
        ends.append((lane[-1], np.arctan2(last[1], last[0])))
    nodes, bounds = np.concatenate(tables), list(itertools.accumulate(map(len, tables)))
    nodes["next"][:-1, 0] = np.arange(1, len(nodes))
    firsts = np.array(bounds[:-1], int)
    starts = KDTree(np.column_stack([nodes[name][firsts] for name in "xyz"]))
    for (point, heading), stop in zip(ends, bounds[1:], strict=True):
        near = firsts[starts.query_ball_point(point, JOIN_DISTANCE, return_sorted=True)]
        onward = near[(np.cos(nodes["heading"][near] - heading) > JOIN_COSINE) & (near != stop - 1)]
        if routes:  # Lanes that are shorter than JOIN_DISTANCE would lead back to each other, and trap a driver.
            x, y = (nodes[axis][onward] - nodes[axis][stop - 1] for axis in "xy")
            ahead = x * np.cos(heading) + y * np.sin(heading)
            onward = onward[np.argsort(ahead, kind="stable")][np.sort(ahead) > 0.01]
        onward = onward[:MAX_BRANCHES]
        nodes["branches"][stop - 1], nodes["next"][stop - 1, : len(onward)] = len(onward), onward
    return nodes, np.array(lane_of, int)
