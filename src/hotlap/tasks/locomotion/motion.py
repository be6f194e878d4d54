"""What the robots are doing at one instant: all that observations and rewards are computed from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.simulation.walker import Walker


@dataclass(frozen=True)
class Motion:
    """The state of every robot. Vectors are in the base's frame (x forward, y left, z up) unless they say otherwise."""

    walker: Walker
    config: WalkConfig
    height: np.ndarray
    """The base's height [slots] above the ground."""
    velocity: np.ndarray
    """The base's velocity, [slots, 3]."""
    angular_velocity: np.ndarray
    """The base's rates of roll, pitch and yaw, [slots, 3]."""
    gravity: np.ndarray
    """The direction of gravity [slots, 3], of unit length."""
    joint_offsets: np.ndarray
    """The joints' angles [slots, joints], measured from the standing pose."""
    joint_speeds: np.ndarray
    """The joints' angular speeds, [slots, joints]."""
    action: np.ndarray
    """The latest action [slots, joints], in raw units after clipping."""
    previous_action: np.ndarray
    """The action before that, [slots, joints]."""
    command: np.ndarray
    """The commanded forward speed, sideways speed and yaw rate, [slots, 3]."""
    clock: np.ndarray
    """The share [slots] of the gait cycle that has passed."""
    foot_heights: np.ndarray
    """The feet's heights [slots, feet] above the ground."""
    foot_velocities: np.ndarray
    """The feet's velocities [slots, feet, 3], in the world's frame."""
    foot_axes: np.ndarray
    """Each foot's axes in the world's frame, as the columns of [slots, feet, 3, 3]."""
    variation: np.ndarray
    """Each robot's friction, and its factors on mass, kp and kd: [slots, 4]."""

    @cached_property
    def contacts(self) -> np.ndarray:
        """Whether each foot touches the ground, [slots, feet]."""
        return self.foot_heights < 0.001

    @cached_property
    def walking(self) -> np.ndarray:
        """Whether each robot [slots] is told to move, and not to stand still."""
        return squared_norm(self.command) > 0.05**2

    @cached_property
    def foot_angles(self) -> np.ndarray:
        """Where each foot is in its cycle, as an angle [slots, feet]. It swings from 0 to pi."""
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
    """Turn quaternions [n, 4] (w, x, y, z) into matrices [n, 3, 3] whose rows are the base's axes in the world."""
    w, x, y, z = np.ascontiguousarray(quaternions.T)
    half = [
        [0.5 - y * y - z * z, x * y + w * z, x * z - w * y],
        [x * y - w * z, 0.5 - x * x - z * z, y * z + w * x],
        [x * z + w * y, y * z - w * x, 0.5 - x * x - y * y],
    ]
    return 2 * np.array(half).transpose(2, 0, 1)
