"""What the robots are doing at one instant: all that terms are computed from."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotlap.tasks.locomotion.anatomy import Anatomy

CONTACT_HEIGHT = 0.001  # A foot that is this near the ground touches it.
WALKING_SPEED = 0.05  # A command with a smaller norm asks the robot to stand still.


class State:
    """The state of every robot, as tensors [slots, ...] in SI units. A term must not change them in place.

    The base's frame has x forward, y left and z up. What follows from the bodies' poses, and `torques`, are as of the
    last physics step's start, so they lag the joints' angles by that step.

    Attributes:
        robot: What never changes about the robot.
        config: The run's `env.*` settings.
        model: Each robot's own physical parameters, as the randomisation left them.
    """

    def __init__(
        self,
        robot: Anatomy,
        config: Any,
        readings: Mapping[str, Tensor],
        memory: Mapping[str, Tensor],
        model: Mapping[str, Tensor],
        ground_heights: Callable[[Tensor], Tensor],
    ) -> None:
        self.robot, self.config, self.model = robot, config, model
        self._readings, self._memory, self._ground_heights = readings, memory, ground_heights

    def ground_heights(self, points: Tensor) -> Tensor:
        """Return the terrain's height [slots, ...] at points [slots, ..., 2] of the world's xy plane."""
        return self._ground_heights(points)

    @property
    def position(self) -> Tensor:
        """The base's position [slots, 3] in the world."""
        return self._readings["qpos"][:, :3]

    @property
    def quaternion(self) -> Tensor:
        """The base's orientation [slots, 4] in the world, as w, x, y and z."""
        return self._readings["qpos"][:, 3:7]

    @cached_property
    def axes(self) -> Tensor:
        """The base's axes in the world, as the columns of [slots, 3, 3]."""
        return rotation_matrices(self.quaternion)

    def in_base_frame(self, vectors: Tensor) -> Tensor:
        """Turn vectors [slots, 3], or one [3], from the world's frame into the base's."""
        return (self.axes * vectors[..., None]).sum(-2)

    @cached_property
    def height(self) -> Tensor:
        """The base's height [slots] above the mean of the ground under its feet."""
        return self.position[:, 2] - (self.foot_positions[..., 2] - self.foot_heights).mean(1)

    @cached_property
    def velocity(self) -> Tensor:
        """The base's velocity [slots, 3], in its own frame."""
        return self.in_base_frame(self._readings["qvel"][:, :3])

    @property
    def angular_velocity(self) -> Tensor:
        """The base's rates of roll, pitch and yaw [slots, 3], in its own frame."""
        return self._readings["qvel"][:, 3:6]

    @cached_property
    def gravity(self) -> Tensor:
        """The direction of gravity [slots, 3] in the base's frame, of unit length."""
        return self.in_base_frame(self.robot.down)

    @cached_property
    def joint_angles(self) -> Tensor:
        """The joints' angles [slots, joints], in the order of the actions."""
        return self._readings["qpos"][:, self.robot.qpos_columns]

    @cached_property
    def joint_offsets(self) -> Tensor:
        """The joints' angles [slots, joints], measured from the standing pose."""
        return self.joint_angles - self.robot.home

    @cached_property
    def joint_speeds(self) -> Tensor:
        """The joints' angular speeds, [slots, joints]."""
        return self._readings["qvel"][:, self.robot.qvel_columns]

    @property
    def joint_accelerations(self) -> Tensor:
        """The change in the joints' speeds over the last control step, per second: [slots, joints]."""
        return self._memory["joint_accelerations"]

    @cached_property
    def torques(self) -> Tensor:
        """The torques [slots, joints] that the servos apply, after their gears and limits."""
        return self._readings["qfrc_actuator"][:, self.robot.qvel_columns]

    @property
    def action(self) -> Tensor:
        """The latest action [slots, joints], in raw units after clipping."""
        return self._memory["action"]

    @property
    def previous_action(self) -> Tensor:
        """The action before that, [slots, joints]."""
        return self._memory["previous_action"]

    @property
    def age(self) -> Tensor:
        """The control steps [slots] since the episode began."""
        return self._memory["age"]

    @property
    def body_positions(self) -> Tensor:
        """The bodies' origins [slots, bodies, 3] in the world. `robot.body_ids` finds their numbers."""
        return self._readings["xpos"]

    @property
    def body_axes(self) -> Tensor:
        """Each body's axes in the world, as the columns of [slots, bodies, 3, 3]."""
        return self._readings["xmat"].unflatten(-1, (3, 3))

    @cached_property
    def foot_axes(self) -> Tensor:
        """Each foot's axes in the world, as the columns of [slots, feet, 3, 3]."""
        return self.body_axes[:, self.robot.foot_bodies]

    @cached_property
    def _sole_balls(self) -> Tensor:
        """The centres [slots, feet, balls, 3] of the balls that each sole is modelled as."""
        offsets = (self.foot_axes[:, :, None] * self.robot.sole_centers[:, :, None]).sum(-1)
        return self.body_positions[:, self.robot.foot_bodies][:, :, None] + offsets

    @cached_property
    def foot_positions(self) -> Tensor:
        """Each sole's middle [slots, feet, 3] in the world, at the height of its lowest point."""
        lowest = (self._sole_balls[..., 2] - self.robot.sole_radii).amin(-1, keepdim=True)
        return torch.cat([self._sole_balls[..., :2].mean(-2), lowest], -1)

    @cached_property
    def foot_heights(self) -> Tensor:
        """The soles' least heights [slots, feet] above the ground."""
        if "clearances" in self._readings:  # The scenery of a robot's file may move, so only rays can find it.
            return self._readings["clearances"]
        balls = self._sole_balls
        return (balls[..., 2] - self.robot.sole_radii - self.ground_heights(balls[..., :2])).amin(-1)

    @property
    def foot_velocities(self) -> Tensor:
        """The feet's mean velocities [slots, feet, 3] over the last control step, in the world's frame."""
        return self._memory["foot_velocities"]

    @cached_property
    def contacts(self) -> Tensor:
        """Whether each foot touches the ground, [slots, feet]."""
        return self.foot_heights < CONTACT_HEIGHT

    @property
    def air_time(self) -> Tensor:
        """The seconds [slots, feet] that each foot has been in the air. It keeps its value in the step of landing."""
        return self._memory["air_time"]


class WalkState(State):
    """What the terms of a walking task get: the robots' state, with their commands and gait clocks."""

    @property
    def command(self) -> Tensor:
        """The commanded forward speed, sideways speed and yaw rate, [slots, 3]."""
        return self._memory["command"]

    @property
    def clock(self) -> Tensor:
        """The share [slots] of the gait cycle that has passed."""
        return self._memory["clock"]

    @cached_property
    def walking(self) -> Tensor:
        """Whether each robot [slots] is told to move, and not to stand still."""
        return squared_norm(self.command) > WALKING_SPEED**2

    @cached_property
    def foot_angles(self) -> Tensor:
        """Where each foot is in its cycle, as an angle [slots, feet]. It swings from 0 to pi."""
        return 2 * math.pi * (self.clock[:, None] + self.robot.foot_phases)

    @cached_property
    def squared_velocity_error(self) -> Tensor:
        """The squared distance [slots] between the planar velocity and its command."""
        return squared_norm(self.command[:, :2] - self.velocity[:, :2])

    @cached_property
    def yaw_error(self) -> Tensor:
        """The absolute difference [slots] between the yaw rate and its command."""
        return (self.command[:, 2] - self.angular_velocity[:, 2]).abs()


def squared_norm(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1)


def rotation_matrices(quaternions: Tensor) -> Tensor:
    """Turn quaternions [..., 4] (w, x, y, z) into the matrices [..., 3, 3] of the same rotations."""
    w, x, y, z = quaternions.unbind(-1)
    half = [
        *(0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
        *(x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
        *(x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
    ]
    return 2 * torch.stack(half, -1).unflatten(-1, (3, 3))
