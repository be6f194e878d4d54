"""Road edges: the outline of what the lanes cover, found level by level so that a bridge keeps its own."""

from collections.abc import Iterator, Sequence

import numpy as np
import shapely
from scipy.spatial import KDTree

# A strip is a lane's two sides [points, 3], matched point for point, with the points about a metre apart.
Strip = tuple[np.ndarray, np.ndarray]

CRACK = 0.6  # Gaps between lanes that are narrower than this, in metres, count as road.
SMALLEST_ISLAND = 40.0  # Lanes that cross in a junction leave holes of fewer m² than this, which count as road too.
# Each band of heights is outlined with a margin above and below, which hides where it was cut off.
BAND, MARGIN = 1.5, 0.7


def road_edges(strips: Sequence[Strip]) -> list[np.ndarray]:
    """Return the outlines [points, 3] of the surface that the strips cover, each with the road on its left."""
    floor = min(side[:, 2].min() for strip in strips for side in strip) - BAND / 2
    bands = np.unique(np.concatenate([(side[:, 2] - floor) // BAND for strip in strips for side in strip]))
    lowest = np.array([min(left[:, 2].min(), right[:, 2].min()) for left, right in strips])
    highest = np.array([max(left[:, 2].max(), right[:, 2].max()) for left, right in strips])
    edges: list[np.ndarray] = []
    for band in bands:
        low, high = floor + band * BAND, floor + (band + 1) * BAND
        near = np.flatnonzero((highest >= low - MARGIN) & (lowest < high + MARGIN))
        edges += _edges_between([strips[index] for index in near.tolist()], low, high)
    return edges


def _edges_between(strips: Sequence[Strip], low: float, high: float) -> Iterator[np.ndarray]:
    """Yield the parts of the outline that lie between two heights."""
    pieces = [
        np.concatenate([left[run], right[run][::-1]])
        for left, right in strips
        for run in _runs(  # On a banked road, the two sides differ in height.
            (np.maximum(left[:, 2], right[:, 2]) >= low - MARGIN)
            & (np.minimum(left[:, 2], right[:, 2]) < high + MARGIN)
        )
    ]
    if not pieces:
        return
    corners = np.concatenate(pieces)
    heights = KDTree(corners[:, :2])
    widened = shapely.buffer(
        shapely.make_valid([shapely.Polygon(piece[:, :2]) for piece in pieces]), CRACK / 2, quad_segs=2
    )
    surface = shapely.orient_polygons(shapely.union_all(widened).buffer(-CRACK / 2, join_style="mitre"))
    for polygon in shapely.get_parts(surface):
        islands = [ring for ring in polygon.interiors if shapely.Polygon(ring).area >= SMALLEST_ISLAND]
        for ring in (polygon.exterior, *islands):
            outline = shapely.get_coordinates(shapely.segmentize(ring, 1.0))
            z = corners[heights.query(outline)[1], 2]
            inside = (z >= low) & (z < high)
            for run in _runs(inside | np.roll(inside, 1)):  # One more point is kept, to meet the next band's part.
                yield np.column_stack([outline[run], z[run]])


def _runs(chosen: np.ndarray) -> Iterator[slice]:
    """Yield a slice for each stretch of two or more true values."""
    bounds = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
    return (slice(start, stop) for start, stop in bounds if stop - start > 1)
