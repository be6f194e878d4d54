"""Generated towns: a bent grid of roads, joined by junctions, bends and roundabouts.

Points in the plane are complex numbers here, so that multiplying by 1j turns left.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hotlap.tasks.driving.maps.edges import road_edges
from hotlap.tasks.driving.maps.roadmap import RoadMap

BLOCK = (60.0, 110.0)  # Crossings are this many metres apart.
JITTER = 9.0
MISSING_ROADS = 0.2
TWO_LANE_ROADS = 0.3
DIVIDED_ROADS = 0.25
CURVED_ROADS = 0.5
ROUNDABOUTS = 0.1
CORNER = (3.0, 9.0)  # A junction begins this many metres from the side of the crossing road.
RING = (11.0, 17.0)

Node = tuple[int, int]


class Road(NamedTuple):
    ends: tuple[Node, Node]
    offsets: np.ndarray  # These are the distances of one direction's lanes from the middle, innermost first.


class Arm(NamedTuple):
    """The end of a road, where it meets a junction."""

    point: complex
    outward: complex
    offsets: np.ndarray

    def entry(self, lane: int) -> tuple[complex, complex]:
        """Return the point and the direction at which a lane enters the junction."""
        return self.point + 1j * self.outward * self.offsets[lane], -self.outward

    def exit(self, lane: int) -> tuple[complex, complex]:
        """Return the point and the direction at which a lane leaves the junction."""
        return self.point - 1j * self.outward * self.offsets[lane], self.outward


def generate_town(random: np.random.Generator, blocks: int, lane_width: float) -> RoadMap:
    """Return a random town of `blocks` by `blocks` blocks."""
    xs, ys = random.uniform(*BLOCK, (2, blocks + 1)).cumsum(1)
    nodes = itertools.product(range(blocks + 1), repeat=2)
    place = {(i, j): complex(xs[i], ys[j]) + complex(*random.uniform(-JITTER, JITTER, 2)) for i, j in nodes}
    roads = [Road(ends, _lane_offsets(random, lane_width)) for ends in _connections(random, list(place))]

    setback = {}
    ring: dict[tuple[int, int], float] = {}
    for node in place:
        widths = [road.offsets[-1] + lane_width / 2 for road in roads if node in road.ends]
        setback[node] = max(widths) + random.uniform(*CORNER) * (random.uniform(1, 2) if len(widths) == 2 else 1)
        if len(widths) > 2 and random.random() < ROUNDABOUTS and not any(_adjacent(node, other) for other in ring):
            ring[node] = random.uniform(*RING)
            setback[node] = ring[node] + 10

    lanes, arms = [], defaultdict(list)
    for road in roads:
        span = place[road.ends[1]] - place[road.ends[0]]
        free = abs(span) - sum(setback[node] for node in road.ends)
        bend = min(0.3, max(free, 0) / 120) * (random.random() < CURVED_ROADS)
        ends = []
        for node, sign in zip(road.ends, (1, -1), strict=True):
            outward = sign * span / abs(span) * np.exp(1j * random.uniform(-bend, bend))
            ends.append(Arm(place[node] + outward * min(setback[node], 0.45 * abs(span)), outward, road.offsets))
            arms[node].append(ends[-1])
        middle = _curve(ends[0].point, ends[0].outward, ends[1].point, -ends[1].outward)
        lanes += [_shifted(line, -offset) for line in (middle, middle[::-1]) for offset in road.offsets]
    for node, own in arms.items():
        lanes += _roundabout(own, place[node], ring[node], lane_width) if node in ring else _junction(own)

    strips = [(_line(_shifted(lane, lane_width / 2)), _line(_shifted(lane, -lane_width / 2))) for lane in lanes]
    return RoadMap("a generated town", {"lane": [_line(lane) for lane in lanes], "road_edge": road_edges(strips)})


def _adjacent(first: Node, second: Node) -> bool:
    return abs(first[0] - second[0]) + abs(first[1] - second[1]) == 1


def _connections(random: np.random.Generator, nodes: list[Node]) -> list[tuple[Node, Node]]:
    """Return the grid's roads, with some left out at random. Every node keeps two, so there is no dead end."""
    pairs = [(node, other) for node in nodes for other in ((node[0] + 1, node[1]), (node[0], node[1] + 1))]
    kept = [pair for pair in pairs if pair[1] in nodes]
    for pair in [kept[index] for index in random.permutation(len(kept))]:
        if random.random() < MISSING_ROADS and all(sum(node in each for each in kept) > 2 for node in pair):
            kept.remove(pair)
    return kept


def _lane_offsets(random: np.random.Generator, width: float) -> np.ndarray:
    count = 1 + (random.random() < TWO_LANE_ROADS)
    median = random.uniform(1.5, 4.0) * (random.random() < DIVIDED_ROADS)
    return median / 2 + width * (np.arange(count) + 0.5)


def _junction(arms: list[Arm]) -> Iterator[np.ndarray]:
    """Yield lanes from every road to every other, inner lane to inner lane and outer to outer."""
    for source, target in itertools.permutations(arms, 2):
        for entry, leave in sorted({(0, 0), (len(source.offsets) - 1, len(target.offsets) - 1)}):
            yield _curve(*source.entry(entry), *target.exit(leave))


def _roundabout(arms: list[Arm], centre: complex, radius: float, width: float) -> Iterator[np.ndarray]:
    """Yield two anticlockwise lanes, and the lanes by which the roads join and leave the outer one."""
    joins = []
    for arm in arms:
        leave, enter = (arm.outward * np.exp(1j * turn) for turn in (-0.7, 0.7))
        joins += [np.angle(leave), np.angle(enter)]
        for lane in range(len(arm.offsets)):
            yield _curve(*arm.entry(lane), centre + radius * enter, 1j * enter)
            yield _curve(centre + radius * leave, 1j * leave, *arm.exit(lane))
    for start, stop in itertools.pairwise([*sorted(joins), min(joins) + 2 * np.pi]):
        arc = np.exp(1j * np.linspace(start, stop, 3 + int(radius * (stop - start))))
        yield from (centre + radius * arc, centre + (radius - width) * arc)


def _curve(start: complex, heading: complex, end: complex, last_heading: complex) -> np.ndarray:
    """Return a cubic Bézier curve between two points and headings, which is close to a circular arc where one fits."""
    reach = abs(end - start) / (3 * np.cos(np.angle(last_heading / heading) / 4) ** 2)
    t = np.linspace(0, 1, 8 + int(abs(end - start)))
    near, far = start + reach * heading, end - reach * last_heading
    return (1 - t) ** 3 * start + 3 * (1 - t) ** 2 * t * near + 3 * (1 - t) * t**2 * far + t**3 * end


def _shifted(line: np.ndarray, left: float) -> np.ndarray:
    direction = np.gradient(line, edge_order=2)
    return line + 1j * left * direction / abs(direction)


def _line(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points.real, points.imag, np.zeros(len(points))])
