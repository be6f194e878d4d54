"""Many copies of one robot, stepped in parallel by mjbatch."""

import mjbatch
import mujoco
import numpy as np

from hotlap.errors import GuardError
from hotlap.tasks.locomotion.model import build_model
from hotlap.tasks.locomotion.robot import Robot

CONTROL_SECONDS = 0.02
DIVERGENCE_WARNINGS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}")) for field in ("QPOS", "QVEL", "QACC")]


class Simulator:
    """`qpos` and `qvel` are live views, in MuJoCo's layout: the floating base, then one entry per joint."""

    def __init__(self, robot: Robot, physics: str, slots: int) -> None:
        self.model = build_model(robot, physics)
        self._batch = mjbatch.Batch(self.model, slots)
        self._substeps = round(CONTROL_SECONDS / self.model.opt.timestep)
        self._feet = [self.model.geom(f"{link.name}_foot").id for link in robot.links if link.foot]
        self._base = self.model.body(robot.links[0].name).id
        self._foot_radius = np.array([foot.radius for foot in robot.feet])
        self.qpos, self.qvel = self._batch.bind("qpos"), self._batch.bind("qvel")
        self.state = self._batch.bind("state")  # all that the next step depends on
        self._warnings = self._batch.bind("warning")  # [slots, kinds, (last info, count)]
        self._targets, self._geom_positions = self._batch.bind("ctrl"), self._batch.bind("geom_xpos")

    def step(self, targets: np.ndarray) -> None:
        """Hold the joint targets for one control period, with the PD loop running at every substep."""
        self._targets[:] = targets
        self._batch.step(nstep=self._substeps)
        # MuJoCo answers a non-finite or huge state by restarting the simulation, with only a warning.
        diverged = np.flatnonzero(self._warnings[:, DIVERGENCE_WARNINGS, 1].any(axis=1))
        if len(diverged):
            raise GuardError(f"The physics diverged in slot {diverged[0]}. Try milder env.randomize settings.")

    def place(self, slots: np.ndarray, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
        """Start these slots afresh, with the lowest foot just touching the floor. Returns their soles."""
        self._batch.reset(slots)
        self.qpos[slots], self.qvel[slots] = qpos, qvel
        self._batch.forward(slots)
        soles = self.soles(slots)
        clearance = soles[..., 2].min(axis=1)
        self.qpos[slots, 2] -= clearance
        soles[..., 2] -= clearance[:, None]
        return soles

    def soles(self, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The lowest point of each foot, in the world: [slots, feet, 3]. After a step it lags by one substep."""
        points = self._geom_positions[slots].take(self._feet, axis=1)
        points[..., 2] -= self._foot_radius
        return points

    def vary(self, friction: np.ndarray, base_mass: np.ndarray, kp: np.ndarray, kd: np.ndarray) -> None:
        """Give each slot its own feet's friction, and its own factors on the base's mass and on the gains."""
        model, expand = self.model, self._batch.expand
        expand("geom_friction")[:, self._feet, 0] = friction[:, None]
        expand("body_mass")[:, self._base] = model.body_mass[self._base] * base_mass
        # A position actuator's force is gainprm[0] * target + biasprm[1] * angle + biasprm[2] * speed.
        expand("actuator_gainprm")[:, :, 0] = model.actuator_gainprm[:, 0] * kp[:, None]
        expand("actuator_biasprm")[:, :, 1] = model.actuator_biasprm[:, 1] * kp[:, None]
        expand("actuator_biasprm")[:, :, 2] = model.actuator_biasprm[:, 2] * kd[:, None]
        self._batch.set_const()
