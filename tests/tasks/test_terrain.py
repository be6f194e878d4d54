"""The built-in kinds of ground: their shapes, their physics, the scan, the curriculum and the recipes."""

import json
import os
import subprocess
import sys

import mujoco
import numpy as np
import pytest
import torch
from helpers import slow
from numpy.testing import assert_allclose

import hotlap
from hotlap.errors import ConfigError
from hotlap.settings import validate
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.recipes import make_walk_env
from hotlap.tasks.locomotion.robots.g1 import G1
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.simulation.scenery import DOWN, GROUND_GROUP
from hotlap.tasks.locomotion.terrain.boxes import cover
from hotlap.tasks.locomotion.terrain.config import EVALUATION, ScanConfig, TerrainConfig
from hotlap.tasks.locomotion.terrain.ground import Ground
from hotlap.tasks.locomotion.terrain.recipes import GO1_ROUGH

STILL = {"stagger": False, "randomize": {"enabled": False}, "latency": 0}


def rough(slots=4, robot=GO1, seed=0, **settings):
    env = make_walk_env(robot, WalkConfig(**STILL | settings), slots)
    env.reset(seed)
    return env


def stand(env, steps=1):
    return [env.step(env.robot.home.expand(env.slots, -1)) for _ in range(steps)][-1]


def heights(points, level=0, **settings):
    ground, first = Ground(TerrainConfig(**settings)), torch.tensor([0])
    return ground.heights(torch.tensor(np.array([points]), dtype=torch.float32), first, first + level)[0].numpy()


def put(env, pose):
    """Move every robot's base to a position and an orientation, at rest and in the standing pose."""
    qpos = torch.tensor([*pose, *env.walker.home]).expand(env.slots, -1)
    env.simulator.place(torch.ones(env.slots, dtype=torch.bool), qpos, torch.zeros(env.slots, env.simulator.model.nv))


def test_stairs_have_vertical_risers_up_and_down():
    # The landing is 0.6 m wide, the flight has ten steps, and the pattern repeats after 6.6 m.
    points = [(0, 0), (0.299, 0.1), (0.301, 0.1), (-0.1, -0.301), (0.65, 0.35), (3.2, 0), (3.7, 0), (6.6 + 0.35, -13.2)]
    steps = np.array([0, 0, 1, 1, 2, 10, 9, 1])
    assert_allclose(heights(points, kind="stairs_up", height=0.1), 0.1 * steps, atol=1e-6)
    assert_allclose(heights(points, kind="stairs_down", height=0.1), -0.1 * steps, atol=1e-6)
    assert TerrainConfig(kind="stairs").kinds == ("stairs_up", "stairs_down")


def test_slopes_have_their_gradient_everywhere():
    points = np.random.default_rng(0).integers(-40, 40, (200, 2)) * 0.25 + 0.05
    here, east, north = (heights(points + step, kind="slopes_up", slope=0.2) for step in ((0, 0), (0.1, 0), (0, 0.1)))
    assert_allclose(np.hypot(east - here, north - here) / 0.1, 0.2, atol=1e-4)
    assert_allclose(heights([(0, 0), (1, 1)], kind="slopes_down", slope=0.2), [0, -0.2 * 2**0.5], atol=1e-6)


@pytest.mark.parametrize(("kind", "key"), [("noise", "noise"), ("blocks", "height")])
def test_random_ground_spans_its_size_and_differs_in_evaluation(kind, key):
    points = np.indices((60, 60)).reshape(2, -1).T * 0.2
    trained, tested = (heights(points, **{"kind": kind, key: 0.04}, **more) for more in ({}, EVALUATION))
    assert_allclose([trained.min(), trained.max()], [0, 0.04], atol=1e-3)
    assert abs(np.corrcoef(trained, tested)[0, 1]) < 0.2


def test_levels_divide_a_range_of_sizes_evenly():
    risers = [heights([(0.4, 0)], level, kind="stairs_up", height=(0.02, 0.14), levels=4)[0] for level in range(4)]
    assert_allclose(risers, [0.02, 0.06, 0.1, 0.14], atol=1e-6)
    assert heights([(0.4, 0)], kind="stairs_up", height=(0.02, 0.14), levels=1) == pytest.approx(0.14)


def test_boxes_cover_a_grid_exactly_with_one_for_each_step():
    assert cover(np.array([[0, 0], [1, 1], [2, 2]])).tolist() == [
        [1.5, 1, 1.5, 1, 0],
        [2, 1, 1, 1, 1],
        [2.5, 1, 0.5, 1, 2],
    ]
    grid = np.random.default_rng(0).integers(0, 4, (7, 9))
    boxes, middles = cover(grid), np.indices(grid.shape).transpose(1, 2, 0)[:, :, None] + 0.5
    inside = (np.abs(middles - boxes[:, :2]) < boxes[:, 2:4]).all(-1)
    assert (np.where(inside, boxes[:, 4], -1).max(-1) == grid).all()


@pytest.mark.parametrize(("robot", "physics"), [(GO1, "fast"), (GO1, "reference"), slow(G1, "fast")])
def test_mujoco_has_the_same_ground_as_the_terms_however_far_a_robot_goes(robot, physics):
    env = rough(64, robot, physics=physics, terrain={"kind": ("mix", "flat"), "curriculum": False})
    simulator, rng = env.simulator, np.random.default_rng(0)
    assert len(set(simulator.kind.tolist())) == 7 and len(set(simulator.level.tolist())) == 6
    simulator.qpos[:, :2], simulator.qpos[:, 2] = rng.uniform(-50, 50, (64, 2)), 5
    stand(env)
    points = simulator.qpos[:, None, :2] + rng.uniform(-0.57, 0.57, (64, 50, 2))
    origins, distances = np.dstack([points, np.full((64, 50), 3)]), np.zeros((64, 50))
    names = [simulator.model.geom(geom).name for geom in range(simulator.model.ngeom)]
    simulator.engine._batch.expand("geom_group")[:] = [
        not name.startswith(("hotlap box", "hotlap field")) for name in names
    ]
    simulator.engine._batch.rays(origins, np.tile(DOWN, (64, 50, 1)), distances, geomgroup=GROUND_GROUP)
    assert_allclose(3 - distances, simulator.ground_heights(torch.tensor(points).float()), atol=1e-5)


@pytest.mark.parametrize(("robot", "physics"), [(GO1, "fast"), slow(GO1, "reference"), slow(G1, "reference")])
def test_robots_start_on_the_ground_and_stand_on_it(robot, physics):
    env = rough(24, robot, physics=physics, terrain={"kind": "mix", "curriculum": False})
    assert_allclose(env.state().foot_heights.amin(1), 0, atol=1e-5)
    assert env.state().axes[:, 0, 0].std() > 0.5  # They face every way.
    stand(env, 15)
    assert (env.memory["age"] == 15).all() and env.state().contacts.any(1).all()
    assert env.state().foot_heights.min() > -0.025  # The Go1's feet are soft.


@pytest.mark.parametrize("terrain", [{"kind": "stairs_down", "height": 0.1}, {"kind": "noise", "noise": 0.01}])
def test_the_trunk_collides_in_fast_physics(terrain):
    env = rough(1, terrain=terrain, terminations={"tilted": None, "too_low": None})
    put(env, [0, 0, 0.1, 0, 1, 0, 0])  # It is on its back.
    stand(env, 25)
    assert env.simulator.qpos[0, 2] == pytest.approx(0.06, abs=0.01)


@pytest.mark.parametrize("physics", ["fast", slow("reference")])
def test_feet_that_land_hard_are_not_wedged_in_a_height_field(physics):
    env = rough(32, physics=physics, terrain={"kind": "slopes_down,noise"}, terminations={"too_low": None})
    env.simulator.qvel[:, 2] = -3
    stand(env, 20)
    assert env.state().foot_heights.min() > -0.025


def test_a_riser_stops_a_shin_in_fast_physics():
    env = rough(1, terrain={"kind": "stairs_up", "height": 0.2, "tread": 1})
    put(env, [-0.55, 0, 0.28, 1, 0, 0, 0])  # The rear knees are 0.36 m behind the base, and the riser is at -1.
    env.simulator.qvel[0, 0] = -2
    xs = [stand(env) and env.state().body_positions[0, env.robot.body_ids("RL_calf"), 0].item() for _ in range(8)]
    assert -1.01 < min(xs) < -0.97 and env.simulator.qvel[0, 0] > -0.5


@pytest.mark.parametrize("robot", [GO1, slow(G1)])
def test_a_landing_has_the_physics_of_the_floor(robot):
    landing = {"kind": "stairs_down", "height": 0.1, "tread": 2}
    floor, tile = (rough(1, robot, physics="reference", terrain=each) for each in ({}, landing))
    for env in (floor, tile):
        put(env, [0.1, 0.2, env.walker.standing_height + 0.03, 1, 0, 0, 0])
        env.simulator.qvel[0, :2] = 0.3, 0.1
        stand(env, 15)
    assert_allclose(tile.simulator.qpos, floor.simulator.qpos, atol=1e-3)


def test_the_scan_turns_with_the_robot_and_does_not_lean_with_it():
    scan = {"enabled": True, "forward": (-0.4, 0.4), "width": 0.4, "spacing": 0.4}
    env = rough(1, terrain={"kind": "stairs_up", "height": 0.1}, scan=scan, terminations={"tilted": None})
    mujoco.mju_euler2Quat(quaternion := np.zeros(4), [np.pi / 2, 0.5, 0.3], "zyx")
    put(env, [0.45, 0.55, 0.67, *quaternion])
    # It faces along y, so its rows are at y = 0.15, 0.55 and 0.95, and its right and left at x = 0.65 and 0.25.
    scanned = env.terms.sensors._functions["height_scan"](env.state())
    assert_allclose(scanned[0], np.array([0.2, 0, 0.2, 0.1, 0.3, 0.3]) - 0.4, atol=1e-6)
    assert env.spec.observations["scan"].shape == (6,) and env.spec.observations["scan"].privileged
    assert env.spec.mirror.observations["scan"].order == (1, 0, 3, 2, 5, 4)


def test_the_scan_has_the_usual_points_and_its_own_noise_on_a_floor():
    exact, noisy = (stand(rough(scan={"enabled": True, "noise": noise})).obs["scan"] for noise in (0, 0.05))
    assert exact.shape == (4, 187) and exact.std(1).max() < 1e-6
    assert 0.045 < (noisy - exact).abs().max() <= 0.05 + 1e-6


def test_the_curriculum_follows_falls_and_progress():
    commands = {"forward": (0, 0), "sideways": (0, 0)}
    env = rough(7, terrain={"kind": "stairs,noise", "levels": 5}, commands=commands)
    assert env.memory["level"].max() <= 2
    kinds = env.memory["kind"].clone()
    env.memory["level"][:] = torch.tensor([2, 2, 2, 2, 2, 0, 2])
    env.memory["progress"][:] = torch.tensor([[4, 5], [3, 5], [2, 5], [0, 0.5], [5, 5], [0, 5], [5, 5]])
    env.memory["limit"][:6] = 1  # The last episode goes on.
    env.simulator.qpos[4, 3:7] = 0, 1, 0, 0  # This one falls.
    step = stand(env)
    assert env.memory["level"].tolist() == [3, 2, 1, 2, 1, 0, 2] and torch.equal(env.memory["kind"], kinds)
    assert step.metrics["terrain_level"].tolist() == [2, 2, 2, 2, 2, 0, 2]


def test_progress_is_measured_along_the_command_and_the_best_go_to_any_level():
    commands = {"forward": (0.6, 0.6), "sideways": (0.8, 0.8), "standing": 0}
    env = rough(40, terrain={"kind": "noise"}, commands=commands)
    put(env, [0, 0, 5, 1, 0, 0, 0])
    env.simulator.qvel[:, 0] = 2
    stand(env)
    assert_allclose(env.memory["progress"], [[0.02 * 1.2, 0.02]] * 40, atol=1e-4)
    env.memory["level"][:], env.memory["progress"][:], env.memory["limit"][:] = 5, 5, 1
    stand(env)
    assert set(env.memory["level"].tolist()) == set(range(6))


def test_a_checkpoint_continues_exactly_with_its_levels():
    settings = {"terrain": {"kind": "mix"}, "scan": {"enabled": True}, "randomize": {}, "episode_seconds": 0.1}
    first, second = rough(8, **settings), rough(8, seed=1, **settings)
    first.memory["level"][:] = 5
    stand(first, 7)
    second.load_state_dict(first.state_dict())
    expected, found = stand(first, 6), stand(second, 6)
    assert all(torch.equal(expected.obs[group], found.obs[group]) for group in expected.obs)
    assert torch.equal(second.simulator.level, first.simulator.level) and second.simulator.level.max() == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"terrain": {"kind": "stair"}}, "Did you mean 'stairs'"),
        ({"terrain": {"height": (0.2, 0.1)}}, r"a range is \[low, high\]"),
        ({"terrain": {"file": "a.png", "scene": "b.xml"}}, "set the other to null"),
        ({"scan": {"spacing": 0.01}}, "161 x 101 points, and the limit is 4,096"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        validate(WalkConfig, settings, "env.")


def test_a_size_that_a_kind_does_not_have_is_idle():
    assert TerrainConfig(kind="noise").idle()["height"] == "env.terrain.kind is noise, whose size is env.terrain.noise"
    assert set(TerrainConfig(kind="mix").idle()) == {"cell"}
    assert "levels" in TerrainConfig(kind="stairs", height=0.1).idle() and "width" in ScanConfig().idle()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    small = {"num_envs": 8, "steps": 128, "model": {"hidden": [16]}}
    out = tmp_path_factory.mktemp("rough") / "run"
    hotlap.train("go1-rough", **small, earlier={"teacher": small}, compile="off", out=out, quiet=True)
    return out


@pytest.mark.slow
def test_the_recipe_ends_with_a_blind_student_of_a_teacher_that_scans(run):
    student, teacher = hotlap.load(run), hotlap.load(run / "stages" / "teacher")
    obs = stand(rough(1, **GO1_ROUGH.settings["env"])).obs
    assert student.act({"actor": obs["actor"]}).shape == (1, 12)
    assert not np.array_equal(teacher.act(obs), teacher.act(obs | {"scan": obs["scan"] + 0.1}))


@pytest.mark.slow
def test_evaluation_reports_each_kind_and_level(run, command):
    brief = ("--json", "env.episode_seconds=0.1", "episodes=64")
    whole = json.loads(command("eval", run, *brief).stdout)
    assert {"fall_rate_blocks", "velocity_error_slopes_up", "fall_rate_level_0", "velocity_error_level_4"} <= set(whole)
    stairs = json.loads(command("eval", run, *brief, "env.terrain.kind=stairs", "env.terrain.height=0.1").stdout)
    parts = sorted(name for name in stairs if name.startswith("velocity_error_"))
    assert parts == ["velocity_error_stairs_down", "velocity_error_stairs_up"]
    assert min(stairs[name] for name in parts) < stairs["velocity_error"] < max(stairs[name] for name in parts)


def misplaced_ground(kind):
    """Return how far the ground in a picture is from the true one, at the start and then far away."""
    env, errors = rough(1, terrain={"kind": kind, "levels": 1}), []
    for x in (0, 20.5):
        put(env, [x, 0, 0.3 + env.simulator.ground_heights(torch.tensor([[x, 0.0]])).item(), 1, 0, 0, 0])
        env.render()
        (renderer := env._camera._renderer).enable_depth_rendering()
        depth, eyes = renderer.render()[-1, 320], renderer.scene.camera
        renderer.disable_depth_rendering()
        # This is the point of the world that the middle of the picture's bottom row shows.
        ray = eyes[0].forward + eyes[0].up * eyes[0].frustum_bottom / eyes[0].frustum_near
        point = (eyes[0].pos + eyes[1].pos) / 2 + depth * ray
        errors.append(env.simulator.ground_heights(torch.tensor(point[None, :2])).item() - float(point[2]))
    env.close()
    return errors


@pytest.mark.slow
def test_the_camera_shows_the_ground_that_the_robot_is_on():
    # MuJoCo chooses how to draw when it is imported, so this needs a process of its own.
    code = "from test_terrain import *; print(misplaced_ground('stairs_down') + misplaced_ground('slopes_down'))"
    variables = {"MUJOCO_GL": "egl", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=False)
    if "can't draw here" in result.stderr or sys.platform != "linux":
        pytest.skip("needs EGL")
    assert_allclose(json.loads(result.stdout), [0] * 4, atol=0.01)
