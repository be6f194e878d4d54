"""What the task needs to know of a robot, whether built in or from a file."""

from pathlib import Path

import mujoco
import numpy as np

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import LeggedConfig
from hotlap.tasks.locomotion.robots.robot import FLOOR, USUAL_FRICTIONS, Joint, Robot
from hotlap.tasks.locomotion.simulation.feet import find_feet, leg_movements
from hotlap.tasks.locomotion.simulation.mjcf import MAX_LEAN, read_robot
from hotlap.tasks.locomotion.simulation.model import describe
from hotlap.tasks.locomotion.simulation.physics import with_physics
from hotlap.tasks.locomotion.simulation.scenery import expose_ground, in_robot, starting_height, surroundings
from hotlap.tasks.locomotion.simulation.servos import UNLIMITED, Servos, set_gains

# For a file's robot, as shares of its height in the standing pose, from which it sags a little.
STANDING_SHARE, FALLEN_SHARE = 0.97, 0.6
MAX_GAIT_HZ = 5.0  # A cycle then has ten control periods.


class Walker:
    """A robot with its joints, servos, feet and poses worked out. Arrays have an entry for each action, in order."""

    def __init__(self, robot: Robot, config: LeggedConfig) -> None:
        """If `config.model` names a file, `robot` only lends its pose and tuning, and only if the joints match."""
        self.config = config
        self.spec = read_robot(Path(config.model), config) if config.model else describe(robot)
        self.spec.visual.global_.bvactive = False  # This is a debugging aid that slows every step.
        if not config.model:
            set_gains(self.spec, config)
        model = self.spec.compile()
        joints = model.actuator_trnid[:, 0]
        self.joints = [model.joint(joint).name for joint in joints]
        self.base, self.angles, self.speeds = model.jnt_bodyid[0], model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.dofs = int(in_robot(model)[model.dof_bodyid].sum())  # The robot's come before those of any scenery.
        self.servos = Servos.of(model, config)
        self.down = model.opt.gravity / np.linalg.norm(model.opt.gravity)

        own = {f"{link.name}_joint": link.joint for link in robot.links if link.joint}
        tuned = [own[name] for name in self.joints] if set(own) == set(self.joints) else []
        self._key = _standing_keyframe(model)
        start = self._at_keyframe(model)
        # This is a whole qpos, with the base upright at the origin.
        self.standing = self._standing_pose(start.qpos, tuned)
        self.home = self.standing[self.angles]
        self.limits = self._target_limits(model)
        self.start = self._starting_pose(model, start.qpos)  # This is the same pose, where the file puts the robot.
        self.feet = find_feet(model, self.standing, config.feet)
        self.standing_height, self.fallen_height = robot.standing_height, robot.fallen_height
        depths = -self.feet.places[:, 2]
        if config.model or config.home:
            height = np.median(depths)
            self.standing_height, self.fallen_height = STANDING_SHARE * height, FALLEN_SHARE * height
        # This is the ratio of its height to that of the recipe's robot.
        self.size = float(self.standing_height / robot.standing_height) if config.model else 1.0
        # Not every task has a gait to set.
        self.gait_hz = getattr(config, "gait_hz", None) or _gait_hz(robot, self.size)
        self.step_height = getattr(config, "step_height", None) or _rounded(robot.step_height * self.size)
        self.action_scale = config.action_scale
        self.leg_movements = leg_movements(model, self.standing, self.feet, self.step_height)
        self.in_leg = self.leg_movements.any((0, 1))
        self.reach = np.array([joint.reach for joint in tuned]) if tuned else np.where(self.in_leg, 1.0, 0.3)
        self.pose_weights = np.array([joint.pose_weight for joint in tuned]) if tuned else np.where(self.in_leg, 0.3, 1)
        self.friction = _sole_friction(model, self.feet.geoms[0])
        low, high = USUAL_FRICTIONS
        usual = (low * self.friction, high * self.friction) if config.model else robot.frictions
        self.frictions = config.randomize.friction or usual
        self.start[2] = self.standing_height
        self.has_scenery = len(surroundings(model)) > 1
        if self.has_scenery:
            expose_ground(model)
            start.qpos[:2], start.qpos[3:] = self.start[:2], self.start[3:]
            self.start[2] = starting_height(model, start, self.feet.bodies, depths.max())

    def physics_spec(self, physics: str) -> mujoco.MjSpec:
        return with_physics(self.spec, self.config, physics, self.standing, self.feet.geoms)

    def model(self, physics: str) -> mujoco.MjModel:
        model = self.physics_spec(physics).compile()
        if self.has_scenery:
            expose_ground(model)
        return model

    def resting_state(self, model: mujoco.MjModel) -> np.ndarray:
        """Return MuJoCo's whole state, with mocap bodies at the keyframe, and filters and delays settled at home."""
        data, key = mujoco.MjData(model), self._at_keyframe(model)
        data.mocap_pos, data.mocap_quat = key.mocap_pos, key.mocap_quat
        data.act = self.home[model.actuator_actnum > 0]
        for index in np.flatnonzero(samples := model.actuator_history[:, 0]):
            mujoco.mj_initCtrlHistory(model, data, index, None, np.full((samples[index], 1), self.home[index]))
        whole = mujoco.mjtState.mjSTATE_INTEGRATION
        mujoco.mj_getState(model, data, state := np.zeros(mujoco.mj_stateSize(model, whole)), whole)
        return state

    def _at_keyframe(self, model: mujoco.MjModel) -> mujoco.MjData:
        data = mujoco.MjData(model)
        if self._key is not None:
            mujoco.mj_resetDataKeyframe(model, data, self._key)
        return data

    def _standing_pose(self, given: np.ndarray, tuned: list[Joint]) -> np.ndarray:
        qpos, home = given.copy(), self.config.home
        qpos[:7] = 0, 0, 0, 1, 0, 0, 0
        if home is not None:
            if len(home) != len(self.joints):
                raise ConfigError(f"env.home needs {len(self.joints)} angles, in the order: {', '.join(self.joints)}.")
            qpos[self.angles] = home
        elif tuned and self._key is None:
            qpos[self.angles] = [joint.home for joint in tuned]
        return qpos

    def _target_limits(self, model: mujoco.MjModel) -> np.ndarray:
        """Return the ranges [joints, 2] that both joint and actuator allow. The default is half a turn each way."""
        joints, servos = model.actuator_trnid[:, 0], self.servos.targets
        ranges = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], UNLIMITED)
        # `inheritrange` leaves rounding errors.
        servos = np.where(np.isclose(servos, ranges, rtol=0, atol=1e-9), ranges, servos)
        for kind, limits in (("range", ranges), ("actuator's ctrlrange", servos)):
            for name, angle, (low, high) in zip(self.joints, self.home, limits, strict=True):
                if not low - 1e-9 <= angle <= high + 1e-9:
                    raise ConfigError(
                        f"The standing pose has {name} at {angle:g}, outside its {kind} of {low:g} to {high:g}. "
                        "Give the pose as env.home, in radians, or as a keyframe named home."
                    )
        limits = np.clip(servos, ranges[:, :1], ranges[:, 1:])
        middle = np.where(np.abs(self.home) > np.pi, self.home, 0)
        return np.where(np.isfinite(limits), limits, middle[:, None] + [-np.pi, np.pi])

    def _starting_pose(self, model: mujoco.MjModel, given: np.ndarray) -> np.ndarray:
        """Return the standing pose, at the place and with the heading of the pose `given`."""
        # With env.home the keyframe may well be a pose on the robot's side.
        for pose in (given, model.qpos0) if self.config.home else (given,):
            w, x, y, z = pose[3:7] / np.linalg.norm(pose[3:7])
            if 1 - 2 * (x * x + y * y) > np.cos(MAX_LEAN):
                qpos = self.standing.copy()
                qpos[:2], qpos[3:7] = pose[:2], np.array([w, 0, 0, z]) / np.hypot(w, z)
                return qpos
        raise ConfigError(
            "env.model's base must have +z up, but its quat or euler, or that of its keyframe, leans it by over 45°. "
            "Put the free joint on an upright body around it, or give a standing keyframe named home."
        )


def _gait_hz(robot: Robot, size: float) -> float:
    """Legs swing like pendulums, so a robot that is four times as tall steps half as often."""
    return min(_rounded(robot.gait_hz / size**0.5), MAX_GAIT_HZ)


def _rounded(number: float) -> float:
    """Keep two significant digits, as a person would who wrote it into a config."""
    return float(f"{number:.2g}")


def _standing_keyframe(model: mujoco.MjModel) -> int | None:
    """Choose the standing keyframe, by name if possible, since the first may well be lying or sitting."""
    names = [model.key(key).name.lower() for key in range(model.nkey)]
    ranks = [(name != "home", "home" not in name, not name.startswith("stand")) for name in names]
    return ranks.index(min(ranks)) if ranks else None


def _sole_friction(model: mujoco.MjModel, sole: int) -> float:
    """Return the sliding friction between a sole and the floor, by MuJoCo's rules for combining two geoms."""
    both = [sole, model.geom(FLOOR).id]
    deciding = [geom for geom in both if model.geom_priority[geom] == model.geom_priority[both].max()]
    friction, dimensions = model.geom_friction[deciding, 0].max(), model.geom_condim[deciding].max()
    for pair in range(model.npair):
        if {model.pair_geom1[pair], model.pair_geom2[pair]} == set(both):
            friction, dimensions = model.pair_friction[pair, 0], model.pair_dim[pair]
    if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_OVERRIDE):
        friction = model.opt.o_friction[0]
    if dimensions == 1 or friction <= 0:
        raise ConfigError("env.model's feet have no friction with the floor, as their condim is 1 or their friction 0.")
    return float(friction)
