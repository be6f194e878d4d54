"""A robot's left-right mirror, worked out from its geometry. The plane of the mirror is the base's x-z plane."""

from dataclasses import dataclass

import mujoco
import numpy as np

from hotlap.envs.mirror import Reflection
from hotlap.tasks.locomotion.simulation.scenery import in_robot
from hotlap.tasks.locomotion.simulation.walker import Walker

VECTOR = np.array([1, -1, 1])  # These are the signs of a position or a velocity. Those of a rotation are the opposite.
# Real robots are symmetric only roughly. Places may be off by a share of the standing height, and axes by an angle.
PLACE_TOLERANCE, AXIS_TOLERANCE = 0.03, np.radians(2)
MASS_TOLERANCE, MOTOR_TOLERANCE = 0.05, 0.01  # These are shares too.


@dataclass(frozen=True)
class RobotMirror:
    """How a robot's joints and feet change places in a mirror."""

    joints: Reflection
    """In the actions' order, it mirrors raw actions, angles measured from the standing pose, speeds and torques."""
    feet: Reflection
    """It swaps each foot with its twin."""
    clock_sign: int
    """The factor on the sine and cosine of the gait's clock. It is -1 if twin feet swing half a cycle apart."""


class _AsymmetryError(Exception):
    """Its message completes "The robot is not symmetric, as ..."."""


def robot_mirror(walker: Walker) -> RobotMirror | None:
    """Return the robot's mirror, or None if it has none. `asymmetry` then says why."""
    try:
        return _find(walker)
    except _AsymmetryError:
        return None


def asymmetry(walker: Walker) -> str | None:
    """Return a sentence that says why the robot has no mirror, or None if it has one."""
    try:
        _find(walker)
    except _AsymmetryError as error:
        return f"The robot is not symmetric, as {error}."
    return None


def _find(walker: Walker) -> RobotMirror:
    model = walker.spec.compile()
    data = mujoco.MjData(model)
    data.qpos = walker.standing
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    reach, joints = PLACE_TOLERANCE * walker.standing_height, model.actuator_trnid[:, 0]
    if abs(walker.down[1]) > AXIS_TOLERANCE:
        raise _AsymmetryError("gravity pulls it to one side")
    order, signs = _twin_joints(walker, model, data, reach)
    _require_twin_motors(walker, model, order, signs)
    bodies = model.jnt_bodyid[joints]
    masses, centers = model.body_subtreemass[bodies], data.subtree_com[bodies]
    unlike = ~np.isclose(masses[order], masses, rtol=MASS_TOLERANCE, atol=0)
    for i in np.flatnonzero(unlike | (np.linalg.norm(centers[order] * VECTOR - centers, axis=1) > reach)):
        raise _AsymmetryError(f"the mass that {walker.joints[i]} carries is not the mirror image of its twin's")
    if abs(aside := data.subtree_com[walker.base, 1]) > reach:
        raise _AsymmetryError(f"its centre of mass lies {abs(aside):.3f} m to one side")

    places, phases = walker.feet.places, walker.feet.phases
    distances = np.linalg.norm(places[:, None] * VECTOR - places, axis=-1)
    feet = distances.argmin(1)
    for i in np.flatnonzero((distances.min(1) > reach) | (feet[feet] != np.arange(len(feet)))):
        raise _AsymmetryError(f"its foot {model.body(walker.feet.bodies[i]).name} has no twin on the other side")
    if len(shifts := set((phases[feet] - phases) % 1)) > 1 or not shifts <= {0, 0.5}:
        raise _AsymmetryError("its gait has some twin feet swing together, and others in turn")
    return RobotMirror(Reflection(order=order, signs=signs), Reflection(order=feet), -1 if shifts == {0.5} else 1)  # type: ignore[arg-type]


def _twin_joints(
    walker: Walker, model: mujoco.MjModel, data: mujoco.MjData, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the order and signs [joints]. A joint's twin has the mirrored axis, equally far down a limb."""
    joints = model.actuator_trnid[:, 0]
    anchors, axes = data.xanchor[joints], data.xaxis[joints]
    depths = np.zeros(model.nv + 1, int)  # This counts the degrees of freedom above each one. The last is the world's.
    for dof in np.flatnonzero(in_robot(model)[model.dof_bodyid]):
        depths[dof] = depths[model.dof_parentid[dof]] + 1
    depths = depths[walker.speeds]
    # Everything is [joints, joints]. A file may put a hinge's anchor anywhere along its axis.
    cosines, offsets = (axes * -VECTOR) @ axes.T, anchors[:, None] * VECTOR - anchors
    between_axes = np.linalg.norm(np.cross(offsets, axes), axis=-1)
    possible = (np.abs(cosines) > np.cos(AXIS_TOLERANCE)) & (between_axes < reach) & (depths[:, None] == depths)
    # Left and right pitch joints share one axis, so what each carries tells them apart.
    carried = data.subtree_com[model.jnt_bodyid[joints]]
    order = np.where(possible, np.linalg.norm(carried[:, None] * VECTOR - carried, axis=-1), np.inf).argmin(1)
    every = np.arange(len(joints))
    for i in (*np.flatnonzero(~possible.any(1)), *np.flatnonzero(order[order] != every)):
        raise _AsymmetryError(f"its joint {walker.joints[i]} has no twin on the other side in the standing pose")
    return order, np.sign(cosines[every, order]).astype(int)


def _require_twin_motors(walker: Walker, model: mujoco.MjModel, order: np.ndarray, signs: np.ndarray) -> None:
    gear = model.actuator_gear[:, :1]
    torques = np.where(model.actuator_forcelimited[:, None], model.actuator_forcerange * gear, 0)
    joints = model.actuator_trnid[:, 0]
    joint_torques = np.where(model.jnt_actfrclimited[joints, None], model.jnt_actfrcrange[joints], 0)
    ranges = {"ranges": walker.limits - walker.home[:, None], "torque limits": torques, "force ranges": joint_torques}
    gains = np.column_stack([model.actuator_biasprm[:, 1:3] * gear**2, model.dof_damping[walker.speeds]])
    pairs = {name: (np.sort(each), np.sort(each[order] * signs[:, None])) for name, each in ranges.items()}
    pairs |= {"gains": (gains, gains[order]), "action scales": (walker.reach[:, None], walker.reach[order, None])}
    for name, (own, twins) in pairs.items():
        for i in np.flatnonzero(~np.isclose(own, twins, rtol=MOTOR_TOLERANCE, atol=1e-3).all(1)):
            both = " and ".join(dict.fromkeys((walker.joints[i], walker.joints[order[i]])))
            raise _AsymmetryError(f"the {name} of {both} are not mirror images")
