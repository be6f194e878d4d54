"""Robots from users' own files."""

import re
from pathlib import Path

import imageio.v3 as imageio
import mujoco
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from test_robots import ROBOTS, published_file

import hotlap
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.walk import WalkEnv

PAGE = (Path(__file__).parents[2] / "docs/own-robot.md").read_text(encoding="utf-8")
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
    assert_allclose([env.walker.servos.max_torque, env.walker.home], [own.servos.max_torque, own.home])
    assert_allclose(*(np.sort(each.feet.places, axis=0) for each in (env.walker, own)), atol=2e-4)
    assert not any(step.terminated.any() for step in stand(env, 15))


@pytest.mark.parametrize("physics", ["fast", "reference"])
def test_the_manuals_robot_gets_a_floor_and_servos_and_stands(physics):
    env = WalkEnv(GO1, config_for(physics=physics), 2)
    walker = env.walker
    assert walker.joints[:3] == ["hip_fl", "thigh_fl", "knee_fl"] and walker.home.tolist() == [0, 0.7, -1.4] * 4
    assert walker.servos.max_torque.tolist() == [12] * 12 and walker.feet.phases.tolist() == [0.5, 0, 0, 0.5]
    assert_allclose(walker.servos.kp, 4 * env.simulator.model.body_mass.sum())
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
    assert "sphere" in CRAWLER and env.state().foot_heights.abs().max() < 0.004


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


def test_the_input_files_are_enough_to_move_a_robot(tmp_path):
    tetrahedron = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    needed = {
        "robot/scene.xml": """<mujoco><!-- -- <include file="unused.xml"/> --><include file="parts/first.xml"/>
            <asset><mesh file="a&amp;b.obj"/><model name="arm" file="../arm/arm.xml"/>
            <texture name="sky" type="cube" fileup="up.png"/><hfield name="hills" file="hills.png" size="1 1 1 1"/>
            </asset><worldbody><attach model="arm" body="hand" prefix="arm"/></worldbody></mujoco>""",
        "robot/parts/first.xml": """<mujoco><compiler meshdir="meshes" texturedir="../pictures"/>
            <include file="second.xml"/><include file="parts/third.inc"/></mujoco>""",
        "robot/parts/second.xml": "<mujoco><asset><mesh file='near.obj'/></asset></mujoco>",
        "robot/parts/third.inc": "<mujocoinclude><option/></mujocoinclude>",
        "arm/arm.xml": """<mujoco><compiler assetdir="own"/><asset><mesh file="hand.obj"/></asset>
            <worldbody><body name="hand"><geom type="mesh" mesh="hand"/></body></worldbody></mujoco>""",
        **dict.fromkeys(("robot/meshes/a&b.obj", "robot/parts/near.obj", "arm/own/hand.obj"), tetrahedron),
        **dict.fromkeys(("pictures/up.png", "robot/meshes/hills.png"), ""),
    }
    for name, text in (needed | {"robot/unused.xml": "<mujoco/>", "robot/meshes/unused.obj": tetrahedron}).items():
        (path := tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text) if text else imageio.imwrite(path, np.zeros((4, 4, 3), np.uint8))
    files = WalkConfig(model="old/robot/scene.xml").input_files()["model"]
    names = [file.relative_to(tmp_path / "old").as_posix() for file in files]
    assert names[0] == "robot/scene.xml" and sorted(names) == sorted(needed) and WalkConfig().input_files() == {}
    for name in names:
        (path := tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "old" / name).rename(path)
    moved = mujoco.MjModel.from_xml_path(str(tmp_path / "new/robot/scene.xml"))
    assert (moved.nmesh, moved.ntex, moved.nhfield) == (3, 1, 1)


def test_a_file_that_includes_itself_is_refused():
    config = config_for('<mujoco><include file="robot.xml"/></mujoco>')
    assert config.input_files() == {"model": [Path(config.model)]}
    with pytest.raises(hotlap.ConfigError, match="already included"):
        Walker(GO1, config)
