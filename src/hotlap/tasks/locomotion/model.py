"""A `Robot` on a floor, as a MuJoCo model."""

import mujoco

from hotlap.tasks.locomotion.robot import Block, Foot, Joint, Link, Robot, Rod

TIMESTEPS = {"reference": 0.002, "fast": 0.01}
BODY_COLOUR, LIMB_COLOUR, FOOT_COLOUR = (0.93, 0.45, 0.1, 1), (0.72, 0.74, 0.78, 1), (0.1, 0.1, 0.1, 1)


def build_model(robot: Robot, physics: str) -> mujoco.MjModel:
    """`reference` has the published model's settings.

    `fast` takes five times longer steps with a cheaper solver, has no dry friction in the joints, and lets only the
    feet touch only the floor, with sliding friction alone.
    """
    accurate = physics == "reference"
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.timestep = TIMESTEPS[physics]
    spec.visual.global_.bvactive = False  # a debugging aid that slows every step
    if accurate:
        spec.option.cone, spec.option.impratio = mujoco.mjtCone.mjCONE_ELLIPTIC, 100
    else:
        spec.option.solver, spec.option.iterations = mujoco.mjtSolver.mjSOL_PGS, 10

    floor = spec.worldbody.add_geom(name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 0.05))
    bodies: dict[str | None, mujoco.MjsBody] = {None: spec.worldbody}
    for link in robot.links:
        body = bodies[link.name] = _add_body(bodies[link.parent], link)
        if link.joint is None:
            body.add_freejoint()
        else:
            _add_motor(spec, body, link.joint, accurate)
        for shape in link.shapes if accurate else ():
            _add_shape(body, shape, BODY_COLOUR if link.joint is None else LIMB_COLOUR)
        if link.foot is not None:
            _add_foot(body, link.foot, accurate)
    if accurate:  # pictures are always drawn with this model
        _add_scenery(spec, floor)
    return spec.compile()


def _add_body(parent: mujoco.MjsBody, link: Link) -> mujoco.MjsBody:
    body = parent.add_body(name=link.name, pos=link.offset, mass=link.mass, ipos=link.center_of_mass)
    body.fullinertia, body.explicitinertial = (*link.moments, *link.products), True
    return body


def _add_motor(spec: mujoco.MjSpec, body: mujoco.MjsBody, joint: Joint, accurate: bool) -> None:
    hinge = body.add_joint(
        name=f"{body.name}_joint",
        axis=joint.axis,
        range=joint.limits,
        damping=joint.damping,
        armature=joint.armature,
        frictionloss=joint.friction if accurate else 0,
    )
    spec.add_actuator(
        name=body.name,
        target=hinge.name,
        trntype=mujoco.mjtTrn.mjTRN_JOINT,
        ctrlrange=joint.limits,
        forcerange=(-joint.max_torque, joint.max_torque),
    ).set_to_position(kp=joint.kp, kv=joint.kd)


def _add_shape(body: mujoco.MjsBody, shape: Rod | Block, colour: tuple[float, ...]) -> None:
    if isinstance(shape, Block):
        form = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": shape.half_size, "pos": shape.center}
    else:
        kind = getattr(mujoco.mjtGeom, f"mjGEOM_{shape.kind.upper()}")
        form = {"type": kind, "size": (shape.radius, 0, 0), "fromto": (*shape.start, *shape.end)}
    body.add_geom(**form, condim=1, friction=(0.6, 0.005, 0.0001), margin=0.001, rgba=colour)


def _add_foot(body: mujoco.MjsBody, foot: Foot, accurate: bool) -> None:
    geom = body.add_geom(
        name=f"{body.name}_foot",
        size=(foot.radius, 0, 0),
        pos=foot.center,
        priority=1,  # its friction and softness decide the contact, not the floor's
        friction=foot.friction,
        condim=6 if accurate else 3,
        conaffinity=int(accurate),
        margin=0.001,
        rgba=FOOT_COLOUR,
    )
    geom.solimp[:3] = foot.impedance


def _add_scenery(spec: mujoco.MjSpec, floor: mujoco.MjsGeom) -> None:
    kinds, patterns = mujoco.mjtTexture, mujoco.mjtBuiltin
    for name, kind, pattern, first, second in (
        ("sky", kinds.mjTEXTURE_SKYBOX, patterns.mjBUILTIN_GRADIENT, (0.55, 0.7, 0.9), (0.95, 0.95, 1)),
        ("tiles", kinds.mjTEXTURE_2D, patterns.mjBUILTIN_CHECKER, (0.3, 0.33, 0.37), (0.38, 0.41, 0.45)),
    ):
        spec.add_texture(name=name, type=kind, builtin=pattern, rgb1=first, rgb2=second, width=128, height=128)
    material = spec.add_material(name="tiles", texuniform=True, texrepeat=(2, 2))
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "tiles"
    floor.material = "tiles"
    spec.worldbody.first_body().add_light(
        mode=mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM, pos=(0, -1, 3), dir=(0, 0.3, -1), cutoff=45
    )
    spec.visual.headlight.ambient = (0.4, 0.4, 0.4)
    spec.visual.quality.shadowsize, spec.visual.quality.offsamples = 2048, 2
