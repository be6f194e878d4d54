"""Pictures of a robot, with the pose that the clip asks for drawn over it."""

import mujoco
import numpy as np

from hotlap.tasks.locomotion.camera import Camera
from hotlap.tasks.locomotion.simulation.walker import Walker

GHOST_COLOUR = (0.2, 0.85, 0.3, 0.3)


class GhostCamera(Camera):
    """A camera whose second argument is a pose, which it shows as a green, translucent robot in place of the arrow."""

    def __init__(self, walker: Walker) -> None:
        super().__init__(walker)
        self._ghost = mujoco.MjData(self._model)

    def _add_arrow(self, scene: mujoco.MjvScene, command: np.ndarray) -> None:
        self._ghost.qpos[:] = command
        mujoco.mj_kinematics(self._model, self._ghost)
        first, moving = scene.ngeom, mujoco.mjtCatBit.mjCAT_DYNAMIC
        mujoco.mjv_addGeoms(self._model, self._ghost, mujoco.MjvOption(), mujoco.MjvPerturb(), moving, scene)
        for geom in scene.geoms[first : scene.ngeom]:
            geom.rgba, geom.transparent, geom.category = GHOST_COLOUR, True, mujoco.mjtCatBit.mjCAT_DECOR
