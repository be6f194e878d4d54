"""The reward terms, each [slots]. `RewardWeights` has a weight of the same name for each."""

import numpy as np

from hotlap.tasks.locomotion.motion import Motion, squared_norm


def _closeness(squared_error: np.ndarray, width: float) -> np.ndarray:
    """1 at no error. The wide bell guides a beginner, and the narrow one still pays for the last few per cent."""
    return 0.5 * (np.exp(-squared_error / width) + np.exp(-squared_error / (width / 8)))


def track_velocity(motion: Motion) -> np.ndarray:
    return _closeness(motion.squared_velocity_error, 0.4)


def track_yaw(motion: Motion) -> np.ndarray:
    return _closeness(motion.yaw_error**2, 0.4)


def gait(motion: Motion) -> np.ndarray:
    """Each foot follows an arch during its half of the cycle, and is on the floor during the other half."""
    phases = motion.clock[:, None] + np.array([foot.phase for foot in motion.robot.feet])
    lift = np.sin(2 * np.pi * phases) * motion.walking[:, None]  # [slots, feet]
    arch = motion.config.step_height
    on_arch = np.exp(-np.square((motion.foot_heights - arch * lift) / (0.5 * arch)))
    return np.where(lift > 0, on_arch, motion.contacts).mean(axis=1)


def pose(motion: Motion) -> np.ndarray:
    return np.einsum("sj,j->s", motion.joint_offsets**2, [joint.pose_weight for joint in motion.robot.joints])


def height(motion: Motion) -> np.ndarray:
    return (motion.height - motion.robot.standing_height) ** 2


def tilt(motion: Motion) -> np.ndarray:
    return squared_norm(motion.gravity[:, :2])


def bounce(motion: Motion) -> np.ndarray:
    return motion.velocity[:, 2] ** 2


def wobble(motion: Motion) -> np.ndarray:
    return squared_norm(motion.angular_velocity[:, :2])


def slip(motion: Motion) -> np.ndarray:
    return (squared_norm(motion.foot_velocities[..., :2]) * motion.contacts).sum(axis=1)


def action_rate(motion: Motion) -> np.ndarray:
    return squared_norm(motion.action - motion.previous_action)


TERMS = {
    term.__name__: term
    for term in (track_velocity, track_yaw, gait, pose, height, tilt, bounce, wobble, slip, action_rate)
}


def weighted_terms(motion: Motion) -> dict[str, np.ndarray]:
    return {name: weight * TERMS[name](motion) for name, weight in motion.config.rewards}
