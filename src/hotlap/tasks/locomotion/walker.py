"""What the task needs to know of a robot, whether built in or from a file, and its two kinds of physics."""

from pathlib import Path

import mujoco
import numpy as np

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.feet import find_feet, leg_movements
from hotlap.tasks.locomotion.mjcf import read_robot
from hotlap.tasks.locomotion.model import describe
from hotlap.tasks.locomotion.robot import FLOOR, Joint, Robot

FAST_TIMESTEP = 0.01
# For a file's robot, as shares of its height in the standing pose, from which it sags a little.
STANDING_SHARE, FALLEN_SHARE = 0.97, 0.6


class Walker:
    """Arrays have an entry for each driven joint, in the order of the actions."""

    def __init__(self, robot: Robot, config: WalkConfig) -> None:
        """With `config.model`, `robot` only lends its standing pose and tuning, to a file that has its joints."""
        self.spec = read_robot(Path(config.model), config) if config.model else describe(robot)
        self.spec.visual.global_.bvactive = False  # a debugging aid that slows every step
        if not config.model:
            _set_gains(self.spec, config)
        model = self.spec.compile()
        joints = model.actuator_trnid[:, 0]
        self.joints = [model.joint(joint).name for joint in joints]
        self.base, self.angles, self.speeds = model.jnt_bodyid[0], model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.limits = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.pi, np.pi])
        self.kp, self.kd = 0 - model.actuator_biasprm[:, 1:3].T
        by_motor = np.where(model.actuator_forcelimited, model.actuator_forcerange[:, 1], np.inf)
        self.max_torque = np.minimum(
            by_motor, np.where(model.jnt_actfrclimited, model.jnt_actfrcrange[:, 1], np.inf)[joints]
        )

        own = {f"{link.name}_joint": link.joint for link in robot.links if link.joint}
        tuned = [own[name] for name in self.joints] if set(own) == set(self.joints) else []
        self.standing = self._standing_pose(model, config, tuned)  # qpos, with the base upright at the origin
        self.home = self.standing[self.angles]
        self.feet = find_feet(model, self.standing, config.feet)
        self.leg_movements = leg_movements(model, self.standing, self.feet, config.step_height)
        self.in_leg = self.leg_movements.any((0, 1))
        self.reach = np.array([joint.reach for joint in tuned]) if tuned else np.where(self.in_leg, 1.0, 0.3)
        self.pose_weights = np.array([joint.pose_weight for joint in tuned]) if tuned else np.where(self.in_leg, 0.3, 1)
        self.friction = _sole_friction(model, self.feet.geoms[0])
        self.standing_height, self.fallen_height = robot.standing_height, robot.fallen_height
        if config.model or config.home:
            height = -self.feet.places[:, 2].min()
            self.standing_height, self.fallen_height = STANDING_SHARE * height, FALLEN_SHARE * height

    def _standing_pose(self, model: mujoco.MjModel, config: WalkConfig, tuned: list[Joint]) -> np.ndarray:
        keys = [model.key(key).name for key in range(model.nkey)]
        qpos = (model.key_qpos[keys.index("home") if "home" in keys else 0] if keys else model.qpos0).copy()
        qpos[:7] = 0, 0, 0, 1, 0, 0, 0
        if config.home is not None:
            if len(config.home) != len(self.joints):
                raise ConfigError(f"env.home needs {len(self.joints)} angles, in the order: {', '.join(self.joints)}.")
            qpos[self.angles] = config.home
        elif tuned and not keys:
            qpos[self.angles] = [joint.home for joint in tuned]
        for name, angle, (low, high) in zip(self.joints, qpos[self.angles], self.limits, strict=True):
            if not low <= angle <= high:
                raise ConfigError(
                    f"The standing pose has {name} at {angle:g}, outside its range of {low:g} to {high:g}. "
                    "Give the pose as env.home, in radians, or as a keyframe named home."
                )
        return qpos

    def model(self, physics: str) -> mujoco.MjModel:
        """`fast` takes long steps with a cheaper solver, and has no dry friction in the joints.

        Only the soles touch only the floor, with sliding friction alone.
        """
        spec = self.spec.copy()
        model = spec.compile()
        if not self._euler_is_stable(model, model.opt.timestep):
            model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        if physics == "reference":
            return model
        option, touching = spec.option, {*self.feet.geoms, model.geom(FLOOR).id}
        option.timestep, option.solver, option.iterations = FAST_TIMESTEP, mujoco.mjtSolver.mjSOL_PGS, 10
        option.cone, option.impratio, option.noslip_iterations = mujoco.mjtCone.mjCONE_PYRAMIDAL, 1, 0
        if not (self._euler_is_stable(model, FAST_TIMESTEP) and option.integrator == mujoco.mjtIntegrator.mjINT_EULER):
            option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        for joint in spec.joints:
            joint.frictionloss = 0
        for geom in spec.geoms:
            collides, is_floor = geom.id in touching and bool(geom.contype or geom.conaffinity), geom.name == FLOOR
            geom.contype, geom.conaffinity = collides and not is_floor, is_floor
            geom.condim = min(geom.condim, 3)
        for pair in spec.pairs:
            pair.condim = min(pair.condim, 3)
            names = (pair.geomname1, pair.geomname2)
            if FLOOR not in names or not {model.geom(name).id for name in names} <= touching:
                spec.delete(pair)
        # Drops the shapes that touch nothing, and keeps their masses. MuJoCo can't, once it has compiled materials.
        spec.compiler.discardvisual = not spec.materials
        return spec.compile()

    def _euler_is_stable(self, model: mujoco.MjModel, timestep: float) -> bool:
        """It takes a servo's damping explicitly, which a light joint can't bear."""
        return bool((self.kd * timestep <= model.dof_armature[self.speeds]).all())


def _set_gains(spec: mujoco.MjSpec, config: WalkConfig) -> None:
    for servo in spec.actuators:
        servo.set_to_position(
            kp=config.kp or servo.gainprm[0], kv=-servo.biasprm[2] if config.kd is None else config.kd
        )


def _sole_friction(model: mujoco.MjModel, sole: int) -> float:
    """With the floor, by MuJoCo's rules."""
    both = (sole, model.geom(FLOOR).id)
    for pair in range(model.npair):
        if {model.pair_geom1[pair], model.pair_geom2[pair]} == set(both):
            return float(model.pair_friction[pair, 0])
    return float(max((model.geom_priority[geom], model.geom_friction[geom, 0]) for geom in both)[1])
