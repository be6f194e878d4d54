"""A legged robot as plain data: a tree of links, and how they touch things."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Vector = tuple[float, float, float]
ORIGIN: Vector = (0.0, 0.0, 0.0)
FLOOR = "floor"
USUAL_FRICTIONS = (0.5, 1.2)


def _reflect(vector: Vector, x: int, y: int) -> Vector:
    return (x * vector[0], y * vector[1], vector[2])


@dataclass(frozen=True)
class Rod:
    """A capsule or cylinder between two points."""

    kind: Literal["capsule", "cylinder"]
    radius: float
    start: Vector
    end: Vector


@dataclass(frozen=True)
class Block:
    half_size: Vector
    center: Vector = ORIGIN


@dataclass(frozen=True)
class Ball:
    radius: float
    center: Vector


Shape = Rod | Block | Ball


@dataclass(frozen=True)
class Joint:
    """A hinge with a position-controlled motor."""

    axis: Vector
    limits: tuple[float, float]
    home: float
    """The angle in the standing pose."""
    max_torque: float
    damping: float
    armature: float
    friction: float
    kp: float
    kd: float
    pose_weight: float
    """The joint's weight in the `pose` reward."""
    reach: float = 1.0
    """A factor on env.action_scale for this joint."""


@dataclass(frozen=True)
class Link:
    """One rigid body of a robot."""

    name: str
    parent: str | None
    offset: Vector
    """Its origin, measured from its parent's."""
    mass: float
    center_of_mass: Vector
    moments: Vector
    """The moments of inertia xx, yy and zz, about the centre of mass."""
    products: Vector
    """The products of inertia xy, xz and yz."""
    shapes: tuple[Shape, ...] = ()
    joint: Joint | None = None
    """The joint to its parent. The base has none, and floats."""
    sole: tuple[Shape, ...] = ()
    """The shapes that it stands on. A link that has any is a foot."""
    rotation: Vector = ORIGIN
    """Its roll, pitch and yaw, about the parent's axes."""

    def mirrored(self, x: int, y: int) -> Self:
        """Return the link mirrored front to back if x is -1, and left to right if y is -1. The joint stays as it is."""

        def reflected(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
            return tuple(
                replace(shape, start=_reflect(shape.start, x, y), end=_reflect(shape.end, x, y))
                if isinstance(shape, Rod)
                else replace(shape, center=_reflect(shape.center, x, y))
                for shape in shapes
            )

        (xy, xz, yz), (roll, pitch, yaw) = self.products, self.rotation
        return replace(
            self,
            offset=_reflect(self.offset, x, y),
            center_of_mass=_reflect(self.center_of_mass, x, y),
            products=(x * y * xy, x * xz, y * yz),
            shapes=reflected(self.shapes),
            sole=reflected(self.sole),
            rotation=(y * roll, x * pitch, x * y * yaw),
        )


@dataclass(frozen=True)
class Robot:
    """A built-in robot. The mappings hold attributes of MuJoCo's elements, where those differ from its defaults."""

    links: tuple[Link, ...]
    """The links, with the base first and parents before their children."""
    standing_height: float
    fallen_height: float
    options: Mapping[str, Any]
    shapes: Mapping[str, Any]
    soles: Mapping[str, Any]
    """The attributes of the soles' geoms or, if there are `pairs`, of their pairs with the floor."""
    joints: Mapping[str, Any] = field(default_factory=dict)
    frictions: tuple[float, float] = USUAL_FRICTIONS
    """The default of env.randomize.friction."""
    gait_hz: float = 2.5
    """The default of env.gait_hz. For a file, it and `step_height` are scaled to that robot's size."""
    step_height: float = 0.06
    pairs: tuple[tuple[str, str], ...] = ()
    """If there are any, only these shapes touch, and soles touch the floor. A link's third shape is "link.2"."""
