"""The contents of deploy.yaml, from which the controller builds observations and applies actions."""

from collections.abc import Mapping
from typing import Any

import yaml

from hotlap.deploy.unitree.motors import nearest_motors
from hotlap.envs.spec import ContinuousAction, Spec

GROUP = "actor"
# This maps each term that the controller can compute to its name there.
TERMS = {
    "angular_velocity": "base_ang_vel",
    "gravity": "projected_gravity",
    "joint_offsets": "joint_pos_rel",
    "joint_speeds": "joint_vel_rel",
    "last_action": "last_action",
    "command": "velocity_commands",
    "gait_clock": "gait_phase",
}
COMMANDS = {"forward": "lin_vel_x", "sideways": "lin_vel_y", "yaw": "ang_vel_z"}
ACTION = "JointPositionAction"


def deploy_yaml(spec: Spec) -> str:
    """Return the file's text for a walking task.

    The controller takes `stiffness` and `damping` in the order of the motors, and all else in that of the policy's
    joints. It fails on a missing key, so whatever is unused is written as null.
    """
    robot: Mapping[str, Any] = spec.deployment
    assert isinstance(spec.action, ContinuousAction)
    joints, motors = robot["joints"], nearest_motors(robot["joints"])
    ranges = {theirs: list(robot["commands"][ours]) for ours, theirs in COMMANDS.items()}
    parameters = {
        "joint_ids_map": [motors.index(name) for name in joints],
        "step_dt": 1 / robot["control_hz"],
        "stiffness": [robot["kp"][joints.index(name)] for name in motors],
        "damping": [robot["kd"][joints.index(name)] for name in motors],
        "default_joint_pos": list(robot["home"]),
        "commands": {"base_velocity": {"ranges": ranges | {"heading": None}}},
        "actions": {
            ACTION: {
                "clip": [list(limits) for limits in zip(spec.action.low, spec.action.high, strict=True)],
                "joint_names": list(joints),
                "scale": [robot["action_scale"] * reach for reach in robot["reach"]],
                "offset": list(robot["home"]),
                "joint_ids": None,
            }
        },
        "observations": _observations(robot),
    }
    return yaml.safe_dump(parameters, sort_keys=False, default_flow_style=None, width=116)


def _observations(robot: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the terms, which the controller joins in the order of the file. The policy does its own scaling."""
    params = {"command": {"command_name": "base_velocity"}, "gait_clock": {"period": 1 / robot["gait_hz"]}}
    terms = {}
    for name, (start, stop) in sorted(robot["observation_terms"][GROUP].items(), key=lambda term: term[1]):
        frames = robot["observation_history"][GROUP][name]
        scale = [1.0] * ((stop - start) // frames)
        terms[TERMS[name]] = {"params": params.get(name, {}), "clip": None, "scale": scale, "history_length": frames}
    return terms
