"""The kinds of ground, each as one tile that repeats without end in both directions."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hotlap.config.imports import import_named
from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.terrain.config import TerrainConfig
from hotlap.tasks.locomotion.terrain.heightmap import MAX_SIDE, read_heights

STAIRS_IN_A_FLIGHT = 10
SLOPE_CELL, SLOPE_CELLS = 0.25, 24
NOISE_CELL, NOISE_CELLS = 0.2, 60
BLOCKS = 20
MAX_STEPPED_SIDE = 100  # The boxes around each cell of a stepped tile are worked out in advance.


@dataclass(frozen=True)
class Tile:
    """A rectangle of ground, whose last row and column border on its first ones."""

    heights: np.ndarray
    """The heights [along x, along y] at a size of 1. Each level of difficulty multiplies them by its own size."""
    cell: float
    """The distance between two neighbouring heights, in metres."""
    stepped: bool = False
    """Whether each height is the flat top of a square with vertical sides. If not, flat triangles join the heights."""
    start: tuple[float, float] | None = None
    """Where robots start, in metres from the first height. By default they start wherever there is room to stand."""


def make_tile(kind: str, config: TerrainConfig) -> Tile:
    """Build the tile of one of `config.kinds`."""
    rng, sign = np.random.default_rng(config.seed), -1 if kind.endswith("_down") else 1
    match kind:
        case "flat":
            return Tile(np.zeros((1, 1)), 4.0, stepped=True)
        case "slopes_up" | "slopes_down":
            # Each face rises equally along x and y, so that its gradient is 1 and its creases lie on the grid.
            ramp = SLOPE_CELL * np.minimum(np.arange(SLOPE_CELLS), np.arange(SLOPE_CELLS, 0, -1))
            return Tile(sign * np.add.outer(ramp, ramp) / np.sqrt(2), SLOPE_CELL, start=(0, 0))
        case "stairs_up" | "stairs_down":
            # This is a square pit or a pyramid, with landings of two treads at the top and at the bottom.
            flight = np.arange(STAIRS_IN_A_FLIGHT + 1.0)
            section = np.concatenate([flight, flight[::-1]])
            return Tile(sign * np.maximum.outer(section, section), config.tread, stepped=True, start=(0, 0))
        case "noise":
            return Tile(rng.random((NOISE_CELLS, NOISE_CELLS)), NOISE_CELL)
        case "blocks":
            return Tile(rng.random((BLOCKS, BLOCKS)), 2 * config.tread, stepped=True)
        case "file":
            return _mirrored(read_heights(Path(config.file or "")), config.cell)
        case _:
            return _own_tile(kind, rng)


def _own_tile(name: str, rng: np.random.Generator) -> Tile:
    """Call a user's function, and check its tile."""
    if not isinstance(tile := import_named(name, "function")(rng), Tile):
        raise ConfigError(f"env.terrain.kind: {name} must return a hotlap.locomotion.Tile, not {type(tile).__name__}.")
    heights, most = np.array(tile.heights, float), MAX_STEPPED_SIDE if tile.stepped else MAX_SIDE
    if heights.ndim != 2 or not heights.size or max(heights.shape) > most or not np.isfinite(heights).all():
        raise ConfigError(
            f"env.terrain.kind: {name} must give finite heights in from 1 to {most:,} rows and columns. "
            f"Their shape is {heights.shape}."
        )
    if not 0.02 <= tile.cell <= 100:
        raise ConfigError(f"env.terrain.kind: {name} must give a cell of 0.02 to 100 m, not {tile.cell}.")
    return replace(tile, heights=heights)


def _mirrored(picture: np.ndarray, cell: float) -> Tile:
    """Turn a map [rows from north to south, columns from west to east] into a tile, by mirroring it at its edges."""
    heights = picture[::-1].T
    return Tile(np.pad(heights, [(0, count - 2) for count in heights.shape], mode="reflect"), cell)
