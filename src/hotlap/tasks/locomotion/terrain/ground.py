"""All the ground of a task, and its height at any point."""

import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from hotlap.tasks.locomotion.terrain.config import TerrainConfig
from hotlap.tasks.locomotion.terrain.tiles import Tile, make_tile

STARTS = 1024
START_SPREAD = 0.1  # Robots start within this many metres of a tile's own start, along each axis.


class Ground:
    """A tile for each kind, at each level of difficulty.

    Every robot has a world of its own, which is one tile at one level, repeated without end. So no robot ever leaves
    its kind of ground, or reaches an edge.
    """

    def __init__(self, config: TerrainConfig) -> None:
        self.kinds = list(dict.fromkeys(config.kinds))
        self.tiles = [make_tile(kind, config) for kind in self.kinds]
        easiest, hardest = np.array([config.sizes(kind) for kind in self.kinds]).T
        self.levels = config.levels if (easiest < hardest).any() else 1
        # The factors [kinds, levels] on the tiles' heights. A lone level is the hardest.
        self.sizes = np.linspace(hardest, easiest, self.levels, axis=1)[:, ::-1].copy()
        self._seed = config.seed

        # One table has all tiles' heights, each with its first row and column repeated after its last.
        grids = [np.pad(tile.heights, (0, 1), mode="wrap").ravel() for tile in self.tiles]
        self._table = torch.as_tensor(np.concatenate(grids)).float()
        self._firsts = torch.tensor([0, *np.cumsum([len(grid) for grid in grids[:-1]])])
        self._layouts = torch.tensor([[*tile.heights.shape, tile.cell, not tile.stepped] for tile in self.tiles])
        self._sizes = torch.as_tensor(self.sizes).float().flatten()

    def heights(self, points: Tensor, kind: Tensor, level: Tensor) -> Tensor:
        """Return the heights [slots, ...] under points [slots, ..., 2], given each slot's kind and level [slots]."""
        x, y = points.reshape(len(points), -1, 2).unbind(-1)
        rows, columns, cell, smooth = self._layouts[kind][:, None].unbind(-1)
        (row, along_x), (column, along_y) = _locate(x / cell, rows), _locate(y / cell, columns)
        stride = columns.long() + 1
        corner = self._firsts[kind][:, None] + row * stride + column
        # MuJoCo cuts each cell into two triangles, along the diagonal from this corner to the opposite one.
        beside = corner + torch.where(along_x > along_y, stride, 1)
        first, second, third = self._table[corner], self._table[beside], self._table[corner + stride + 1]
        rise = (second - first) * torch.maximum(along_x, along_y) + (third - second) * torch.minimum(along_x, along_y)
        size = self._sizes[kind * self.levels + level][:, None]
        return (size * (first + smooth * rise)).reshape(points.shape[:-1])

    def starts(self, radius: float, relief: float) -> np.ndarray:
        """Draw the places [kinds, STARTS, 2] at which robots start.

        If a tile doesn't say where, the ground within `radius` of each varies by at most `relief` at the hardest level.
        A tile with little such ground offers its most even tenth.
        """
        rng = np.random.default_rng(self._seed)
        return np.array(
            [_starts(tile, size, radius, relief, rng) for tile, size in zip(self.tiles, self.sizes[:, -1], strict=True)]
        )


def _locate(position: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Split positions, in cells, into the index of a cell among `count` that repeat, and the way across it."""
    whole = position.floor()
    # The half keeps rounding errors away from the edge of a tile, and the bounds hold even for a robot gone astray.
    index = whole - count * ((whole + 0.5) / count).floor()
    return torch.minimum(index.long().clamp(min=0), count.long() - 1), position - whole


def _starts(tile: Tile, size: float, radius: float, relief: float, rng: np.random.Generator) -> np.ndarray:
    if tile.start is not None:
        return np.array(tile.start) + rng.uniform(-START_SPREAD, START_SPREAD, (STARTS, 2))
    window = 2 * math.ceil(radius / tile.cell) + 1
    reliefs = size * ndimage.morphological_gradient(tile.heights, size=(window, window), mode="wrap")
    cells = np.argwhere(reliefs <= max(relief, np.quantile(reliefs, 0.1)))
    places = rng.choice(cells, STARTS) + rng.random((STARTS, 2)) - (0 if tile.stepped else 0.5)
    return tile.cell * places
