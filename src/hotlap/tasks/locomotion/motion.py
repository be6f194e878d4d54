"""What the robots are doing at one instant: all that observations and rewards are computed from."""

from dataclasses import dataclass

import numpy as np

from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robot import Robot


@dataclass(frozen=True, slots=True)
class Motion:
    """Arrays are [slots, ...]. Vectors are in the base's frame (x forward, y left, z up) unless they say otherwise."""

    robot: Robot
    config: WalkConfig
    height: np.ndarray
    velocity: np.ndarray  # [3]
    angular_velocity: np.ndarray  # [3]
    gravity: np.ndarray  # [3], unit length
    joint_offsets: np.ndarray  # [joints], from the home pose
    joint_speeds: np.ndarray  # [joints]
    action: np.ndarray  # [joints], the latest one, in raw units after clipping
    previous_action: np.ndarray  # [joints]
    command: np.ndarray  # [3]: forward, sideways, yaw
    clock: np.ndarray  # the share of the gait cycle that has passed
    foot_heights: np.ndarray  # [feet], above the floor
    foot_velocities: np.ndarray  # [feet, 3], in the world
    variation: np.ndarray  # [4]: friction, and the factors on mass, kp and kd

    @property
    def contacts(self) -> np.ndarray:
        return self.foot_heights < 0.001

    @property
    def walking(self) -> np.ndarray:
        """False where the command is to stand still."""
        return squared_norm(self.command) > 0.05**2

    @property
    def squared_velocity_error(self) -> np.ndarray:
        return squared_norm(self.command[:, :2] - self.velocity[:, :2])

    @property
    def yaw_error(self) -> np.ndarray:
        return np.abs(self.command[:, 2] - self.angular_velocity[:, 2])


def squared_norm(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", vectors, vectors)


def into_frame(quaternions: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """World vectors [n, 3] as seen from frames with orientations [n, 4] (w, x, y, z)."""
    axis = quaternions[:, 1:]
    twist = 2 * np.cross(axis, vectors)
    return vectors - quaternions[:, :1] * twist + np.cross(axis, twist)
