"""Covering stepped ground with few boxes."""

import numpy as np


def cover(heights: np.ndarray) -> np.ndarray:
    """Return boxes whose union is the columns of a grid of `heights`, as [boxes, (x, y, half x, half y, top)].

    Lengths are in cells, from the grid's corner. Each box grows as far as it can beneath higher ones, so that a flight
    of stairs takes one box for each step, and a foot meets no seam where the ground is level.
    """
    covered, boxes = np.zeros(heights.shape, bool), []
    for (row, column), top in np.ndenumerate(heights):
        if covered[row, column]:
            continue
        solid = heights >= top
        first_row, end_row = _run(solid[:, column], row)
        first_column, end_column = _run(solid[first_row:end_row].all(0), column)
        inside = np.s_[first_row:end_row, first_column:end_column]
        covered[inside] |= heights[inside] == top
        low, high = np.array([first_row, first_column]), np.array([end_row, end_column])
        boxes.append([*(low + high) / 2, *(high - low) / 2, top])
    return np.array(boxes)


def _run(marks: np.ndarray, index: int) -> tuple[int, int]:
    """Return the start and the end of the unbroken run of true `marks` around `index`."""
    gaps = [-1, *np.flatnonzero(~marks).tolist(), len(marks)]
    return max(gap for gap in gaps if gap < index) + 1, min(gap for gap in gaps if gap > index)


def window(heights: np.ndarray, center: np.ndarray, radius: int) -> np.ndarray:
    """Return the square of repeating `heights` that reaches `radius` cells beyond the cell `center` on every side."""
    rows, columns = (np.arange(each - radius, each + radius + 1) for each in center)
    return heights.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")
