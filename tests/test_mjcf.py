"""Robots from users' own files."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from test_robots import ROBOTS, published_file

import hotlap
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.go1 import GO1
from hotlap.tasks.locomotion.walk import WalkEnv
from hotlap.tasks.locomotion.walker import Walker

PAGE = (Path(__file__).parents[1] / "docs/own-robot.md").read_text(encoding="utf-8")
CRAWLER = re.search(r"```xml\n(.*?)```", PAGE, re.DOTALL)[1]


def config_for(text=CRAWLER, encoding="utf-8", name="robot.xml", **settings):
    Path(name).write_text(text, encoding=encoding)
    return WalkConfig(model=name, stagger=False, randomize={"enabled": False}, **settings)


def stand(env, steps=50):
    env.reset(0)
    return [env.step(torch.tensor(env.walker.home).repeat(env.spec.slots, 1)) for _ in range(steps)]


@pytest.mark.parametrize("physics", ["fast", "reference"])
@pytest.mark.parametrize("name", ROBOTS)
def test_a_published_file_gives_the_feet_of_the_built_in_robot(name, physics):
    robot = ROBOTS[name][0]
    own = Walker(robot, WalkConfig())
    home = {"home": tuple(own.home)} if name == "g1" else {}  # the others have it as a keyframe, or by their names
    env = WalkEnv(robot, WalkConfig(model=str(published_file(name)), physics=physics, stagger=False, **home), 2)
    assert env.walker.joints == own.joints
    assert_allclose([env.walker.max_torque, env.walker.home], [own.max_torque, own.home])
    assert_allclose(*(np.sort(each.feet.places, axis=0) for each in (env.walker, own)), atol=2e-4)
    assert not any(step.terminated.any() for step in stand(env, 15))


@pytest.mark.parametrize("physics", ["fast", "reference"])
def test_the_manuals_robot_gets_a_floor_and_servos_and_stands(physics):
    env = WalkEnv(GO1, config_for(physics=physics), 2)
    walker = env.walker
    assert walker.joints[:3] == ["hip_fl", "thigh_fl", "knee_fl"] and walker.home.tolist() == [0, 0.7, -1.4] * 4
    assert walker.max_torque.tolist() == [12] * 12 and walker.feet.phases.tolist() == [0.5, 0, 0, 0.5]
    assert_allclose(walker.kp, 4 * env.simulator.model.body_mass.sum())
    last = stand(env)[-1].obs["privileged"]
    assert last[:, env.layout["privileged"]["contacts"]].all()
    assert_allclose(last[:, env.layout["privileged"]["height"]], walker.standing_height, atol=0.02)


@pytest.mark.parametrize(
    "foot",
    [
        'type="box" size=".02 .02 .02"',
        'type="cylinder" size=".02 .02"',
        'type="ellipsoid" size=".02 .02 .021"',
        'type="mesh" mesh="cube"',
    ],
)
def test_a_sole_of_any_shape_is_on_the_floor_when_it_stands(foot):
    corners = " ".join(f"{x} {y} {z}" for x in (-0.02, 0.02) for y in (-0.02, 0.02) for z in (-0.02, 0.02))
    asset = f'<asset><mesh name="cube" vertex="{corners}"/></asset><worldbody>'
    env = WalkEnv(GO1, config_for(CRAWLER.replace('type="sphere" size="0.02"', foot).replace("<worldbody>", asset)), 1)
    stand(env)
    assert "sphere" in CRAWLER and np.abs(env.simulator.soles()[..., 2]).max() < 0.004


def test_a_file_trains_and_is_found_again_from_another_folder(tmp_path, monkeypatch):
    config_for(CRAWLER.replace("\n", "\r\n"), encoding="utf-8-sig", name="my robot.xml")
    settings = {"env.model": "my robot.xml", "env.kp": 30, "num_envs": 4, "compile": "off", "quiet": True}
    hotlap.train("go1-walk", **settings, steps=1, out="run")
    monkeypatch.chdir(tmp_path / "run")
    assert hotlap.evaluate(".", episodes=2, env={"episode_seconds": 0.5})["fall_rate"] == 0
    assert hotlap.load(".")._policy.spec.deployment["kp"] == [30] * 12


@pytest.mark.parametrize(
    ("old", "new", "settings", "message"),
    [
        ("</mujoco>", "", {}, "MuJoCo can't read"),
        ("<freejoint/>", "", {}, "one free joint"),
        ("<worldbody>", '<worldbody><geom type="plane" size="1 1 1" pos="0 0 1"/>', {}, "height of 0"),
        ('<joint name="knee_fl"', '<joint name="knee_fl" type="slide"', {}, "must be hinges"),
        ("<geom ", '<geom contype="0" conaffinity="0" ', {}, "can touch the floor"),
        ("", "", {"home": [0, 1]}, "needs 12 angles, in the order: hip_fl"),
        ("", "", {"home": [0] * 12}, "knee_fl at 0, outside its range"),
        ("", "", {"feet": ["shin_fl", "shin_xr"]}, "'shin_xr' is no body"),
        ("", "", {"feet": ["shin_fl"]}, "needs 2 to 8 feet"),
    ],
)
def test_mistakes_are_named(old, new, settings, message):
    without_keyframe = re.sub("<keyframe>.*</keyframe>", "", CRAWLER, flags=re.DOTALL)
    with pytest.raises(hotlap.ConfigError, match=message):
        Walker(GO1, config_for(without_keyframe.replace(old, new), **{"home": [0, 0.7, -1.4] * 4, **settings}))


def test_a_missing_file_is_a_mistake_that_leaves_no_folder(command):
    result = command("train", "go1-walk", "env.model=nowhere.xml", "out=run")
    assert result.returncode == 2 and "there is no file at" in result.stderr and not Path("run").exists()
