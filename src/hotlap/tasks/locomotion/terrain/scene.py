"""A user's own ground, from an MJCF file of fixed shapes."""

from pathlib import Path

import mujoco

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.robots.robot import FLOOR
from hotlap.tasks.locomotion.simulation.files import read_xml
from hotlap.tasks.locomotion.simulation.scenery import prepare_floor
from hotlap.tasks.locomotion.terrain.config import about_the_scene

PREFIX = "scene/"
MAX_GEOMS = 2000


def add_scene(spec: mujoco.MjSpec, path: Path) -> None:
    """Add the file's shapes to a robot on a floor, whose floor becomes the file's own, or moves beneath them."""
    with about_the_scene():
        scene = _read(path)
        # The floor is found as for a robot's file, with a body that stands in for the robot.
        stand_in = scene.worldbody.add_body(mass=1, inertia=(1, 1, 1), ipos=(0, 0, 0), explicitinertial=True)
        stand_in.add_freejoint()
        geoms = len(scene.geoms)
        prepare_floor(scene, scene.compile())
    floor = next(geom for geom in scene.geoms if geom.name == FLOOR)
    if len(scene.geoms) == geoms:  # The floor is the file's own.
        spec.geom(FLOOR).friction = floor.friction
    else:
        spec.geom(FLOOR).pos[2] = floor.pos[2]
    for element in (floor, stand_in, *scene.lights, *scene.keys, *scene.sensors, *scene.pairs):
        scene.delete(element)
    scene.option = spec.option  # The physics is the robot's, and MuJoCo warns of options that compete.
    # In a body after the robot's, the shapes leave the numbers of the robot's own as they are.
    spec.attach(scene, prefix=PREFIX, frame=spec.worldbody.add_body(name=PREFIX).add_frame())


def _read(path: Path) -> mujoco.MjSpec:
    content, as_xml = read_xml(path), str(path) if path.suffix == ".xml" else f"{path}.xml"
    try:
        scene = mujoco.MjSpec.from_file(as_xml, include={as_xml: content})
        model = scene.compile()
    except (ValueError, mujoco.FatalError) as error:
        raise ConfigError(f"env.terrain.scene: MuJoCo can't read {path}. {str(error).strip()}") from None
    if model.njnt or model.nflex or model.nmocap:
        raise ConfigError(
            f"env.terrain.scene must have only fixed shapes, and {path} has joints, a flex or a mocap body. "
            "Give a file that has a robot, or scenery that moves, as env.model."
        )
    solid = int(((model.geom_contype | model.geom_conaffinity) != 0).sum())
    if not solid or model.ngeom > MAX_GEOMS:
        raise ConfigError(
            f"env.terrain.scene needs a geom that collides, and may have {MAX_GEOMS:,} geoms. "
            f"{path} has {model.ngeom:,}, of which {solid:,} collide."
        )
    return scene
