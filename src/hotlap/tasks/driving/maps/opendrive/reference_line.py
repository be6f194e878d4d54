"""A road's reference line. Points in the plane are complex numbers here, so that multiplying by 1j turns left."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from lxml.etree import _Element as Element
from numpy.polynomial.polynomial import polyder, polyval

from hotlap.tasks.driving.maps.opendrive.attributes import choice, number
from hotlap.tasks.driving.maps.roadmap import MapError, MapSize

SHAPES = ("line", "arc", "spiral", "poly3", "paramPoly3")
SHORTEST = 1e-3  # Exporters leave behind pieces and lane sections shorter than this, in metres, which hold nothing.
SPACING, BEND = 1.0, 0.05  # Two neighbouring points of a line differ by at most these metres and radians.
MAX_CIRCLES = 20  # One piece may turn through this many circles, as the ramp of a car park does.


class Samples(NamedTuple):
    """Points along a line. Each field is [points]."""

    s: np.ndarray
    point: np.ndarray
    heading: np.ndarray


def sample_reference_line(geometries: Sequence[Element], size: MapSize) -> Samples | None:
    """Return points along the line, or None if it has no length. Where pieces meet, each has a point at that `s`."""
    pieces, start = [], 0.0
    for geometry in sorted(geometries, key=lambda each: number(each, "s")):
        length = number(geometry, "length")
        if length < -SHORTEST:
            raise MapError(f"a geometry is {length:g} m long")
        if length >= SHORTEST:
            local, heading = _in_own_frame(geometry, length), number(geometry, "hdg")
            size.add_points(len(local.s))
            points = complex(number(geometry, "x"), number(geometry, "y")) + np.exp(1j * heading) * local.point
            pieces.append((start + local.s, points, heading + local.heading))
            start += length
    if not pieces:
        return None
    s, points, headings = map(np.concatenate, zip(*pieces, strict=True))
    return Samples(s, points, np.unwrap(headings))


def _in_own_frame(geometry: Element, length: float) -> Samples:
    shape = next(geometry.iterchildren(*SHAPES), None)
    if shape is None:
        raise MapError(f"a geometry has none of {', '.join(SHAPES)}")
    if shape.tag == "line":
        return _clothoid(0.0, 0.0, length)
    if shape.tag == "arc":
        return _clothoid(number(shape, "curvature"), number(shape, "curvature"), length)
    if shape.tag == "spiral":
        return _clothoid(number(shape, "curvStart"), number(shape, "curvEnd"), length)
    return _cubic(shape, length)


def _stations(length: float, turn: float) -> np.ndarray:
    if turn > MAX_CIRCLES * math.tau:
        raise MapError(f"a geometry turns through {turn / math.tau:.3g} circles, and the limit is {MAX_CIRCLES}")
    return np.linspace(0, length, 1 + math.ceil(max(length / SPACING, turn / BEND)))


def _clothoid(first_curvature: float, last_curvature: float, length: float) -> Samples:
    """Follow a curvature that changes linearly, as those of lines and arcs also do.

    The heading is integrated by Simpson's rule, since Fresnel's integrals divide by the change of curvature.
    """

    def heading(s: np.ndarray) -> np.ndarray:
        return s * (first_curvature + (last_curvature - first_curvature) * s / (2 * length))

    s = _stations(length, max(abs(first_curvature), abs(last_curvature)) * length)
    ends, middles = np.exp(1j * heading(s)), np.exp(1j * heading((s[:-1] + s[1:]) / 2))
    steps = np.diff(s) * (ends[:-1] + 4 * middles + ends[1:]) / 6
    return Samples(s, np.append(0, steps.cumsum()), heading(s))


def _cubic(shape: Element, length: float) -> Samples:
    """Follow u(p) + i v(p), whose parameter p is tabulated against the distance along the curve."""
    share = np.linspace(0, 1, 65 + int(4 * length))
    if shape.tag == "poly3":  # Here u = p, and the curve ends wherever it has reached its length.
        curve = np.array([0, 1, 0, 0]) + 1j * np.array([number(shape, name) for name in "abcd"])
        p = share * np.interp(length, _distances(curve, share * length), share * length)
    else:
        curve = np.array([complex(number(shape, f"{name}U"), number(shape, f"{name}V")) for name in "abcd"])
        ranges = {"normalized": share, "arcLength": share * length}
        if shape.get("pRange"):
            p = ranges[choice(shape, "pRange", tuple(ranges))]
        else:  # Older files leave it out and mean either, but only one gives the curve its stated length.
            p = min(ranges.values(), key=lambda each: abs(_distances(curve, each)[-1] - length))
    along, turn = _distances(curve, p), np.ptp(np.unwrap(_headings(curve, p)))
    if not 0 < along[-1] < math.inf:
        raise MapError(f"a <{shape.tag}> of {length:g} m describes a curve of {along[-1]:g} m")
    s = _stations(length, 2 * turn)  # It gets twice as many points as an arc, since a cubic bends unevenly.
    p = np.interp(s / length, along / along[-1], p)
    return Samples(s, polyval(p, curve), _headings(curve, p))


def _distances(curve: np.ndarray, p: np.ndarray) -> np.ndarray:
    return np.append(0, abs(np.diff(polyval(p, curve))).cumsum())


def _headings(curve: np.ndarray, p: np.ndarray) -> np.ndarray:
    # A curve may start or end at rest, where it has a direction only from just inside.
    return np.angle(polyval(p.clip(1e-7 * p[-1], (1 - 1e-7) * p[-1]), polyder(curve)))
