"""A motion clip, checked against the robot and resampled to the rate of control."""

from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS
from hotlap.tasks.locomotion.simulation.feet import sole_points
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.tracking.table import Table, read_table

MIN_SECONDS, MAX_SECONDS = 0.1, 1200.0
# Retargeting is never exact. A clip is corrected by up to this many radians at a joint's limit, and by up to this many
# metres in height.
LIMIT_SLACK, FLOOR_SLACK = 0.1, 0.1
MAX_SPEED = 20.0  # In m/s. A base that moves faster has been cut from one take to another.
MAX_FLIGHT_SECONDS = 2.0
BODY_RADIUS = 0.05  # A body is taken to reach this far below its origin.


@dataclass(frozen=True)
class Clip:
    """The states that a robot should pass through, one for each control step. Every array is [steps, ...]."""

    qpos: np.ndarray
    """MuJoCo's positions: the base's place, its quaternion as wxyz, and the joints."""
    qvel: np.ndarray
    """MuJoCo's velocities: the base's in the world, its rotation's in its own frame, and the joints'."""
    positions: np.ndarray
    """Where the model's bodies are, [steps, bodies, 3]."""
    center: np.ndarray
    """The robot's centre of mass, [steps, 3]."""
    soles: np.ndarray
    """Each sole's middle, at the height of its lowest point: [steps, feet, 3]."""


def load_clip(path: Path, fps: float, walker: Walker) -> Clip:
    """Read a clip that has `fps` frames a second. It is moved to start above the origin, and to touch the floor."""
    table, model = read_table(path, walker.joints, fps), walker.spec.compile()
    times = np.arange(len(table.frames)) / fps
    if not MIN_SECONDS <= times[-1] <= MAX_SECONDS:
        raise ConfigError(
            f"env.motion: {path} has {len(times)} frames, which last {times[-1]:.4g} s at env.fps={fps:g}. "
            f"A clip must last from {MIN_SECONDS:g} to {MAX_SECONDS:g} s."
        )
    places, angles = table.frames[:, :3], _angles(table, model, walker)
    rotations = _rotations(table, table.frames[:, 3:7])
    steps = np.arange(int(times[-1] / CONTROL_SECONDS + 1e-6) + 1) * CONTROL_SECONDS
    steps = np.minimum(steps, times[-1])
    nearest = np.rint(steps * fps).astype(int)  # This is the file's frame for each step, for messages.

    def posed(rotations: Rotation) -> np.ndarray:
        qpos = np.tile(walker.start, (len(steps), 1))
        qpos[:, :3] = make_interp_spline(times, places - [*places[0, :2], 0], k=1)(steps)
        # Slerp takes the shorter way round, so a quaternion's sign doesn't matter.
        qpos[:, 3:7] = np.roll(Slerp(times, rotations)(steps).as_quat(), 1, axis=1)
        qpos[:, walker.angles] = make_interp_spline(times, angles, k=1)(steps)
        return qpos

    qpos = posed(rotations)
    positions, center, soles = _kinematics(model, walker, qpos)
    if not table.has_header:
        other = _kinematics(model, walker, posed(Rotation.from_quat(np.roll(table.frames[:, 3:7], -1, axis=1))))[2]
        if _footing_error(soles) > 0.01 + 2 * _footing_error(other):
            raise table.error(
                0,
                "the quaternions seem to be wxyz, as the feet only stand on the floor if they are read so. "
                "Move w from column 4 to column 7, or name the columns in a header.",
            )
    lowest = np.minimum(soles[..., 2].min(1), positions[:, _limbs(model, walker), 2].min(1) - BODY_RADIUS)
    floor = _floor(table, lowest, nearest)
    _check_continuous(table, fps)
    for each in (qpos, positions, center, soles):
        each[..., 2] -= floor
    return Clip(qpos, _velocities(model, qpos), positions, center, soles)


def lowest_limb(clip: Clip, model: mujoco.MjModel, walker: Walker) -> tuple[str, float, float]:
    """Return the body above the ankles that comes nearest to the floor, with its least clearance and the time of it."""
    limbs = _limbs(model, walker)
    heights = clip.positions[:, limbs, 2] - BODY_RADIUS
    step, limb = np.unravel_index(heights.argmin(), heights.shape)
    return model.body(limbs[limb]).name, float(heights[step, limb]), float(step * CONTROL_SECONDS)


def _limbs(model: mujoco.MjModel, walker: Walker) -> np.ndarray:
    """Return the ids of the robot's bodies that are well clear of the floor when it stands."""
    heights = _kinematics(model, walker, walker.start[None])[0][0, :, 2]
    return np.flatnonzero((model.body_rootid == walker.base) & (heights > 0.2 * walker.standing_height))


def _angles(table: Table, model: mujoco.MjModel, walker: Walker) -> np.ndarray:
    """Return the joints' angles [frames, joints], within their limits."""
    angles, joints = table.frames[:, 7:], model.actuator_trnid[:, 0]
    low, high = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.inf, np.inf]).T

    def outside(angles: np.ndarray) -> np.ndarray:
        return np.argwhere((angles < low - LIMIT_SLACK) | (angles > high + LIMIT_SLACK))

    if len(wrong := outside(angles)):
        frame, joint = wrong[0]
        in_degrees = (np.abs(angles).max(1) > 2 * np.pi).mean() > 0.5 and not len(outside(np.radians(angles)))
        raise table.error(
            frame,
            f"{walker.joints[joint]} is {angles[frame, joint]:g}, outside its limits of {low[joint]:.3g} to "
            f"{high[joint]:.3g} rad. "
            + (
                "The angles seem to be in degrees. Convert them to radians."
                if in_degrees
                else "Check that the clip was retargeted to this robot, and that its joints are in the robot's order."
            ),
        )
    return angles.clip(low, high)


def _rotations(table: Table, quaternions: np.ndarray) -> Rotation:
    lengths = np.hypot.reduce(quaternions, axis=1)
    if len(wrong := np.flatnonzero(np.abs(lengths - 1) > 0.02)):
        raise table.error(
            wrong[0],
            f"the quaternion has length {lengths[wrong[0]]:.3g}, and not 1. A frame starts with the base's x, y and z, "
            "and then its quaternion as xyzw.",
        )
    return Rotation.from_quat(quaternions)


def _check_continuous(table: Table, fps: float) -> None:
    distances = np.hypot.reduce(np.diff(table.frames[:, :3], axis=0), axis=1)
    if len(jumps := np.flatnonzero(distances * fps > MAX_SPEED)):
        raise table.error(
            jumps[0] + 1,
            f"the base jumps by {distances[jumps[0]]:.3g} m in one frame. A clip must be one take, in metres.",
        )


def _kinematics(model: mujoco.MjModel, walker: Walker, qpos: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a clip's `positions`, `center` and `soles` in the poses [steps, nq]."""
    data, feet, center = mujoco.MjData(model), walker.feet, np.empty((len(qpos), 3))
    positions, axes = np.empty((len(qpos), model.nbody, 3)), np.empty((len(qpos), len(feet.bodies), 9))
    for step, pose in enumerate(qpos):
        data.qpos = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        positions[step], axes[step], center[step] = data.xpos, data.xmat[feet.bodies], data.subtree_com[walker.base]
    offsets = np.einsum("sfij,fbj->sfbi", axes.reshape(len(qpos), -1, 3, 3), feet.centers)
    return positions, center, sole_points(positions[:, feet.bodies, None] + offsets, feet.radii)


def _footing_error(soles: np.ndarray) -> float:
    """Return how far, in metres, the best planted foot is from the floor or slides in 0.2 s, in the mean step."""
    slides = np.hypot.reduce(np.diff(soles[..., :2], axis=0), axis=-1) * 0.2 / CONTROL_SECONDS
    return float((np.abs(soles[1:, :, 2]) + slides).min(1).mean())


def _floor(table: Table, lowest: np.ndarray, frames: np.ndarray) -> float:
    """Return the height of the floor that a clip stands on, given its lowest point and its frame at each step."""
    floor = float(np.quantile(lowest, 0.25))  # Even a runner is on the ground for a quarter of the time.
    if abs(floor) > FLOOR_SLACK:
        raise table.error(
            frames[np.argmax(np.abs(lowest) > FLOOR_SLACK)],
            f"the robot stands {abs(floor):.3g} m {'above' if floor > 0 else 'under'} the floor. "
            "Positions must be in metres, with z up and the floor at 0.",
        )
    if len(sunk := np.flatnonzero(lowest - floor < -1.5 * FLOOR_SLACK)):
        raise table.error(frames[sunk[0]], f"the robot sinks under the floor, by up to {floor - lowest.min():.3g} m.")
    landed = np.concatenate([[-1], np.flatnonzero(lowest - floor < 1.5 * FLOOR_SLACK), [len(lowest)]])
    flights = (np.diff(landed) - 1) * CONTROL_SECONDS
    if flights.max() > MAX_FLIGHT_SECONDS:
        raise table.error(
            frames[landed[flights.argmax()] + 1],
            f"from here the robot stays above the floor for {flights.max():.3g} s. Only a flat floor is simulated.",
        )
    return floor


def _velocities(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """Return the velocities [steps, nv] by central differences, and by one-sided ones at the two ends."""
    qvel = np.empty((len(qpos), model.nv))
    for step in range(len(qpos)):
        before, after = max(step - 1, 0), min(step + 1, len(qpos) - 1)
        mujoco.mj_differentiatePos(model, qvel[step], (after - before) * CONTROL_SECONDS, qpos[before], qpos[after])
    return qvel
