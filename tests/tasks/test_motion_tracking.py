"""The task of following a motion clip."""

import json
from pathlib import Path

import imageio.v3 as imageio
import mujoco
import numpy as np
import pytest
import torch
from helpers import finish, start
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from test_tracking_clips import changed, example, standing, text

import hotlap
from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.tracking import starts, terms
from hotlap.tasks.locomotion.tracking.config import TrackConfig
from hotlap.tasks.locomotion.tracking.recipes import make_track_env, reference_table

EXACT = {"noise": 0, "start_noise": 0, "latency": 0, "sensor_delay": 0, "history": 1, "randomize": {"enabled": False}}
SMALL = {"num_envs": 8, "model.hidden": [16], "compile": "off"}


def saved(frames):
    Path("clip.csv").write_text(text(frames))
    return "clip.csv"


def tracker(frames, slots=1, **settings):
    settings = {"motion": saved(frames), "stagger": False, "starts": "beginning"} | EXACT | settings
    env = make_track_env(TrackConfig(**settings), slots)
    env.reset(0)
    return env


def put(env, frame, qpos):
    """Return the state of a robot in the pose `qpos`, when the clip is at `frame`."""
    env.memory["frame"][:] = frame
    env.simulator.place(torch.ones(1, dtype=torch.bool), qpos[None].float(), env._qvel[frame][None])
    return env.state()


def failed(state):
    return {name for name in terms.TERMINATIONS if getattr(terms, name)(state)}


def test_failures_are_counted_by_the_second_and_decay():
    counts = starts.no_failures(200) + torch.tensor([0, 0, 0, 100])
    frames, fell = torch.tensor([0, 49, 50, 120, 199]), torch.tensor([True, True, True, False, True])
    assert_allclose(starts.with_failures(counts, frames, fell, 200), [2, 1, 0, 100.5])


def test_starts_are_drawn_just_before_the_failures():
    picks = torch.tensor([[0.05, 0.2], [0.15, 0.5], [0.21, 0.0], [0.89, 0.5], [0.91, 0.99]])
    # The bins' chances are 0.1, 0.1, 0.7 and 0.1, and a start is 25 steps before its place in the bin.
    assert starts.draw_starts(torch.tensor([0, 0, 3.0, 0]), picks, 200).tolist() == [0, 50, 75, 100, 174]
    assert starts.draw_starts(torch.zeros(4), picks, 200).tolist() == [0, 0, 0, 150, 174]


def test_the_task_starts_where_it_fails_and_checkpoints_keep_the_counts():
    env = tracker(example(), slots=64, starts="failures", start_noise=1)
    assert (env.memory["frame"] >= 375).float().mean() < 0.35
    env.memory["frame"][:] = 430  # Most robots are now far from the clip.
    still = torch.zeros(64, 29)
    assert env.step(still).terminated.sum() == env.memory["failures"][8] == env.memory["failures"].sum() > 30
    assert ((env.memory["frame"] >= 375) & (env.memory["frame"] < 426)).float().mean() > 0.4

    other = tracker(example(), slots=64, starts="failures", start_noise=1)
    other.load_state_dict(env.state_dict())
    for each in (env, other):
        each.step(still + 1)
    torch.testing.assert_close(other.memory, env.memory, rtol=0, atol=0)


def test_the_clips_own_pose_earns_every_reward():
    env = tracker(example())
    state = put(env, 350, env._qpos[350])
    rewards = env.terms.rewards(state)
    assert not failed(state) and rewards["spin"] == 0
    for name, weight in env.config.rewards:
        assert not name.startswith("track") or rewards[name].item() == pytest.approx(weight, abs=1e-4)


def test_errors_are_measured_from_the_clip():
    env = tracker(example())
    qpos = env._qpos[255].clone()  # In the squat the base leans, so its own axes aren't the world's.
    turned = Rotation.from_rotvec([0, 0, 0.4]) * Rotation.from_quat(qpos[[4, 5, 6, 3]])
    qpos[:3] += torch.tensor([0.3, -0.1, 0.05])
    qpos[3:7] = -torch.from_numpy(turned.as_quat()[[3, 0, 1, 2]])
    state = put(env, 255, qpos)
    assert_allclose(state.position_error, [[0.3, -0.1, 0.05]], atol=1e-6)
    assert_allclose(state.body_errors[0], [[0, 0, 0.05]] * 30, atol=1e-5)
    assert_allclose(state.orientation_error[0], 2 * np.sin(0.2) * np.array([-np.sin(0.55), 0, np.cos(0.55)]), atol=1e-3)
    assert terms.track_bodies(state).item() == pytest.approx((np.exp(-0.125) + np.exp(-1)) / 2, abs=1e-4)
    assert not failed(state)


def test_standing_still_or_shuffling_fails():
    env = tracker(example())
    still = env._qpos[0].clone()
    assert failed(put(env, 41, still)) == {"missed_step"}
    assert failed(put(env, 255, still)) == {"off_height", "off_course", "off_pose"}
    assert "off_orientation" in failed(put(env, 420, still))
    # This robot keeps up with the clip, but its feet stay on the floor.
    still[:2] = env._qpos[101, :2]
    assert failed(put(env, 101, still)) == {"missed_step"}


def test_the_targets_make_up_for_gravity_and_damping():
    frames = standing(31)
    env = tracker(frames)
    servos, arms = env.walker.servos, env.robot.joint_ids("*shoulder*", "*elbow*", "*wrist*")
    data = mujoco.MjData(model := env.simulator.model)
    data.qpos = env._qpos[0]
    mujoco.mj_forward(model, data)
    offsets = (env.clip.joint_targets - env.clip.joint_angles).numpy()
    assert_allclose((offsets[20] * servos.kp)[arms], data.qfrc_bias[6:][arms], atol=1e-3)
    # Each knee holds up half of the robot, whose weight acts 3 to 15 cm behind it.
    assert 0.03 < -(offsets[20] * servos.kp)[3] / (9.81 * env.robot.mass / 2) < 0.15

    frames[:, -1] = np.linspace(0, 1, 31)  # This wrist turns at 1 rad/s, and its target is that of the step's end.
    moving = tracker(frames).clip
    lead = (moving.joint_targets - moving.joint_angles)[20, -1].item()
    assert lead == pytest.approx(0.02 + servos.kd[-1] / servos.kp[-1], abs=0.005)


def test_the_capture_point_is_measured_from_each_foot():
    env = tracker(standing(9))
    qpos = env._qpos[0].clone()
    qpos[0] += 0.3  # The feet move with the centre of mass, so this changes nothing.
    env.memory["center_error_rate"][0] = torch.tensor([0, 0.5])
    reach = 0.5 * (env.robot.standing_height / 9.81) ** 0.5
    assert_allclose(put(env, 0, qpos).balance_errors, [[[0, reach]] * 2], atol=1e-4)


def test_a_slow_drift_is_forgiven():
    env = tracker(standing(9))
    env.simulator.qpos[0, 0] += 0.2
    step = env.step(torch.zeros(1, 29))
    assert step.metrics["drift"].item() == pytest.approx(0.2, abs=1e-3)
    assert env.state().position_error[0, 0].item() == pytest.approx(0.2 * (1 - 0.02 / 2), abs=5e-4)


def test_an_episode_completes_at_the_clips_end_and_not_at_the_time_limit():
    def last_step(steps, action=0.0, **settings):
        env = tracker(standing(10), **settings)
        *before, last = [env.step(torch.full((1, 29), action)) for _ in range(steps)]
        assert not any(step.truncated or step.terminated for step in before)
        return [last.truncated.item(), *(last.metrics[name].item() for name in ("completion_rate", "fall_rate"))]

    assert last_step(15) == [True, 1, 0]
    assert_allclose(last_step(5, episode_seconds=0.1), [True, np.nan, 0])
    assert last_step(1, terminations={"off_height": {"metres": 0}}) == [False, 0, 1]


def test_episodes_from_the_beginning_differ():
    env = tracker(example(0, 10), slots=2, start_noise=1)
    errors = env.state().joint_errors
    assert not env.memory["frame"].any() and errors.abs().max() <= 0.06 and (errors[0] != errors[1]).all()


def test_a_controller_needs_only_its_sensors_and_the_table():
    env = tracker(example(185, 215))
    table, layout = reference_table(motion="clip.csv"), env.spec.deployment["observation_terms"]["actor"]
    assert env.spec.deployment["action_added_to"] == "reference_targets" and not any(env.spec.action.offset)
    assert len(table["quaternion"]) == env.spec.deployment["clip_steps"] == 49
    assert_allclose(table["joint_angles"][5], example()[188, 7:], atol=1e-6)  # Both are at 0.1 s.
    for row in range(1, 4):
        action = torch.full((1, 29), 0.01 * row)
        seen = env.step(action).obs["actor"][0]
        assert_allclose(env.simulator.engine._targets[0], table["reference_targets"][row - 1] + 0.01 * row, atol=1e-6)
        qpos = env.simulator.qpos[0]
        imu, wanted = (Rotation.from_quat(np.roll(each, -1)) for each in (qpos[3:7], table["quaternion"][row]))
        built = {name: table[name][row] for name in env.spec.deployment["clip_terms"]} | {
            "angular_velocity": env.simulator.qvel[0, 3:6],
            "gravity": imu.inv().apply([0, 0, -1]),
            "orientation_error": 2 * (wanted.inv() * imu).as_quat(canonical=True)[:3],
            "joint_errors": qpos[7:] - table["joint_angles"][row],
            "joint_speeds": env.simulator.qvel[0, 6:],
            "last_action": action[0].numpy() / env.spec.action.scale,
        }
        assert built.keys() == layout.keys()
        for name, span in layout.items():
            assert_allclose(seen[slice(*span)], built[name], atol=1e-4, err_msg=name)


def test_a_clip_that_lies_down_needs_the_reference_physics():
    lying = changed(standing(9), slice(None), slice(2, 7), [0.1, 0, -(0.5**0.5), 0, 0.5**0.5])
    with pytest.raises(ConfigError, match=r"on the floor at 0 s.*Give env\.physics=reference"):
        tracker(lying)
    assert tracker(lying, physics="reference").clip.position[0, 2] < 0.2


def test_without_a_clip_it_says_what_to_give(command):
    for given, message in (([], "Give env.motion=FILE"), (["env.motion=none.csv"], "none.csv")):
        result = command("train", "g1-track", *given)
        assert result.returncode == 2 and message in result.stderr and not list(Path().glob("runs/*"))


@pytest.mark.slow
def test_a_run_keeps_its_clip_and_is_scored_and_filmed_on_it(command):
    hotlap.train("g1-track", **SMALL, steps=1, env={"motion": saved(standing(7))}, out="run")
    Path("clip.csv").unlink()
    scores = json.loads(command("eval", "run", "--episodes", 3, "--json").stdout)
    assert (scores["completion_rate"], scores["fall_rate"], scores["length_mean"]) == (1, 0, 10)
    assert 0 < scores["joint_error"] < 0.1

    result = finish(start("play", "run", "--video", "clip.mp4"))
    if "can't draw here" in result.stderr:
        pytest.skip("needs OpenGL")
    red, green, blue = imageio.imread("clip.mp4").astype(int).transpose(3, 0, 1, 2)
    assert len(green) == 10 and (green > np.maximum(red, blue) + 10).mean() > 0.002  # That is the clip's pose.
