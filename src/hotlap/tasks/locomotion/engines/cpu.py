"""MuJoCo itself, stepped on every core by mjbatch."""

from collections.abc import Mapping

import mjbatch
import mujoco
import numpy as np
import torch
from torch import Tensor

from hotlap.distributed.cores import usable_cores
from hotlap.tasks.locomotion.engines.engine import DERIVED, Engine, diverged
from hotlap.tasks.locomotion.simulation.scenery import DOWN, GROUND_GROUP

DIVERGENCE_WARNINGS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}")) for field in ("QPOS", "QVEL", "QACC")]


class CpuEngine(Engine):
    """It works on NumPy's views of the tensors, whose operations cost less at these sizes."""

    def __init__(self, model: mujoco.MjModel, slots: int, resting: np.ndarray) -> None:
        super().__init__(model, slots)
        self._batch, self._resting = mjbatch.Batch(model, slots, num_threads=usable_cores()), resting
        self._qpos, self._qvel, self._targets, self._state = map(self._batch.bind, ("qpos", "qvel", "ctrl", "state"))
        self._warnings = self._batch.bind("warning")  # [slots, kinds, (last info, count)]
        self._arrays = {name: self._batch.bind(name, np.float32) for name in DERIVED}
        self._arrays |= {"qpos": self._qpos.astype(np.float32), "qvel": self._qvel.astype(np.float32)}
        self.readings = {name: torch.from_numpy(array) for name, array in self._arrays.items()}

    def data(self, name: str) -> Tensor:
        return torch.from_numpy(self._batch.bind(name))

    def field(self, name: str) -> Tensor:
        return torch.from_numpy(self._batch.expand(name))

    def vary(self, fields: Mapping[str, Tensor]) -> None:
        for name, values in fields.items():
            self.field(name).copy_(values)
        if fields:
            self._batch.set_const()

    def step(self, targets: Tensor, delays: Tensor) -> None:
        periods, switch = np.divmod(np.rint(delays.numpy() / self.model.opt.timestep).astype(int), self.substeps)
        waiting = targets.numpy()
        # A call has a price for each robot in it. So a robot takes one call up to the substep at which its newer
        # targets arrive, and one for the rest.
        self._targets[:] = waiting[np.arange(self.slots), periods + (switch > 0)]
        for substeps in np.flatnonzero(np.bincount(switch)).tolist():
            slots = np.flatnonzero(switch == substeps)
            if substeps:
                self._batch.step(slots, nstep=substeps)
                self._targets[slots] = waiting[slots, periods[slots]]
            self._batch.step(slots, nstep=self.substeps - substeps)
        # MuJoCo itself would restart such a simulation, with only a warning.
        if len(failed := np.flatnonzero(self._warnings[:, DIVERGENCE_WARNINGS, 1].any(axis=1))):
            raise diverged(failed[0])
        self._read(slice(None))

    def restart(self, chosen: Tensor, qpos: Tensor, qvel: Tensor, targets: Tensor) -> None:
        slots = np.flatnonzero(chosen.numpy())
        self._state[slots], self._warnings[slots] = self._resting, 0
        for place, values in ((self._qpos, qpos), (self._qvel, qvel), (self._targets, targets)):
            place[slots] = values.numpy()[slots]

    def forward(self, chosen: Tensor) -> None:
        self._batch.forward(slots := np.flatnonzero(chosen.numpy()))
        self._read(slots)

    def _read(self, slots: np.ndarray | slice) -> None:
        """Fill the readings that mjbatch doesn't write itself."""
        self._arrays["qpos"][slots], self._arrays["qvel"][slots] = self._qpos[slots], self._qvel[slots]

    def rays(self, origins: Tensor, upward: bool, chosen: Tensor) -> tuple[Tensor, Tensor]:
        points, shape = np.ascontiguousarray(origins.numpy(), float), origins.shape[:2]
        distances, normals, slots = np.zeros(shape), np.zeros_like(points), np.flatnonzero(chosen.numpy())
        directions = np.tile(-DOWN if upward else DOWN, (*shape, 1))
        self._batch.rays(points, directions, distances, normal=normals, geomgroup=GROUND_GROUP, ids=slots)
        return torch.from_numpy(distances), torch.from_numpy(normals[..., 2])

    def save(self) -> np.ndarray:
        return self._state.copy()

    def load(self, state: np.ndarray) -> None:
        self._state[:] = state
