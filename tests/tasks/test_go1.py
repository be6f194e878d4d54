import json
import signal

import imageio.v3 as imageio
import mujoco
import numpy as np
import pytest
import torch
from helpers import assert_same_state, engine, finish, read_metrics, slow, start, wait_for_iterations
from numpy.testing import assert_allclose

import hotlap
from hotlap.locomotion import rewards
from hotlap.tasks.locomotion.config import RewardWeights, WalkConfig
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.walk import WalkEnv

SMALL = {"num_envs": 8, "model.hidden": [16], "env.episode_seconds": 1, "compile": "off"}


EXACT = {"stagger": False, "noise": 0, "latency": 0, "sensor_delay": 0, "history": 1}


def walker(slots=4, **settings):
    env = WalkEnv(GO1, WalkConfig(**EXACT | settings), slots)
    env.reset(0)
    return env


def home(env):
    return torch.tensor(env.spec.action.offset).repeat(env.spec.slots, 1)


@pytest.mark.parametrize("physics", ["fast", "reference"])
def test_it_stands_until_the_time_limit(physics):
    env = walker(physics=physics, episode_seconds=1, randomize={"enabled": False})
    steps = [env.step(home(env)) for _ in range(50)]
    assert not any(step.terminated.any() or step.truncated.any() for step in steps[:-1])
    assert steps[-1].truncated.all() and steps[-1].metrics["fall_rate"].tolist() == [0] * 4
    final = steps[-1].final_obs
    assert_allclose(final["privileged"][:, env.layout["privileged"]["height"]], 0.25, atol=0.02)
    assert final["privileged"][:, env.layout["privileged"]["contacts"]].all()
    assert_allclose(final["actor"][:, env.layout["actor"]["gravity"]], [[0, 0, -1]] * 4, atol=0.08)


def test_velocities_are_in_the_robots_frame_and_errors_follow_from_them():
    env = walker(
        slots=1,
        observe_velocity=True,
        randomize={"enabled": False},
        commands={"forward": (0.3, 0.3), "sideways": (0.4, 0.4), "yaw": (1, 1), "standing": 0},
    )
    # In mid-air, facing along world y, and moving along world x and y.
    env.simulator.qpos[0] = [0, 0, 5, 0.5**0.5, 0, 0, 0.5**0.5, *env.spec.action.offset]
    env.simulator.qvel[0] = [2, 1, *[0] * 16]
    step = env.step(home(env))
    assert_allclose(step.obs["actor"][0, env.layout["actor"]["velocity"]], [1, -2, -0.196], atol=1e-3)
    assert step.metrics["velocity_error"].item() == pytest.approx(2.5, abs=1e-3)
    assert step.metrics["yaw_error"].item() == pytest.approx(1, abs=1e-3)


def test_a_fall_terminates_only_its_own_slot():
    env = walker()
    env.simulator.qpos[1, 2:7] = [1, 0, 1, 0, 0]
    step = env.step(home(env) + 0.1)
    assert step.terminated.tolist() == [False, True, False, False]
    assert_allclose(step.metrics["fall_rate"], [np.nan, 1, np.nan, np.nan])
    last_action = step.obs["actor"][:, env.layout["actor"]["last_action"]]
    assert_allclose(last_action[:, 0] * env.config.action_scale, [0.1, 0, 0.1, 0.1], atol=1e-6)


def with_values(env, **values):
    """A state whose quantities are given, and not read from a simulator."""
    given = {name: torch.as_tensor(np.array(each), dtype=torch.float32) for name, each in values.items()}
    state = env.state()
    state.__class__ = type("Given", (type(state),), given)
    return state


def test_reward_terms_by_hand():
    given = {
        "velocity": [[0.5, 0.2, 0.3]],
        "angular_velocity": [[1, 2, 0.5]],
        "command": [[0.5, 0, 0.5]],
        "gravity": [[0.6, 0, -0.8]],
        "height": [0.37],
        "joint_offsets": [[1, 1, 1, *[0] * 9]],
        # The hip's range is ±0.863, and the calf's runs from -2.818 to -0.888.
        "joint_angles": [[0.8767, 0.9, -2.9215, *[0, 0.9, -1.8] * 3]],
        "joint_speeds": [[2, -1, *[0] * 10]],
        "torques": [[3, 4, *[0] * 10]],
        "action": [[0.5] * 12],
        "previous_action": [[0] * 12],
        "clock": [0.25],  # the front right and rear left feet are at the top of their swing
        "foot_heights": [[0.06, 0, 0.02, 0.03]],
        "foot_velocities": [[[9, 9, 9], [3, 4, 9], [9, 9, 9], [9, 9, 9]]],
    }
    env = walker(slots=1, step_height=0.06)
    level = env.walker.feet.upward  # one foot lies on its side
    given["foot_axes"] = [[[(0, 0, 0), (0, 0, 0), up] for up in (*level[:3], (0, 1, 0))]]
    state = with_values(env, **given)
    expected = {
        "track_velocity": (np.exp(-0.1) + np.exp(-0.8)) / 2,
        "track_yaw": 1,
        "gait": (1 + 1 + 0 + np.exp(-1)) / 4,
        "pose": 1.4,
        "height": 0.01,
        "tilt": 0.36,
        "bounce": 0.09,
        "wobble": 5,
        "slip": 25,
        "action_rate": 3,
        "foot_tilt": 1,
        "swerve": 0,
        "alive": 1,
        "torque": 25,
        "power": 10,
        "joint_limits": 0.1 + 0.2,
    }
    assert set(rewards.TERMS) == set(RewardWeights.model_fields)
    assert {name: rewards.TERMS[name](state).item() for name in expected} == pytest.approx(expected, abs=1e-5)
    assert rewards.swerve(with_values(env, **given | {"command": [[0, 0, 0.8]]})).item() == pytest.approx(0.3)
    off_stride = with_values(env, **given | {"joint_offsets": rewards.stepping_pose(state).numpy() + 0.1})
    assert rewards.stride(off_stride).item() == pytest.approx((np.exp(-0.15) + np.exp(-1.2)) / 2)


def test_the_reward_is_the_sum_of_the_logged_terms():
    env = walker(rewards={"gait": 7, "tilt": 0})
    step = env.step(home(env))
    terms = [step.metrics[f"reward/{name}"] for name in rewards.TERMS]
    assert_allclose(step.reward, 0.02 * sum(terms), rtol=1e-5)
    assert step.metrics["reward/gait"].max() > 1 and not step.metrics["reward/tilt"].any()


LARGEST = {"push_speed": 0.5, "center_of_mass": 0.05, "joint_zeros": 0.05}


@pytest.mark.parametrize("varied", [None, "friction", "base_mass", "kp", "kd", *LARGEST])
def test_each_randomisation_reaches_the_physics(varied):
    fixed = {
        "friction": (0.8, 0.8),
        "base_mass": (1, 1),
        "kp": (1, 1),
        "kd": (1, 1),
        "push_seconds": 0.1,
        **dict.fromkeys(LARGEST, 0),
    }
    changed = {varied: LARGEST.get(varied, (0.3, 2))} if varied else {}
    env = walker(slots=2, randomize=fixed | changed)
    env.simulator.engine._state[1] = env.simulator.engine._state[0]
    for step in range(20):
        env.step(home(env) + 0.3 * np.sin(step))
    assert (np.ptp(env.simulator.qpos, axis=0).max() > 1e-3) == bool(varied)


def test_noise_reaches_only_the_actors_sensors_within_its_bounds():
    clean, noisy = (walker(slots=64, noise=noise, observe_velocity=True).reset(0).obs for noise in (0, 2))
    assert torch.equal(clean["privileged"], noisy["privileged"]) and torch.equal(clean["actor"], noisy["state"])
    errors, layout = (noisy["actor"] - clean["actor"]).abs(), walker(observe_velocity=True).layout["actor"]
    bounds = {"velocity": 0.2, "angular_velocity": 0.4, "gravity": 0.1, "joint_offsets": 0.02, "joint_speeds": 3}
    expected = dict.fromkeys(layout, 0) | bounds
    assert {name: errors[:, span].max().item() for name, span in layout.items()} == pytest.approx(expected, rel=0.05)


def test_a_hidden_velocity_moves_to_the_critic():
    seen, hidden = walker(observe_velocity=True), walker()
    first, second = seen.reset(0).obs, hidden.reset(0).obs
    assert torch.equal(second["actor"], first["actor"][:, 3:])
    assert torch.equal(second["privileged"][:, hidden.layout["privileged"]["velocity"]], first["actor"][:, :3])
    assert "velocity" not in hidden.spec.deployment["observation_terms"]["actor"]


@pytest.mark.parametrize(("physics", "latency", "substeps"), [("fast", 0.03, 3), ("reference", 0.024, 12)])
def test_latency_delays_targets_by_that_long(physics, latency, substeps):
    env = walker(slots=1, physics=physics, latency=latency, randomize={"enabled": False})
    model, each = env.simulator.model, round(0.02 / env.simulator.model.opt.timestep)
    data = mujoco.MjData(model)
    data.qpos, data.qvel = env.simulator.qpos[0], env.simulator.qvel[0]
    targets = [home(env) + 0.2 * np.cos(step) for step in range(5)]
    for control in ([home(env)] * substeps + [target for target in targets for _ in range(each)])[: 5 * each]:
        data.ctrl = control[0]
        mujoco.mj_step(model, data)
    for target in targets:
        env.step(target)
    assert_allclose(env.simulator.qpos[0], data.qpos, atol=1e-6)


def test_each_robot_has_its_own_latency():
    together, alone = walker(slots=5, latency=(0, 0.04), randomize={"enabled": False}), []
    together.memory["latency"][:] = torch.tensor([0.03, 0, 0.01, 0.04, 0.02])
    for slot, latency in enumerate(together.memory["latency"].tolist()):
        alone.append(walker(slots=1, latency=round(latency, 2), randomize={"enabled": False}))
        alone[-1].simulator.engine._state[0] = together.simulator.engine._state[slot]
    for env in (together, *alone):
        for step in range(4):
            env.step(home(env) + 0.2 * np.cos(step))
    assert_allclose(together.simulator.qpos, [env.simulator.qpos[0] for env in alone], atol=1e-9)


def test_loads_are_those_of_the_servos():
    env = walker(slots=1, randomize={"enabled": False})
    env.simulator.qpos[0, 2] = 1
    action = home(env)
    action[0, 1] += 3  # This thigh's servo gives all that it has.
    metrics, torques = env.step(action).metrics, env.simulator.engine._batch.bind("qfrc_actuator", np.float32)[0, 6:]
    assert metrics["torque_load"].item() == pytest.approx(1) and torques[1] == pytest.approx(23.7)
    assert metrics["torque_mean"].item() == pytest.approx(np.abs(torques).mean())
    assert metrics["power"].item() == pytest.approx(np.abs(torques * env.simulator.qvel[0, 6:]).sum())


def test_a_bad_action_changes_neither_physics_nor_action_history():
    env = walker()
    collector, ppo = engine(lambda: env)
    collector.next()
    before = env.state_dict()
    ppo.policy.head.output.bias.data[4] = torch.inf
    with pytest.raises(hotlap.GuardError, match="action at step 8, slot 0, element 4"):
        collector.next()
    torch.testing.assert_close(env.state_dict(), before, rtol=0, atol=0)


def test_diverged_physics_is_an_error():
    env = walker()
    env.simulator.qvel[2, 0] = 1e20
    with pytest.raises(hotlap.GuardError, match="diverged in slot 2"):
        env.step(home(env))


@pytest.mark.slow
def test_it_resumes_bit_for_bit_after_kill():
    arguments = [f"{key}={value}" for key, value in SMALL.items()]
    process = start("train", "go1-walk", *arguments, "steps=4800", "checkpoint_seconds=0", "out=cut")
    wait_for_iterations(process, "cut", 5)
    process.kill()
    assert finish(process).returncode == -signal.SIGKILL
    assert_same_state(hotlap.resume("cut", quiet=True), hotlap.train("go1-walk", **SMALL, steps=4800, quiet=True))
    assert {f"reward/{name}" for name in rewards.TERMS} <= set(read_metrics("cut")[-1])


def test_eval_reports_a_standing_robots_errors(command):
    hotlap.train("go1-walk", **SMALL, **{"algo.lr": 0}, steps=1, out="run", quiet=True)
    fixed = ["env.commands.forward=[0.6,0.6]", "env.commands.sideways=[0.8,0.8]", "env.commands.yaw=[0.5,0.5]"]
    results = json.loads(command("eval", "run", "--json", "--episodes", 2, "env.physics=reference", *fixed).stdout)
    expected = {"episodes": 2, "length_mean": 500, "velocity_error": 1, "yaw_error": 0.5, "fall_rate": 0}
    loads = {"torque_mean": (1, 4), "torque_load": (0.1, 0.4), "power": (0, 2), "joint_limit_rate": (0, 0)}
    assert set(results) == {*expected, *loads, "return_mean", "return_sem"}
    assert all(low <= results[name] <= high for name, (low, high) in loads.items())
    assert {name: results[name] for name in expected} == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["walk.mp4", slow("walk.gif")])
def test_play_writes_a_video_of_the_robot(name):
    hotlap.train("go1-walk", **SMALL, steps=1, out="run", quiet=True)
    result = finish(start("play", "run", "--video", name, "env.episode_seconds=0.2"))
    if "can't draw here" in result.stderr:
        pytest.skip("needs OpenGL")
    assert (result.returncode, result.stderr) == (0, "")
    frames = imageio.imread(name).astype(int)
    assert frames.shape == (10, 480, 640, 3)
    assert (frames[5, ..., 0] - frames[5, ..., 2] > 80).mean() > 0.005  # the orange trunk
