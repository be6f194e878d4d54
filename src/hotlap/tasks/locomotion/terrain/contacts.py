"""Making a robot collide with the ground as its description has it collide with the floor."""

from collections.abc import Iterable

import mujoco
import numpy as np

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.robots.robot import FLOOR
from hotlap.tasks.locomotion.simulation.scenery import in_robot

CONTACT_ATTRIBUTES = ("condim", "friction", "gap", "margin", "priority", "solimp", "solmix", "solref")


def copy_surface(source: mujoco.MjsGeom, target: mujoco.MjsGeom) -> None:
    """Give `target` the friction and the softness of `source`."""
    for name in CONTACT_ATTRIBUTES:
        setattr(target, name, getattr(source, name))


def collide_with(ground: Iterable[mujoco.MjsGeom], spec: mujoco.MjSpec, whole: mujoco.MjSpec) -> None:
    """Let the `ground` in `spec` touch every shape of the robot that touches the floor in `whole`, and nothing else.

    `spec` is a copy of `whole` with either physics, which may have lost contacts. The floor then touches nothing,
    unless it is among the `ground`.
    """
    model = whole.compile()
    floor, own = model.geom(FLOOR), in_robot(model)[model.geom_bodyid]
    bit = _free_bit(model.geom_conaffinity[own])
    touching = own & ((model.geom_contype & floor.conaffinity | model.geom_conaffinity & floor.contype) != 0)
    # The robot's geoms are in the same order in both, though `spec` may have more geoms after them.
    geoms = {original.id: geom for original, geom in zip(whole.geoms, spec.geoms, strict=False)}

    # An explicit pair for each piece of ground would be slow, so the shape takes on the settings of its pair.
    for pair, both in enumerate(zip(model.pair_geom1, model.pair_geom2, strict=True)):
        if floor.id in both and own[shape := sum(both) - floor.id]:
            touching[shape], geom = True, geoms[shape]
            geom.condim, geom.friction = model.pair_dim[pair], model.pair_friction[pair, [0, 2, 3]]
            geom.solref, geom.solimp = model.pair_solref[pair], model.pair_solimp[pair]
            geom.margin, geom.gap, geom.priority = model.pair_margin[pair], model.pair_gap[pair], floor.priority[0] + 1
    for pair in spec.pairs:
        if FLOOR in (pair.geomname1, pair.geomname2):
            spec.delete(pair)

    for shape in np.flatnonzero(touching):
        geoms[shape].contype |= bit
    for shape in np.flatnonzero(own & ~touching):
        geoms[shape].contype &= ~bit
    spec.geom(FLOOR).contype = spec.geom(FLOOR).conaffinity = 0
    for geom in ground:
        geom.contype, geom.conaffinity = 0, bit


def _free_bit(masks: np.ndarray) -> int:
    """Return a bit of MuJoCo's contact masks that none of `masks` has."""
    if not (free := ~int(np.bitwise_or.reduce(masks)) & (2**31 - 1)):
        raise ConfigError("env.model's conaffinity values use every bit, and env.terrain needs one. Use smaller ones.")
    return free & -free
