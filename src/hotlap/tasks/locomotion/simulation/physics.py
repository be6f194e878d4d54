"""The two kinds of physics, and a time step and an integrator with which each is stable."""

import math

import mujoco
import numpy as np
from mujoco import mjtDisableBit, mjtIntegrator

from hotlap.tasks.locomotion.config import CONTROL_SECONDS, SHORTEST_TIMESTEP, LeggedConfig
from hotlap.tasks.locomotion.robots.robot import FLOOR

FAST_TIMESTEP, LONGEST_REFERENCE_TIMESTEP = 0.01, 0.005
# A step may last this many times as long as damping takes to stop a joint. The built-in robots have up to 3, and a
# light leg was seen to chatter at 6.
MAX_DAMPING_TIMES = 4
# A file's joints are made heavy enough for this many. With more, a servo at its torque limit can overshoot so far in
# one step that it meets the opposite limit, and then swings between the two for ever.
PADDED_DAMPING_TIMES = 2


def with_physics(
    spec: mujoco.MjSpec, config: LeggedConfig, physics: str, qpos: np.ndarray, soles: tuple[int, ...]
) -> mujoco.MjSpec:
    """Return a copy with that physics. `reference` is `spec` itself, and `fast` has long steps and a cheap solver.

    Stability is judged in the pose `qpos`. `soles` has the geom ids of the soles.
    """
    spec = spec.copy()
    model, option = spec.compile(), spec.option
    joints, own_timestep = _JointDynamics(model, qpos, config), option.timestep
    most = _substeps(min(own_timestep, LONGEST_REFERENCE_TIMESTEP))
    substeps = most
    if physics == "fast" and not _needs_its_own_solver(model):
        stable = (count for count in range(_substeps(FAST_TIMESTEP), most) if joints.is_stable(CONTROL_SECONDS / count))
        substeps = next(stable, most)
        _cheapen_solver(spec)
        if not config.model:
            _keep_only_soles(spec, {*soles, model.geom(FLOOR).id})
        # This drops the shapes that touch nothing, but keeps their masses. MuJoCo can't once it has materials.
        spec.compiler.discardvisual = not spec.materials
    if 0 < config.latency[1] <= CONTROL_SECONDS / substeps / 2:  # Such a latency would be rounded to no delay at all.
        substeps = _substeps(max(config.latency[1], SHORTEST_TIMESTEP))
    option.timestep = CONTROL_SECONDS / substeps
    if physics == "fast" and substeps < most:
        _add_armature(spec, model, joints.padding(option.timestep))
    if not joints.has_stable_damping(option):
        option.integrator = mjtIntegrator.mjINT_IMPLICITFAST
    for actuator in spec.actuators:  # A delay's buffer must last as long as it did.
        actuator.nsample = max(actuator.nsample, math.ceil(actuator.nsample * own_timestep / option.timestep - 1e-6))
    return spec


def _substeps(longest: float) -> int:
    """Return the fewest physics steps in a control period, such that none is longer than `longest`."""
    return math.ceil(CONTROL_SECONDS / longest - 1e-6)


def _needs_its_own_solver(model: mujoco.MjModel) -> bool:
    """Tell whether long steps would loosen a linkage, or upset a constraint whose stiffness is a negative solref."""
    solrefs = (model.geom_solref, model.pair_solref, model.jnt_solref, model.tendon_solref_lim, model.opt.o_solref)
    return bool(model.eq_active0.any() or model.tendon_limited.any() or any((each < 0).any() for each in solrefs))


def _cheapen_solver(spec: mujoco.MjSpec) -> None:
    option = spec.option
    option.solver, option.iterations = mujoco.mjtSolver.mjSOL_PGS, 10
    option.cone, option.impratio, option.noslip_iterations = mujoco.mjtCone.mjCONE_PYRAMIDAL, 1, 0
    option.disableflags &= ~int(mjtDisableBit.mjDSBL_REFSAFE)  # Contacts are then no stiffer than the step allows.
    if option.integrator != mjtIntegrator.mjINT_EULER:
        option.integrator = mjtIntegrator.mjINT_IMPLICITFAST
    for actuator in spec.actuators:
        if actuator.dyntype == mujoco.mjtDyn.mjDYN_FILTER:  # This is the same filter, but stable at any step.
            actuator.dyntype = mujoco.mjtDyn.mjDYN_FILTEREXACT


def _add_armature(spec: mujoco.MjSpec, model: mujoco.MjModel, armature: np.ndarray) -> None:
    """Add `armature` [nv] to the joints of `spec`, which was compiled as `model`."""
    for joint in spec.joints:
        if added := armature[dof := model.jnt_dofadr[joint.id]]:
            joint.armature += added
            # MuJoCo would work these two out anew from the inertia, if the file gives them as `springdamper`.
            joint.stiffness[0], joint.damping[0] = model.jnt_stiffness[joint.id], model.dof_damping[dof]
            joint.springdamper = (0, 0)


def _keep_only_soles(spec: mujoco.MjSpec, touching: set[int]) -> None:
    """Leave only sliding friction between the soles and the floor. The built-in robots are known to learn so."""
    for joint in spec.joints:
        joint.frictionloss = 0
    for geom in spec.geoms:
        collides, is_floor = geom.id in touching and bool(geom.contype or geom.conaffinity), geom.name == FLOOR
        geom.contype, geom.conaffinity = collides and not is_floor, is_floor
        geom.condim = min(geom.condim, 3)
    for pair in spec.pairs:
        pair.condim = min(pair.condim, 3)
        names = (pair.geomname1, pair.geomname2)
        if FLOOR not in names or not {spec.geom(name).id for name in names} <= touching:
            spec.delete(pair)


class _JointDynamics:
    """The robot in mid-air, linearised as inertia @ qacc + damping @ qvel + stiffness @ qpos = 0. All are [nv, nv]."""

    def __init__(self, model: mujoco.MjModel, qpos: np.ndarray, config: LeggedConfig) -> None:
        data = mujoco.MjData(model)

        def passive_force(offset: np.ndarray, qvel: np.ndarray) -> np.ndarray:
            data.qpos, data.qvel = qpos, qvel
            mujoco.mj_integratePos(model, data.qpos, offset, 1)
            for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_fwdVelocity):
                stage(model, data)
            return data.qfrc_spring + data.qfrc_damper

        nudges, still = 1e-6 * np.eye(model.nv), np.zeros(model.nv)
        at_rest = passive_force(still, still)
        self._stiffness = np.array([at_rest - passive_force(nudge, still) for nudge in nudges]) / 1e-6
        self._damping = np.array([at_rest - passive_force(still, nudge) for nudge in nudges]) / 1e-6
        mujoco.mj_makeM(model, data)
        self._inertia = np.zeros((model.nv, model.nv))
        mujoco.mj_fullM(model, data, self._inertia)

        driven, gear = model.jnt_dofadr[model.actuator_trnid[:, 0]], model.actuator_gear[:, 0]
        self._may_pad = np.isin(np.arange(model.nv), driven) & bool(config.model)
        joint_damping = model.dof_damping.copy()
        joint_damping[driven] += model.actuator_damping * gear**2
        self._joint_damping = np.diag(joint_damping * (not model.opt.disableflags & int(mjtDisableBit.mjDSBL_DAMPER)))
        # Randomisation may raise the gains this much.
        ranges = config.randomize
        kp_factor = ranges.kp[1] if ranges.enabled else 1
        self._kd_factor = max(ranges.kd[1], 1) if ranges.enabled else 1
        self._stiffness[driven, driven] -= kp_factor * model.actuator_biasprm[:, 1] * gear**2
        self._damping[driven, driven] -= model.actuator_biasprm[:, 2] * gear**2

    def padding(self, timestep: float) -> np.ndarray:
        """Return the armature [nv] that lets heavily damped joints take steps of this length.

        Implicit damping makes a joint respond as if its inertia were larger by timestep * damping, but MuJoCo solves
        contact forces for the inertia alone. Where that is the smaller part, the forces are far too weak to stop a
        foot, which sinks and slides, and a policy learns to rely on that. Armature is seen by both. It hardly changes
        how such a joint moves, as it adds a lag of less than half a step.
        """
        apparent = 1 / np.linalg.inv(self._inertia).diagonal()  # This is a joint's inertia while the others are free.
        return self._may_pad * np.maximum(timestep * self._damping.diagonal() / PADDED_DAMPING_TIMES - apparent, 0)

    def is_stable(self, timestep: float) -> bool:
        """Tell whether this time step suits the joints, if their damping is integrated implicitly and they are padded.

        Springs and servos must be stable with a margin of two. Contact forces are solved as if there were no damping,
        so feet also chatter once the step is several times as long as the damping takes to stop a joint.
        """
        inertia = self._inertia + np.diag(self.padding(timestep))
        stable = _positive(inertia + timestep / 2 * self._damping - timestep**2 / 2 * self._stiffness)
        return stable and _positive(MAX_DAMPING_TIMES * inertia - timestep * self._damping)

    def has_stable_damping(self, option: mujoco.MjOption) -> bool:
        """Tell whether the integrator is stable with the damping that it takes explicitly, with a margin of two."""
        if option.integrator not in (mjtIntegrator.mjINT_EULER, mjtIntegrator.mjINT_RK4):
            return True
        # Euler's method takes the joints' own damping implicitly, unless `eulerdamp` is disabled.
        eulerdamp = not option.disableflags & int(mjtDisableBit.mjDSBL_EULERDAMP)
        implicit = self._joint_damping * (eulerdamp and option.integrator == mjtIntegrator.mjINT_EULER)
        explicit, timestep = self._kd_factor * (self._damping - implicit), option.timestep
        return _positive(self._inertia + timestep * (implicit / 2 - explicit) - timestep**2 / 2 * self._stiffness)


def _positive(matrix: np.ndarray) -> bool:
    """Tell whether a symmetric matrix is positive definite."""
    return bool(np.linalg.eigvalsh(matrix)[0] > 0)
