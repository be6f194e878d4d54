"""Pictures of one robot: off screen, or in MuJoCo's viewer."""

from typing import Any

import mujoco
import numpy as np

from hotlap.errors import RunError
from hotlap.tasks.locomotion.robots.robot import FLOOR
from hotlap.tasks.locomotion.simulation.walker import Walker

WIDTH, HEIGHT = 640, 480
# MuJoCo hides geom groups from this one up. Files keep their collision shapes there, and may have no others.
HIDDEN_GROUPS = 3
ARROW_COLOUR = np.array([0.2, 0.85, 0.3, 1], np.float32)


class Camera:
    """A camera that follows the robot's base. A green arrow shows the commanded planar velocity."""

    elevation = -15  # The camera looks down by this many degrees.

    def __init__(self, walker: Walker) -> None:
        # The model is compiled again, as the fast physics has no shapes to draw.
        self._add_ground(spec := _with_scenery(walker.spec.copy()))
        self._model = spec.compile()
        self._data = mujoco.MjData(self._model)
        self._base = self._data.body(walker.base)
        self._distance = 0.65 + 2.6 * walker.standing_height
        # The arrow floats this far above the base, which keeps it clear of a humanoid's torso.
        self._above = 0.15 if len(walker.feet.bodies) > 2 else 0.85 * walker.standing_height
        self._renderer: mujoco.Renderer | None = None
        self._viewer: Any = None
        self._changed_fields: set[int] = set()

    def render(self, qpos: np.ndarray, command: np.ndarray) -> np.ndarray:
        self._pose(qpos)
        if self._renderer is None:
            try:
                self._renderer = mujoco.Renderer(self._model, HEIGHT, WIDTH)
            except Exception as error:  # Each OpenGL backend has errors of its own.
                raise RunError(f"MuJoCo can't draw here ({error}). See 'Watching it' in docs/locomotion.md.") from error
        self._renderer.update_scene(self._data, self._aim(mujoco.MjvCamera()))
        self._add_arrow(self._renderer.scene, command)
        self._draw_ground(self._renderer.scene)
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
            self._draw_ground(self._viewer.user_scn)
        while self._changed_fields:  # The viewer takes these in its own thread, which needs the lock.
            self._viewer.update_hfield(self._changed_fields.pop())
        self._viewer.sync()
        return True

    def close(self) -> None:
        for window in (self._renderer, self._viewer):
            if window is not None:
                window.close()

    def _add_ground(self, spec: mujoco.MjSpec) -> None:
        """Add to the model what a subclass needs to show other ground than the floor."""

    def _draw_ground(self, scene: mujoco.MjvScene) -> None:
        """Add to one picture the shapes of the ground that the model lacks."""

    def _field_changed(self, field: int) -> None:
        """Have a height field of the model drawn with its new heights. A renderer reads those only when it starts."""
        self._changed_fields.add(field)
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def _pose(self, qpos: np.ndarray) -> None:
        self._data.qpos[:] = qpos
        mujoco.mj_forward(self._model, self._data)

    def _aim(self, camera: mujoco.MjvCamera) -> mujoco.MjvCamera:
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, self._base.id
        camera.distance, camera.azimuth, camera.elevation = self._distance, 110, self.elevation
        return camera

    def _add_arrow(self, scene: mujoco.MjvScene, command: np.ndarray) -> None:
        start = self._base.xpos + np.array([0, 0, self._above])
        end = start + 0.6 * self._base.xmat.reshape(3, 3)[:, :2] @ command[:2]
        arrow, kind = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_ARROW
        mujoco.mjv_initGeom(arrow, kind, np.zeros(3), np.zeros(3), np.zeros(9), ARROW_COLOUR)
        mujoco.mjv_connector(arrow, kind, 0.008, start, end)
        scene.ngeom += 1


def _with_scenery(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    """Add a sky, a tiled floor and a light. A file that has a light keeps its own looks."""
    size = spec.visual.global_
    size.offwidth, size.offheight = max(size.offwidth, WIDTH), max(size.offheight, HEIGHT)
    if not any(geom.group < HIDDEN_GROUPS for geom in spec.geoms if geom.name != FLOOR):
        for geom in spec.geoms:
            geom.group = 0
    if spec.lights:
        return spec
    kinds, patterns = mujoco.mjtTexture, mujoco.mjtBuiltin
    for name, kind, pattern, first, second in (
        ("hotlap sky", kinds.mjTEXTURE_SKYBOX, patterns.mjBUILTIN_GRADIENT, (0.55, 0.7, 0.9), (0.95, 0.95, 1)),
        ("hotlap tiles", kinds.mjTEXTURE_2D, patterns.mjBUILTIN_CHECKER, (0.3, 0.33, 0.37), (0.38, 0.41, 0.45)),
    ):
        spec.add_texture(name=name, type=kind, builtin=pattern, rgb1=first, rgb2=second, width=128, height=128)
    material = spec.add_material(name="hotlap tiles", texuniform=True, texrepeat=(2, 2))
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "hotlap tiles"
    spec.geom(FLOOR).material = "hotlap tiles"
    spec.joints[0].parent.add_light(
        mode=mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM, pos=(0, -1, 3), dir=(0, 0.3, -1), cutoff=45
    )
    spec.visual.headlight.ambient = (0.4, 0.4, 0.4)
    spec.visual.quality.shadowsize, spec.visual.quality.offsamples = 2048, 2
    return spec
