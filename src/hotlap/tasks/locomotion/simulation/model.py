"""A `Robot` on a floor, as MuJoCo describes one, with the published model's settings."""

from collections.abc import Mapping
from typing import Any

import mujoco

from hotlap.tasks.locomotion.robots.robot import FLOOR, Ball, Block, Joint, Link, Robot, Shape

BODY_COLOUR, LIMB_COLOUR, FOOT_COLOUR = (0.93, 0.45, 0.1, 1), (0.72, 0.74, 0.78, 1), (0.1, 0.1, 0.1, 1)
NAMED_OPTIONS = {"elliptic": mujoco.mjtCone.mjCONE_ELLIPTIC, "implicitfast": mujoco.mjtIntegrator.mjINT_IMPLICITFAST}


def describe(robot: Robot) -> mujoco.MjSpec:
    """Build MuJoCo's description of a built-in robot on a floor."""
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    for name, value in robot.options.items():
        setattr(spec.option, name, NAMED_OPTIONS.get(value, value))
    add_floor(spec)
    bodies: dict[str | None, mujoco.MjsBody] = {None: spec.worldbody}
    heaviest = max(robot.links, key=lambda link: link.mass)
    for link in robot.links:
        body = bodies[link.name] = _add_body(bodies[link.parent], link)
        if link.joint is None:
            body.add_freejoint()
        else:
            _add_joint(spec, body, link.joint, robot.joints)
        colour = BODY_COLOUR if link.joint is None or link is heaviest else LIMB_COLOUR
        for index, shape in enumerate(link.shapes):
            body.add_geom(name=f"{link.name}.{index}", **_form(shape), **robot.shapes, rgba=colour)
        for index, shape in enumerate(link.sole):
            name, own = f"{link.name}.sole.{index}", {} if robot.pairs else robot.soles
            body.add_geom(name=name, **_form(shape), **{**robot.shapes, **own}, rgba=FOOT_COLOUR)
            if robot.pairs:
                spec.add_pair(geomname1=name, geomname2=FLOOR, **robot.soles)
    for first, second in robot.pairs:
        spec.add_pair(geomname1=first, geomname2=second, condim=3 if second == FLOOR else 1)
    return spec


def add_floor(spec: mujoco.MjSpec) -> mujoco.MjsGeom:
    return spec.worldbody.add_geom(
        _plain_defaults(spec), name=FLOOR, type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 0.05)
    )


def add_servo(spec: mujoco.MjSpec, joint: str, kp: float, kd: float, torques: tuple[float, float]) -> None:
    """Add a position servo to a joint. `torques` is the range of its torque, and two equal ends mean no limit."""
    servo = spec.add_actuator(_plain_defaults(spec), name=joint, target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    servo.set_to_position(kp=kp, kv=kd)
    servo.forcelimited, servo.forcerange = torques[0] < torques[1], torques


def _plain_defaults(spec: mujoco.MjSpec) -> mujoco.MjsDefault:
    """Return MuJoCo's own defaults, for what is added to a file. The file's defaults are meant for its own elements."""
    return mujoco.MjSpec().default


def _add_body(parent: mujoco.MjsBody, link: Link) -> mujoco.MjsBody:
    body = parent.add_body(name=link.name, pos=link.offset, mass=link.mass, ipos=link.center_of_mass)
    mujoco.mju_euler2Quat(body.quat, link.rotation, "XYZ")
    body.fullinertia, body.explicitinertial = (*link.moments, *link.products), True
    return body


def _add_joint(spec: mujoco.MjSpec, body: mujoco.MjsBody, joint: Joint, common: Mapping[str, Any]) -> None:
    hinge = body.add_joint(
        name=f"{body.name}_joint",
        axis=joint.axis,
        range=joint.limits,
        damping=joint.damping,
        armature=joint.armature,
        frictionloss=joint.friction,
        **common,
    )
    add_servo(spec, hinge.name, joint.kp, joint.kd, (-joint.max_torque, joint.max_torque))


def _form(shape: Shape) -> dict[str, Any]:
    if isinstance(shape, Block):
        return {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": shape.half_size, "pos": shape.center}
    if isinstance(shape, Ball):
        return {"type": mujoco.mjtGeom.mjGEOM_SPHERE, "size": (shape.radius, 0, 0), "pos": shape.center}
    kind = getattr(mujoco.mjtGeom, f"mjGEOM_{shape.kind.upper()}")
    return {"type": kind, "size": (shape.radius, 0, 0), "fromto": (*shape.start, *shape.end)}
