"""A file's actuators as position servos, whose controls are joint angles in radians, and what exports say of them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import mujoco
import numpy as np
from mujoco import mjtBias, mjtDisableBit, mjtDyn, mjtGain, mjtTrn

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import LeggedConfig
from hotlap.tasks.locomotion.simulation.gains import Gains, given_gains
from hotlap.tasks.locomotion.simulation.model import add_servo
from hotlap.tasks.locomotion.simulation.scenery import in_robot

# These gains are for torque motors, and are about what suits the built-in robots.
KP_PER_KILOGRAM, KD_PER_KP = 4.0, 0.02
UNLIMITED = np.array([-np.inf, np.inf])
FILTERS = (mjtDyn.mjDYN_FILTER, mjtDyn.mjDYN_FILTEREXACT)
_UNSUPPORTED = {
    mjtDyn.mjDYN_INTEGRATOR: "integrates its control, as <intvelocity> does",
    mjtDyn.mjDYN_MUSCLE: "is a muscle",
    mjtDyn.mjDYN_DCMOTOR: "is a dcmotor",
    mjtDyn.mjDYN_PID: "is a pid with ki or slewmax",
    mjtDyn.mjDYN_USER: "has a user's dyntype",
}


def make_servos(spec: mujoco.MjSpec, model: mujoco.MjModel, config: LeggedConfig) -> None:
    """Change each actuator in place, so that its gear, limits, filter, delay, armature and damping stay the file's.

    `model` is `spec` as compiled. With no actuators at all, every joint of the robot is driven.
    """
    usual_kp = KP_PER_KILOGRAM * model.body_subtreemass[model.jnt_bodyid[0]]
    if model.nactuator:
        drives = _drives(spec, model)
        gains = given_gains(config, [drive.joint.name for drive in drives])
        for drive, given in zip(drives, gains, strict=True):
            _convert(drive, model, given, given[0] or usual_kp)
    else:
        own = in_robot(model)[model.jnt_bodyid]
        joints = sorted((joint for joint in spec.joints if joint.id and own[joint.id]), key=lambda joint: joint.id)
        for joint in joints:
            joint.name = joint.name or f"joint_{joint.id}"
            _require_hinge(joint)
        for joint, (kp, kd) in zip(joints, given_gains(config, [joint.name for joint in joints]), strict=True):
            kp = kp or usual_kp
            add_servo(spec, joint.name, kp, KD_PER_KP * kp if kd is None else kd, (0, 0))
    for key in spec.keys:  # A keyframe's controls are in the units of the file's own actuators.
        key.ctrl, key.act = [], []


def set_gains(spec: mujoco.MjSpec, config: LeggedConfig) -> None:
    """Give the servos of a built-in robot the gains of the settings."""
    gains = given_gains(config, [servo.target for servo in spec.actuators])
    for servo, (kp, kd) in zip(spec.actuators, gains, strict=True):
        servo.set_to_position(kp=kp or servo.gainprm[0], kv=-servo.biasprm[2] if kd is None else kd)


class _Drive(NamedTuple):
    """One of the file's actuators, with its place in the compiled file and its name for messages."""

    actuator: mujoco.MjsActuator
    joint: mujoco.MjsJoint
    number: int
    name: str


def _drives(spec: mujoco.MjSpec, model: mujoco.MjModel) -> list[_Drive]:
    """Check the file's actuators, delete those that it turns off, and return the others."""
    joints, own = {joint.id: joint for joint in spec.joints}, in_robot(model)[model.jnt_bodyid]
    drives: dict[int, _Drive] = {}
    for index, actuator in enumerate(spec.actuators):
        joint = joints.get(int(model.actuator_trnid[index, 0]))
        direct = joint and actuator.trntype in (mjtTrn.mjTRN_JOINT, mjtTrn.mjTRN_JOINTINPARENT)
        name = actuator.name or f"on '{actuator.target}'"
        if 0 <= actuator.group <= 30 and model.opt.disableactuator >> actuator.group & 1:
            if actuator.armature or actuator.damping.any():  # MuJoCo applies these even so.
                raise _refusal(name, "is in a disabled group, but has armature or damping. Put those on the joint")
            spec.delete(actuator)
            continue
        if not (direct and joint):
            raise _refusal(name, f"acts on a {actuator.trntype.name.removeprefix('mjTRN_').lower()}, not on a joint")
        if joint.id in drives:
            raise _refusal(name, f"must be the only one on its joint, '{joint.name}'")
        if not own[joint.id]:
            raise _refusal(name, "is outside the robot, whose base has the file's first free joint")
        _require_hinge(joint)
        _require_linear(actuator, name)
        drives[joint.id] = _Drive(actuator, joint, index, name)
    if not drives:
        raise ConfigError("env.model's actuatorgroupdisable turns off all of its actuators.")
    return list(drives.values())


def _refusal(name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"env.model's actuator {name} {reason}. The policy sets joint angles, through one <position> or <motor> each."
    )


def _require_hinge(joint: mujoco.MjsJoint) -> None:
    if joint.type != mujoco.mjtJoint.mjJNT_HINGE:
        raise ConfigError(f"env.model's driven joints must be hinges, and '{joint.name}' is not.")


def _require_linear(actuator: mujoco.MjsActuator, name: str) -> None:
    """Refuse all but force = gain * control + bias[0] + bias[1] * length + bias[2] * speed, behind a filter or not."""
    if actuator.plugin.active:
        raise _refusal(name, "is a plugin")
    if actuator.dyntype in _UNSUPPORTED:
        raise _refusal(name, _UNSUPPORTED[actuator.dyntype])
    if actuator.gaintype == mjtGain.mjGAIN_PID:
        if actuator.ctrlspec and not actuator.ctrlspec & int(mujoco.mjtCtrlInput.mjINPUT_POS):
            raise _refusal(name, "is a pid whose input has no position")
    elif actuator.gaintype != mjtGain.mjGAIN_FIXED and (
        actuator.gaintype != mjtGain.mjGAIN_AFFINE or actuator.gainprm[1:3].any()
    ):
        raise _refusal(name, "has a gaintype that is not fixed, as a <damper> or <muscle> does")
    if actuator.biastype not in (mjtBias.mjBIAS_NONE, mjtBias.mjBIAS_AFFINE):
        raise _refusal(name, "has a biastype other than none or affine")


def _convert(drive: _Drive, model: mujoco.MjModel, given: Gains, usual_kp: float) -> None:
    """Rewrite one actuator as a position servo. A servo keeps its gains, and a torque motor is given `usual_kp`."""
    (actuator, joint, index, name), (given_kp, given_kd) = drive, given
    gear, control = actuator.gear[0], model.actuator_ctrladr[index]
    bias = model.actuator_biasprm[index, :3] * (actuator.biastype == mjtBias.mjBIAS_AFFINE)
    gain = -bias[1] if actuator.gaintype == mjtGain.mjGAIN_PID else actuator.gainprm[0]
    kp, kd = 0 - bias[1:] * gear**2  # These are the gains at the joint, after the gear.
    clamped = model.actuator_ctrllimited[control] and not model.opt.disableflags & int(mjtDisableBit.mjDSBL_CLAMPCTRL)
    controls = model.actuator_ctrlrange[control] if clamped else UNLIMITED
    if not gain * gear or kp < 0 or kd < 0:
        raise _refusal(name, "has a gain or gear of zero, or a negative kp or kv")
    if kp:
        # It comes to rest where gain * control + bias[0] + bias[1] * gear * angle = 0.
        per_angle, at_zero = -bias[1] * gear / gain, -bias[0] / gain
        if clamped:
            actuator.ctrlrange = np.sort((controls - at_zero) / per_angle)
        if model.actuator_actlimited[index]:
            actuator.actrange = np.sort((actuator.actrange - at_zero) / per_angle)
        if given_kp and actuator.biasprm[2] > 0:  # That is a dampratio, which holds at any stiffness.
            kd *= math.sqrt(given_kp / kp)
        if not kd and given_kd is not None:  # The joint damping that stood in for kv gives way to env.kd.
            joint.stiffness[0], joint.springdamper = model.jnt_stiffness[joint.id], (0, 0)
            joint.damping[0] = actuator.damping[0] = 0
    else:
        # hotlap's servo computes this actuator's control, which MuJoCo can't then filter, delay or cut off as a speed.
        if actuator.dyntype in FILTERS or actuator.delay:
            raise _refusal(name, "has a dyntype or delay but is no position servo. Use <position timeconst delay>")
        if kd and (clamped or not model.jnt_limited[joint.id]):
            raise _refusal(name, "is a <velocity> actuator with a ctrlrange, or on a joint with no range")
        if clamped:
            forces = actuator.forcerange if model.actuator_forcelimited[index] else UNLIMITED
            actuator.forcerange, actuator.forcelimited = np.clip(np.sort(gain * controls + bias[0]), *forces), True
            if actuator.forcerange[0] == actuator.forcerange[1]:
                raise _refusal(name, "has a ctrlrange and a forcerange that don't overlap")
        kp, kd, clamped = usual_kp, kd or KD_PER_KP * usual_kp, False
    kp, kd = given_kp or kp, kd if given_kd is None else given_kd
    actuator.gaintype, actuator.biastype = mjtGain.mjGAIN_FIXED, mjtBias.mjBIAS_AFFINE
    actuator.gainprm[:3], actuator.biasprm[:3] = (kp / gear, 0, 0), (0, -kp / gear**2, -kd / gear**2)
    actuator.ctrllimited, actuator.inheritrange, actuator.ctrlspec = bool(clamped), 0, 0


@dataclass(frozen=True)
class Servos:
    """The servos of a compiled model, with gains and torques after the gear. Arrays are [actuators, ...]."""

    kp: np.ndarray
    kd: np.ndarray
    kd_is_passive: np.ndarray
    """Whether the actuator has no kv, so that `kd` is the joint damping that stands in for it."""
    joint_damping: np.ndarray
    """The joint's damping besides `kd`."""
    targets: np.ndarray
    """The range [actuators, 2] of the angles that the actuator accepts."""
    torques: np.ndarray
    """The range [actuators, 2] of its torque."""
    time_constant: np.ndarray
    delay: np.ndarray

    @classmethod
    def of(cls, model: mujoco.MjModel, config: LeggedConfig) -> Self:
        joints, gear = model.actuator_trnid[:, 0], model.actuator_gear[:, 0]
        kp, kv = 0 - model.actuator_biasprm[:, 1:3].T * gear**2
        damping = model.dof_damping[model.jnt_dofadr[joints]] + model.actuator_damping * gear**2
        damping *= not model.opt.disableflags & int(mjtDisableBit.mjDSBL_DAMPER)
        given = given_gains(config, [model.joint(joint).name for joint in joints])
        passive = (kv == 0) & [kd is None for _, kd in given]
        return cls(
            kp=kp,
            kd=np.where(passive, damping, kv),
            kd_is_passive=passive,
            joint_damping=np.where(passive, 0, damping),
            targets=_within(
                (model.actuator_ctrllimited, model.actuator_ctrlrange),
                (model.actuator_actlimited, model.actuator_actrange),
            ),
            torques=_within(
                (model.actuator_forcelimited, np.sort(model.actuator_forcerange * gear[:, None])),
                (model.jnt_actfrclimited[joints], model.jnt_actfrcrange[joints]),
            ),
            time_constant=np.where(model.actuator_actnum, model.actuator_dynprm[:, 0], 0),
            delay=model.actuator_delay.copy(),
        )

    @property
    def max_torque(self) -> np.ndarray:
        """The limit on the torque that holds in both directions."""
        return np.abs(self.torques).min(axis=1)

    def deployment(self) -> dict[str, Any]:
        """Return the servos' facts for an export, as lists with None where there is no limit."""
        facts = {name: getattr(self, name) for name in ("kp", "kd", "joint_damping", "time_constant", "delay")}
        facts |= {"max_torque": self.max_torque, "torque_range": self.torques}
        return {name: np.where(np.isfinite(values), values, np.array(None)).tolist() for name, values in facts.items()}


def _within(*limits: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return the ranges [actuators, 2] that are left when two pairs of `limited` and `range` clip in turn."""
    first, second = (np.where(limited[:, None], bounds, UNLIMITED) for limited, bounds in limits)
    return np.clip(first, second[:, :1], second[:, 1:])
