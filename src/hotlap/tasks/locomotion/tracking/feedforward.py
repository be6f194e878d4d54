"""The servos' targets that would make a robot follow a clip, if it never lost its balance."""

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter1d

from hotlap.tasks.locomotion.config import CONTROL_SECONDS
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.tracking.clip import Clip

SMOOTHING_STEPS = 1.5  # Accelerations are second differences, which magnify a recording's noise.
BEARING_HEIGHT = 0.02  # A sole bears less weight as it rises to this many metres, and then none.
LEVER = 0.03  # A moment on a foot is shunned as much as the force that would make it at this many metres.
MAX_OFFSET = 0.5  # A clip that defies physics must not send a target further than this many radians from its angle.


def feedforward_targets(clip: Clip, walker: Walker) -> np.ndarray:
    """Return targets [steps, joints] with which the servos apply the torques that the clip needs, when it is followed.

    A servo applies kp (target - angle) - kd speed, so it sags under a load and lags a moving target. The policy could
    learn to make up for both, but that takes it much longer than learning to balance.
    """
    servos = walker.servos
    torques = needed_torques(clip, walker).clip(-servos.max_torque, servos.max_torque)
    offsets = (torques + servos.kd * clip.qvel[:, walker.speeds]) / servos.kp
    return clip.qpos[:, walker.angles] + offsets.clip(-MAX_OFFSET, MAX_OFFSET)


def needed_torques(clip: Clip, walker: Walker) -> np.ndarray:
    """Return the joints' torques [steps, joints] by inverse dynamics, with the least forces on the planted feet."""
    model, feet = walker.spec.compile(), walker.feet.bodies
    data, forces, jacobians = mujoco.MjData(model), np.empty_like(clip.qvel), np.empty((len(feet), 6, model.nv))
    qacc = np.gradient(gaussian_filter1d(clip.qvel, SMOOTHING_STEPS, axis=0, mode="nearest"), CONTROL_SECONDS, axis=0)
    bearing = (1 - clip.soles[..., 2] / BEARING_HEIGHT).clip(0, 1)
    for step, force in enumerate(forces):
        data.qpos, data.qvel, data.qacc = clip.qpos[step], clip.qvel[step], qacc[step]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_comVel):
            stage(model, data)
        mujoco.mj_rne(model, data, True, force)
        for foot, sole, jacobian in zip(feet, clip.soles[step], jacobians, strict=True):
            mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], sole, foot)
        # No motor drives the base's six degrees of freedom, so the floor must. In flight, the damping leaves no force.
        pushes = (jacobians * np.outer(bearing[step], [1, 1, 1, LEVER, LEVER, LEVER])[..., None]).reshape(-1, model.nv)
        on_base = pushes[:, :6]
        force -= pushes.T @ on_base @ np.linalg.solve(on_base.T @ on_base + 1e-5 * np.eye(6), force[:6])
    return (forces + model.dof_armature * qacc)[:, walker.speeds]
