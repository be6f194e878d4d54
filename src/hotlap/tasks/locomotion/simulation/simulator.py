"""Many copies of one robot, on whichever engine the settings choose."""

import mujoco
import numpy as np
import torch
from torch import Tensor

from hotlap.errors import require_extra
from hotlap.tasks.locomotion.config import LeggedConfig
from hotlap.tasks.locomotion.engines.cpu import CpuEngine
from hotlap.tasks.locomotion.engines.engine import Engine
from hotlap.tasks.locomotion.simulation.scenery import in_robot
from hotlap.tasks.locomotion.simulation.walker import Walker


def simulation_device(config: LeggedConfig) -> torch.device:
    """Return where the robots are simulated. Warp takes this process's GPU, or the CPU if there is none."""
    on_gpu = config.backend == "warp" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class Simulator:
    """One robot for each slot. Make and use it where PyTorch's default device is `simulation_device`.

    Attributes:
        readings: What terms are computed from, by MuJoCo's names, as float32 tensors [slots, ...] that stay in place.
            They are up to date after `step` and `place`.
    """

    def __init__(self, walker: Walker, physics: str, slots: int) -> None:
        self._walker, self.slots = walker, slots
        self.model = self._compile(walker, physics)
        self.engine = _make_engine(self.model, walker, slots)
        self._qpos, self._qvel = self.engine.data("qpos"), self.engine.data("qvel")
        self.readings = dict(self.engine.readings)
        self._everyone, self._angles = torch.ones(slots, dtype=torch.bool), torch.as_tensor(walker.angles).long()
        self._own_bodies, feet = torch.as_tensor(in_robot(self.model)), walker.feet
        self._foot_bodies = torch.as_tensor(feet.bodies).long()
        self._ball_centers, self._ball_radii = torch.as_tensor(feet.centers), torch.as_tensor(feet.radii)
        if walker.has_scenery:
            self.readings["clearances"] = torch.zeros(slots, len(feet.bodies))

    def _compile(self, walker: Walker, physics: str) -> mujoco.MjModel:
        return walker.model(physics)

    @property
    def qpos(self) -> np.ndarray:
        """The poses [slots, nq] in the host's memory: the base, and then the joints. On a CPU this is a live view."""
        return self._qpos.numpy(force=True)

    @property
    def qvel(self) -> np.ndarray:
        """The velocities [slots, nv], likewise."""
        return self._qvel.numpy(force=True)

    def _before_physics(self) -> None:
        """Prepare for a step or for a restart. The poses are up to date."""

    def _after_physics(self, chosen: Tensor) -> None:
        """Bring the readings that the engine lacks up to date, in the slots that `chosen` [slots] marks."""
        if "clearances" in self.readings:
            self._replace("clearances", chosen, self._foot_clearances(chosen))

    def _replace(self, name: str, chosen: Tensor, values: Tensor) -> None:
        self.readings[name].copy_(torch.where(chosen[:, None], values, self.readings[name]))

    def ground_heights(self, points: Tensor) -> Tensor:
        """Return the ground's height [slots, ...] at points [slots, ..., 2]. This becomes part of a compiled step."""
        return torch.zeros_like(points[..., 0])

    def step(self, targets: Tensor, delays: Tensor) -> None:
        """Simulate one control period, with the PD loop running at every substep.

        The joint targets [slots, periods, joints] come newest first, and act `delays` [slots] seconds late.
        """
        self._before_physics()
        self.engine.step(targets, delays)
        self._after_physics(self._everyone)

    def kick(self, changes: Tensor) -> None:
        """Add [slots, 6] to the bases' linear and angular velocities."""
        self._qvel[:, :6].add_(changes)

    def place(self, restarting: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        """Start the slots afresh that `restarting` [slots] marks, from their rows of `qpos` and `qvel` [slots, ...]."""
        if restarting.is_cpu and not restarting.any():
            return
        self.engine.restart(restarting, qpos, qvel, qpos.index_select(1, self._angles))
        self._before_physics()
        self.engine.forward(restarting)
        self._after_physics(restarting)

    def lower(self, distances: Tensor) -> None:
        """Move the robots down by `distances` [slots]. `lower_readings` does the same to what terms see."""
        self._qpos[:, 2].sub_(distances)

    def lower_readings(self, distances: Tensor) -> None:
        """This becomes part of a compiled step, and saves a second pass of MuJoCo's kinematics."""
        self.readings["qpos"][:, 2] -= distances
        self.readings["xpos"][..., 2] -= distances[:, None] * self._own_bodies
        if "clearances" in self.readings:
            self.readings["clearances"] -= distances[:, None]

    def _sole_balls(self) -> Tensor:
        """Return the centres [slots, feet, balls, 3] of the balls that each sole is modelled as."""
        positions, axes = (self.readings[name].index_select(1, self._foot_bodies) for name in ("xpos", "xmat"))
        offsets = (axes.unflatten(-1, (3, 3))[:, :, None] * self._ball_centers[:, :, None]).sum(-1)
        return positions[:, :, None] + offsets

    def _foot_clearances(self, chosen: Tensor) -> Tensor:
        """Return each sole's least distance [slots, feet] from the scenery below it, along that surface's normal."""
        lift = 0.15 * self._walker.standing_height  # Rays start higher up, as a ball may have sunk into that surface.
        origins = self._sole_balls()
        origins[..., 2] += lift
        distances, upright = self.engine.rays(origins.flatten(1, 2), False, chosen)
        return (((distances - lift) * upright.abs()).view(origins.shape[:-1]) - self._ball_radii).amin(-1)


def _make_engine(model: mujoco.MjModel, walker: Walker, slots: int) -> Engine:
    config, resting = walker.config, walker.resting_state(model)
    if config.backend == "mujoco":
        return CpuEngine(model, slots, resting)
    require_extra("warp", "mujoco_warp")
    from hotlap.tasks.locomotion.engines.warp import WarpEngine

    return WarpEngine(model, slots, resting, simulation_device(config), config.max_contacts)
