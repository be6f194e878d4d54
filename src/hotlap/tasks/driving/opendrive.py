"""Reading OpenDRIVE, through pyxodr."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lxml import etree
from pyxodr_omega_prime.road_objects.road import Road

from hotlap.tasks.driving.edges import road_edges
from hotlap.tasks.driving.roadmap import MapError, RoadMap, require_size

DRIVEN = ("driving", "entry", "exit", "onRamp", "offRamp", "connectingRamp", "slipLane", "mwyEntry", "mwyExit")
PAVED = (*DRIVEN, "bidirectional")
MAX_ROAD_LENGTH = 200_000.0  # m, of all roads together
RESOLUTION = 0.1  # m: pyxodr gives up this much of a lane at each end of a section
SHORTEST = 1e-3
TIGHTEST = 10.0  # curvature


def read_opendrive(path: Path) -> RoadMap:
    try:
        root = etree.fromstring(path.read_bytes(), etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError as error:
        raise MapError(f"it is cut off, or is not XML ({error.msg})") from None
    for element in root.iter(etree.Element):  # newer files declare a namespace, in which pyxodr finds nothing
        element.tag = etree.QName(element).localname
    if root.tag != "OpenDRIVE":
        raise MapError(f"its root element is <{root.tag}>, not <OpenDRIVE>")
    if (length := root.xpath("sum(road/planView/geometry/@length[. > 0])")) > MAX_ROAD_LENGTH:
        raise MapError(f"its roads total {length / 1000:,.0f} km, and the limit is {MAX_ROAD_LENGTH / 1000:,.0f} km")

    lanes, strips = [], []
    for road in root.iterfind("road"):
        try:
            for kind, with_traffic, left, right in _lanes(road):
                strips.append((left, right))
                if kind in DRIVEN:
                    lanes.append(((left + right) / 2)[:: 1 if with_traffic else -1])
        except Exception as error:  # pyxodr checks nothing, so any exception means a fault in the file
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            raise MapError(f"road {road.get('id')} at line {road.sourceline} is malformed ({cause})") from None
    if not lanes:
        raise MapError("it has no driving lanes")
    require_size(lanes)
    return RoadMap(str(path), {"lane": lanes, "road_edge": road_edges(strips)})


def _lanes(xml: Any) -> Iterator[tuple[str, bool, np.ndarray, np.ndarray]]:
    """Each paved lane's type, whether traffic follows the order of its points, and its two sides."""
    if not any(lane.get("type") in PAVED for lane in xml.iterfind("lanes/laneSection/*/lane")):
        return
    resolution = _prepare(xml)
    if resolution is None:
        return
    for section in Road(xml, resolution).lane_sections:
        count = len(section.lane_section_z)
        if count < 2:  # pyxodr would put its lanes at the origin
            continue
        kept = np.linspace(0, count - 1, 2 + int(count * resolution)).round().astype(int)
        for lane in section.lanes:
            if lane.type in PAVED:
                if not len(lane.boundary_line) == len(lane.lane_reference_line) == count:
                    raise ValueError(f"lane {lane.id} has no usable width")
                sides = (lane.lane_reference_line, lane.boundary_line)
                left, right = (np.column_stack([side, section.lane_section_z])[kept] for side in sides)
                yield lane.type, (lane.id < 0) == (xml.get("rule", "RHT") == "RHT"), left, right


def _prepare(road: Any) -> float | None:
    """Takes out what pyxodr can't sample. Returns a resolution that suits the arcs, or None if nothing is left."""
    resolution = RESOLUTION
    for piece in road.findall("planView/geometry"):
        length, arc = float(piece.get("length")), piece.find("arc")
        if not 0 <= length <= MAX_ROAD_LENGTH:
            raise ValueError(f"a geometry is {length:g} m long, and the limit is {MAX_ROAD_LENGTH:,.0f}")
        if length < SHORTEST:
            piece.getparent().remove(piece)
        elif arc is not None:
            curvature = abs(float(arc.get("curvature")))
            if 1e-9 < curvature < TIGHTEST:
                resolution = min(resolution, 0.05 / curvature)
            else:
                arc.tag = "line"
    return resolution if road.find("planView/geometry") is not None else None
