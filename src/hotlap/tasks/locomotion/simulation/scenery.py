"""What a file has besides its robot: the floor, other things to step on or bump into, and the place to start."""

import mujoco
import numpy as np
from mujoco import mjtGeom

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.robots.robot import FLOOR
from hotlap.tasks.locomotion.simulation.model import add_floor

# Rays see only these geom groups, once `expose_ground` has set them.
GROUND_GROUP = np.array([1, 0, 0, 0, 0, 0], np.uint8)
DOWN = np.array([0.0, 0.0, -1.0])
FLOOR_GAP = 0.05  # A floor is added this many metres below a file's own ground. Soft feet sink less than that.


def in_robot(model: mujoco.MjModel) -> np.ndarray:
    """Mark the bodies [bodies] that are parts of the robot."""
    return model.body_rootid == model.jnt_bodyid[0]


def surroundings(model: mujoco.MjModel) -> np.ndarray:
    """Return the ids of the geoms outside the robot that can touch anything: the floor and the scenery."""
    solid = (model.geom_contype | model.geom_conaffinity) != 0
    solid[model.pair_geom1] = solid[model.pair_geom2] = True
    return np.flatnonzero(solid & ~in_robot(model)[model.geom_bodyid])


def prepare_floor(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Give the file's plane the floor's name, or add one."""
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    geoms, solid = {geom.id: geom for geom in spec.geoms}, surroundings(model)
    planes = solid[model.geom_type[solid] == mjtGeom.mjGEOM_PLANE]
    if len(planes) > 1:
        raise ConfigError("env.model's floor must be one plane, and it has several. Make walls and ramps from boxes.")
    if len(planes) and not np.allclose([data.geom_xpos[planes[0], 2], data.geom_xmat[planes[0], 8]], [0, 1]):
        raise ConfigError("env.model's floor must be level, and at a height of 0.")
    for geom in solid[model.geom_type[solid] == mjtGeom.mjGEOM_MESH]:
        _require_convex(model, geom)
    for geom in geoms.values():
        if geom.name == FLOOR and geom.id not in planes:
            _rename(spec, geom, f"the file's {FLOOR}")
    if len(planes):
        _rename(spec, geoms[planes[0]], FLOOR)
        return
    lowest = min((_surface_height(model, data, geom) for geom in solid), default=np.inf)
    floor = add_floor(spec)
    floor.pos[2], floor.contype, floor.conaffinity = 0 if lowest > 1e-6 else lowest - FLOOR_GAP, 2**31 - 1, 2**31 - 1
    # MuJoCo takes the larger friction of two geoms and blends their softness, so this leaves both to the other one.
    floor.friction, floor.solmix, floor.priority = (0, 0, 0), 0, model.geom_priority.min(initial=0)


def _rename(spec: mujoco.MjSpec, geom: mujoco.MjsGeom, name: str) -> None:
    for pair in spec.pairs:
        pair.geomname1, pair.geomname2 = (
            name if each == geom.name else each for each in (pair.geomname1, pair.geomname2)
        )
    geom.name = name


def _surface_height(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> float:
    """Return the height of the top of a shape, or of the lowest level of a height field."""
    if model.geom_type[geom] == mjtGeom.mjGEOM_HFIELD:
        return data.geom_xpos[geom, 2]
    (center, half_size), upward = model.geom_aabb[geom].reshape(2, 3), data.geom_xmat[geom, 6:]
    return data.geom_xpos[geom, 2] + upward @ center + np.abs(upward) @ half_size


def _require_convex(model: mujoco.MjModel, geom: int) -> None:
    """Refuse a hollow mesh. Feet would stand on its convex hull, while their heights were measured from the mesh."""
    mesh = model.geom_dataid[geom]
    if model.mesh_graphadr[mesh] < 0:
        return
    vertices, graph = model.mesh_vert[model.mesh_vertadr[mesh] :], model.mesh_graph[model.mesh_graphadr[mesh] :]
    # The graph has its numbers of vertices and faces, three tables of edges, and then the hull's faces.
    hull = graph[2 + 3 * graph[0] + 3 * graph[1] :][: 3 * graph[1]].reshape(-1, 3)
    faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
    volume, hull_volume = (abs(np.linalg.det(vertices[each]).sum()) for each in (faces, hull))
    if volume < 0.99 * hull_volume:
        raise ConfigError(
            f"env.model's scenery has the mesh '{model.mesh(mesh).name}', which is not convex, so MuJoCo would fill "
            'its hollows. Split it into convex parts, use a height field, or give it contype="0" conaffinity="0".'
        )


def expose_ground(model: mujoco.MjModel) -> None:
    """Let rays with GROUND_GROUP hit all of the floor and the scenery, even where it is invisible, and nothing else."""
    solid = surroundings(model)
    model.geom_group = 1
    model.geom_group[solid], model.geom_matid[solid], model.geom_rgba[solid, 3] = 0, -1, 1
    model.geom(FLOOR).size[:2] = 0


def starting_height(model: mujoco.MjModel, data: mujoco.MjData, feet: np.ndarray, legs: float) -> float:
    """Return the lowest height of the base at which the robot in `data` is clear of the scenery, where it stands.

    `feet` has the feet's body ids, and `legs` is how far they reach below the base.
    """
    mujoco.mj_kinematics(model, data)
    above = np.array([*data.qpos[:2], max(data.qpos[2], legs)])
    ground = above[2] - mujoco.mj_ray(model, data, above, DOWN, GROUND_GROUP, 1, -1, None)
    own, touching = in_robot(model)[model.geom_bodyid], np.zeros((0, 2), int)
    for height in ground + legs * np.linspace(1, 2, 51):
        data.qpos[2] = height
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        pairs = data.contact.geom[data.contact.dist < -1e-3]
        pairs = pairs[own[pairs].sum(axis=1) == 1]  # These contacts [n, 2] are between the robot and something else.
        if len(pairs):
            touching = pairs
        elif np.isin(model.body_weldid[model.geom_bodyid[touching[own[touching]]]], model.body_weldid[feet]).all():
            return height
    geom = touching[~own[touching]][0]
    raise ConfigError(
        f"env.model's robot would start inside the scenery, in the geom {model.geom(geom).name or f'number {geom}'}. "
        "Move one of them."
    )
