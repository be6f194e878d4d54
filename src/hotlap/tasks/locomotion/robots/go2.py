"""The Unitree Go2.

Masses, inertias, offsets, limits and collision sizes are Unitree's figures, as published in MuJoCo Menagerie's
`unitree_go2`; the feet's friction is from UniLab's edit of it. Lengths are in metres, masses in kilograms. One leg is
described, and the rest are its mirror images.
"""

from dataclasses import replace
from functools import partial

from hotlap.tasks.locomotion.robots.robot import ORIGIN, Ball, Block, Joint, Link, Robot, Rod

_SEGMENT = 0.213  # This is the length of a thigh, and of a calf.
_motor = partial(Joint, damping=2.0, armature=0.01, friction=0.2, kp=60.0, kd=0.5)
_thigh_motor = partial(_motor, axis=(0, 1, 0), home=0.9, max_torque=23.7, pose_weight=0.3)

_BASE = Link(
    name="base",
    parent=None,
    offset=ORIGIN,
    mass=6.921,
    center_of_mass=(0.021112, 0, -0.005366),
    moments=(0.02448, 0.098077, 0.107),
    products=(1.2166e-4, 1.48481e-3, -3.12e-5),
    shapes=(
        Block((0.1881, 0.04675, 0.057)),
        Rod("cylinder", 0.05, (0.285, 0, -0.035), (0.285, 0, 0.055)),
        Ball(0.047, (0.293, 0, -0.06)),
    ),
)

# These links are the front left leg. The other legs are its mirror images.
_HIP = Link(
    name="hip",
    parent="base",
    offset=(0.1934, 0.0465, 0),
    mass=0.678,
    center_of_mass=(-0.0054, 0.00194, -0.000105),
    moments=(4.8e-4, 8.84e-4, 5.96e-4),
    products=(-3.01e-6, 1.11e-6, -1.42e-6),
    shapes=(Rod("cylinder", 0.046, (0, 0.06, 0), (0, 0.1, 0)),),
    joint=_motor(axis=(1, 0, 0), limits=(-1.0472, 1.0472), home=0.0, max_torque=23.7, pose_weight=1.0),
)
_THIGH = Link(
    name="thigh",
    parent="hip",
    offset=(0, 0.0955, 0),
    mass=1.152,
    center_of_mass=(-0.00374, -0.0223, -0.0327),
    moments=(5.84e-3, 5.8e-3, 1.03e-3),
    products=(8.72e-5, -2.89e-4, 8.08e-4),
    shapes=(Block((0.017, 0.01225, _SEGMENT / 2), center=(0, 0, -_SEGMENT / 2)),),
    joint=_thigh_motor(limits=(-1.5708, 3.4907)),
)
_REAR_THIGH = replace(_THIGH, joint=_thigh_motor(limits=(-0.5236, 4.5379)))
_CALF = Link(
    name="calf",
    parent="thigh",
    offset=(0, 0, -_SEGMENT),
    mass=0.241352,
    center_of_mass=(0.00629595, -0.000622121, -0.141417),
    moments=(1.46354e-3, 1.48999e-3, 5.32693e-5),
    products=(2.17545e-7, 5.96681e-6, 1.22479e-5),
    shapes=(
        Rod("cylinder", 0.013, (-0.00192, 0, -0.0012), (0.02192, 0, -0.1188)),
        Rod("cylinder", 0.011, (0.02162, 0, -0.11554), (0.01838, 0, -0.18046)),
    ),
    joint=_motor(axis=(0, 1, 0), limits=(-2.7227, -0.83776), home=-1.8, max_torque=45.43, pose_weight=0.1),
    sole=(Ball(0.022, (-0.002, 0, -_SEGMENT)),),
)


def _leg(name: str, x: int, y: int) -> tuple[Link, ...]:
    """Make a leg: x is 1 in front, and y is 1 on the left."""
    thigh = _THIGH if x > 0 else _REAR_THIGH
    return (
        replace(_HIP.mirrored(x, y), name=f"{name}_hip"),
        replace(thigh.mirrored(1, y), name=f"{name}_thigh", parent=f"{name}_hip"),
        replace(_CALF.mirrored(1, y), name=f"{name}_calf", parent=f"{name}_thigh"),
    )


GO2 = Robot(
    links=(_BASE, *_leg("FR", 1, -1), *_leg("FL", 1, 1), *_leg("RR", -1, -1), *_leg("RL", -1, 1)),
    standing_height=0.27,
    fallen_height=0.15,
    options={"timestep": 0.002, "cone": "elliptic", "impratio": 100},
    # The robot's shapes don't collide with each other.
    shapes={"condim": 1, "friction": (0.6, 0.005, 0.0001), "margin": 0.001, "conaffinity": 2},
    soles={"condim": 6, "friction": (0.4, 0.02, 0.01), "priority": 1},
    frictions=(0.3, 1.2),
)
