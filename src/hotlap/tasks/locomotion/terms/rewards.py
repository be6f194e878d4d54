"""The built-in reward terms, each [slots]. A task's config has a weight of the same name for each that it uses."""

import torch
from torch import Tensor

from hotlap.tasks.locomotion.state import State, WalkState, squared_norm

SOFT_LIMIT = 0.9  # A joint is near its limit outside this share of its range, about the middle.


def closeness(squared_error: Tensor, width: float) -> Tensor:
    """Return (exp(-e² / width) + exp(-8 e² / width)) / 2, which is 1 at no error.

    The wide bell guides an untrained policy, and the narrow one still pays for the last few per cent.
    """
    return 0.5 * (torch.exp(-squared_error / width) + torch.exp(-squared_error / (width / 8)))


def track_velocity(state: WalkState) -> Tensor:
    return closeness(state.squared_velocity_error, 0.4)


def track_yaw(state: WalkState) -> Tensor:
    return closeness(state.yaw_error.square(), 0.4)


def gait(state: WalkState) -> Tensor:
    """Each foot follows an arch during its half of the cycle, and is on the floor during the other half."""
    lift = state.foot_angles.sin() * state.walking[:, None]  # [slots, feet]
    arch = state.robot.step_height
    on_arch = torch.exp(-((state.foot_heights - arch * lift) / (0.5 * arch)).square())
    return torch.where(lift > 0, on_arch, state.contacts.float()).mean(1)


def pose(state: State) -> Tensor:
    return (state.joint_offsets.square() * state.robot.pose_weights).sum(1)


def height(state: State) -> Tensor:
    return (state.height - state.robot.standing_height).square()


def tilt(state: State) -> Tensor:
    return squared_norm(state.gravity[:, :2])


def bounce(state: State) -> Tensor:
    return state.velocity[:, 2].square()


def wobble(state: State) -> Tensor:
    return squared_norm(state.angular_velocity[:, :2])


def slip(state: State) -> Tensor:
    return (squared_norm(state.foot_velocities[..., :2]) * state.contacts).sum(1)


def action_rate(state: State) -> Tensor:
    return squared_norm(state.action - state.previous_action)


def torque(state: State) -> Tensor:
    return squared_norm(state.torques)


def power(state: State) -> Tensor:
    """Return the mechanical power in watts. Braking counts too, as few robots get that energy back."""
    return (state.torques * state.joint_speeds).abs().sum(1)


def joint_limits(state: State) -> Tensor:
    """Return the radians by which the joints are in the outer twentieth of their ranges, or beyond, summed."""
    low, high = state.robot.joint_ranges.unbind(1)
    margin = torch.where(high.isinf(), 0, (high - low) * (1 - SOFT_LIMIT) / 2)
    return ((low + margin - state.joint_angles).relu() + (state.joint_angles - high + margin).relu()).sum(1)


def stride(state: WalkState) -> Tensor:
    """The legs' joints follow steps that would make the commanded velocity. It gets a humanoid stepping early."""
    return closeness(squared_norm(stride_errors(state)), 0.8)


def stride_errors(state: WalkState) -> Tensor:
    """Return how far the legs' joints are from `stepping_pose`, as [slots, leg joints]."""
    return (state.joint_offsets - stepping_pose(state))[:, state.robot.leg_joints]


def stepping_pose(state: WalkState) -> Tensor:
    """Return the joint offsets [slots, joints] of steps that would make the commanded velocity.

    Each foot goes from a quarter of a cycle's travel behind its standing place to as much ahead of it.
    """
    robot = state.robot
    (forward, sideways, yaw), (x, y, _) = state.command[:, None].unbind(-1), robot.foot_places.unbind(-1)
    seconds = -state.foot_angles.cos() / (4 * robot.gait_hz)  # [slots, feet]
    lift = robot.step_height * state.foot_angles.sin().relu()
    moves = torch.stack([(forward - yaw * y) * seconds, (sideways + yaw * x) * seconds, lift, yaw * seconds], -1)
    return (moves[..., None] * robot.leg_movements).sum((1, 2)) * state.walking[:, None]


def foot_tilt(state: State) -> Tensor:
    upright = (state.foot_axes[:, :, 2] * state.robot.sole_upward).sum(-1)
    return (1 - upright.square()).sum(1)


def swerve(state: WalkState) -> Tensor:
    """Return the absolute yaw error, which gives a slope where errors are far outside `track_yaw`'s bells."""
    return state.yaw_error


def alive(state: State) -> Tensor:
    """Return 1. It keeps an untrained policy's sum above the floor of zero, where the penalties would teach nothing."""
    return torch.ones_like(state.position[:, 0])


TERMS = {
    term.__name__: term
    for term in (
        *(track_velocity, track_yaw, gait, stride, alive),
        *(pose, height, tilt, bounce, wobble, slip, action_rate, foot_tilt, swerve, torque, power, joint_limits),
    )
}
