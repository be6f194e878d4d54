"""Many copies of one robot, stepped in parallel by mjbatch."""

from collections.abc import Mapping

import mjbatch
import mujoco
import numpy as np
import torch
from torch import Tensor

from hotlap.distributed.cores import usable_cores
from hotlap.errors import GuardError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS
from hotlap.tasks.locomotion.simulation.scenery import DOWN, GROUND_GROUP, in_robot
from hotlap.tasks.locomotion.simulation.walker import Walker

DIVERGENCE_WARNINGS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}")) for field in ("QPOS", "QVEL", "QACC")]
EVERY_SLOT = slice(None)


class Simulator:
    """One robot for each slot. `qpos` and `qvel` are live views in MuJoCo's layout: the base, and then the joints.

    Attributes:
        readings: What terms are computed from, by MuJoCo's names, as float32 tensors [slots, ...] that stay in place.
            They are up to date after `step` and `place`.
    """

    def __init__(self, walker: Walker, physics: str, slots: int) -> None:
        self._walker, self._feet, self.slots = walker, walker.feet, slots
        self.model = self._compile(walker, physics)
        self._batch = mjbatch.Batch(self.model, slots, num_threads=usable_cores())
        self._substeps = round(CONTROL_SECONDS / self.model.opt.timestep)
        self.qpos, self.qvel, self._targets = map(self._batch.bind, ("qpos", "qvel", "ctrl"))
        self.state = self._batch.bind("state")  # This is all that the next step depends on.
        self._warnings = self._batch.bind("warning")  # [slots, kinds, (last info, count)]
        self._arrays = {name: self._batch.bind(name, np.float32) for name in ("xpos", "xmat", "qfrc_actuator")}
        self._arrays |= {"qpos": self.qpos.astype(np.float32), "qvel": self.qvel.astype(np.float32)}
        if walker.has_scenery:
            self._arrays["clearances"] = np.zeros((slots, len(self._feet.bodies)), np.float32)
        self.readings = {name: torch.from_numpy(array) for name, array in self._arrays.items()}
        self._resting, self._own_bodies = walker.resting_state(self.model), torch.from_numpy(in_robot(self.model))

    def _compile(self, walker: Walker, physics: str) -> mujoco.MjModel:
        return walker.model(physics)

    def _before_physics(self, slots: np.ndarray | slice) -> None:
        """Prepare these slots, whose `qpos` is up to date, for a step or for a restart."""

    def ground_heights(self, points: Tensor) -> Tensor:
        """Return the ground's height [slots, ...] at points [slots, ..., 2]. This becomes part of a compiled step."""
        return torch.zeros_like(points[..., 0])

    def step(self, targets: np.ndarray) -> None:
        """Hold the joint targets [slots, joints] for one control period, with the PD loop running at every substep."""
        self.step_late(targets[:, None], np.zeros(self.slots))

    def step_late(self, targets: np.ndarray, delays: np.ndarray) -> None:
        """Step with latency. `targets` [slots, periods, joints] come newest first, and act `delays` [slots] late."""
        self._before_physics(EVERY_SLOT)
        periods, switch = np.divmod(np.rint(delays / self.model.opt.timestep).astype(int), self._substeps)
        slots = np.arange(self.slots)
        # A call has a price for each robot in it. So a robot takes one call up to the substep at which its newer
        # targets arrive, and one for the rest.
        self._targets[:] = targets[slots, periods + (switch > 0)]
        for substeps in np.flatnonzero(np.bincount(switch)).tolist():
            chosen = np.flatnonzero(switch == substeps)
            if substeps:
                self._batch.step(chosen, nstep=substeps)
                self._targets[chosen] = targets[chosen, periods[chosen]]
            self._batch.step(chosen, nstep=self._substeps - substeps)
        self._require_sane()
        self.read()

    def kick(self, changes: np.ndarray) -> None:
        """Add [slots, 6] to the bases' linear and angular velocities."""
        self.qvel[:, :6] += changes

    def read(self, slots: np.ndarray | slice = EVERY_SLOT) -> None:
        """Bring those of the `readings` up to date that mjbatch doesn't write itself."""
        self._arrays["qpos"][slots], self._arrays["qvel"][slots] = self.qpos[slots], self.qvel[slots]
        if "clearances" in self._arrays:
            self._arrays["clearances"][slots] = self._foot_clearances(slots)

    def _require_sane(self) -> None:
        """Raise if the physics diverged. MuJoCo itself would restart the simulation, with only a warning."""
        diverged = np.flatnonzero(self._warnings[:, DIVERGENCE_WARNINGS, 1].any(axis=1))
        if len(diverged):
            raise GuardError(
                f"The physics diverged in slot {diverged[0]}. "
                "Try milder env.randomize settings or, for your own robot, a lower env.kp or env.physics=reference."
            )

    def place(self, restarting: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        """Start the slots afresh that `restarting` [slots] marks, from their rows of `qpos` and `qvel` [slots, ...]."""
        if not len(slots := np.flatnonzero(restarting.numpy())):
            return
        self.state[slots], self._warnings[slots] = self._resting, 0
        self.qpos[slots], self.qvel[slots] = qpos.numpy()[slots], qvel.numpy()[slots]
        self._targets[slots] = self.qpos[slots][:, self._walker.angles]
        self._before_physics(slots)
        self._batch.forward(slots)
        self.read(slots)

    def lower(self, distances: Tensor) -> None:
        """Move the robots down by `distances` [slots]. `lower_readings` does the same to what terms see."""
        self.qpos[:, 2] -= distances.numpy()

    def lower_readings(self, distances: Tensor) -> None:
        """This becomes part of a compiled step, and saves a second pass of MuJoCo's kinematics."""
        self.readings["qpos"][:, 2] -= distances
        self.readings["xpos"][..., 2] -= distances[:, None] * self._own_bodies
        if "clearances" in self.readings:
            self.readings["clearances"] -= distances[:, None]

    def _foot_clearances(self, slots: np.ndarray | slice) -> np.ndarray:
        """Return each sole's least height [slots, feet] above the scenery."""
        positions, axes = (self._arrays[name][slots][:, self._feet.bodies] for name in ("xpos", "xmat"))
        offsets = self._feet.centers @ axes.reshape(*axes.shape[:2], 3, 3).swapaxes(2, 3)
        return (self._clearances(slots, positions[:, :, None] + offsets) - self._feet.radii).min(axis=-1)

    def _clearances(self, slots: np.ndarray | slice, points: np.ndarray) -> np.ndarray:
        """Return how far points [slots, feet, balls, 3] are from the surface below each, along its normal."""
        lift = 0.15 * self._walker.standing_height  # Rays start higher up, as a point may have sunk into that surface.
        shape = (self.slots, points[0].size // 3)
        origins, distances, normals = np.zeros((*shape, 3)), np.zeros(shape), np.zeros((*shape, 3))
        origins[slots] = points.reshape(len(points), -1, 3) - lift * DOWN
        self._batch.rays(
            origins,
            np.tile(DOWN, (*shape, 1)),
            distances,
            normal=normals,
            geomgroup=GROUND_GROUP,
            ids=np.arange(self.slots)[slots],
        )
        return ((distances[slots] - lift) * np.abs(normals[slots, :, 2])).reshape(points.shape[:-1])

    def vary(self, fields: Mapping[str, Tensor]) -> None:
        """Give each slot its own values [slots, ...] of these fields of MuJoCo's model."""
        for name, values in fields.items():
            self._batch.expand(name)[:] = values.numpy()
        if fields:
            self._batch.set_const()
