"""Finding a robot's feet, and how its legs move them."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import mujoco
import numpy as np

from hotlap.errors import ConfigError, suggest
from hotlap.tasks.locomotion.robots.robot import FLOOR

DIRECTIONS = np.array([each for each in itertools.product((-1.0, 0.0, 1.0), repeat=3) if any(each)])
# A foot may be this far above the robot's lowest point, and a sole's shape this far above its foot's. Both are shares
# of the base's height.
FOOT_BAND, SOLE_BAND = 0.1, 0.02
MAX_FEET = 8
PAIR_BAND = 0.35  # This replaces FOOT_BAND for a left and a right limb that are built unlike the lowest legs.
MAX_OVERHANG = 0.35  # The centre of mass may lie this far beyond the feet, as a share of the base's height.


@dataclass(frozen=True)
class Feet:
    """A robot's feet. Each sole is modelled as a set of balls, of which some may be points.

    All feet have the same number of balls, with repeats where one has fewer.
    """

    bodies: np.ndarray
    """The feet's body ids, [feet]."""
    geoms: tuple[int, ...]
    """The geom ids of all the soles."""
    centers: np.ndarray
    """The balls' centres [feet, balls, 3], in the foot's frame."""
    radii: np.ndarray  # [feet, balls]
    upward: np.ndarray
    """The direction [feet, 3] that points up when the robot stands, in the foot's frame."""
    places: np.ndarray
    """Each sole's middle and lowest height [feet, 3], measured from the base when the robot stands."""

    @cached_property
    def phases(self) -> np.ndarray:
        """When each foot swings, as a share of the cycle. Neighbours alternate: a walk, a trot or a tripod gait."""
        x, left = self.places[:, 0], self.places[:, 1] > 0
        ahead = ((x > x[:, None]) & (left == left[:, None])).sum(1)
        return (ahead + left) % 2 / 2


def find_feet(model: mujoco.MjModel, qpos: np.ndarray, names: Sequence[str] | None) -> Feet:
    """Find the feet by their `names` or, with none, as the ends of the limbs that the robot stands on.

    `qpos` is its standing pose, with the base at the origin.
    """
    data = _posed(model, mujoco.MjData(model), qpos)
    balls = {geom: _balls(model, data, geom) for geom in range(model.ngeom) if _touches_floor(model, geom)}
    lowest = {geom: (centers[:, 2] - radii).min() for geom, (centers, radii) in balls.items()}
    bottom = min(lowest.values(), default=0.0)
    if bottom >= 0:
        raise ConfigError("env.model has no shape below its base that can touch the floor. Check contype and env.home.")
    # Bodies with no joint between them are one part, whose lowest shape stands for it.
    part_of = {geom: model.body_weldid[model.geom_bodyid[geom]] for geom in lowest}
    tips = {part_of[geom]: geom for geom in sorted(lowest, key=lowest.__getitem__, reverse=True)}
    if names:
        candidates = {model.body(body).name: body for body in range(model.nbody) if model.body_weldid[body] in tips}
        for name in set(names) - set(candidates):
            raise ConfigError(f"env.feet: '{name}' is no body that can touch the floor. {suggest(name, candidates)}")
        bodies = list({model.body_weldid[candidates[name]]: candidates[name] for name in names}.values())
    else:
        points = {part: sole_points(*balls[geom]) for part, geom in tips.items()}
        bodies = sorted(model.geom_bodyid[tips[part]] for part in _standing_parts(model, data, points))
    found = ", ".join(model.body(body).name or f"body {body}" for body in bodies)
    hint = "Give its standing pose as env.home, or name the bodies as env.feet."
    if not 2 <= len(bodies) <= MAX_FEET:
        raise ConfigError(f"A robot needs 2 to {MAX_FEET} feet, and this one stands on: {found}. {hint}")

    soles = []
    for body in bodies:
        own = {geom: z for geom, z in lowest.items() if part_of[geom] == model.body_weldid[body]}
        soles.append([geom for geom, z in own.items() if z < min(own.values()) - SOLE_BAND * bottom])
    joined = [[np.concatenate(each) for each in zip(*(balls[geom] for geom in sole), strict=True)] for sole in soles]
    most = max(len(radii) for _, radii in joined)
    centers = np.array([np.resize(centers, (most, 3)) for centers, _ in joined])
    radii = np.array([np.resize(radii, most) for _, radii in joined])
    support, mass = centers[..., :2].reshape(-1, 2), data.subtree_com[model.jnt_bodyid[0], :2]
    if not names and np.abs(mass - np.clip(mass, support.min(0), support.max(0))).max() > MAX_OVERHANG * -bottom:
        raise ConfigError(f"This robot's centre of mass is far from the feet that were found: {found}. {hint}")
    axes = data.xmat[bodies].reshape(-1, 3, 3)
    return Feet(
        bodies=np.array(bodies),
        geoms=tuple(itertools.chain(*soles)),
        centers=(centers - data.xpos[bodies, None]) @ axes,
        radii=radii,
        upward=axes[:, 2],
        places=sole_points(centers, radii),
    )


def _standing_parts(model: mujoco.MjModel, data: mujoco.MjData, tips: dict[int, np.ndarray]) -> list[int]:
    """Choose among rigid parts, given with their lowest points. A leg that is bent or lifted is still a leg."""
    height, driven = -min(tip[2] for tip in tips.values()), model.actuator_trnid[:, 0]
    chains = {part: _chain(model, part) for part in tips}
    # The places of the driven joints from the base to each part, and then its tip: [joints + 1, 3].
    limbs = {
        part: np.vstack([data.xanchor[np.sort(driven[np.isin(model.jnt_bodyid[driven], chain)])], tips[part]])
        for part, chain in chains.items()
    }

    def ends(parts: Collection[int]) -> list[int]:
        """Keep the parts that carry none of the others, since a shin may end near its foot."""
        return [part for part in parts if not any(part in chains[other][1:] for other in parts)]

    def length(part: int) -> float:
        return np.linalg.norm(np.diff(limbs[part], axis=0), axis=1).sum()

    def built_like(part: int, leg: int) -> bool:
        """Tell whether a limb resembles a leg. Arms hang from higher up, and a tail or a neck from the middle."""
        return (
            len(limbs[part]) == len(limbs[leg]) > 1
            and abs(limbs[part][0, 2] - limbs[leg][0, 2]) < 0.25 * height
            and abs(length(part) - length(leg)) < 0.3 * length(leg)
            and abs(limbs[part][:-1, 1]).max() > 0.3 * abs(limbs[leg][:-1, 1]).max()
        )

    feet = ends([part for part, tip in tips.items() if tip[2] < -(1 - FOOT_BAND) * height])
    others = [part for part in ends(tips) if set(feet).isdisjoint(chains[part]) and len(limbs[part]) > 1]
    low = [part for part in others if tips[part][2] < -(1 - PAIR_BAND) * height]
    paired = [part for part in low if any(built_like(part, other) for other in low if other != part)]
    return feet + [part for part in others if part in paired or any(built_like(part, foot) for foot in feet)]


def _chain(model: mujoco.MjModel, body: int) -> list[int]:
    """List a body and its ancestors, up to the base."""
    chain = [body]
    while parent := model.body_parentid[chain[-1]]:
        chain.append(parent)
    return chain


def sole_points(centers: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the middle [..., 3] of each set of balls [..., balls, 3], at the height of its lowest point."""
    points = centers.mean(-2)
    points[..., 2] = (centers[..., 2] - radii).min(-1)
    return points


def leg_movements(model: mujoco.MjModel, qpos: np.ndarray, feet: Feet, step_height: float) -> np.ndarray:
    """Return the joint angles [feet, 4, actuators] per unit of moving each foot forward, left and up, and of turning
    it.

    They come from inverse kinematics around the pose `qpos`, by damped least squares.
    """
    joints = model.actuator_trnid[:, 0]
    angles, speeds, movements = model.jnt_qposadr[joints], model.jnt_dofadr[joints], []
    low, high = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.inf, np.inf]).T
    start, data = _posed(model, mujoco.MjData(model), qpos), mujoco.MjData(model)
    jacobian, turn = np.zeros((6, model.nv)), np.zeros(3)
    # Lifting is far from linear, so that one is solved at its real size.
    for (body, centers), (axis, size) in itertools.product(
        zip(feet.bodies, feet.centers, strict=True), ((0, 0.01), (1, 0.01), (2, step_height), (5, 0.01))
    ):
        pose, middle, wanted = qpos.copy(), centers.mean(0), size * np.eye(6)[axis]
        before = start.xpos[body] + start.xmat[body].reshape(3, 3) @ middle
        for _ in range(20):
            _posed(model, data, pose)
            now = data.xpos[body] + data.xmat[body].reshape(3, 3) @ middle
            mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], now, body)
            mujoco.mju_subQuat(turn, data.xquat[body], start.xquat[body])
            error = wanted - np.concatenate([now - before, start.xmat[body].reshape(3, 3) @ turn])
            # A leg with fewer than five joints can't also hold its foot level.
            rows = 6 if jacobian[:, speeds].any(0).sum() >= 5 else 3
            leg = jacobian[:rows, speeds]
            change = leg.T @ np.linalg.solve(leg @ leg.T + 1e-3 * np.eye(rows), error[:rows])
            pose[angles] = np.clip(pose[angles] + change, low, high)
        movements.append((pose - qpos)[angles] / size)
    return np.reshape(movements, (len(feet.bodies), 4, -1))


def _posed(model: mujoco.MjModel, data: mujoco.MjData, qpos: np.ndarray) -> mujoco.MjData:
    data.qpos = qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    return data


def _touches_floor(model: mujoco.MjModel, geom: int) -> bool:
    floor, own = model.geom(FLOOR), model.geom(geom)
    paired = {floor.id, geom} in map(set, zip(model.pair_geom1, model.pair_geom2, strict=True))
    collides = bool(own.contype & floor.conaffinity or own.conaffinity & floor.contype)
    return model.body_rootid[model.geom_bodyid[geom]] == model.jnt_bodyid[0] and (paired or collides)


def _balls(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> tuple[np.ndarray, np.ndarray]:
    """Model a geom as balls, and return their centres [balls, 3] in the world and their radii [balls].

    Spheres and capsules are exact, and other shapes give their outermost points.
    """
    kinds, size, radius = mujoco.mjtGeom, model.geom_size[geom], 0.0
    match kinds(model.geom_type[geom]):
        case kinds.mjGEOM_SPHERE:
            points, radius = np.zeros((1, 3)), size[0]
        case kinds.mjGEOM_CAPSULE:
            points, radius = np.array([[0, 0, -size[1]], [0, 0, size[1]]]), size[0]
        case kinds.mjGEOM_CYLINDER:
            rim = DIRECTIONS[DIRECTIONS[:, :2].any(1) & (DIRECTIONS[:, 2] != 0)]
            points = np.column_stack([size[0] * rim[:, :2] / np.hypot(*rim[:, :2].T)[:, None], size[1] * rim[:, 2]])
        case kinds.mjGEOM_ELLIPSOID:
            points = size * DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)
        case kinds.mjGEOM_MESH:
            mesh = model.mesh(model.geom_dataid[geom])
            vertices = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
            points = vertices[np.unique((vertices @ DIRECTIONS.T).argmax(0))]
        case _:
            points = size * DIRECTIONS[DIRECTIONS.all(1)]
    return data.geom_xpos[geom] + points @ data.geom_xmat[geom].reshape(3, 3).T, np.full(len(points), radius)
