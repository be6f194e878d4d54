"""Pictures of one robot: off screen, or in MuJoCo's viewer."""

from typing import Any

import mujoco
import numpy as np

from hotlap.errors import RunError
from hotlap.tasks.locomotion.model import build_model
from hotlap.tasks.locomotion.robot import Robot

WIDTH, HEIGHT = 640, 480
ARROW_COLOUR = np.array([0.2, 0.85, 0.3, 1], np.float32)


class Camera:
    """Follows the base. A green arrow shows the commanded planar velocity."""

    def __init__(self, robot: Robot) -> None:
        self._model = build_model(robot, "reference")  # the fast one has no shapes to draw
        self._data = mujoco.MjData(self._model)
        self._base = self._data.body(robot.links[0].name)
        self._distance = 5 * robot.standing_height
        self._renderer: mujoco.Renderer | None = None
        self._viewer: Any = None

    def render(self, qpos: np.ndarray, command: np.ndarray) -> np.ndarray:
        if self._renderer is None:
            try:
                self._renderer = mujoco.Renderer(self._model, HEIGHT, WIDTH)
            except Exception as error:  # each OpenGL backend has errors of its own
                raise RunError(f"MuJoCo can't draw here ({error}). See 'Watching it' in docs/locomotion.md.") from error
        self._pose(qpos)
        self._renderer.update_scene(self._data, self._aim(mujoco.MjvCamera()))
        self._add_arrow(self._renderer.scene, command)
        return self._renderer.render()

    def show(self, qpos: np.ndarray, command: np.ndarray) -> bool:
        if self._viewer is None:
            from mujoco import viewer

            self._viewer = viewer.launch_passive(self._model, self._data, show_left_ui=False, show_right_ui=False)
            self._aim(self._viewer.cam)
        if not self._viewer.is_running():
            return False
        with self._viewer.lock():
            self._pose(qpos)
            self._viewer.user_scn.ngeom = 0
            self._add_arrow(self._viewer.user_scn, command)
        self._viewer.sync()
        return True

    def close(self) -> None:
        for window in (self._renderer, self._viewer):
            if window is not None:
                window.close()

    def _pose(self, qpos: np.ndarray) -> None:
        self._data.qpos[:] = qpos
        mujoco.mj_forward(self._model, self._data)

    def _aim(self, camera: mujoco.MjvCamera) -> mujoco.MjvCamera:
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, self._base.id
        camera.distance, camera.azimuth, camera.elevation = self._distance, 110, -15
        return camera

    def _add_arrow(self, scene: mujoco.MjvScene, command: np.ndarray) -> None:
        start = self._base.xpos + np.array([0, 0, 0.15])
        end = start + 0.6 * self._base.xmat.reshape(3, 3)[:, :2] @ command[:2]
        arrow, kind = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_ARROW
        mujoco.mjv_initGeom(arrow, kind, np.zeros(3), np.zeros(3), np.zeros(9), ARROW_COLOUR)
        mujoco.mjv_connector(arrow, kind, 0.008, start, end)
        scene.ngeom += 1
