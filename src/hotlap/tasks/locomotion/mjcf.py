"""A user's MJCF file, in the form of the built-in robots: a floor, and a position servo on each driven joint."""

import math
from pathlib import Path

import mujoco
import numpy as np

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS, WalkConfig
from hotlap.tasks.locomotion.model import add_floor, add_servo
from hotlap.tasks.locomotion.robot import FLOOR

MAX_JOINTS = 128
LONGEST_TIMESTEP = 0.005
KP_PER_KILOGRAM, KD_PER_KP = 4.0, 0.02  # for torque motors; about what suits the built-in robots


def read_robot(path: Path, config: WalkConfig) -> mujoco.MjSpec:
    if not path.is_file():
        raise ConfigError(f"env.model: there is no file at {path}.")
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        model = spec.compile()
    except ValueError as error:
        raise ConfigError(f"env.model: MuJoCo can't read {path}. {str(error).strip()}") from None
    kinds = model.jnt_type.tolist()
    if kinds[:1] != [mujoco.mjtJoint.mjJNT_FREE] or mujoco.mjtJoint.mjJNT_FREE in kinds[1:]:
        raise ConfigError("env.model needs one free joint, the file's first, on the robot's base. Add <freejoint/>.")
    if not 2 <= model.njnt <= MAX_JOINTS + 1:
        raise ConfigError(f"env.model needs from 1 to {MAX_JOINTS} joints besides the free one, not {model.njnt - 1}.")
    _name_the_floor(spec, model)
    _replace_actuators(spec, model, config)
    spec.option.timestep = CONTROL_SECONDS / math.ceil(
        CONTROL_SECONDS / min(model.opt.timestep, LONGEST_TIMESTEP) - 1e-6
    )
    return spec


def _name_the_floor(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    planes = [geom for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE]
    if any(geom.name == FLOOR and geom.type != mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms) or len(planes) > 1:
        raise ConfigError("env.model's floor must be one plane. Leave it out, and hotlap adds one.")
    if not planes:
        floor = add_floor(spec)  # which takes the file's defaults, and those are meant for the robot
        floor.contype, floor.conaffinity, floor.condim, floor.group, floor.pos = 2**31 - 1, 2**31 - 1, 3, 0, (0, 0, 0)
        return
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    if not np.allclose([data.geom_xpos[planes[0].id, 2], data.geom_xmat[planes[0].id, 8]], [0, 1]):
        raise ConfigError("env.model's floor must be level, and at a height of 0.")
    for pair in spec.pairs:
        pair.geomname1, pair.geomname2 = (
            FLOOR if name == planes[0].name else name for name in (pair.geomname1, pair.geomname2)
        )
    planes[0].name = FLOOR


def _replace_actuators(spec: mujoco.MjSpec, model: mujoco.MjModel, config: WalkConfig) -> None:
    """A position actuator keeps its gains. With no actuators at all, every joint is driven."""
    usual_kp = config.kp or KP_PER_KILOGRAM * model.body_subtreemass[model.jnt_bodyid[0]]
    servos = {} if model.nu else dict.fromkeys(range(1, model.njnt), (usual_kp, KD_PER_KP * usual_kp, (0.0, 0.0)))
    for actuator in map(model.actuator, range(model.nu)):
        joint, gear, name = int(actuator.trnid[0]), actuator.gear[0], actuator.name or f"number {actuator.id}"
        if actuator.trntype != mujoco.mjtTrn.mjTRN_JOINT or joint in servos:
            raise ConfigError(f"env.model's actuator {name} must be the only one on a joint, and act on it directly.")
        forces = actuator.forcerange if actuator.forcelimited else np.array([-np.inf, np.inf])
        kp, kd = -actuator.biasprm[1:3] * gear**2
        if actuator.biastype == mujoco.mjtBias.mjBIAS_NONE or kp <= 0:
            kp, kd = usual_kp, KD_PER_KP * usual_kp
            if actuator.ctrllimited and actuator.biastype == mujoco.mjtBias.mjBIAS_NONE:
                forces = np.clip(actuator.ctrlrange * actuator.gainprm[0], *forces)
        low, high = sorted(forces * gear)
        servos[joint] = (kp, kd, (low, high) if math.isfinite(high) else (0.0, 0.0))

    for element in (*spec.actuators, *spec.sensors):
        spec.delete(element)
    for key in spec.keys:
        key.ctrl, key.act = [], []
    joints = spec.joints
    for index, (kp, kd, torques) in servos.items():
        joint = joints[index]
        joint.name = joint.name or f"joint_{index}"
        if joint.type != mujoco.mjtJoint.mjJNT_HINGE:
            raise ConfigError(f"env.model's driven joints must be hinges, and '{joint.name}' is not.")
        add_servo(spec, joint.name, config.kp or kp, kd if config.kd is None else config.kd, torques)
