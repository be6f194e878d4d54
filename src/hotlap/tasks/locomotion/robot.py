"""A legged robot as plain data: a tree of links, and the facts that a walking task needs."""

from dataclasses import dataclass, replace
from typing import Literal, Self

Vector = tuple[float, float, float]
ORIGIN: Vector = (0.0, 0.0, 0.0)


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
class Joint:
    """A hinge with a position-controlled motor."""

    axis: Vector
    limits: tuple[float, float]
    home: float  # the standing pose
    max_torque: float
    damping: float
    armature: float
    friction: float
    kp: float
    kd: float
    pose_weight: float  # how much the `pose` reward minds its leaving home


@dataclass(frozen=True)
class Foot:
    """A sphere."""

    center: Vector
    radius: float
    friction: Vector  # sliding, spinning, rolling
    impedance: Vector  # MuJoCo's solimp: how the pad stiffens as it sinks
    phase: float  # when it swings, as a share of the gait cycle


@dataclass(frozen=True)
class Link:
    name: str
    parent: str | None
    offset: Vector  # from the parent's origin
    mass: float
    center_of_mass: Vector
    moments: Vector  # xx, yy, zz, about the centre of mass
    products: Vector  # xy, xz, yz
    shapes: tuple[Rod | Block, ...]
    joint: Joint | None = None  # the base has none, and floats
    foot: Foot | None = None

    def mirrored(self, x: int, y: int) -> Self:
        """Front to back where x is -1, and left to right where y is -1."""
        shapes = tuple(
            replace(shape, center=_reflect(shape.center, x, y))
            if isinstance(shape, Block)
            else replace(shape, start=_reflect(shape.start, x, y), end=_reflect(shape.end, x, y))
            for shape in self.shapes
        )
        xy, xz, yz = self.products
        return replace(
            self,
            offset=_reflect(self.offset, x, y),
            center_of_mass=_reflect(self.center_of_mass, x, y),
            products=(x * y * xy, x * xz, y * yz),
            shapes=shapes,
        )


@dataclass(frozen=True)
class Robot:
    links: tuple[Link, ...]  # the base first, and parents before children
    standing_height: float
    fallen_height: float

    @property
    def joints(self) -> list[Joint]:
        return [link.joint for link in self.links if link.joint]

    @property
    def feet(self) -> list[Foot]:
        return [link.foot for link in self.links if link.foot]
