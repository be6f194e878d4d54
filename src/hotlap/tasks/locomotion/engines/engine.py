"""What the tasks need of a physics library."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import mujoco
import numpy as np
from torch import Tensor

from hotlap.errors import GuardError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS

DERIVED = ("xpos", "xmat", "qfrc_actuator")  # These readings are worked out from the state.


class Engine(ABC):
    """A copy of one model in each slot. Every tensor is [slots, ...], on the library's device.

    Attributes:
        readings: `qpos`, `qvel` and the DERIVED fields of MuJoCo's data, in float32 tensors that stay in place. They
            are up to date after `step` and `forward`.
    """

    readings: dict[str, Tensor]

    def __init__(self, model: mujoco.MjModel, slots: int) -> None:
        self.model, self.slots = model, slots
        self.substeps = round(CONTROL_SECONDS / model.opt.timestep)

    @abstractmethod
    def data(self, name: str) -> Tensor:
        """Return a live view of a part of the state, such as `qpos`, in the library's own precision."""

    @abstractmethod
    def field(self, name: str) -> Tensor:
        """Return a live view of a field of the model, of which each slot has its own copy from now on."""

    @abstractmethod
    def vary(self, fields: Mapping[str, Tensor]) -> None:
        """Give each slot its own values of these fields, and work out the constants that follow from them."""

    @abstractmethod
    def step(self, targets: Tensor, delays: Tensor) -> None:
        """Simulate one control period. `targets` [slots, periods, joints] come newest first, and act `delays` late."""

    @abstractmethod
    def restart(self, chosen: Tensor, qpos: Tensor, qvel: Tensor, targets: Tensor) -> None:
        """Put the slots that the booleans `chosen` mark into the resting state, but for their rows of these three."""

    @abstractmethod
    def forward(self, chosen: Tensor) -> None:
        """Bring the readings of the `chosen` slots up to date."""

    @abstractmethod
    def rays(self, origins: Tensor, upward: bool, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Cast vertical rays at the ground from `origins` [slots, rays, 3]. Only the `chosen` slots' results count.

        Returns the distances [slots, rays], and the z of the normal of the surface that each ray meets.
        """

    @abstractmethod
    def save(self) -> np.ndarray:
        """Return all that the next step depends on, as MuJoCo's integration state [slots, size]."""

    @abstractmethod
    def load(self, state: np.ndarray) -> None:
        """Restore what `save` returned."""


def diverged(slot: int) -> GuardError:
    return GuardError(
        f"The physics diverged in slot {slot}. "
        "Try milder env.randomize settings or, for your own robot, a lower env.kp or env.physics=reference."
    )
