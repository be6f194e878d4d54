"""The mirror that is worked out from a robot's geometry, against the physics."""

import re
from pathlib import Path

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hotlap.envs.mirror import Reflection
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.mirroring import asymmetry, robot_mirror
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.robots.go2 import GO2
from hotlap.tasks.locomotion.simulation.model import describe
from hotlap.tasks.locomotion.simulation.walker import Walker

ROBOTS = {"go1": GO1, "go2": GO2, "g1": G1}


def edited_go1(edit):
    spec = describe(GO1)
    edit(spec)
    spec.compile()
    Path("robot.xml").write_text(spec.to_xml())
    return Walker(GO1, WalkConfig(model="robot.xml"))


def trajectory(walker, offsets):
    """Hold each row of targets, measured from the standing pose, for 20 ms. Return the base, joints and feet."""
    model = walker.model("reference")
    data, states = mujoco.MjData(model), []
    data.qpos = walker.standing
    data.qpos[2] = walker.standing_height + 0.02
    for row in offsets:
        data.ctrl = walker.home + row
        mujoco.mj_step(model, data, round(0.02 / model.opt.timestep))
        states.append(
            [each.copy() for each in (data.qpos[:7], data.qpos[walker.angles], data.xpos[walker.feet.bodies])]
        )
    base, angles, feet = map(np.array, zip(*states, strict=True))
    return base, angles - walker.home, feet


def assert_mirrored_physics(walker):
    mirror = robot_mirror(walker)
    assert mirror is not None, asymmetry(walker)
    order, signs = np.array(mirror.joints.order), np.array(mirror.joints.signs)
    offsets = np.random.default_rng(0).uniform(-0.2, 0.2, (3, len(order))).repeat(5, 0)
    base, angles, feet = trajectory(walker, offsets)
    other_base, other_angles, other_feet = trajectory(walker, signs * offsets[:, order])
    assert np.abs(angles).max(0).min() > 0.02  # So no joint would pass with a wrong twin or sign.
    assert_allclose(other_angles, signs * angles[:, order], atol=0.015)  # The masses are not quite symmetric.
    assert_allclose(other_base, base * [1, -1, 1, 1, -1, 1, -1], atol=0.01)
    assert_allclose(other_feet, feet[:, mirror.feet.order] * [1, -1, 1], atol=0.01)
    phases = 2 * np.pi * walker.feet.phases
    assert_allclose(np.cos(phases[list(mirror.feet.order)]), mirror.clock_sign * np.cos(phases))


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("name", ROBOTS)
def test_mirrored_actions_give_the_mirrored_trajectory(name, from_file):
    published = Path(__file__).parents[3] / f"shared/robots/{name}.xml"
    if from_file and not published.exists():
        pytest.skip("needs the published models")
    config = WalkConfig(model=str(published)) if from_file else WalkConfig()
    walker = Walker(ROBOTS[name], config)
    assert_mirrored_physics(walker)
    assert asymmetry(walker) is None


def test_the_go1s_mirror_by_hand():
    mirror = robot_mirror(Walker(GO1, WalkConfig()))
    assert mirror.joints == Reflection(order=(3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8), signs=(-1, 1, 1) * 4)
    assert (mirror.feet.order, mirror.clock_sign) == ((1, 0, 3, 2), -1)


def test_a_file_may_turn_one_sides_axis_round():
    def turn(spec):
        joint = spec.joint("FL_hip_joint")
        joint.axis, joint.range = -joint.axis, -joint.range[::-1]

    walker = edited_go1(turn)
    assert_mirrored_physics(walker)
    assert robot_mirror(walker).joints.signs[:4] == (1, 1, 1, 1)


@pytest.mark.parametrize(
    ("kind", "name", "attribute", "value", "reason"),
    [
        ("joint", "FL_calf_joint", "axis", (0, 1, 0.1), "joint F._calf_joint has no twin"),
        ("body", "RL_calf", "mass", 0.5, "the mass that R._hip_joint carries"),
        ("body", "trunk", "ipos", (0, 0.05, 0), "centre of mass lies 0.020 m to one side"),
        ("joint", "FL_hip_joint", "range", (-0.4, 0.863), "the ranges of FR_hip_joint and FL_hip_joint"),
        ("actuator", "FL_calf_joint", "forcerange", (-10, 10), "the torque limits of FR_calf_joint and FL_calf_joint"),
    ],
)
def test_a_lopsided_robot_has_no_mirror(kind, name, attribute, value, reason):
    walker = edited_go1(lambda spec: setattr(getattr(spec, kind)(name), attribute, value))
    assert robot_mirror(walker) is None
    assert re.search(reason, asymmetry(walker))
