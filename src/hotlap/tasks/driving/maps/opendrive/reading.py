"""From an OpenDRIVE file to a map, one road at a time, so that an oversized file is refused before it takes memory."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from lxml import etree
from lxml.etree import _Element as Element

from hotlap.tasks.driving.maps.edges import Strip, road_edges
from hotlap.tasks.driving.maps.opendrive.lanes import Lane, paved_lanes
from hotlap.tasks.driving.maps.opendrive.reference_line import SHAPES
from hotlap.tasks.driving.maps.opendrive.signals import SIGNAL_ELEMENTS, SignalReader
from hotlap.tasks.driving.maps.roadmap import MapError, MapSize, RoadMap, TooLargeError, distances_along

# The elements of a road that are read. The others, such as its markings and objects, are dropped as they arrive.
READ = {"planView", "geometry", *SHAPES, "elevationProfile", "elevation", "lateralProfile", "superelevation"}
READ |= {"lanes", "laneOffset", "laneSection", "left", "right", "lane", "width", "border"}
MAX_ROAD_ELEMENTS = 200_000  # One road may have this many of those elements.


def read_opendrive(path: Path, with_signals: bool = False) -> RoadMap:
    size, signals = MapSize(), SignalReader()
    lines: list[np.ndarray] = []
    strips: list[Strip] = []
    junctions: dict[int, int] = {}
    junction_numbers: dict[str, int] = {}
    for road in _roads(path, READ | SIGNAL_ELEMENTS if with_signals else READ):
        first_line = len(lines)
        try:
            with np.errstate(all="ignore"):  # Whatever overflows is refused as a coordinate that is not finite.
                if with_signals:
                    signals.begin_road(road)
                for lane in paved_lanes(road, size):
                    size.enclose(np.concatenate([lane.inner, lane.outer]))
                    # Half of the outline is the lane's length, and also counts one that is absurdly wide.
                    size.add_length(distances_along(np.r_[lane.inner, lane.outer[::-1], lane.inner[:1]])[-1] / 2)
                    strips += _quarter_turns(lane)
                    middle = _without_loops((lane.inner + lane.outer) / 2, lane.heading)
                    lines += [middle[::direction] for direction in lane.directions]
                    signals.add_lane(lane, size)
        except TooLargeError:
            raise
        except MapError as error:
            raise MapError(f"road {road.get('id')} at line {road.sourceline} is malformed ({error})") from None
        if (junction := road.get("junction", "").strip()) not in ("", "-1"):
            number = junction_numbers.setdefault(junction, len(junction_numbers))
            junctions |= dict.fromkeys(range(first_line, len(lines)), number)
    if not lines:
        raise MapError("it has no driving lanes")
    return RoadMap(str(path), {"lane": lines, "road_edge": road_edges(strips)}, [], junctions, signals.found())


def _roads(path: Path, read: set[str]) -> Iterator[Element]:
    """Yield each road without its namespace and with only the elements in `read`, and forget it afterwards."""
    root, held = None, 0
    with path.open("rb") as file:
        try:
            for _, element in etree.iterparse(file, remove_comments=True, remove_pis=True, resolve_entities="internal"):
                if root is None:
                    root = element.getroottree().getroot()
                    if _name(root) != "OpenDRIVE":
                        raise MapError(f"its root element is <{_name(root)}>, not <OpenDRIVE>")
                element.tag, parent = _name(element), element.getparent()
                if element.tag == "include" and _name(parent) in ("OpenDRIVE", "road", *read):
                    raise MapError(f"line {element.sourceline} includes another file. Put its content in that place")
                held += element.tag in read
                if held > MAX_ROAD_ELEMENTS:
                    raise MapError(f"one of its roads has more than the limit of {MAX_ROAD_ELEMENTS:,} records")
                if parent is root:
                    held = 0
                    if element.tag == "road":
                        yield element
                # The parser still holds on to this element, so only the one before it may be removed.
                before = element.getprevious()
                if before is not None and (parent is root or before.tag not in read):
                    parent.remove(before)
        except etree.XMLSyntaxError as error:
            raise MapError(f"it is cut off, or is not XML ({error.msg})") from None


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2].rpartition(":")[2]


def _quarter_turns(lane: Lane) -> Iterator[Strip]:
    """Cut a lane into strips that can't cross themselves, as the outline of a loop would leave its crossing out."""
    quarters = abs(np.diff(lane.heading)).cumsum() // (np.pi / 2)
    cuts = [0, *(np.flatnonzero(np.diff(quarters)) + 1), len(lane.heading) - 1]
    return ((lane.inner[start : end + 1], lane.outer[start : end + 1]) for start, end in itertools.pairwise(cuts))


def _without_loops(line: np.ndarray, heading: np.ndarray) -> np.ndarray:
    """Drop repeated points, and those of the loop that a lane makes on the inside of a corner in its reference line."""
    forward = np.column_stack([np.cos(heading), np.sin(heading)])
    kept = np.flatnonzero(np.append(True, np.hypot(*np.diff(line[:, :2], axis=0).T) > 1e-6))
    if len(kept) < 2:
        return line[[0, -1]]
    for _ in range(50):  # Each round takes up to a metre from both ends of a loop.
        step, ahead = np.diff(line[kept, :2], axis=0), forward[kept]
        backward = (step * (ahead[:-1] + ahead[1:])).sum(1) < 0
        looping = backward[:-1] | backward[1:]
        if not looping.any():
            break
        kept = kept[np.r_[True, ~looping, True]]
    return line[kept]
