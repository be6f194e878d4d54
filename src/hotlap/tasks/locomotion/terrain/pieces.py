"""The geoms that are a robot's ground in MuJoCo: a few boxes and one height field, which follow the robot about.

Each fixed geom would slow every step of every robot. These are moved onto the ground within the robot's reach before
each control step, which is exact, and costs the same however large the terrain is.
"""

import math

import mujoco
import numpy as np
import torch
from torch import Tensor

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.engines.engine import Engine
from hotlap.tasks.locomotion.robots.robot import FLOOR
from hotlap.tasks.locomotion.simulation.feet import Feet
from hotlap.tasks.locomotion.terrain.boxes import cover, window
from hotlap.tasks.locomotion.terrain.contacts import copy_surface
from hotlap.tasks.locomotion.terrain.ground import Ground

THICKNESS = 0.5  # The ground is solid for this many metres below its lowest point nearby.
MAX_RADIUS = 12  # Boxes cover at most this many cells on each side of a robot.
SHALLOWEST_BACKSTOP = 0.015
PARKED = -1e4  # A piece that a robot has no use for waits at this height.


class Boxes:
    """The boxes of stairs and blocks."""

    def __init__(self, ground: Ground, reach: float) -> None:
        covers: list[np.ndarray] = []
        firsts, relief = [], 0.0
        for tile, sizes in zip(ground.tiles, ground.sizes, strict=True):
            firsts.append(len(covers))
            if not tile.stepped:
                covers.append(np.zeros((0, 5)))
                continue
            if (radius := math.ceil(reach / tile.cell)) > MAX_RADIUS:
                raise ConfigError(
                    f"This robot reaches {reach:.1f} m, which is more than {MAX_RADIUS} steps of {tile.cell:g} m. "
                    "Raise env.terrain.tread, or the cell of your own tile."
                )
            for cell in np.ndindex(tile.heights.shape):
                boxes = cover(window(tile.heights, np.array(cell), radius))
                covers.append((boxes - [radius, radius, 0, 0, 0]) * ([tile.cell] * 4 + [1]))
                relief = max(relief, sizes[-1] * np.ptp(boxes[:, 4]))
        self._firsts, self._half_depth = torch.tensor(firsts), float(relief + THICKNESS) / 2
        self._cells = torch.tensor([[tile.cell] for tile in ground.tiles], dtype=torch.float64)
        self._counts = torch.tensor([tile.heights.shape if tile.stepped else (1, 1) for tile in ground.tiles])
        self._factors = torch.as_tensor(ground.sizes)
        # These are the boxes [cells, boxes, 5] around each cell of each tile, measured from that cell's corner.
        table = np.tile([0, 0, 0.01, 0.01, np.nan], (len(covers), max(map(len, covers)), 1))
        for row, boxes in zip(table, covers, strict=True):
            row[: len(boxes)] = boxes
        self._table, self._largest = torch.as_tensor(table), table[..., 2:4].max((0, 1), initial=0)
        self._names = [f"hotlap box {index}" for index in range(self._table.shape[1])]

    def add_to(self, spec: mujoco.MjSpec) -> list[mujoco.MjsGeom]:
        # MuJoCo's tree of bounds is the same for all robots, so it is built for the largest box.
        size = (*self._largest, self._half_depth)
        return [_add_piece(spec, name, type=mujoco.mjtGeom.mjGEOM_BOX, size=size) for name in self._names]

    def bind(self, engine: Engine) -> None:
        geoms, mocaps = _ids(engine.model, self._names)
        self._positions, self._sizes = engine.data("mocap_pos")[:, mocaps], engine.field("geom_size")[:, geoms, :2]
        self._bounds = engine.field("geom_aabb").flatten(2)[:, geoms, 3:5]

    def move(self, bases: Tensor, kind: Tensor, level: Tensor) -> None:
        """Put the boxes around the robots' bases [slots, 2]."""
        cell, counts = self._cells[kind], self._counts[kind]
        cells = (bases / cell).floor()
        row, column = (cells.long() % counts).unbind(1)
        boxes = self._table.index_select(0, self._firsts[kind] + row * counts[:, 1] + column)
        self._positions[..., :2] = boxes[..., :2] + (cells * cell)[:, None]
        middles = boxes[..., 4] * self._factors[kind, level][:, None] - self._half_depth
        self._positions[..., 2] = middles.nan_to_num(PARKED)  # An unused box's top is not a number.
        self._sizes[:] = self._bounds[:] = boxes[..., 2:4]


class Field:
    """The height field of slopes, noise and files. It has one tile, with a margin as wide as the robot's reach."""

    NAME = "hotlap field"

    def __init__(self, ground: Ground, reach: float) -> None:
        self._ground, self._grids = ground, {}
        for kind, tile in enumerate(ground.tiles):
            if not tile.stepped:
                margin = math.ceil(reach / tile.cell)
                self._grids[kind] = np.pad(tile.heights, (margin, margin + 1), mode="wrap")
        self._periods = torch.as_tensor(np.array([np.multiply(tile.heights.shape, tile.cell) for tile in ground.tiles]))
        # These are the field's lowest height and its number among MuJoCo's, each [kinds, levels].
        self._bottoms, self._assets = np.full(ground.sizes.shape, PARKED), np.zeros(ground.sizes.shape, int)

    def add_to(self, spec: mujoco.MjSpec) -> list[mujoco.MjsGeom]:
        """Add an asset for each kind and level. Only a kind's first has room for heights, which the others share."""
        sizes = []
        for kind, grid in self._grids.items():
            half_lengths = (np.array(grid.shape) - 1) * self._ground.tiles[kind].cell / 2
            for level, size in enumerate(self._ground.sizes[kind]):
                sizes.append([*half_lengths, max(size * np.ptp(grid), 1e-6), THICKNESS])
                add_field(spec, f"{self.NAME} {kind} {level}", sizes[-1], (2, 2) if level else grid.shape)
        # MuJoCo's bounds are the same for all robots, so the geom starts with a field that would hold any other.
        add_field(spec, self.NAME, np.max(sizes, axis=0), (2, 2))
        return [_add_piece(spec, self.NAME, type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname=self.NAME)]

    def fill(self, model: mujoco.MjModel) -> None:
        """Write the heights into the compiled model."""
        self._assets[:] = model.hfield(self.NAME).id
        for kind, grid in self._grids.items():
            assets = [model.hfield(f"{self.NAME} {kind} {level}").id for level in range(self._ground.levels)]
            model.hfield(assets[0]).data[:] = (grid.T - grid.min()) / (np.ptp(grid) or 1)
            for column in (model.hfield_adr, model.hfield_nrow, model.hfield_ncol):
                column[assets] = column[assets[0]]
            self._assets[kind], self._bottoms[kind] = assets, grid.min() * self._ground.sizes[kind]

    def bind(self, engine: Engine) -> None:
        geom, mocap = _ids(engine.model, [self.NAME])
        self._positions, self._chosen = engine.data("mocap_pos")[:, mocap.start], engine.field("geom_dataid")[:, geom]
        self._choices = torch.as_tensor(np.stack([self._bottoms, self._assets], -1))

    def move(self, bases: Tensor, kind: Tensor, level: Tensor) -> None:
        """Put each field on the repeat of its tile that the robot's base [slots, 2] is over."""
        periods = self._periods[kind]
        self._positions[:, :2] = ((bases / periods).floor() + 0.5) * periods
        self._positions[:, 2], self._chosen[:, 0] = self._choices[kind, level].unbind(1)


class Backstops:
    """A level plane just beneath the field under each foot, which only that foot touches.

    To MuJoCo, a height field is a prism for each triangle. A small foot that lands hard and sinks deeper than its
    radius is pushed sideways by the prisms' inner walls, and is wedged between them. These planes keep it higher.
    """

    def __init__(self, ground: Ground, feet: Feet) -> None:
        self._ground, self._feet = ground, feet
        self._names = [f"hotlap backstop {index}" for index in range(len(feet.bodies))]
        self._depth = max(0.8 * float(feet.radii.max()), SHALLOWEST_BACKSTOP)
        self._stepped = torch.tensor([tile.stepped for tile in ground.tiles])

    def add_to(self, spec: mujoco.MjSpec, whole: mujoco.MjSpec) -> None:
        """Add the planes to `spec`, which is a copy of the robot's description `whole`."""
        model, defaults = whole.compile(), mujoco.MjSpec().default
        geoms = {original.id: geom for original, geom in zip(whole.geoms, spec.geoms, strict=False)}
        hard = {"solimp": (0.99, 0.99, 0.001, 0.5, 2), "solref": (2 * spec.option.timestep, 1)}
        for name, foot in zip(self._names, self._feet.bodies, strict=True):
            body = spec.worldbody.add_body(name=name, mocap=True, pos=(0, 0, PARKED))
            body.add_geom(
                defaults, name=name, type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), contype=0, conaffinity=0
            )
            for sole in self._feet.geoms:
                if model.body_weldid[model.geom_bodyid[sole]] == model.body_weldid[foot]:
                    geoms[sole].name = geoms[sole].name or f"hotlap sole {sole}"
                    spec.add_pair(defaults, geomname1=geoms[sole].name, geomname2=name, condim=1, **hard)

    def bind(self, engine: Engine) -> None:
        self._heights = engine.data("mocap_pos")[:, _ids(engine.model, self._names)[1], 2]

    def move(self, balls: Tensor, kind: Tensor, level: Tensor) -> None:
        """Put the planes beneath the soles' balls [slots, feet, balls, 3]. Checkpoints keep them in MuJoCo's state."""
        heights = self._ground.heights(balls[..., :2].float(), kind, level).amin(-1)
        self._heights[:] = torch.where(self._stepped[kind][:, None], PARKED, heights - self._depth)


def add_field(spec: mujoco.MjSpec, name: str, size: np.ndarray | list[float], shape: tuple[int, ...]) -> None:
    """Add a level height field with `shape` heights along x and y. MuJoCo's rows run along y."""
    spec.add_hfield(name=name, size=size, ncol=shape[0], nrow=shape[1], userdata=np.zeros(math.prod(shape)))


def _add_piece(spec: mujoco.MjSpec, name: str, **shape: object) -> mujoco.MjsGeom:
    # A file's own defaults are meant for its own elements.
    defaults = mujoco.MjSpec().default
    geom = spec.worldbody.add_body(name=name, mocap=True).add_geom(defaults, name=name, **shape)
    copy_surface(spec.geom(FLOOR), geom)
    return geom


def _ids(model: mujoco.MjModel, names: list[str]) -> tuple[slice, slice]:
    """Return where pieces that were added one after another lie among the geoms, and among the mocap bodies."""
    geom, mocap = model.geom(names[0]).id, model.body(names[0]).mocapid[0]
    return slice(geom, geom + len(names)), slice(mocap, mocap + len(names))
