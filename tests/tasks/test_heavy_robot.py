"""A robot that is unlike the built-in ones: heavy, tall, and with stiff servos on light legs."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hotlap
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.robots.go2 import GO2
from hotlap.tasks.locomotion.simulation.walker import Walker

HEAVY = (Path(__file__).parents[2] / "examples/heavy_quadruped.xml").read_text(encoding="utf-8")
JOINT, LIMIT = '<joint axis="0 1 0"', ' forcerange="-150 150"'
VARIANTS = {
    "as it is": {},
    "no torque limit": {LIMIT: ""},
    "weak motors with armature": {JOINT: JOINT + ' armature="0.075"', "150": "80"},
    "damped by its joints": {' kv="40"': "", JOINT: JOINT + ' damping="40"', ' integrator="implicitfast"': ""},
}
every_variant = pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)


def heavy(changes=(), **settings):
    text = HEAVY
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, new)
    Path("heavy.xml").write_text(text)
    return Walker(GO1, WalkConfig(model="heavy.xml", **settings))


def velocity_gap(walker, fast):
    """Trot noisily on reference physics, and return how far the base's velocity on `fast` strays in 0.1 s."""
    reference, noise, gaps = walker.model("reference"), np.random.default_rng(0), []
    true, other = mujoco.MjData(reference), mujoco.MjData(fast)
    true.qpos = walker.start
    for step in range(150):
        if step % 5 == 0:
            gaps.append(true.qvel[:3] - other.qvel[:3])
            other.qpos, other.qvel = true.qpos, true.qvel
        angle = 2 * np.pi * (step / 25 + walker.feet.phases)
        moves = (
            -np.cos(angle) / 16 @ walker.leg_movements[:, 0] + 0.06 * np.sin(angle).clip(0) @ walker.leg_movements[:, 2]
        )
        true.ctrl = other.ctrl = walker.home + moves + noise.normal(0, 0.15, 12)
        for model, data in ((reference, true), (fast, other)):
            mujoco.mj_step(model, data, round(0.02 / model.opt.timestep))
    return np.sqrt(np.square(gaps).sum(1).mean())


def test_the_example_is_the_robot_that_it_says():
    walker = heavy()
    model = walker.model("reference")
    assert model.body_mass.sum() == pytest.approx(50) and model.opt.timestep == 0.002 and not model.dof_armature.any()
    assert {*walker.servos.kp} == {500} and {*walker.servos.kd} == {40}


@every_variant
def test_it_takes_long_steps_that_are_as_true_as_the_go1s(changes):
    walker, go1 = heavy(changes), Walker(GO1, WalkConfig())
    fast = walker.model("fast")
    assert fast.opt.timestep == 0.01 and velocity_gap(walker, fast) < 1.2 * velocity_gap(go1, go1.model("fast"))


def test_long_steps_are_far_from_true_without_the_added_armature():
    walker = heavy()
    padded, bare = walker.model("fast"), walker.model("fast")
    bare.dof_armature = 0
    mujoco.mj_setConst(bare, mujoco.MjData(bare))
    assert velocity_gap(walker, bare) > 2 * velocity_gap(walker, padded)


@every_variant
def test_a_leg_that_is_flung_does_not_swing_between_its_torque_limits(changes):
    walker = heavy(changes)
    data = mujoco.MjData(model := walker.model("fast"))
    for speeds in np.random.default_rng(0).uniform(-10, 10, (8, 12)):
        data.qpos, data.qvel, data.ctrl = walker.start, [0] * 6 + [*speeds], walker.home
        data.qpos[2] = 5
        mujoco.mj_step(model, data, 60)
        assert np.abs(data.qvel[6:]).max() < 0.1


@pytest.mark.parametrize("robot", [GO1, GO2, G1], ids=["go1", "go2", "g1"])
def test_built_in_robots_keep_their_step_their_armature_and_their_gait(robot):
    walker = Walker(robot, WalkConfig())
    fast, reference = walker.model("fast"), walker.model("reference")
    assert fast.opt.timestep == 0.01 and fast.dof_armature.tolist() == reference.dof_armature.tolist()
    assert (walker.size, walker.gait_hz, walker.step_height) == (1, 2 if robot is G1 else 2.5, 0.06)


def test_lightly_damped_joints_get_no_armature_and_a_shorter_step_if_they_are_stiff():
    soft, stiff = (heavy(kp=kp, kd=1).model("fast") for kp in (100, 2000))
    assert soft.opt.timestep == 0.01 and stiff.opt.timestep == 0.005
    assert not soft.dof_armature.any() and not stiff.dof_armature.any()


def test_a_taller_robot_takes_slower_and_higher_steps():
    walker = heavy()
    size = 0.97 * (0.66 * np.cos(0.7) + 0.035) / 0.27
    assert (walker.size, walker.gait_hz, walker.step_height) == (pytest.approx(size), 1.8, 0.12)
    given = heavy(gait_hz=3, step_height=0.05)
    assert (given.gait_hz, given.step_height) == (3, 0.05)


MOTORS = {'<position kp="500" kv="40"': "<motor", "<position joint": "<motor joint"}
NO_ACTUATORS = {"<actuator>": "<!--", "</actuator>": "-->"}


@pytest.mark.parametrize(
    ("changes", "settings", "kp", "kd"),
    [
        ({}, {"kp": [100, 200, 300] * 4, "kd": [1, 0, 3] * 4}, [100, 200, 300], [1, 0, 3]),
        ({}, {"kp": {"*_knee": 800}, "kd": {"*_hip": 5, "*_[ht]*": 5}}, [500, 500, 800], [5, 5, 40]),
        (MOTORS, {"kp": {"*_knee": 800}}, [200, 200, 800], [4, 4, 16]),
        (NO_ACTUATORS, {"kp": {"*_knee": 800}, "kd": {"*_hip": 1}}, [200, 200, 800], [1, 4, 16]),
        (VARIANTS["damped by its joints"], {"kd": {"*_knee": 7}}, [500] * 3, [40, 40, 7]),
    ],
)
def test_a_files_gains_are_set_joint_by_joint(changes, settings, kp, kd):
    servos = heavy(changes, **settings).servos
    assert_allclose([servos.kp, servos.kd, servos.joint_damping], [kp * 4, kd * 4, [0] * 12])


def test_a_list_of_gains_follows_the_actuators_that_are_on():
    spare = '<option actuatorgroupdisable="2"/><actuator><motor joint="rear_left_hip" group="2"/></actuator><actuator>'
    assert heavy({"<actuator>": spare}, kp=range(1, 13)).servos.kp.tolist() == [*range(1, 13)]


def test_a_joints_own_name_outranks_patterns_on_a_built_in_robot():
    servos = Walker(GO1, WalkConfig(kp={"FR_calf_joint": 70, "*_calf_joint": 60}, kd=[1, 2, 0] * 4)).servos
    assert servos.kp.tolist() == [50, 50, 70] + [50, 50, 60] * 3 and servos.kd.tolist() == [1, 2, 0] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kp": [1, 2, 3]}, "env.kp needs 12 numbers, in the order: front_left_hip, front_left_thigh"),
        ({"kd": {"*_calf": 1}}, r"env.kd: '\*_calf' matches no driven joint"),
        ({"kp": {"front_left_kne": 1}}, "Did you mean 'front_left_knee'"),
        ({"kp": {"front_*": 1, "*_knee": 2}}, r"front_left_knee both 1, by 'front_\*', and 2, by '\*_knee'"),
    ],
)
def test_mistakes_in_gains_are_named(settings, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        heavy(**settings)
