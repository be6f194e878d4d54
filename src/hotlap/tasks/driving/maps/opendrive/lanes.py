"""The lanes of one road, laid out side by side along its reference line."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from lxml.etree import _Element as Element

from hotlap.tasks.driving.maps.opendrive.attributes import Profile, choice, flag, number
from hotlap.tasks.driving.maps.opendrive.reference_line import SHORTEST, Samples, sample_reference_line
from hotlap.tasks.driving.maps.roadmap import MapError, MapSize

# Lane types in lower case, from all versions of the standard.
DRIVEN = {"driving", "entry", "exit", "onramp", "offramp", "connectingramp", "sliplane", "mwyentry", "mwyexit"}
DRIVEN |= {"bus", "taxi", "hov", "shared"}
PAVED = {*DRIVEN, "bidirectional"}
SIDES = {"left": 1, "right": -1}  # Each side has the sign of its t, and of its lanes' ids.
NARROWEST = 0.01  # A lane that is nowhere wider than this, in metres, only keeps a place in the numbering.


class Lane(NamedTuple):
    inner: np.ndarray
    """The side nearer to the middle of the road, as [points, 3] in the order of s. `outer` is the other side."""
    outer: np.ndarray
    directions: tuple[int, ...]
    """The directions of its traffic: 1 with s, and -1 against it."""
    heading: np.ndarray
    """The heading [points] of the reference line."""
    s: np.ndarray
    """The distance [points] along the reference line."""
    id: float


class Stations(NamedTuple):
    """The places along a lane section at which its lanes are measured. Each field is [points]."""

    s: np.ndarray
    within: np.ndarray
    """The middle of the stretch that each point belongs to, as `Profile.at` takes it."""
    point: np.ndarray
    heading: np.ndarray


def paved_lanes(road: Element, size: MapSize) -> Iterator[Lane]:
    """Yield every lane of a road that cars may drive on."""
    # A temporary layer describes road works, over the same stretch as the permanent one.
    layers = [layer for layer in road.iterfind("lanes") if layer.get("layer") != "temporary"]
    sections = [section for layer in layers for section in layer.iterfind("laneSection")]
    sections.sort(key=lambda section: number(section, "s"))
    if not any(_type(lane) in PAVED for section in sections for side in SIDES for lane in _lanes(section, side)):
        return
    geometries = road.findall("planView/geometry")
    if not geometries:
        raise MapError("it has lanes but no geometry")
    size.add_road(sum(max(number(geometry, "length"), 0) for geometry in geometries))
    if (line := sample_reference_line(geometries, size)) is None:
        return
    layout = Layout(road, layers[0], line, size)
    for section, ends in zip(sections, _ends(sections, line.s[-1]), strict=True):
        for side in SIDES:
            yield from layout.one_side(section, side, ends[side])


class Layout:
    """What the lane sections of a road have in common."""

    def __init__(self, road: Element, layer: Element, line: Samples, size: MapSize) -> None:
        self._line, self._size = line, size
        self._forward_side = "right" if choice(road, "rule", ("RHT", "LHT")) == "RHT" else "left"
        self._offset = Profile(layer.iterfind("laneOffset"))
        self._elevation = Profile(road.iterfind("elevationProfile/elevation"))
        self._roll = Profile(road.iterfind("lateralProfile/superelevation"))
        self._breaks = np.unique(np.r_[line.s, self._offset.starts, self._elevation.starts, self._roll.starts])

    def one_side(self, section: Element, side: str, end: float) -> Iterator[Lane]:
        """Lay out the lanes of one side of a section, from the middle of the road outwards."""
        start, lanes = number(section, "s"), _outwards(section, side)
        if end - max(start, 0) < SHORTEST or not lanes:
            return
        widths = [Profile(lane.iterfind("width"), start) for lane in lanes]
        # A lane that has both goes by its widths, as the standard says.
        borders = [Profile([] if lane.find("width") is not None else lane.iterfind("border"), start) for lane in lanes]
        at = self._stations(max(start, 0), end, [profile.starts for profile in (*widths, *borders)])
        self._size.add_points(len(at.s) * len(lanes))

        t = self._offset.at(at.s, at.within)
        if len(self._offset):
            t[at.within < self._offset.starts[0] - SHORTEST] = 0
        if any(borders) and abs(t).max() > NARROWEST:
            raise MapError("it has both <border> and <laneOffset>, which OpenDRIVE forbids. Give the lanes a <width>")
        # A metre of t as x, y and z, on level ground and on the banked road: [points, 3].
        level = np.column_stack([-np.sin(at.heading), np.cos(at.heading), np.zeros_like(t)])
        roll = self._roll.at(at.s, at.within)[:, None]
        banked = level * np.cos(roll) + [0, 0, 1] * np.sin(roll)
        inner = np.column_stack([at.point.real, at.point.imag, self._elevation.at(at.s, at.within)])
        inner += t[:, None] * banked

        sign = SIDES[side]
        one_way_lanes = any(_type(lane) in DRIVEN for each in SIDES for lane in _lanes(section, each))
        for lane, widths_given, borders_given in zip(lanes, widths, borders, strict=True):
            if _type(lane) in PAVED and not (widths_given or borders_given):
                raise MapError(f"lane {lane.get('id')} has neither a width nor a border")
            # A border is the signed t of the lane's outer side.
            width = (
                sign * (borders_given.at(at.s, at.within) - t) if borders_given else widths_given.at(at.s, at.within)
            )
            if width.max() < -NARROWEST:
                raise MapError(f"lane {lane.get('id')} is {width.max():.3g} m wide")
            outer = inner + sign * width[:, None] * (level if flag(lane, "level") else banked)
            if _type(lane) in PAVED and not width.max() <= NARROWEST:
                yield Lane(
                    inner, outer, self._directions(lane, side, one_way_lanes), at.heading, at.s, number(lane, "id")
                )
            inner, t = outer, t + sign * width

    def _stations(self, start: float, end: float, record_starts: list[np.ndarray]) -> Stations:
        """Cut the section wherever the reference line has a point or a record starts, and take both ends of each part.

        The two points at a cut are the same unless something jumps there, so most are left out again.
        """
        line, breaks = self._line, self._breaks
        shared, own = breaks[slice(*np.searchsorted(breaks, (start, end)))], np.concatenate(record_starts)
        cuts = np.unique(np.r_[shared, own])
        cuts = cuts[(cuts > start + SHORTEST / 2) & (cuts < end - SHORTEST / 2)]
        cuts = np.r_[start, cuts[np.diff(cuts, append=np.inf) > SHORTEST / 2], end]
        s, within = np.repeat(cuts, 2)[1:-1], np.repeat((cuts[:-1] + cuts[1:]) / 2, 2)
        before = (np.searchsorted(line.s, within, "right") - 1).clip(0, len(line.s) - 2)
        # A part's end is needed only where the next part does not go on with the same piece and the same records.
        smooth = (np.diff(before[::2]) == 1) & (np.diff(np.searchsorted(np.sort(own), within[::2])) == 0)
        for profile in (self._offset, self._elevation, self._roll):
            smooth &= np.diff(np.searchsorted(profile.starts, within[::2])) == 0
        kept = np.ones(len(s), bool)
        kept[1:-1:2] = ~smooth
        s, within, before = s[kept], within[kept], before[kept]
        share = (s - line.s[before]) / (line.s[before + 1] - line.s[before])
        point, heading = (each[before] + share * (each[before + 1] - each[before]) for each in line[1:])
        return Stations(s, within, point, heading)

    def _directions(self, lane: Element, side: str, beside_one_way_lanes: bool) -> tuple[int, ...]:
        usual = 1 if side == self._forward_side else -1
        direction = choice(lane, "direction", ("standard", "reversed", "both"))
        if _type(lane) == "bidirectional":
            # It is either the one lane of a narrow road, or a turning lane in the middle, which no trip follows.
            return () if beside_one_way_lanes and direction != "both" else (usual, -usual)
        return {"standard": (usual,), "reversed": (-usual,), "both": (usual, -usual)}[direction]


def _type(lane: Element) -> str:
    return lane.get("type", "").strip().lower()


def _lanes(section: Element, side: str) -> list[Element]:
    return section.findall(f"{side}/lane")


def _outwards(section: Element, side: str) -> list[Element]:
    """Return a side's lanes from the middle of the road to the last paved one."""
    by_place: dict[float, Element] = {}
    for lane in _lanes(section, side):
        place = SIDES[side] * number(lane, "id")
        if place < 0 or place in by_place:
            raise MapError(f"lane {lane.get('id')} is {'listed' if place < 0 else 'twice'} on the {side}")
        by_place[place] = lane
    last = max((place for place, lane in by_place.items() if _type(lane) in PAVED), default=0)
    return [by_place[place] for place in sorted(by_place) if 0 < place <= last]


def _ends(sections: list[Element], road_length: float) -> list[dict[str, float]]:
    """Find where each side of each section ends. A `singleSide` section lets the other side's lanes run on."""
    ends = [dict.fromkeys(SIDES, road_length)]
    for section in reversed(sections[1:]):
        replaced = [side for side in SIDES if _lanes(section, side) or not flag(section, "singleSide")]
        ends.append(ends[-1] | dict.fromkeys(replaced, min(number(section, "s"), road_length)))
    return ends[::-1]
