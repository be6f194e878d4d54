"""The Unitree G1, with 29 joints.

Masses, inertias, offsets, limits and collision sizes are Unitree's figures, as published in MuJoCo Menagerie's
`unitree_g1`. Lengths are in metres, masses in kilograms. The left limbs are described, and the right ones mirror them.
"""

from dataclasses import replace
from functools import partial

from hotlap.tasks.locomotion.robots.robot import FLOOR, ORIGIN, Ball, Block, Joint, Link, Robot, Rod, Vector

X, Y, Z = (1, 0, 0), (0, 1, 0), (0, 0, 1)
_capsule = partial(Rod, "capsule")

# The five sizes of motor. Each joint adds its axis, its limits and its angle at home.
_motor = partial(Joint, damping=0.0, friction=0.1)
_large = partial(_motor, max_torque=139, armature=0.025101925)
_medium = partial(_motor, max_torque=88, armature=0.01017752004)
_paired = partial(_motor, max_torque=50, armature=0.00721945)
_small = partial(_motor, max_torque=25, armature=0.003609725, kp=40, kd=2, pose_weight=1, reach=0.3)
_tiny = partial(_motor, max_torque=5, armature=0.00425, kp=20, kd=1, pose_weight=1, reach=0.1)


def _link(name: str, offset: Vector, mass: float, center: Vector, moments: Vector, products: Vector) -> Link:
    """Make a link from inertias in g m². Its parent is filled in later."""
    (xx, yy, zz), (xy, xz, yz) = ([value / 1000 for value in each] for each in (moments, products))
    return Link(name, None, offset, mass, center, (xx, yy, zz), (xy, xz, yz))


_PELVIS = replace(
    _link("pelvis", ORIGIN, 3.813, (0, 0, -0.07605), (10.549, 9.3089, 7.9184), (0, 0.0021, 0)),
    shapes=(Ball(0.07, (0, 0, -0.08)),),
)
# fmt: off
_LEG = (
    replace(
        _link("hip_pitch", (0, 0.064452, -0.1027), 1.35, (0.002741, 0.047791, -0.02606),
              (1.811, 1.4193, 1.2812), (0.0368, -0.0344, 0.171)),
        joint=_medium(Y, (-2.5307, 2.8798), -0.312, kp=120, kd=4, pose_weight=0),
    ),
    replace(
        _link("hip_roll", (0, 0.052, -0.030465), 1.52, (0.029812, -0.001045, -0.087934),
              (2.3773, 2.4123, 1.6595), (-0.0038, -0.3908, 0.0184)),
        joint=_large(X, (-0.5236, 2.9671), 0, kp=120, kd=4, pose_weight=0.3, reach=0.6),
        rotation=(0, -0.1749, 0),
        shapes=(_capsule(0.06, (0.02, 0, 0), (0.02, 0, -0.08)),),
    ),
    replace(
        _link("hip_yaw", (0.025001, 0, -0.12412), 1.702, (-0.057709, -0.010981, -0.15078),
              (5.7774, 7.6124, 3.149), (-0.5411, -2.3948, -0.7072)),
        joint=_medium(Z, (-2.7576, 2.7576), 0, kp=100, kd=4, pose_weight=0.3, reach=0.4),
        shapes=(_capsule(0.055, (0, 0, -0.03), (-0.06, 0, -0.17)),),
    ),
    replace(
        _link("knee", (-0.078273, 0.0021489, -0.17734), 1.932, (0.005457, 0.003964, -0.12074),
              (11.329, 11.277, 1.5168), (0.0482, -0.0449, -0.7146)),
        joint=_large(Y, (-0.087267, 2.8798), 0.669, kp=150, kd=4, pose_weight=0, reach=1.2),
        rotation=(0, 0.1749, 0),
        shapes=(_capsule(0.045, (0.01, 0, 0), (0.01, 0, -0.15)), _capsule(0.03, (0.01, 0, -0.2), (0.01, 0, -0.28))),
    ),
    replace(
        _link("ankle_pitch", (0, -9.4445e-5, -0.30001), 0.074, (-0.007269, 0, 0.011137),
              (0.0084, 0.0189, 0.0126), (0, -0.0029, 0)),
        joint=_paired(Y, (-0.87267, 0.5236), -0.363, kp=40, kd=2, pose_weight=0, reach=0.8),
    ),
    replace(
        _link("ankle_roll", (0, 0, -0.017558), 0.608, (0.026505, 0, -0.016425),
              (0.2231, 1.6161, 1.6667), (0.0002, 0.0891, -0.0001)),
        joint=_paired(X, (-0.2618, 0.2618), 0, kp=40, kd=2, pose_weight=0.3, reach=0.3),
        shapes=(Block((0.09, 0.03, 0.008), (0.04, 0, -0.029)),),
        sole=(
            _capsule(0.02, (-0.045, 0, -0.015), (0.12, 0, -0.015)),
            *(_capsule(0.01, (0.1, y, -0.025), (0.05, y, -0.025)) for y in (-0.026, 0.026)),
        ),
    ),
)
_WAIST = (
    replace(
        _link("waist_yaw", ORIGIN, 0.214, (0.003494, 0.000233, 0.018034),
              (0.10673, 0.10422, 0.1625), (0.002703, -0.007631, -0.000201)),
        joint=_medium(Z, (-2.618, 2.618), 0, kp=200, kd=6, pose_weight=0.5, reach=0.2),
    ),
    replace(
        _link("waist_roll", (-0.0039635, 0, 0.044), 0.086, (0, 2.3e-5, 0), (0.007079, 0.006339, 0.008245), ORIGIN),
        joint=_paired(X, (-0.52, 0.52), 0, kp=200, kd=6, pose_weight=2, reach=0.2),
    ),
    replace(
        _link("waist_pitch", ORIGIN, 7.818, (0.00203158, 0.000339683, 0.184568),
              (121.698, 109.825, 27.522), (0.0311093, -3.74229, -0.0155074)),
        joint=_paired(Y, (-0.52, 0.52), 0, kp=200, kd=6, pose_weight=2, reach=0.2),
        # These are the torso and the head.
        shapes=(_capsule(0.09, (0.01, 0, 0.08), (0.01, 0, 0.2)), Ball(0.06, (0, 0, 0.43))),
    ),
)
_ARM = (
    replace(
        _link("shoulder_pitch", (0.0039563, 0.10022, 0.24778), 0.718, (0, 0.035892, -0.011628),
              (0.4291, 0.453, 0.423), (-0.0092, 0.0064, 0.0226)),
        joint=_small(Y, (-3.0892, 2.6704), 0.2, pose_weight=0.3, reach=0.5),
        rotation=(0.27931, 5.4949e-5, -0.00019159),
    ),
    replace(
        _link("shoulder_roll", (0, 0.038, -0.013831), 0.643, (-0.000227, 0.00727, -0.063243),
              (0.6177, 0.6912, 0.3894), (-0.001, 0.0087, -0.0053)),
        joint=_small(X, (-1.5882, 2.2515), 0.3, reach=0.15),
        rotation=(-0.27925, 0, 0),
    ),
    replace(
        _link("shoulder_yaw", (0, 0.00624, -0.1032), 0.734, (0.010773, -0.002949, -0.072009),
              (0.9988, 1.0605, 0.4354), (0.0079, 0.1412, -0.0286)),
        joint=_small(Z, (-2.618, 2.618), 0, reach=0.15),
        shapes=(_capsule(0.035, (0, 0, -0.08), (0, 0, 0.05)),),
    ),
    replace(
        _link("elbow", (0.015783, 0, -0.080518), 0.6, (0.064956, 0.004454, -0.010062),
              (0.2891, 0.4152, 0.4197), (0.0653, 0.0172, -0.0056)),
        joint=_small(Y, (-1.0472, 2.0944), 0.6),
        shapes=(_capsule(0.035, (-0.01, 0, -0.01), (0.08, 0, -0.01)),),
    ),
    replace(
        _link("wrist_roll", (0.1, 0.00188791, -0.01), 0.085445, (0.0171394, 0.000537591, 4.8864e-7),
              (0.0482154, 0.037229, 0.0548211), (-0.00424514, 5.1e-6, -1.2e-6)),
        joint=_small(X, (-1.97222, 1.97222), 0, kp=20, kd=1, reach=0.1),
    ),
    replace(
        _link("wrist_pitch", (0.038, 0, 0), 0.48405, (0.0229999, -0.00111685, -0.00111658),
              (0.165797, 0.429541, 0.429537), (-0.012312, 0.012317, 0.000814)),
        joint=_tiny(Y, (-1.61443, 1.61443), 0),
        shapes=(_capsule(0.035, (-0.01, 0, 0), (0.06, 0, 0)),),
    ),
    replace(
        _link("wrist_yaw", (0.046, 0, 0), 0.254576, (0.0708244, 0.000191745, 0.00161742),
              (0.150445, 0.643114, 0.560114), (0.0376029, -0.00295447, 0.00377545)),
        joint=_tiny(Z, (-1.61443, 1.61443), 0),
        shapes=(_capsule(0.035, (0.07, 0, 0), (0.15, -0.02, 0)),),
    ),
)
# fmt: on


def _on_the_right(link: Link) -> Link:
    link, joint = link.mirrored(1, -1), link.joint
    if joint is None or joint.axis == Y:
        return link
    return replace(link, joint=replace(joint, limits=(-joint.limits[1], -joint.limits[0]), home=0 - joint.home))


def _chain(links: tuple[Link, ...], parent: str, side: str = "") -> list[Link]:
    names = [parent, *(side + link.name for link in links)]
    return [
        replace(_on_the_right(link) if side == "right_" else link, name=name, parent=above)
        for link, above, name in zip(links, names, names[1:], strict=False)
    ]


def _pairs() -> tuple[tuple[str, str], ...]:
    foot, hand, torso = "ankle_roll.0", "wrist_yaw.0", "waist_pitch.0"
    hip, thigh, shin, brace = "hip_roll.0", "hip_yaw.0", "knee.0", "knee.1"
    arm = ("shoulder_yaw.0", "elbow.0", "wrist_pitch.0", hand)
    pairs = [(shape, FLOOR) for shape in ("pelvis.0", torso, "waist_pitch.1")]
    pairs += [(f"left_{shape}", f"right_{shape}") for shape in (foot, shin, thigh, hand)]
    for side, other in (("left_", "right_"), ("right_", "left_")):
        pairs += [(side + shape, FLOOR) for shape in (*arm, hip, thigh, shin)]
        pairs += [(torso, side + shape) for shape in arm]
        pairs += [(side + hand, side + shape) for shape in (hip, thigh)]
        across = ((foot, shin), (foot, brace), (shin, thigh), (shin, hip), (hip, thigh))
        pairs += [(side + first, other + second) for first, second in across]
    return tuple(pairs)


G1 = Robot(
    links=(
        _PELVIS,
        *_chain(_LEG, "pelvis", "left_"),
        *_chain(_LEG, "pelvis", "right_"),
        *_chain(_WAIST, "pelvis"),
        *_chain(_ARM, "waist_pitch", "left_"),
        *_chain(_ARM, "waist_pitch", "right_"),
    ),
    standing_height=0.745,
    fallen_height=0.5,
    gait_hz=2.0,
    options={"timestep": 0.004, "integrator": "implicitfast", "iterations": 5, "ls_iterations": 8},
    shapes={"condim": 1, "contype": 0, "conaffinity": 0},
    soles={"solref": (0.008, 1)},
    joints={"solimp_limit": (0, 0.99, 0.01, 0.5, 2), "solref_limit": (0.008, 1)},
    pairs=_pairs(),
)
