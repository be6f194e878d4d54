"""The Unitree Go1.

Masses, inertias, offsets, limits and collision sizes are Unitree's figures, as published in MuJoCo Menagerie's
`unitree_go1`. Lengths are in metres, masses in kilograms. One leg is described, and the rest are its mirror images.
"""

from dataclasses import replace
from functools import partial

from hotlap.tasks.locomotion.robots.robot import ORIGIN, Ball, Block, Joint, Link, Robot, Rod

_SEGMENT = 0.213  # This is the length of a thigh, and of a calf.
_motor = partial(Joint, armature=0.01, friction=0.2, kp=50.0, kd=0.5)

_TRUNK = Link(
    name="trunk",
    parent=None,
    offset=ORIGIN,
    mass=5.204,
    center_of_mass=(0.0223, 0.002, -0.0005),
    moments=(1.68128e-2, 6.30095e-2, 7.16547e-2),
    products=(-2.29676e-4, -2.94553e-4, -4.18733e-5),
    shapes=(
        Block((0.125, 0.04, 0.057)),
        *(Rod("cylinder", 0.058, (-0.125, y, 0), (0.125, y, 0)) for y in (-0.04, 0.04)),
        Block((0.005, 0.06, 0.05), center=(0.25, 0, 0)),
        *(Rod("capsule", 0.009, (0.25, y, -0.045), (0.25, y, 0.025)) for y in (0.06, -0.06)),
        Rod("capsule", 0.01, (0.25, -0.06, -0.05), (0.25, 0.06, -0.05)),
        Rod("capsule", 0.021, (0.255, -0.052, 0.0355), (0.255, 0.052, 0.0355)),
    ),
)

# These links are the front left leg. The other legs are its mirror images.
_HIP = Link(
    name="hip",
    parent="trunk",
    offset=(0.1881, 0.04675, 0),
    mass=0.68,
    center_of_mass=(-0.0049166, -0.00762615, -8.865e-5),
    moments=(3.9938e-4, 7.33419e-4, 4.68422e-4),
    products=(-1.45897e-5, 1.24609e-6, 1.57518e-6),
    shapes=(Rod("cylinder", 0.046, (0, 0.025, 0), (0, 0.065, 0)), Rod("cylinder", 0.031, (0, 0.045, 0), (0, 0.085, 0))),
    joint=_motor(axis=(1, 0, 0), limits=(-0.863, 0.863), home=0.0, max_torque=23.7, damping=1.0, pose_weight=1.0),
)
_REAR_HIP_HOUSING = Rod("cylinder", 0.046, (0, -0.02, 0), (0, 0.02, 0))
_THIGH = Link(
    name="thigh",
    parent="hip",
    offset=(0, 0.08, 0),
    mass=1.009,
    center_of_mass=(-0.00304722, -0.019315, -0.0305004),
    moments=(4.5988e-3, 4.68922e-3, 8.17448e-4),
    products=(6.13737e-5, -2.2753e-4, 6.10808e-4),
    shapes=(
        Rod("capsule", 0.015, (-0.02, 0, 0), (-0.02, 0, -0.16)),
        Rod("capsule", 0.015, ORIGIN, (-0.02, 0, -0.1)),
        Rod("capsule", 0.015, (-0.02, 0, -0.16), (0, 0, -0.2)),
    ),
    joint=_motor(axis=(0, 1, 0), limits=(-0.686, 4.501), home=0.9, max_torque=23.7, damping=2.0, pose_weight=0.3),
)
_CALF = Link(
    name="calf",
    parent="thigh",
    offset=(0, 0, -_SEGMENT),
    mass=0.195862,
    center_of_mass=(0.00429862, 0.000976676, -0.146197),
    moments=(1.48449e-3, 1.49764e-3, 3.60682e-5),
    products=(-6.18625e-7, -1.772e-5, -3.56628e-6),
    shapes=(Rod("capsule", 0.01, ORIGIN, (0.02, 0, -0.13)), Rod("capsule", 0.01, (0.02, 0, -0.13), (0, 0, -0.2))),
    joint=_motor(axis=(0, 1, 0), limits=(-2.818, -0.888), home=-1.8, max_torque=35.55, damping=2.0, pose_weight=0.1),
    sole=(Ball(0.023, (0, 0, -_SEGMENT)),),
)


def _leg(name: str, x: int, y: int) -> tuple[Link, ...]:
    """Make a leg: x is 1 in front, and y is 1 on the left. All calves are one part, and all knees point backwards."""
    hip = _HIP if x > 0 else replace(_HIP, shapes=(*_HIP.shapes, _REAR_HIP_HOUSING))
    return (
        replace(hip.mirrored(x, y), name=f"{name}_hip"),
        replace(_THIGH.mirrored(1, y), name=f"{name}_thigh", parent=f"{name}_hip"),
        replace(_CALF, name=f"{name}_calf", parent=f"{name}_thigh"),
    )


GO1 = Robot(
    links=(_TRUNK, *_leg("FR", 1, -1), *_leg("FL", 1, 1), *_leg("RR", -1, -1), *_leg("RL", -1, 1)),
    standing_height=0.27,
    fallen_height=0.15,
    options={"timestep": 0.002, "cone": "elliptic", "impratio": 100},
    shapes={"condim": 1, "friction": (0.6, 0.005, 0.0001), "margin": 0.001},
    soles={"condim": 6, "friction": (0.8, 0.02, 0.01), "priority": 1, "solimp": (0.015, 1, 0.023, 0.5, 2)},
)
