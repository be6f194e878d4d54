"""Generated towns: a bent grid of roads, joined by junctions, bends and roundabouts.

Points in the plane are complex numbers here, so that multiplying by 1j turns left.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from hotlap.tasks.driving.maps.edges import road_edges
from hotlap.tasks.driving.maps.roadmap import Pose, RoadMap

MISSING_ROADS = 0.2
DIVIDED_ROADS = 0.25
ROUNDABOUTS = 0.1
RING = (11.0, 17.0)
WIDEST_AT_A_RING = 10.5  # A road that reaches more metres than this from its middle meets no roundabout.
NARROWEST, WIDEST = 2.7, 4.8  # These metres bound what widening makes of a lane.
TIGHTEST_BEND = 15.0  # A winding road's radius is about this many metres at the least.
PARKING_WIDTH, PARKING_LENGTH, PARKING_CLEARANCE = 2.4, 6.5, 10.0  # The last is kept free at each end of a road.
TURN = 0.8  # A way through a junction that bends by more radians than this is a turn.

Node = tuple[int, int]


class Style(NamedTuple):
    """What a town is like. The last four are shares of its roads."""

    block: tuple[float, float]  # Crossings are this many metres apart.
    jitter: float  # Each lies up to this many metres off the grid.
    shear: float  # The grid leans by this much, so that roads meet at sharp angles too.
    corner: tuple[float, float]  # A junction's bends begin this many metres from the side of the crossing road.
    lead: float  # Its ways go straight for up to this many metres before that.
    turning_lanes: bool  # Whether only the lane on that side may turn left or right.
    widening: float  # In a bend, a lane is at least NARROWEST plus this many m² over the radius wide.
    lanes: tuple[float, ...]  # These shares of the roads have at least two lanes each way, and at least three.
    curved: float
    winding: float  # This is of those with one lane each way.
    parking: float


PLAIN = Style(
    block=(60, 110), jitter=9, shear=0, corner=(3, 9), lead=0, turning_lanes=False, widening=0,
    lanes=(0.3,), curved=0.5, winding=0, parking=0,
)  # fmt: skip


def varied_style(random: np.random.Generator) -> Style:
    """Draw the style of a town, from a planned grid of straight, narrow streets to one that has grown crooked."""
    planned, wide = random.random() < 0.4, random.choice([0.0, 1.0, 1.5])
    return Style(
        block=(55 + 15 * wide, 120),
        jitter=0 if planned else 9,
        shear=random.uniform(-0.5, 0.5) * (random.random() < 0.3),
        corner=(3, 5) if planned else (3, 9),
        lead=random.uniform(0, 7),
        turning_lanes=True,
        widening=random.uniform(7, 11),
        lanes=(0.35 * wide, 0.1 * wide),
        curved=0 if planned else 0.6,
        winding=0 if planned else 0.5,
        parking=0.3,
    )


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


def generate_town(random: np.random.Generator, blocks: int, lane_width: float, style: Style) -> RoadMap:
    """Return a random town of `blocks` by `blocks` blocks."""
    xs, ys = random.uniform(*style.block, (2, blocks + 1)).cumsum(1)
    nodes = itertools.product(range(blocks + 1), repeat=2)
    place = {(i, j): complex(xs[i], ys[j]) + complex(*random.uniform(-style.jitter, style.jitter, 2)) for i, j in nodes}
    place = {node: at + style.shear * at.imag for node, at in place.items()}
    roads = [Road(ends, _lane_offsets(random, lane_width, style)) for ends in _connections(random, list(place))]

    setback = {}
    ring: dict[tuple[int, int], float] = {}
    for node in place:
        widths = [road.offsets[-1] + lane_width / 2 for road in roads if node in road.ends]
        setback[node] = max(widths) + random.uniform(*style.corner) * (random.uniform(1, 2) if len(widths) == 2 else 1)
        setback[node] = setback[node] * (1 + abs(style.shear)) + style.lead
        has_room = not any(_adjacent(node, other) for other in ring)
        has_room &= max(widths) < WIDEST_AT_A_RING or not style.turning_lanes
        if len(widths) > 2 and random.random() < ROUNDABOUTS and has_room:
            ring[node] = random.uniform(*RING)
            setback[node] = ring[node] + 10

    lanes: list[np.ndarray] = []
    junctions: dict[int, int] = {}
    arms, bays = defaultdict(list), []
    for road in roads:
        span = place[road.ends[1]] - place[road.ends[0]]
        free = abs(span) - sum(setback[node] for node in road.ends)
        bend = min(0.3, max(free, 0) / 120) * (random.random() < style.curved)
        ends = []
        for node, sign in zip(road.ends, (1, -1), strict=True):
            outward = sign * span / abs(span) * np.exp(1j * random.uniform(-bend, bend))
            ends.append(Arm(place[node] + outward * min(setback[node], 0.45 * abs(span)), outward, road.offsets))
            arms[node].append(ends[-1])
        middle = _curve(ends[0].point, ends[0].outward, ends[1].point, -ends[1].outward)
        if len(road.offsets) == 1 and _happens(random, style.winding):
            middle = _winding(random, middle)
        for line in (middle, middle[::-1]):
            lanes += [_shifted(line, -offset) for offset in road.offsets]
            if _happens(random, style.parking) and len(line) > 5 * PARKING_CLEARANCE:
                margin = round(PARKING_CLEARANCE * len(line) / abs(np.diff(line)).sum())
                bays.append(_shifted(line, -road.offsets[-1] - (lane_width + PARKING_WIDTH) / 2)[margin:-margin])
    for number, (node, own) in enumerate(arms.items()):
        before = len(lanes)
        lanes += _roundabout(own, place[node], ring[node], lane_width) if node in ring else _junction(own, style)
        if node not in ring and len(own) > 2:
            junctions |= dict.fromkeys(range(before, len(lanes)), number)

    paved = [(lane, np.maximum(lane_width, _width_for_bends(lane, style.widening))) for lane in lanes]
    paved += [(bay, np.full(len(bay), PARKING_WIDTH)) for bay in bays]
    strips = [(_line(_shifted(middle, width / 2)), _line(_shifted(middle, -width / 2))) for middle, width in paved]
    lines = {"lane": [_line(lane) for lane in lanes], "road_edge": road_edges(strips)}
    return RoadMap("a generated town", lines, junctions=junctions, parking=[at for bay in bays for at in _places(bay)])


def _happens(random: np.random.Generator, chance: float) -> bool:
    """What can't happen draws no number. A stored run's towns are generated again, and must stay the same."""
    return chance > 0 and random.random() < chance


def _width_for_bends(lane: np.ndarray, area: float) -> np.ndarray:
    """Return the metres [points] that a long car needs in a lane's bends, and just before and after them."""
    direction = np.gradient(lane)
    curvature = abs(np.gradient(np.unwrap(np.angle(direction)))) / abs(direction)
    return uniform_filter1d(maximum_filter1d(np.minimum(NARROWEST + area * curvature, WIDEST), 3), 5)


def _winding(random: np.random.Generator, line: np.ndarray) -> np.ndarray:
    """Bend a line to and fro, leaving its ends and their directions as they are."""
    waves, t = random.uniform(0.5, 2.0), np.linspace(0, 1, len(line))
    height = min(10.0, (abs(line[-1] - line[0]) / (2 * np.pi * (waves + 0.7))) ** 2 / TIGHTEST_BEND)
    return _shifted(line, height * np.sin(2 * np.pi * (waves * t + random.random())) * np.sin(np.pi * t) ** 2)


def _places(bay: np.ndarray) -> Iterator[Pose]:
    """Yield the places for cars along the middle line of a parking bay."""
    along = abs(np.diff(bay)).cumsum()
    for index in np.searchsorted(along, np.arange(PARKING_LENGTH / 2, along[-1] - PARKING_LENGTH / 2, PARKING_LENGTH)):
        yield Pose(bay[index].real, bay[index].imag, 0.0, float(np.angle(bay[index + 1] - bay[index])))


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


def _lane_offsets(random: np.random.Generator, width: float, style: Style) -> np.ndarray:
    count = 1 + np.count_nonzero(random.random() < np.array(style.lanes))
    median = random.uniform(1.5, 4.0) * (random.random() < DIVIDED_ROADS)
    return median / 2 + width * (np.arange(count) + 0.5)


def _junction(arms: list[Arm], style: Style) -> Iterator[np.ndarray]:
    """Yield lanes from every road to every other, inner lane to inner lane and outer to outer."""
    for source in arms:
        turns = {place: np.angle(-arm.outward / source.outward) for place, arm in enumerate(arms) if arm is not source}
        goes_straight = min(map(abs, turns.values())) < TURN
        for place, turn in turns.items():
            last, last_exit = len(source.offsets) - 1, len(arms[place].offsets) - 1
            ways = {(lane, min(lane, last_exit)) for lane in range(last + 1)} | {(last, last_exit)}
            if style.turning_lanes and len(arms) > 2 and abs(turn) >= TURN:
                # With no way straight on, a middle lane turns left, or it would lead nowhere.
                left = [0] if goes_straight else range(max(last, 1))
                ways = {(lane, min(lane, last_exit)) for lane in left} if turn > 0 else {(last, last_exit)}
            for entry, leave in sorted(ways):
                yield _with_leads(*source.entry(entry), *arms[place].exit(leave), style.lead)


def _with_leads(start: complex, heading: complex, end: complex, last_heading: complex, lead: float) -> np.ndarray:
    """Return a curve that goes straight for up to `lead` metres at each end."""
    lead = min(lead, abs(end - start) / 4)
    straight = np.linspace(0, lead, round(lead), endpoint=False)
    if not len(straight):
        return _curve(start, heading, end, last_heading)
    bend = _curve(start + lead * heading, heading, end - lead * last_heading, last_heading)
    return np.concatenate([start + straight * heading, bend, end - straight[::-1] * last_heading])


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


def _shifted(line: np.ndarray, left: float | np.ndarray) -> np.ndarray:
    direction = np.gradient(line, edge_order=2)
    return line + 1j * left * direction / abs(direction)


def _line(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points.real, points.imag, np.zeros(len(points))])
