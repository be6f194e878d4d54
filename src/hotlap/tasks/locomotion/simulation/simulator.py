"""Many copies of one robot, stepped in parallel by mjbatch."""

import mjbatch
import mujoco
import numpy as np

from hotlap.distributed.cores import usable_cores
from hotlap.errors import GuardError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS
from hotlap.tasks.locomotion.simulation.feet import sole_points
from hotlap.tasks.locomotion.simulation.scenery import DOWN, GROUND_GROUP, surroundings
from hotlap.tasks.locomotion.simulation.walker import Walker

DIVERGENCE_WARNINGS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}")) for field in ("QPOS", "QVEL", "QACC")]


class Simulator:
    """One robot for each slot. `qpos` and `qvel` are live views in MuJoCo's layout: the base, and then the joints."""

    def __init__(self, walker: Walker, physics: str, slots: int) -> None:
        self.model, self._walker, self._feet = walker.model(physics), walker, walker.feet
        self._batch = mjbatch.Batch(self.model, slots, num_threads=usable_cores())
        self._substeps = round(CONTROL_SECONDS / self.model.opt.timestep)
        self.qpos, self.qvel = self._batch.bind("qpos"), self._batch.bind("qvel")
        self.state = self._batch.bind("state")  # This is all that the next step depends on.
        self._warnings = self._batch.bind("warning")  # [slots, kinds, (last info, count)]
        self._targets, self._positions, self._axes = map(self._batch.bind, ("ctrl", "xpos", "xmat"))
        self._resting = walker.resting_state(self.model)
        # The height of what each robot stands on, as `soles` last found it. It stays 0 where there is no scenery.
        self.ground = np.zeros(slots)

    def step(self, targets: np.ndarray) -> None:
        """Hold the joint targets for one control period, with the PD loop running at every substep."""
        self._targets[:] = targets
        self._batch.step(nstep=self._substeps)
        self._require_sane()

    def step_late(self, targets: np.ndarray, delays: np.ndarray) -> None:
        """Step with latency. `targets` [slots, periods, joints] come newest first, and act `delays` [slots] seconds
        late.
        """
        slots, late = np.arange(len(delays)), np.rint(delays / self.model.opt.timestep).astype(int)
        for substep in range(self._substeps):
            self._targets[:] = targets[slots, -((substep - late) // self._substeps)]
            self._batch.step()
        self._require_sane()

    def _require_sane(self) -> None:
        """Raise if the physics diverged. MuJoCo itself would restart the simulation, with only a warning."""
        diverged = np.flatnonzero(self._warnings[:, DIVERGENCE_WARNINGS, 1].any(axis=1))
        if len(diverged):
            raise GuardError(
                f"The physics diverged in slot {diverged[0]}. "
                "Try milder env.randomize settings or, for your own robot, a lower env.kp or env.physics=reference."
            )

    def place(self, slots: np.ndarray, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
        """Start these slots afresh, with the lowest foot just touching the ground, and return their `soles`."""
        self._batch.reset(slots)
        self.state[slots] = self._resting
        self.qpos[slots], self.qvel[slots] = qpos, qvel
        self._batch.forward(slots)
        soles = self.soles(slots)
        clearance = soles[..., 2].min(axis=1)
        self.qpos[slots, 2] -= clearance
        soles[..., 2] -= clearance[:, None]
        return soles

    def soles(self, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return each sole's middle in the world, with its least height above the ground: [slots, feet, 3].

        After a step, this lags by one substep.
        """
        offsets = np.einsum("sfij,fbj->sfbi", self.foot_axes(slots), self._feet.centers)
        centers = self._positions[slots].take(self._feet.bodies, axis=1)[:, :, None] + offsets
        points = sole_points(centers, self._feet.radii)
        if self._walker.has_scenery:
            heights = (self._clearances(slots, centers) - self._feet.radii).min(axis=-1)
            self.ground[slots] = (points[..., 2] - heights).mean(axis=1)
            points[..., 2] = heights
        return points

    def _clearances(self, slots: np.ndarray | slice, points: np.ndarray) -> np.ndarray:
        """Return how far points [slots, feet, balls, 3] are from the surface below each, along its normal."""
        lift = 0.15 * self._walker.standing_height  # Rays start higher up, as a point may have sunk into that surface.
        shape = (len(self.ground), points[0].size // 3)
        origins, distances, normals = np.zeros((*shape, 3)), np.zeros(shape), np.zeros((*shape, 3))
        origins[slots] = points.reshape(len(points), -1, 3) - lift * DOWN
        self._batch.rays(
            origins,
            np.tile(DOWN, (*shape, 1)),
            distances,
            normal=normals,
            geomgroup=GROUND_GROUP,
            ids=np.arange(len(self.ground))[slots],
        )
        return ((distances[slots] - lift) * np.abs(normals[slots, :, 2])).reshape(points.shape[:-1])

    def foot_axes(self, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self._axes[slots].take(self._feet.bodies, axis=1).reshape(-1, len(self._feet.bodies), 3, 3)

    def vary(self, friction: np.ndarray, base_mass: np.ndarray, kp: np.ndarray, kd: np.ndarray) -> None:
        """Give each slot its own feet's friction, and its own factors on the base's mass and on the gains."""
        model, expand = self.model, self._batch.expand
        self._vary_friction(friction)
        base = model.body_weldid == self._walker.base  # A file may keep the mass in bodies that are fixed to the base.
        expand("body_mass")[:, base] = model.body_mass[base] * base_mass[:, None]
        # A position actuator's force is gainprm[0] * target + biasprm[1] * angle + biasprm[2] * speed.
        expand("actuator_gainprm")[:, :, 0] = model.actuator_gainprm[:, 0] * kp[:, None]
        expand("actuator_biasprm")[:, :, 1] = model.actuator_biasprm[:, 1] * kp[:, None]
        expand("actuator_biasprm")[:, :, 2] = model.actuator_biasprm[:, 2] * kd[:, None]
        if (passive := self._walker.servos.kd_is_passive).any():
            dofs = self._walker.speeds[passive]
            expand("dof_damping")[:, dofs] = model.dof_damping[dofs] * kd[:, None]
            expand("actuator_damping")[:, passive] = model.actuator_damping[passive] * kd[:, None]
        self._batch.set_const()

    def _vary_friction(self, friction: np.ndarray) -> None:
        model, expand, config = self.model, self._batch.expand, self._walker.config
        feet = np.isin(model.body_weldid[model.geom_bodyid], model.body_weldid[self._feet.bodies])
        geoms = [*np.flatnonzero(feet), *surroundings(model)]
        pairs = np.isin(model.pair_geom1, geoms) & np.isin(model.pair_geom2, geoms)
        # Unless a range is given, a file's frictions keep their proportions, so that ice stays slippery.
        scaled = config.model and config.randomize.friction is None

        def varied(own: np.ndarray) -> np.ndarray:
            return np.multiply.outer(friction, own / self._walker.friction if scaled else np.ones_like(own))

        expand("geom_friction")[:, geoms, 0] = varied(model.geom_friction[geoms, 0])
        if pairs.any():
            expand("pair_friction")[:, pairs, :2] = varied(model.pair_friction[pairs, :2])
        if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_OVERRIDE):
            expand("o_friction")[:, :2] = varied(model.opt.o_friction[:2])
