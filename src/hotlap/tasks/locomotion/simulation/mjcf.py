"""A user's MJCF file, in the form of the built-in robots: a floor, and a position servo on each driven joint."""

from pathlib import Path

import mujoco
import numpy as np

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import LeggedConfig
from hotlap.tasks.locomotion.simulation.files import read_xml
from hotlap.tasks.locomotion.simulation.scenery import in_robot, prepare_floor
from hotlap.tasks.locomotion.simulation.servos import make_servos

MAX_JOINTS = 128
MAX_LEAN = np.radians(45)
# MuJoCo chooses a reader by these endings. A file with any other is read as MJCF.
OTHER_FORMATS = (".urdf", ".mjz", ".usd", ".usda", ".usdc", ".usdz")


def read_robot(path: Path, config: LeggedConfig) -> mujoco.MjSpec:
    """Read and check a robot's file, and return it with a floor and with position servos."""
    content, as_xml = read_xml(path), str(path) if path.suffix == ".xml" else f"{path}.xml"
    try:
        if path.suffix in OTHER_FORMATS:
            spec = mujoco.MjSpec.from_file(str(path))
        else:
            spec = mujoco.MjSpec.from_file(as_xml, include={as_xml: content})
        model = spec.compile()
    except (ValueError, mujoco.FatalError) as error:
        raise ConfigError(f"env.model: MuJoCo can't read {path}. {str(error).strip()}") from None
    _require_a_free_robot(model)
    _require_walkable_options(model.opt)
    # Sleeping only saves time on bodies at rest, and mjbatch can't do it.
    spec.option.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
    for sensor in spec.sensors:  # Nothing reads them, and they would slow every step.
        spec.delete(sensor)
    make_servos(spec, model, config)
    prepare_floor(spec, spec.compile())
    return spec


def _require_a_free_robot(model: mujoco.MjModel) -> None:
    if model.nflex:
        raise ConfigError("env.model has a flex, and hotlap's robots and scenery are rigid. Leave it out.")
    if model.jnt_type[:1].tolist() != [mujoco.mjtJoint.mjJNT_FREE]:
        raise ConfigError("env.model needs one free joint, the file's first, on the robot's base. Add <freejoint/>.")
    own = in_robot(model)
    if not 1 <= (joints := own[model.jnt_bodyid].sum() - 1) <= MAX_JOINTS:
        raise ConfigError(
            f"env.model needs from 1 to {MAX_JOINTS} joints below the body with the file's first free joint, "
            f"which is the robot's base, and '{model.body(model.jnt_bodyid[0]).name}' has {joints}."
        )
    for index in np.flatnonzero(model.eq_active0):
        if mujoco.mjtEq(model.eq_type[index]) in (mujoco.mjtEq.mjEQ_WELD, mujoco.mjtEq.mjEQ_CONNECT):
            bodies = [model.eq_obj1id[index], model.eq_obj2id[index]]
            if model.eq_objtype[index] == mujoco.mjtObj.mjOBJ_SITE:
                bodies = model.site_bodyid[bodies]
            fixed = model.body_dofnum[model.body_weldid[bodies]] == 0
            if own[bodies].any() and fixed.any():
                raise ConfigError(
                    f"env.model's equality {model.eq(index).name or f'number {index}'} ties the robot to the world "
                    'with a weld or connect, so that it can\'t walk. Leave it out, or give it active="false".'
                )


def _require_walkable_options(option: mujoco.MjOption) -> None:
    for flag in ("actuation", "constraint", "contact", "gravity"):
        if option.disableflags & int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}")):
            raise ConfigError(f'env.model has <flag {flag}="disable"/>, and no robot can walk so. Leave it out.')
    if -option.gravity[2] <= np.cos(MAX_LEAN) * np.linalg.norm(option.gravity):
        raise ConfigError(f"env.model's gravity is {option.gravity.tolist()}, and must point within 45° of -z.")
