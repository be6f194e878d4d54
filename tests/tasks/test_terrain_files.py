"""A user's own ground: height fields, scenes and kinds of tile."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import slow
from numpy.testing import assert_allclose
from PIL import Image

import hotlap
from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.recipes import make_walk_env
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.simulation.model import describe
from hotlap.tasks.locomotion.terrain.config import TerrainConfig
from hotlap.tasks.locomotion.terrain.ground import Ground
from hotlap.tasks.locomotion.terrain.heightmap import read_heights
from hotlap.tasks.locomotion.terrain.tiles import Tile

GRID = [[0, 0.1, 0.2], [0.3, 0.4, 0.5]]
SCAN = {"enabled": True, "forward": (0, 1), "width": 2, "spacing": 1}
# There is a platform under the robot, a step ahead of it, a wall sunk into the floor on its left, and a ceiling.
SHAPES = """
<geom type="box" size=".5 .5 .2" pos="0 0 .2"/> <geom type="box" size=".2 .2 .05" pos="1 0 .05"/>
<geom type="box" size="2 .1 1" pos="0 1 .25"/> <geom type="box" size="3 3 .1" pos="0 0 2.5"/>
"""


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name).absolute()


def scene(shapes=SHAPES):
    return str(saved("scene.xml", f'<mujoco><option timestep=".001"/><worldbody>{shapes}</worldbody></mujoco>'))


def standing(robot=GO1, slots=2, steps=10, **settings):
    env = make_walk_env(robot, WalkConfig(stagger=False, randomize={"enabled": False}, **settings), slots)
    env.reset(0)
    for _ in range(steps):
        env.step(env.robot.home.expand(slots, -1))
    return env


@pytest.mark.parametrize(
    "text",
    [
        "0,0.1,0.2\n0.3,0.4,0.5\n",
        "\ufeff0; 0.1; 0.2;\r\n\r\n;;;\r\n0.3; 0.4; 0.5;",
        "# metres, from a survey\n  0   1e-1 .2\n0.3 0.4 0.5  # south\n",
        '"0"\t"0.1"\t"0.2"\n"0.3"\t"0.4"\t"0.5"\n',
        "100,100.1,100.2\n100.3,100.4,100.5\n",
    ],
)
def test_a_grid_in_text_is_read_as_people_save_it(text):
    assert_allclose(read_heights(saved("ground.CSV", text)), GRID, atol=1e-9)


def test_arrays_are_in_metres_and_images_go_from_black_to_white():
    np.save("ground.npy", np.float32(GRID))
    assert_allclose(read_heights(Path("ground.npy")), GRID, atol=1e-7)
    for pixels in (np.uint8([[0, 51], [102, 255]]), np.uint16([[0, 13107], [26214, 65535]])):
        Image.fromarray(pixels).save("ground.png")
        assert_allclose(read_heights(Path("ground.png")), [[0, 0.2], [0.4, 1]])
    assert TerrainConfig(file="ground.png", height=0.3).sizes("file") == (0.3, 0.3)
    assert TerrainConfig(file="ground.npy").sizes("file") == (1, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,y\n1,2\n3,4", "line 1 has 'x' where a height should be"),
        ("a.csv", "0,1;0,2\n0,3;0,4", "line 1 has '0,1' .* with decimal points"),
        ("a.csv", "1,2\n3,4,5", "line 2 has 3 heights, and the first row has 2"),
        ("a.csv", "#N/A,2\n3,4\n5,6", "line 1 has '#N/A'"),
        ("a.csv", "1,,2\n3,4,5", "line 1 has ''"),
        ("a.csv", "1,2\n3,nan", "row 2 and column 2 is not a finite number"),
        ("a.csv", "1,2\n3,-9999", "span 10002 m, and the limit is 100 m"),
        ("a.csv", "1,2", r"from 2 to 1025 rows and columns, and its shape is \(1, 2\)"),
        ("a.txt", "", "from 2 to 1025 rows"),
        pytest.param("a.txt", "0 " * 1026, "more than 1025 rows or columns", id="wide"),
        ("a.txt", "1,2\n3,4".encode("utf-16"), "not UTF-8"),
        ("a.npy", "1,2,3,4,5,6\n", "magic string"),
        ("a.obj", "v 0 0 0", "no PNG, JPEG"),
        ("a.pgm", "P5 20000 20000 255 ", "more than 1025 rows"),
    ],
)
def test_a_bad_height_field_is_refused_with_its_cause(name, content, message):
    with pytest.raises(ConfigError, match=f"env.terrain.file: can't use .*{name}: .*{message}"):
        read_heights(saved(name, content))


def test_an_array_of_objects_is_not_unpickled():
    np.save("a.npy", np.array([[None, None], [None, None]]))
    with pytest.raises(ConfigError, match="Python objects"):
        read_heights(Path("a.npy"))


def test_a_height_field_lies_like_a_map_and_is_mirrored_at_its_edges():
    np.save("ground.npy", GRID)
    ground, first = Ground(TerrainConfig(file="ground.npy", cell=0.5)), torch.tensor([0])
    points = torch.tensor([[(0, 0), (1, 0), (0, 0.5), (0.25, 0), (1.5, 0), (-0.5, -0.5)]])
    assert_allclose(ground.heights(points, first, first)[0], [0.3, 0.5, 0, 0.35, 0.4, 0.1], atol=1e-6)


def test_robots_start_on_a_height_field_only_where_they_can_stand():
    # A low and a high plain each take a third, and jagged rocks lie between them.
    field = np.hstack([np.zeros((20, 20)), np.random.default_rng(0).random((20, 20)), np.full((20, 20), 2)])
    np.save("ground.npy", field)
    env = standing(slots=16, terrain={"file": "ground.npy"})
    assert set((env.state().position[:, 2] - env.state().height).round(decimals=1).abs().tolist()) == {0, 2}
    assert (env.memory["age"] == 10).all() and env.state().foot_heights.max() < 0.11


@pytest.mark.parametrize(("robot", "physics"), [(GO1, "fast"), slow(GO1, "reference"), slow(G1, "fast")])
def test_a_robot_stands_in_a_scene_and_scans_its_walls_but_not_its_ceiling(robot, physics):
    env = standing(robot, physics=physics, terrain={"scene": scene()}, scan=SCAN)
    state = env.state()
    assert_allclose(state.position[:, 2], 0.4 + env.walker.standing_height, atol=0.04)
    assert state.contacts.any(1).all()
    assert_allclose(state.scanned_heights, [[0, 0.4, 1.25, 0, 0.1, 1.25]] * 2, atol=1e-5)


def test_a_scene_may_lie_below_zero_and_bring_a_plane():
    sunken = standing(terrain={"scene": scene('<geom type="box" size="1 1 .1" pos="0 0 -1.1"/>')})
    plane = standing(terrain={"scene": scene('<geom type="plane" size="1 1 1"/>')})
    assert_allclose(sunken.state().position[:, 2] + 1, plane.state().position[:, 2], atol=1e-3)
    assert_allclose(plane.state().position[:, 2], 0.26, atol=0.02)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ('<body><freejoint/><geom size="1"/></body>', "must have only fixed shapes"),
        ("", "needs a geom that collides"),
        ("<geom", "MuJoCo can't read"),
        ('<geom type="plane" size="1 1 1" euler="10 0 0"/>', "floor must be level"),
    ],
)
def test_a_bad_scene_is_refused_under_its_own_name(shapes, message):
    with pytest.raises(ConfigError, match=f"env.terrain.scene.*{message}"):
        standing(terrain={"scene": scene(shapes)})


def robot_file(shapes=""):
    spec = describe(GO1)
    spec.add_key(name="home", qpos=[0, 0, 0.3, 1, 0, 0, 0, *[0, 0.9, -1.8] * 4])
    return str(saved("robot.xml", spec.to_xml().replace("<worldbody>", f"<worldbody>{shapes}")))


def test_a_robots_own_scenery_is_scanned_and_excludes_terrain():
    model = robot_file('<geom type="box" size=".2 .2 .05" pos="1 0 .05"/>')
    assert_allclose(standing(model=model, scan=SCAN).state().scanned_heights, [[0, 0, 0, 0, 0.1, 0]] * 2, atol=1e-5)
    with pytest.raises(ConfigError, match=r"env\.model has scenery of its own"):
        standing(model=model, terrain={"kind": "stairs"})


def test_a_robot_from_a_file_stands_on_tiles():
    env = standing(slots=8, model=robot_file(), terrain={"kind": "stairs_down,noise"})
    assert (env.memory["age"] == 10).all() and env.state().foot_heights.amin(1).abs().max() < 0.025


@pytest.mark.slow
@pytest.mark.parametrize("key", ["file", "scene"])
def test_a_run_keeps_its_ground(key, command):
    path = Path(scene()) if key == "scene" else saved("ground.csv", "0,0.01\n0.02,0")
    small = {"num_envs": 8, "steps": 96, "model": {"hidden": [16]}, "compile": "off", "quiet": True}
    hotlap.train("go1-walk", env={"terrain": {key: str(path)}}, out="run", **small)
    arguments = ("eval", "run", "--json", "episodes=2", "env.episode_seconds=0.2")
    before = json.loads(command(*arguments).stdout)
    path.unlink()
    assert json.loads(command(*arguments).stdout) == before
    flat = json.loads(command(*arguments, f"env.terrain.{key}=null").stdout)
    assert flat["return_mean"] != before["return_mean"]
    assert f"{path}" in command(*arguments, f"env.terrain.{key}={path}.gone").stderr


def curbs(rng):
    return Tile(heights=[[0], [0], [0], [1]], cell=0.3, stepped=True, start=(1.05, 0))


def gaps(rng):
    return Tile(heights=np.full((2, 2), np.nan), cell=1)


def test_a_users_function_is_a_kind_with_levels_and_metrics():
    terrain = {"kind": f"flat,{__name__}:curbs", "height": (0.05, 0.1), "levels": 2, "curriculum": False}
    env = standing(slots=16, steps=0, terrain=terrain)
    tops = env.simulator.ground_heights(torch.tensor([[1.0, 7.0]]).expand(16, 2))
    assert_allclose(tops, env.memory["kind"] * 0.05 * (1 + env.memory["level"]), atol=1e-6)
    assert "fall_rate_curbs" in env.step(env.robot.home.expand(16, -1)).metrics
    with pytest.raises(ConfigError, match="gaps must give finite heights"):
        standing(terrain={"kind": f"{__name__}:gaps"})


@pytest.mark.slow
def test_a_stored_run_does_not_import_a_kind_unasked(command):
    hotlap.train(
        "go1-walk", num_envs=8, steps=1, env={"terrain": {"kind": "noise"}}, compile="off", out="run", quiet=True
    )
    saved("planted.py", "open('imported', 'w').close()")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["env"]["terrain"]["kind"] = ["planted:tile"]
    saved("run/config.yaml", yaml.safe_dump(config))
    result = command("eval", "run")
    assert result.returncode and "planted:tile" in result.stderr and not Path("imported").exists()
