"""What the robots are doing at one instant: all that observations and rewards are computed from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.walker import Walker


@dataclass(frozen=True)
class Motion:
    """Arrays are [slots, ...]. Vectors are in the base's frame (x forward, y left, z up) unless they say otherwise."""

    walker: Walker
    config: WalkConfig
    height: np.ndarray  # of the base, above the ground
    velocity: np.ndarray  # [3]
    angular_velocity: np.ndarray  # [3]
    gravity: np.ndarray  # [3], unit length
    joint_offsets: np.ndarray  # [joints], from the home pose
    joint_speeds: np.ndarray  # [joints]
    action: np.ndarray  # [joints], the latest one, in raw units after clipping
    previous_action: np.ndarray  # [joints]
    command: np.ndarray  # [3]: forward, sideways, yaw
    clock: np.ndarray  # the share of the gait cycle that has passed
    foot_heights: np.ndarray  # [feet], above the ground
    foot_velocities: np.ndarray  # [feet, 3], in the world
    foot_axes: np.ndarray  # [feet, 3, 3]: each foot's axes in the world, as columns
    variation: np.ndarray  # [4]: friction, and the factors on mass, kp and kd

    @cached_property
    def contacts(self) -> np.ndarray:
        return self.foot_heights < 0.001

    @cached_property
    def walking(self) -> np.ndarray:
        """False where the command is to stand still."""
        return squared_norm(self.command) > 0.05**2

    @cached_property
    def foot_angles(self) -> np.ndarray:
        """[slots, feet]: where each foot is in its cycle. It swings from 0 to pi."""
        return 2 * np.pi * (self.clock[:, None] + self.walker.feet.phases)

    @cached_property
    def squared_velocity_error(self) -> np.ndarray:
        return squared_norm(self.command[:, :2] - self.velocity[:, :2])

    @cached_property
    def yaw_error(self) -> np.ndarray:
        return np.abs(self.command[:, 2] - self.angular_velocity[:, 2])


def squared_norm(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", vectors, vectors)


def base_axes(quaternions: np.ndarray) -> np.ndarray:
    """Orientations [n, 4] (w, x, y, z) as matrices [n, 3, 3] whose rows are the base's axes in the world."""
    w, x, y, z = np.ascontiguousarray(quaternions.T)
    half = [
        [0.5 - y * y - z * z, x * y + w * z, x * z - w * y],
        [x * y - w * z, 0.5 - x * x - z * z, y * z + w * x],
        [x * z + w * y, y * z - w * x, 0.5 - x * x - y * y],
    ]
    return 2 * np.array(half).transpose(2, 0, 1)
