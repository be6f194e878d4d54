"""The reward, observation and termination terms of motion tracking."""

import math

import torch
from torch import Tensor

from hotlap.tasks.locomotion.state import squared_norm
from hotlap.tasks.locomotion.terms import observations, rewards
from hotlap.tasks.locomotion.terms.rewards import closeness as closeness
from hotlap.tasks.locomotion.terms.settings import Observation, Termination
from hotlap.tasks.locomotion.tracking.state import TrackState

FORESIGHT = (0, 5, 10, 20)  # The actor sees the soles' heights this many steps ahead, to shift its weight in time.


def track_joints(state: TrackState) -> Tensor:
    return closeness(state.joint_errors.square().mean(1), 0.05)


def track_bodies(state: TrackState) -> Tensor:
    return closeness(state.squared_body_errors.mean(1), 0.02)


def track_feet(state: TrackState) -> Tensor:
    return closeness(squared_norm(foot_errors(state)), 0.008)


def track_orientation(state: TrackState) -> Tensor:
    return closeness(squared_norm(state.orientation_error), 0.15)


def track_velocity(state: TrackState) -> Tensor:
    return closeness(squared_norm(state.velocity_error), 0.3)


def track_position(state: TrackState) -> Tensor:
    return closeness(squared_norm(state.position_error), 0.06)


def track_balance(state: TrackState) -> Tensor:
    """Pay at once for steps and shifts of weight whose use would otherwise show only half a second later."""
    return closeness(squared_norm(state.balance_errors), 0.03).mean(1)


def spin(state: TrackState) -> Tensor:
    return squared_norm(state.angular_velocity - state.reference.angular_velocity)


REWARDS = rewards.TERMS | {
    term.__name__: term
    for term in (
        track_joints,
        track_bodies,
        track_feet,
        track_orientation,
        track_velocity,
        track_position,
        track_balance,
        spin,
    )
}


def joint_errors(state: TrackState) -> Tensor:
    """Return the joints' angles minus the clip's, as encoders read them whose zeros may be a little off."""
    return state.joint_errors + state.model["joint_zeros"]


def orientation_error(state: TrackState) -> Tensor:
    return state.orientation_error


def reference_targets(state: TrackState) -> Tensor:
    return state.reference.joint_targets


def reference_speeds(state: TrackState) -> Tensor:
    return state.reference.joint_speeds


def reference_base(state: TrackState) -> Tensor:
    """Return the height of the clip's base, and its velocity, angular velocity and gravity in its own frame."""
    clip = state.reference
    return torch.cat([clip.position[:, 2:], clip.velocity, clip.angular_velocity, clip.gravity], 1)


def reference_feet(state: TrackState) -> Tensor:
    return torch.cat([state.ahead(steps).foot_heights for steps in FORESIGHT], 1)


def position_error(state: TrackState) -> Tensor:
    return state.in_base_frame(state.position_error)


def velocity_error(state: TrackState) -> Tensor:
    return state.in_base_frame(state.velocity_error)


def balance_errors(state: TrackState) -> Tensor:
    """Return the state's `balance_errors` [slots, feet, 2] along the base's x and y."""
    return (state.axes[:, None, :2, :2] * state.balance_errors[..., None]).sum(2)


def foot_errors(state: TrackState) -> Tensor:
    return state.foot_heights - state.reference.foot_heights


# These depend on the frame alone, so a controller looks them up in a table.
FROM_THE_CLIP = {
    term.__name__: Observation(function=term, history=1)
    for term in (reference_targets, reference_speeds, reference_base, reference_feet)
}
OBSERVATIONS = {
    **{name: observations.ONBOARD[name] for name in ("angular_velocity", "gravity")},
    "orientation_error": Observation(function=orientation_error, noise=0.05, sensor=True),
    "joint_errors": Observation(function=joint_errors, noise=0.01, sensor=True),
    "joint_speeds": Observation(function=observations.joint_speeds, noise=0.5, sensor=True),
    "last_action": observations.ONBOARD["last_action"],
    **FROM_THE_CLIP,
    **{
        term.__name__: Observation(function=term, group="privileged")
        for term in (
            position_error,
            velocity_error,
            balance_errors,
            foot_errors,
            observations.contacts,
            observations.variation,
        )
    },
}


def off_height(state: TrackState, metres: float = 0.15) -> Tensor:
    return state.position_error[:, 2].abs() > metres


def off_course(state: TrackState, metres: float = 0.5) -> Tensor:
    return squared_norm(state.position_error[:, :2]) > metres**2


def off_orientation(state: TrackState, degrees: float = 45) -> Tensor:
    return state.turn[:, 0] < math.cos(math.radians(degrees) / 2)


def off_pose(state: TrackState, metres: float = 0.35) -> Tensor:
    return state.squared_body_errors.amax(1) > metres**2


def missed_step(state: TrackState, lifted: float = 0.06, dragged: float = 0.02) -> Tensor:
    """Tell whether a foot stays by the floor although the clip has it well up, so that shuffling along fails."""
    return ((state.reference.foot_lifts > lifted) & (state.foot_heights < dragged)).any(1)


TERMINATIONS = {
    term.__name__: Termination(function=term)
    for term in (off_height, off_course, off_orientation, off_pose, missed_step)
}
