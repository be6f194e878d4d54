"""Many copies of one robot, stepped in parallel by mjbatch."""

import mjbatch
import mujoco
import numpy as np

from hotlap.accel.cores import usable_cores
from hotlap.errors import GuardError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS
from hotlap.tasks.locomotion.feet import sole_points
from hotlap.tasks.locomotion.robot import FLOOR
from hotlap.tasks.locomotion.walker import Walker

DIVERGENCE_WARNINGS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}")) for field in ("QPOS", "QVEL", "QACC")]


class Simulator:
    """`qpos` and `qvel` are live views, in MuJoCo's layout: the floating base, then the joints."""

    def __init__(self, walker: Walker, physics: str, slots: int) -> None:
        self.model, self._feet, self._base = walker.model(physics), walker.feet, walker.base
        self._batch = mjbatch.Batch(self.model, slots, num_threads=usable_cores())
        self._substeps = round(CONTROL_SECONDS / self.model.opt.timestep)
        self.qpos, self.qvel = self._batch.bind("qpos"), self._batch.bind("qvel")
        self.state = self._batch.bind("state")  # all that the next step depends on
        self._warnings = self._batch.bind("warning")  # [slots, kinds, (last info, count)]
        self._targets, self._positions, self._axes = map(self._batch.bind, ("ctrl", "xpos", "xmat"))

    def step(self, targets: np.ndarray) -> None:
        """Hold the joint targets for one control period, with the PD loop running at every substep."""
        self._targets[:] = targets
        self._batch.step(nstep=self._substeps)
        self._require_sane()

    def step_late(self, targets: np.ndarray, delays: np.ndarray) -> None:
        """targets: [slots, periods, joints], newest first. Each takes effect `delays` [slots] seconds late."""
        slots, late = np.arange(len(delays)), np.rint(delays / self.model.opt.timestep).astype(int)
        for substep in range(self._substeps):
            self._targets[:] = targets[slots, -((substep - late) // self._substeps)]
            self._batch.step()
        self._require_sane()

    def _require_sane(self) -> None:
        """MuJoCo answers a non-finite or huge state by restarting the simulation, with only a warning."""
        diverged = np.flatnonzero(self._warnings[:, DIVERGENCE_WARNINGS, 1].any(axis=1))
        if len(diverged):
            raise GuardError(
                f"The physics diverged in slot {diverged[0]}. "
                "Try milder env.randomize settings or, for your own robot, a lower env.kp or env.physics=reference."
            )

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
        """Each sole's middle and lowest height, in the world: [slots, feet, 3]. After a step it lags by one substep."""
        offsets = np.einsum("sfij,fbj->sfbi", self.foot_axes(slots), self._feet.centers)
        return sole_points(
            self._positions[slots].take(self._feet.bodies, axis=1)[:, :, None] + offsets, self._feet.radii
        )

    def foot_axes(self, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self._axes[slots].take(self._feet.bodies, axis=1).reshape(-1, len(self._feet.bodies), 3, 3)

    def vary(self, friction: np.ndarray, base_mass: np.ndarray, kp: np.ndarray, kd: np.ndarray) -> None:
        """Give each slot its own feet's friction, and its own factors on the base's mass and on the gains."""
        model, expand = self.model, self._batch.expand
        rubbing = [*np.flatnonzero(np.isin(model.geom_bodyid, self._feet.bodies)), model.geom(FLOOR).id]
        expand("geom_friction")[:, rubbing, 0] = friction[:, None]
        if (pairs := np.isin(model.pair_geom1, rubbing) & np.isin(model.pair_geom2, rubbing)).any():
            expand("pair_friction")[:, pairs, :2] = friction[:, None, None]
        expand("body_mass")[:, self._base] = model.body_mass[self._base] * base_mass
        # A position actuator's force is gainprm[0] * target + biasprm[1] * angle + biasprm[2] * speed.
        expand("actuator_gainprm")[:, :, 0] = model.actuator_gainprm[:, 0] * kp[:, None]
        expand("actuator_biasprm")[:, :, 1] = model.actuator_biasprm[:, 1] * kp[:, None]
        expand("actuator_biasprm")[:, :, 2] = model.actuator_biasprm[:, 2] * kd[:, None]
        self._batch.set_const()
