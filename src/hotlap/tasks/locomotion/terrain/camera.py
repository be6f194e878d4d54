"""Pictures of one robot on its tile."""

import math

import mujoco
import numpy as np

from hotlap.tasks.locomotion.camera import Camera
from hotlap.tasks.locomotion.robots.robot import FLOOR
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.terrain.boxes import cover, window
from hotlap.tasks.locomotion.terrain.pieces import PARKED, THICKNESS, add_field
from hotlap.tasks.locomotion.terrain.simulators import TileSimulator

SIGHT = 8.0  # The ground is drawn for this many metres around the robot, or for MAX_RADIUS cells if those are fewer.
MAX_RADIUS, MAX_STEPPED_RADIUS = 200, 30
FIELD = "hotlap ground"
LOW_COLOUR, HIGH_COLOUR = np.array([0.27, 0.32, 0.38, 1]), np.array([0.5, 0.52, 0.52, 1])


class TileCamera(Camera):
    """Shows the ground around the first slot's robot, which is laid out anew whenever the robot has gone far."""

    elevation = -25

    def __init__(self, walker: Walker, simulator: TileSimulator) -> None:
        self._simulator, self._ground = simulator, simulator.ground
        smooth = [tile.cell for tile in self._ground.tiles if not tile.stepped]
        self._field_radius = min(math.ceil(SIGHT / min(smooth, default=SIGHT)), MAX_RADIUS)
        self._tile, self._center, self._slack = (-1, -1), np.zeros(2), 0.0
        self._boxes: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # Each has a size, a place and a colour.
        super().__init__(walker)

    def _add_ground(self, spec: mujoco.MjSpec) -> None:
        floor = spec.geom(FLOOR)
        add_field(spec, FIELD, [1, 1, 1, THICKNESS], (2 * self._field_radius + 1,) * 2)
        body = spec.worldbody.add_body(name=FIELD, mocap=True)
        body.add_geom(
            mujoco.MjSpec().default, type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname=FIELD, material=floor.material
        )
        floor.group = 5
        spec.stat.extent = 2  # MuJoCo would scale its shadows and its range of sight by the field's first size.

    def _pose(self, qpos: np.ndarray) -> None:
        tile = int(self._simulator.kind[0]), int(self._simulator.level[0])
        if tile != self._tile or np.abs(qpos[:2] - self._center).max() > self._slack:
            self._tile, self._center = tile, qpos[:2].copy()
            self._lay_out(*tile)
        super()._pose(qpos)

    def _lay_out(self, kind: int, level: int) -> None:
        tile, size = self._ground.tiles[kind], self._ground.sizes[kind, level]
        radius = min(math.ceil(SIGHT / tile.cell), MAX_STEPPED_RADIUS) if tile.stepped else self._field_radius
        cell = np.floor(self._center / tile.cell).astype(int)
        heights = size * window(tile.heights, cell, radius)
        self._slack, self._boxes = radius * tile.cell / 4, []
        place = self._data.mocap_pos[self._model.body(FIELD).mocapid[0]]
        if tile.stepped:
            place[2], bottom = PARKED, heights.min() - THICKNESS
            ranks = np.unique(heights)
            for x, y, half_x, half_y, top in cover(heights):
                middle = (cell - radius + [x, y]) * tile.cell
                # Neighbouring steps differ in shade, so that their edges show from above.
                colour = LOW_COLOUR + (HIGH_COLOUR - LOW_COLOUR) * (np.searchsorted(ranks, top) % 3 / 2)
                half_size = np.array([half_x * tile.cell, half_y * tile.cell, (top - bottom) / 2])
                self._boxes.append((half_size, np.array([*middle, (top + bottom) / 2]), colour.astype(np.float32)))
        else:
            field, relief = self._model.hfield(FIELD), max(np.ptp(heights), 1e-6)
            field.size[:3], field.data[:] = (*[radius * tile.cell] * 2, relief), (heights.T - heights.min()) / relief
            place[:] = *(cell * tile.cell), heights.min()
            self._field_changed(field.id)

    def _draw_ground(self, scene: mujoco.MjvScene) -> None:
        for half_size, middle, colour in self._boxes[: scene.maxgeom - scene.ngeom]:
            box = scene.geoms[scene.ngeom]
            mujoco.mjv_initGeom(box, mujoco.mjtGeom.mjGEOM_BOX, half_size, middle, np.eye(3).ravel(), colour)
            box.specular, scene.ngeom = 0, scene.ngeom + 1
