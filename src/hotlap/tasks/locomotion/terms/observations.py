"""The built-in observation terms, each [slots, size]. They are unscaled, as the policy normalises them."""

import math
from typing import Final

import torch
from torch import Tensor

from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.state import State, WalkState
from hotlap.tasks.locomotion.terms.rewards import stride_errors
from hotlap.tasks.locomotion.terms.settings import Observation

# A reflection from left to right flips a vector's y, and a rotation's other two axes.
VECTOR: Final = (1, -1, 1)
ROTATION: Final = (-1, 1, -1)


def velocity(state: State) -> Tensor:
    return state.velocity


def angular_velocity(state: State) -> Tensor:
    return state.angular_velocity


def gravity(state: State) -> Tensor:
    return state.gravity


def joint_offsets(state: State) -> Tensor:
    """Return the joints' angles from home as their encoders read them, whose zeros may be a little off."""
    return state.joint_offsets + state.model["joint_zeros"]


def joint_speeds(state: State) -> Tensor:
    return state.joint_speeds


def last_action(state: State) -> Tensor:
    return state.action


def command(state: WalkState) -> Tensor:
    return state.command


def gait_clock(state: WalkState) -> Tensor:
    angle = 2 * math.pi * state.clock
    hands = torch.stack([angle.sin(), angle.cos()], 1)
    return hands * state.walking[:, None] if state.config.clock_stops else hands


def height(state: State) -> Tensor:
    return state.height


def foot_heights(state: State) -> Tensor:
    return state.foot_heights


def contacts(state: State) -> Tensor:
    return state.contacts


def variation(state: State) -> Tensor:
    return state.model["variation"]


def velocity_error(state: WalkState) -> Tensor:
    return state.velocity[:, :2] - state.command[:, :2]


def yaw_error(state: WalkState) -> Tensor:
    return state.angular_velocity[:, 2] - state.command[:, 2]


# The bounds of the sensors' noise are legged_gym's.
VELOCITY = Observation(function=velocity, noise=0.1, sensor=True, mirror=VECTOR)
ONBOARD = {
    "angular_velocity": Observation(function=angular_velocity, noise=0.2, sensor=True, mirror=ROTATION),
    "gravity": Observation(function=gravity, noise=0.05, sensor=True, mirror=VECTOR),
    "joint_offsets": Observation(function=joint_offsets, noise=0.01, sensor=True, mirror="joints"),
    "joint_speeds": Observation(function=joint_speeds, noise=1.5, sensor=True, mirror="joints"),
    "last_action": Observation(function=last_action, mirror="joints"),
}
# Older frames of these would tell the actor nothing new.
INSTRUCTIONS = {
    "command": Observation(function=command, history=1, mirror=(1, -1, -1)),
    "gait_clock": Observation(function=gait_clock, history=1, mirror="clock"),
}
PRIVILEGED = {
    "height": Observation(function=height, group="privileged", mirror=(1,)),
    "foot_heights": Observation(function=foot_heights, group="privileged", mirror="feet"),
    "contacts": Observation(function=contacts, group="privileged", mirror="feet"),
    "variation": Observation(function=variation, group="privileged", mirror=(1, 1, 1, 1)),
}
# A small critic is slow to find such differences among a hundred inputs.
ERRORS = {
    "velocity_error": Observation(function=velocity_error, group="privileged", mirror=(1, -1)),
    "yaw_error": Observation(function=yaw_error, group="privileged", mirror=(-1,)),
    "stride_errors": Observation(function=stride_errors, group="privileged", mirror="legs"),
}


def for_walking(config: WalkConfig) -> dict[str, Observation]:
    """Return the terms that the settings ask for, in the order in which they lie in their groups."""
    terms = ONBOARD | INSTRUCTIONS | PRIVILEGED | (ERRORS if config.observe_errors else {})
    if config.observe_velocity:
        return {"velocity": VELOCITY} | terms
    return terms | {"velocity": VELOCITY.model_copy(update={"group": "privileged"})}
