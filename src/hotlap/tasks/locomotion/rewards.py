"""The reward terms, each [slots]. `RewardWeights` has a weight of the same name for each."""

import numpy as np

from hotlap.tasks.locomotion.motion import Motion, squared_norm


def _closeness(squared_error: np.ndarray, width: float) -> np.ndarray:
    """Return (exp(-e² / width) + exp(-8 e² / width)) / 2, which is 1 at no error.

    The wide bell guides an untrained policy, and the narrow one still pays for the last few per cent.
    """
    return 0.5 * (np.exp(-squared_error / width) + np.exp(-squared_error / (width / 8)))


def track_velocity(motion: Motion) -> np.ndarray:
    return _closeness(motion.squared_velocity_error, 0.4)


def track_yaw(motion: Motion) -> np.ndarray:
    return _closeness(motion.yaw_error**2, 0.4)


def gait(motion: Motion) -> np.ndarray:
    """Each foot follows an arch during its half of the cycle, and is on the floor during the other half."""
    lift = np.sin(motion.foot_angles) * motion.walking[:, None]  # [slots, feet]
    arch = motion.config.step_height
    on_arch = np.exp(-np.square((motion.foot_heights - arch * lift) / (0.5 * arch)))
    return np.where(lift > 0, on_arch, motion.contacts).mean(axis=1)


def pose(motion: Motion) -> np.ndarray:
    return np.einsum("sj,j->s", motion.joint_offsets**2, motion.walker.pose_weights)


def height(motion: Motion) -> np.ndarray:
    return (motion.height - motion.walker.standing_height) ** 2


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


def stride(motion: Motion) -> np.ndarray:
    """The legs' joints follow steps that would make the commanded velocity. It gets a humanoid stepping early."""
    return _closeness(squared_norm(stride_errors(motion)), 0.8)


def stride_errors(motion: Motion) -> np.ndarray:
    """Return how far the legs' joints are from `stepping_pose`, as [slots, leg joints]."""
    return (motion.joint_offsets - stepping_pose(motion))[:, motion.walker.in_leg]


def stepping_pose(motion: Motion) -> np.ndarray:
    """Return the joint offsets [slots, joints] of steps that would make the commanded velocity.

    Each foot goes from a quarter of a cycle's travel behind its standing place to as much ahead of it.
    """
    (forward, sideways, yaw), (x, y, _) = motion.command.T[..., None], motion.walker.feet.places.T
    seconds = -np.cos(motion.foot_angles) / (4 * motion.config.gait_hz)  # [slots, feet]
    lift = motion.config.step_height * np.maximum(np.sin(motion.foot_angles), 0)
    moves = np.stack([(forward - yaw * y) * seconds, (sideways + yaw * x) * seconds, lift, yaw * seconds], axis=-1)
    return np.einsum("sfm,fmj->sj", moves, motion.walker.leg_movements) * motion.walking[:, None]


def foot_tilt(motion: Motion) -> np.ndarray:
    upright = np.einsum("sfi,fi->sf", motion.foot_axes[:, :, 2], motion.walker.feet.upward)
    return (1 - upright**2).sum(axis=1)


def swerve(motion: Motion) -> np.ndarray:
    """Return the absolute yaw error, which gives a slope where errors are far outside `track_yaw`'s bells."""
    return motion.yaw_error


def alive(motion: Motion) -> np.ndarray:
    """Return 1. It keeps an untrained policy's sum above the floor of zero, where the penalties would teach nothing."""
    return np.ones(len(motion.height))


_ALL = (
    *(track_velocity, track_yaw, gait, stride, alive),
    *(pose, height, tilt, bounce, wobble, slip, action_rate, foot_tilt, swerve),
)
TERMS = {term.__name__: term for term in _ALL}


def weighted_terms(motion: Motion) -> dict[str, np.ndarray]:
    """Return each term times its weight, by name. One whose weight is zero is not computed."""
    unused = np.zeros(len(motion.height))
    return {name: weight * TERMS[name](motion) if weight else unused for name, weight in motion.config.rewards}
