"""Reading motion clips, as people save them and as they get them wrong."""

import functools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from hotlap.errors import ConfigError
from hotlap.locomotion import write_example_clip
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.tracking import table
from hotlap.tasks.locomotion.tracking.clip import load_clip
from hotlap.tasks.locomotion.tracking.config import TrackConfig
from hotlap.tasks.locomotion.tracking.example import example_frames

JOINTS = [f"{link.name}_joint" for link in G1.links[1:]]
NAMES = ["x", "y", "z", "qx", "qy", "qz", "qw", *JOINTS]


@functools.cache
def _example():
    return example_frames().round(6)


def example(start=0, stop=None):
    """Frames of the example's clip."""
    return _example()[start:stop].copy()


def standing(frames):
    return np.tile(example()[0], (frames, 1))


@functools.cache
def walker():
    return Walker(G1, TrackConfig())


def text(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def load(content, fps=30):
    content = content if isinstance(content, str | bytes) else text(content)
    Path("clip.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_clip(Path("clip.csv"), fps, walker())


def changed(frames, rows, columns, values):
    frames = frames.astype(object)
    frames[rows, columns] = values
    return frames


def numbered(frames, clock):
    return [[each, *frame] for each, frame in zip(clock, frames, strict=False)]


def as_wxyz(frames):
    return changed(frames, slice(None), slice(3, 7), np.roll(frames[:, 3:7], 1, axis=1))


def turned(frames, yaw):
    turn, frames = Rotation.from_rotvec([0, 0, yaw]), frames.copy()
    frames[:, :3], frames[:, 3:7] = turn.apply(frames[:, :3]), (turn * Rotation.from_quat(frames[:, 3:7])).as_quat()
    return frames


def test_the_example_steps_squats_and_swings_with_planted_feet():
    clip = load(example())
    heights, slides = clip.soles[..., 2], np.linalg.norm(np.diff(clip.soles[..., :2], axis=0), axis=-1)
    assert len(clip.qpos) == 501 and heights.min() > -1e-3 and heights.min(1).max() < 1e-3
    assert (np.diff((heights > 0.1).astype(int), axis=0) == 1).sum(0).tolist() == [5, 5]
    assert slides[np.maximum(heights[1:], heights[:-1]) < 5e-4].max() < 2e-3
    assert clip.qpos[-1, 0] > 1.6 and np.ptp(clip.qpos[:, 2]) > 0.22 and np.ptp(clip.qpos[:, 22]) > 2
    assert_allclose(clip.qpos[::5, 7:], example()[::3, 7:], atol=1e-9)  # No joint had to be clipped to its limits.


def test_the_example_is_written_but_not_over_a_file():
    write_example_clip("steps.csv")
    with pytest.raises(FileExistsError):
        write_example_clip("steps.csv")
    assert_allclose(np.loadtxt("steps.csv", delimiter=","), example(), atol=1e-9)


def test_frames_are_resampled_and_differenced():
    frames = standing(11)
    seconds = np.arange(11) / 10
    frames[:, 0], frames[:, 1], frames[:, 22] = 5 + 0.1 * seconds, -3, -seconds
    frames[:, 5], frames[:, 6] = np.sin(seconds / 4), np.cos(seconds / 4)
    clip = load(frames, fps=10)
    assert len(clip.qpos) == 51
    assert_allclose(
        clip.qpos[12, [0, 1, 3, 4, 5, 6, 22]], [0.024, 0, np.cos(0.06), 0, 0, np.sin(0.06), -0.24], atol=1e-9
    )
    assert_allclose(clip.qvel[:, [0, 1, 2, 3, 4, 5, 21]], [[0.1, 0, 0, 0, 0, 0.5, -1]] * 51, atol=1e-9)
    assert_allclose(clip.positions[:, walker().base], clip.qpos[:, :3])


ORDER = np.random.default_rng(0).permutation(36)
OTHER_NAMES = ["root_pos_x", "Root Y (m)", "pz", "root_rot_x", "quat.y", "base_qz", "w"]
OTHER_NAMES += [name.removesuffix("_joint").replace("_", " ").title() + " [rad]" for name in JOINTS]
FORMS = {
    "semicolons": lambda frames: text(frames, ";"),
    "tabs": lambda frames: text(frames, "\t"),
    "padded": lambda frames: text(frames, ", "),
    "aligned": lambda frames: text([[f"{each:11.6f}" for each in row] for row in frames], " "),
    "decimal commas": lambda frames: text(frames, ";").replace(".", ","),
    "decimal commas and spaces": lambda frames: text(frames, " ").replace(".", ","),
    "quoted decimal commas": lambda frames: text([[f'"{each}"' for each in row] for row in frames]).replace(".", ","),
    "windows": lambda frames: "\ufeff" + text(frames).replace("\n", "\r\n"),
    "blank lines": lambda frames: "\n" + text(frames).replace("\n", ",\n,,,\n\n"),
    "title and comments": lambda frames: "sep=,\nTake 3\n" + text(frames[:4]) + "# a remark\n" + text(frames[4:]),
    "header": lambda frames: text([NAMES, *frames]),
    "numpy's header": lambda frames: "# " + text([NAMES, *frames], " "),
    "other names": lambda frames: text([OTHER_NAMES, *frames], "\t"),
    "units": lambda frames: text([NAMES, ["m"] * 3 + ["-"] * 4 + ["rad"] * 29, *frames]),
    "any order": lambda frames: text([np.array(NAMES)[ORDER], *frames[:, ORDER]]),
    "other columns": lambda frames: text([["take", *NAMES, "note"], *numbered(frames, ["a"] * 99)]),
    "pandas": lambda frames: text([["", *range(36)], *numbered(frames, range(99))]),
    "index": lambda frames: text(numbered(frames, range(1, 99))),
    "rounded times": lambda frames: text(numbered(frames, (7 + np.arange(99) / 30).round(2))),
    "sign flips": lambda frames: changed(frames, slice(0, None, 2), slice(3, 7), -frames[::2, 3:7]),
    "floating a little": lambda frames: changed(frames, slice(None), 2, frames[:, 2] + 0.04),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_is_the_same_clip(form):
    frames = example(190, 202)
    clean, other = load(frames), load(FORMS[form](frames))
    signs = np.sign(clean.qpos[:, 3:4] * other.qpos[:, 3:4])
    other.qpos[:, 3:7] *= signs
    assert_allclose(other.qpos, clean.qpos, atol=1e-9)
    assert_allclose(other.qvel, clean.qvel, atol=1e-6)


MISTAKES = {
    "not UTF-8 text. If it is UTF-16": lambda frames: text(frames).encode("utf-16"),
    "two rows of 36 numbers, and clip.csv has 0": lambda frames: "",
    "two rows of 36 numbers, and clip.csv has 1": lambda frames: frames[:1],
    "2 frames, which last 0.03333 s": lambda frames: frames[:2],
    "row 1: it has 30 columns, but a frame has 36": lambda frames: frames[:, :30],
    "row 1: it has 72 columns": lambda frames: text(frames).replace(".", ",").replace("e-", ",0"),
    "row 6: it has 35 columns, but row 1 has 36": lambda frames: [*frames[:5], frames[5, 1:], *frames[6:]],
    "row 2: it has 37 columns, but row 1 has 36": lambda frames: [NAMES, *numbered(frames, range(99))],
    "row 4: left_knee_joint, in column 11, is 'nan'": lambda frames: changed(frames, 3, 10, np.nan),
    "row 5: z, in column 3, is ''": lambda frames: [NAMES, *changed(frames, 3, 2, "")],
    "row 1: x, in column 1, is '#REF!'": lambda frames: changed(frames, 0, 0, "#REF!"),
    "row 1: the header lacks qw, and has 'scalar' instead": lambda frames: [[*NAMES[:6], "scalar", *JOINTS], *frames],
    "row 1: the header has 2 columns for x": lambda frames: [["root_x", *NAMES], *numbered(frames, range(99))],
    "row 4: column 1 was taken for the time .* from 2 to 4": lambda frames: numbered(frames, [0, 1, 2, *range(4, 99)]),
    "give env.fps=60": lambda frames: [["time", *NAMES], *numbered(frames, np.arange(99) / 60)],
    "row 1: .* in degrees": lambda frames: np.c_[frames[:, :7], np.degrees(frames[:, 7:])],
    "row 3: left_knee_joint is -0.5, outside its limits of -0.0873 to 2.88": lambda frames: changed(
        frames, 2, 10, -0.5
    ),
    "row 8: the quaternion has length 0,": lambda frames: changed(frames, 7, slice(3, 7), 0),
    "seem to be wxyz": as_wxyz,
    # Read as xyzw, this robot is upright too, but walks backwards.
    "row 1: the quaternions seem to be wxyz": lambda frames: as_wxyz(turned(frames, np.pi)),
    "row 1: the robot stands 0.5 m above the floor": lambda frames: changed(frames, slice(None), 2, frames[:, 2] + 0.5),
    "row 1: the robot stands 0.7.* under the floor": lambda frames: changed(frames, slice(None), 2, 0),
    "above the floor. Positions must be in metres": lambda frames: np.c_[100 * frames[:, :3], frames[:, 3:]],
    "row 7: the robot sinks under the floor": lambda frames: changed(frames, 6, 2, 0.55),
    "row 7: the base jumps by 3.* m": lambda frames: changed(frames, slice(6, None), 1, 3),
    "row 41: .* above the floor for 2.3": lambda _: changed(standing(110), slice(40, None), 2, 1.2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_name(message):
    with pytest.raises(ConfigError, match=f"^env.motion: .*{message}"):
        load(MISTAKES[message](example(50, 70)))


@pytest.mark.parametrize("yaw", [0, 1.6, np.pi, -2])
def test_a_clip_may_face_any_way(yaw):
    assert load(turned(example(50, 70), yaw)).soles[..., 2].max() == pytest.approx(0.11, abs=0.005)
    assert load(turned(standing(9), yaw)).soles[..., 2].max() < 1e-3


def test_a_joint_just_past_its_limit_is_clipped():
    assert load(changed(standing(9), slice(None), 20, 0.58)).qpos[:, 20].max() == pytest.approx(0.52)


def test_a_missing_large_or_long_file_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match="there is no file at"):
        load_clip(Path("none.csv"), 30, walker())
    with pytest.raises(ConfigError, match=r"must last from 0\.1 to 1200 s"):
        load(standing(1202), fps=1)
    monkeypatch.setattr(table, "MAX_BYTES", 1000)
    with pytest.raises(ConfigError, match="the limit for a clip"):
        load(standing(9))
