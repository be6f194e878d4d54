"""A 10 s motion clip to try tracking with, planned from footsteps.

The G1 walks six steps, squats with its arms forward, turns left in four steps, and squats with its arms spread.
"""

from os import PathLike
from pathlib import Path

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.simulation.model import describe

FPS, SECONDS = 30, 10
TIMES = np.arange(FPS * SECONDS + 1) / FPS
SIDES = {"left": 1, "right": -1}
HEIGHT, ANKLE_HEIGHT, HALF_STANCE = 0.745, 0.035, 0.11  # in metres
SWING_SECONDS, LIFT = 0.46, 0.13
TOE_DROP = 1.5  # A lifted foot points down by this many radians for each metre, which spares the ankle.
# Each step has the time at which a foot lifts, that foot, and the x, y and heading of the stance that it lands in.
STEPS = (
    (0.6, "left", 0.2, 0, 0),
    (1.2, "right", 0.48, 0, 0),
    (1.8, "left", 0.76, 0, 0),
    (2.4, "right", 1.04, 0, 0),
    (3.0, "left", 1.3, 0, 0),
    (3.6, "right", 1.3, 0, 0),
    (6.2, "left", 1.45, 0.08, 0.55),
    (6.8, "right", 1.58, 0.17, 0.8),
    (7.4, "left", 1.68, 0.35, 1.35),
    (8.0, "right", 1.68, 0.35, 1.35),
)


def ramp(start: float, end: float) -> np.ndarray:
    """Rise smoothly from 0 to 1 between two times."""
    return (1 - np.cos(np.pi * np.clip((TIMES - start) / (end - start), 0, 1))) / 2


def bump(start: float, end: float) -> np.ndarray:
    """Rise smoothly from 0 to 1 and return to 0 between two times."""
    return ramp(start, (start + end) / 2) - ramp((start + end) / 2, end)


def quaternion(heading: np.ndarray, pitch: np.ndarray) -> np.ndarray:
    """Return the rotation as wxyz, which is MuJoCo's order."""
    return np.roll(Rotation.from_euler("ZY", np.stack([heading, pitch], -1)).as_quat(), 1, axis=-1)


def plan_feet() -> dict[str, np.ndarray]:
    """Return each ankle's x, y, z and heading, [frames, 4]. A foot is still except while it swings."""
    feet = {side: np.tile([0, sign * HALF_STANCE, ANKLE_HEIGHT, 0], (len(TIMES), 1)) for side, sign in SIDES.items()}
    for start, side, x, y, heading in STEPS:
        out = SIDES[side] * HALF_STANCE
        landing = np.array([x - out * np.sin(heading), y + out * np.cos(heading), ANKLE_HEIGHT, heading])
        feet[side] += np.outer(ramp(start, start + SWING_SECONDS), landing - feet[side][-1])
        feet[side][:, 2] += LIFT * bump(start, start + SWING_SECONDS)
    return feet


def plan_center_of_mass(feet: dict[str, np.ndarray]) -> np.ndarray:
    """Return the path [frames, 2] of a centre of mass whose weight rests on the standing foot.

    For a linear inverted pendulum, the centre of pressure is the path minus height / g times its acceleration.
    """
    on_left = np.full(len(TIMES), 0.5)
    for start, side, *_ in STEPS:
        end = start + SWING_SECONDS
        on_left -= SIDES[side] / 2 * (ramp(start - 0.14, start) - ramp(end, end + 0.14))
    left, right = (foot[:, :2] + 0.03 * np.c_[np.cos(foot[:, 3]), np.sin(foot[:, 3])] for foot in feet.values())
    pressure = on_left[:, None] * left + (1 - on_left[:, None]) * right
    velocity = FPS * np.diff(np.eye(len(TIMES)), axis=0)
    return np.linalg.solve(np.eye(len(TIMES)) + 0.68 / 9.81 * velocity.T @ velocity, pressure)


def plan_poses(model: mujoco.MjModel, feet: dict[str, np.ndarray]) -> np.ndarray:
    """Return MuJoCo's qpos [frames, 36], complete but for the legs and the base's x and y."""
    poses = np.tile([0.0] * 7 + [link.joint.home for link in G1.links if link.joint], (len(TIMES), 1))
    first_squat, second_squat = bump(4.2, 6.0), bump(8.5, 10.0)
    poses[:, 2] = HEIGHT + 0.01 * (bump(0, 4.6) + bump(5.8, 8.8)) - 0.22 * first_squat - 0.16 * second_squat
    heading, lean = (feet["left"][:, 3] + feet["right"][:, 3]) / 2, 0.55 * first_squat + 0.4 * second_squat
    poses[:, 3:7] = quaternion(heading, lean)
    # Each arm swings forward with the other side's leg.
    swing = np.sin(np.pi * (TIMES - 0.83) / 0.6) * (ramp(0.5, 1.1) - ramp(3.5, 4.1))
    swing += np.sin(np.pi * (TIMES - 6.43) / 0.6) * (ramp(6.1, 6.7) - ramp(7.9, 8.5))
    for side, sign in SIDES.items():
        for joint, angles in {
            "shoulder_pitch": 0.6 * sign * swing - 0.2 * bump(0, 4.6) - 1.9 * first_squat - 0.4 * second_squat,
            "shoulder_roll": 1.2 * sign * second_squat,
            "elbow": 0.25 * sign * swing + 0.7 * (first_squat + second_squat),
        }.items():
            poses[:, model.joint(f"{side}_{joint}_joint").qposadr[0]] += angles
    poses[:, model.joint("waist_yaw_joint").qposadr[0]] += 0.12 * swing
    return poses


def solve_legs(model: mujoco.MjModel, data: mujoco.MjData, feet: dict[str, np.ndarray], center: np.ndarray) -> None:
    """Move the legs, and the base's x and y, until the feet and the centre of mass are in place (Newton's method)."""
    free = np.r_[0:2, 6:18]
    for _ in range(20):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        jacobian, errors = np.zeros((15, model.nv)), []
        for row, (side, (*place, heading)) in zip((0, 6), feet.items(), strict=True):
            foot = data.body(f"{side}_ankle_roll")
            mujoco.mj_jacBody(model, data, jacobian[row : row + 3], jacobian[row + 3 : row + 6], foot.id)
            turn = np.zeros(3)
            mujoco.mju_subQuat(turn, quaternion(heading, TOE_DROP * (place[2] - ANKLE_HEIGHT)), foot.xquat)
            errors += [place - foot.xpos, foot.xmat.reshape(3, 3) @ turn]
        mujoco.mj_jacSubtreeCom(model, data, jacobian[12:], 1)
        error = np.concatenate([*errors, center - data.subtree_com[1, :2]])
        if np.abs(error).max() < 1e-6:
            return
        change = np.zeros(model.nv)
        change[free] = np.linalg.solve(jacobian[:14, free], error)
        mujoco.mj_integratePos(model, data.qpos, change, 1)
    raise ValueError("The legs can't reach that far. Take shorter steps.")


def example_frames() -> np.ndarray:
    """Return the frames [frames, 36]: the base's position, its quaternion as xyzw, and the 29 joints' angles."""
    model, feet = describe(G1).compile(), plan_feet()
    data, poses, centers = mujoco.MjData(model), plan_poses(model, feet), plan_center_of_mass(feet)
    solved = np.r_[0:2, 7:19]
    for frame, center in enumerate(centers):
        poses[frame, solved] = poses[max(frame - 1, 0), solved]
        data.qpos = poses[frame]
        solve_legs(model, data, {side: foot[frame] for side, foot in feet.items()}, center)
        poses[frame] = data.qpos
    return poses[:, np.r_[0:3, 4:7, 3, 7:36]]


def write_example_clip(path: str | PathLike[str]) -> None:
    """Write a 10 s clip for `g1-track`, with ten steps, a turn, two squats and arm swings.

    Raises:
        FileExistsError: There is a file at `path` already.
    """
    with Path(path).open("x", encoding="utf-8") as file:
        np.savetxt(file, example_frames(), fmt="%.6f", delimiter=",")
