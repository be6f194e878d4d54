import copy
import json
import math
import shutil
import tracemalloc
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import shapely
import torch
from helpers import assert_same_state, read_metrics
from roads import STREET, coast, env_of, line, opendrive, road, scene, vehicle
from test_export import run_file
from torch.testing import assert_close

import hotlap
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import using_threads
from hotlap.collect.collector import Collector
from hotlap.config.configuring import configure
from hotlap.nn.networks import Networks
from hotlap.nn.policy import Policy, build_policy
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.simulator.records import ABSENT, BODY, DRIVING, TERMS

NO_REWARDS = dict.fromkeys(TERMS, 0)
SMALL = {"num_envs": 2, "env": {"towns": 2}, "algo": {"horizon": 8, "minibatches": 2, "schedule": "constant"}}
SMALL |= {"algo.priority_beta": 1, "compile": "off", "precision": "fp32", "quiet": True}


def box_of(body):
    corners = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
    corners = (corners.real * body["length"] + 1j * corners.imag * body["width"]) / 2 * np.exp(1j * body["heading"])
    return shapely.Polygon(np.column_stack([body["x"] + corners.real, body["y"] + corners.imag]))


def lines_of(segments):
    start = np.column_stack([segments["x"], segments["y"]]).astype(float)
    step = np.column_stack([segments["cos"], segments["sin"]]) * segments["length"][:, None]
    return shapely.linestrings(np.stack([start, start + step], 1))


def scattered(random, count, side, heights=(0,)):
    """Standing vehicles of all sizes, as the objects of a scene and as records."""
    bodies = np.zeros(count, BODY)
    bodies["x"], bodies["y"] = random.uniform(-10, side, (2, count))
    bodies["length"], bodies["width"] = random.uniform(1, 9, count), random.uniform(0.8, 3, count)
    bodies["heading"], bodies["z"] = random.uniform(-3, 3, count), random.choice(heights, count)
    objects = [
        vehicle((x, y, z), (500, 500), heading, length=length, width=width)
        for x, y, z, heading, length, width in bodies[["x", "y", "z", "heading", "length", "width"]].tolist()
    ]
    return objects, np.array([box_of(body) for body in bodies]), bodies


def after_standing(objects, roads):
    """The cars' records after one step, in the order of the objects."""
    env = env_of(scene(*objects, roads=roads), cars=len(objects), incidents="ignore", step_seconds=0.1)
    env.reset(0)
    env.step(torch.zeros(len(objects), 2))
    cars = env.bodies[0, : len(objects)]
    return cars[np.argsort(cars["track"])]


def wander(env, steps, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        yield env.step(
            torch.randn(env.spec.slots, 2, generator=generator) * torch.tensor([2, 0.1]) + torch.tensor([1, 0])
        )


@pytest.mark.parametrize("count", [31, 32, 250])  # around a whole number of vectors
def test_collisions_match_brute_force(count):
    objects, boxes, bodies = scattered(np.random.default_rng(count), count, 5 * count**0.5, heights=(0, 1, 6))
    touching = shapely.intersects(boxes[:, None], boxes) & (abs(bodies["z"][:, None] - bodies["z"]) < 3)
    expected = (touching & ~np.eye(count, dtype=bool)).any(1)
    assert 5 < expected.sum() < count and (after_standing(objects, STREET)["collided"] == expected).all()


def test_edge_crossings_match_brute_force():
    random = np.random.default_rng(0)
    objects, boxes, _ = scattered(random, 256, 100)
    edges = random.uniform(0, 100, (150, 1, 2)) + random.uniform(-8, 8, (150, 2, 2))
    roads = [STREET[0], *(line("road_edge", *ends) for ends in edges.tolist())]
    expected = shapely.intersects(boxes, shapely.multilinestrings(edges))
    assert 50 < expected.sum() < 200 and (after_standing(objects, roads)["offroad"] == expected).all()


def distances_in(rows):
    """Undoes the shrinking of positions."""
    return np.sort(32 / (rows[rows.any(1), 2] + 2) - 8)


@pytest.mark.parametrize(("partners", "segments"), [(4, 8), (31, 232)])
def test_cars_see_the_nearest_partners_and_segments(partners, segments):
    env = DriveEnv(DriveConfig(towns=1, partners=partners, segments=segments), 1)
    env.reset(0)
    *_, step = wander(env, 10)
    bodies = env.bodies[0]
    for slot in step.valid.nonzero().flatten().tolist():
        here, road_rows = shapely.Point(bodies[slot]["x"], bodies[slot]["y"]), step.obs["road"][slot].numpy()
        others = bodies[(bodies["status"] != ABSENT) & (np.arange(len(bodies)) != slot)]
        for rows, things, count, reach in (
            (step.obs["partners"][slot].numpy(), shapely.points(others["x"], others["y"]), partners, 50),
            (road_rows[road_rows[:, -1] == 2], lines_of(env.maps.edges), segments * 3 // 4, 40),
            (road_rows[road_rows[:, -1] == 0], lines_of(env.maps.markings), segments // 4, 40),
        ):
            nearest = np.sort(shapely.distance(here, things))[:count]
            np.testing.assert_allclose(distances_in(rows), nearest[nearest <= reach], atol=0.02)


def test_an_observation_by_hand():
    crossing = vehicle((12, 24), (0, 0), heading=math.pi, speed=5, mark_as_expert=True, length=6.5)
    roads = [line("lane", (11, -6), (11, 6))]
    env = env_of(scene(vehicle((12, 0), (-12, 0), math.pi / 2, 10), crossing, roads=roads), rewards={"collision": 1.5})
    obs = {name: values[0] for name, values in env.reset(0).obs.items()}
    # 24 m away shrinks by 4 / 32. The goal is to the left, the lane 1 m to the left, and the partner ahead.
    assert obs["ego"][:13].tolist() == pytest.approx([0, 3, 0.48, 2, -0.5, 0.1, 0, 0, 0, 1, 0, -1, 0], abs=1e-5)
    assert obs["ego"][13 + TERMS.index("collision")] == 0.5
    assert obs["partners"][0].tolist() == pytest.approx([3, 0, -1, -2, 1, 0, 1, 2, 0.1], abs=1e-5)
    assert obs["road"][0].tolist() == pytest.approx([0, 4 / 9, 14 / 9, 1, 0, 0.5, 0.5, 0], abs=1e-5)
    assert not obs["partners"][1:].any() and not obs["road"][1:].any()


def moved(control, speed=10, **settings):
    env = env_of(scene(vehicle((0, 0), (99, 0), speed=speed)), step_seconds=0.1, cars=1, **settings)
    env.reset(0)
    before = env.bodies[0, 0].copy()
    env.step(torch.tensor([control]))
    car = env.bodies[0, 0]
    return [car["x"] - before["x"], car["y"] - before["y"], car["heading"], car["speed"], car["steering"]]


def test_classic_dynamics_by_hand():
    slip = math.atan(math.tan(0.5) / 2)
    expected = [1.04 * math.cos(slip), 1.04 * math.sin(slip), 1.04 * math.cos(slip) * math.tan(0.5) / 4, 10.4, 0.5]
    assert moved((4.0, 0.5)) == pytest.approx(expected) == moved(6 * 13 + 9, actions="discrete")


def test_jerk_dynamics_by_hand():
    # Accelerations of -1.5 and 0.4 give 9.925 m/s, over 0.99625 m of a circle with a curvature of 0.4 / 9.925².
    curvature = 0.4 / 9.925**2
    turn = 0.99625 * curvature
    expected = [math.sin(turn) / curvature, (1 - math.cos(turn)) / curvature, turn, 9.925, math.atan(2.4 * curvature)]
    assert (
        moved((-15.0, 4.0), dynamics="jerk") == pytest.approx(expected) == moved(2, dynamics="jerk", actions="discrete")
    )
    assert moved((-15.0, 4.0), speed=0.05, dynamics="jerk")[3:] == pytest.approx([0, 0.06])  # stops, and steers slowly


def test_a_goal_counts_if_passed_between_two_ticks():
    env = env_of(scene(vehicle((0, 0), (21, 1.9), speed=20)), rewards=NO_REWARDS | {"goal": 3})
    env.reset(0)
    [(step, end)] = coast(env, 7)
    assert (step, end["score"], end["completion_rate"], end["reward"], end["valid"]) == (6, 1, 1, 3, False)


@pytest.mark.parametrize(
    ("term", "reward"),
    [("progress", -0.52 / 50), ("comfort", -0.2), ("wrong_way", -0.2), ("centring", -0.1), ("reversing", 0)],
)
def test_running_rewards_by_hand(term, reward):
    env = env_of(scene(vehicle((0, 0.5), (99, 0.5), math.pi, 2)), rewards=NO_REWARDS | {term: 1}, cars=1)
    env.reset(0)
    assert env.step(torch.tensor([[4.0, 0]])).reward.item() == pytest.approx(reward)


def test_time_running_out_is_a_truncation_with_its_last_observation():
    env = env_of(scene(vehicle((0, 0), (100, 0), speed=1)), cars=1)
    env.reset(0)
    assert not coast(env, 149)
    step = env.step(torch.zeros(1, 2))
    assert step.truncated and not step.terminated and step.metrics["score"] == 0
    assert step.final_obs["ego"][0, 2].item() == pytest.approx(70 / 50)


@pytest.mark.parametrize(("incidents", "crashes", "arrivals"), [("stop", 3, 0), ("remove", 2, 1), ("ignore", 2, 3)])
def test_what_follows_a_collision(incidents, crashes, arrivals):
    cars = [
        vehicle((0, 0), (30, 0), speed=10),
        vehicle((10, 0), (-30, 0), math.pi, 10),
        vehicle((-16, 0), (20, 0), speed=10),
    ]
    cars[1]["position"] = [each | {"y": 1.5} for each in cars[1]["position"]]
    cars[2]["position"] = [each | {"y": -1.5} for each in cars[2]["position"]]
    env = env_of(scene(*cars), incidents=incidents, rewards=NO_REWARDS | {"collision": 2})
    env.reset(0)
    ends = [end for _, end in coast(env, 21)][:3]
    assert [sum(end[name] for end in ends) for name in ("collision_rate", "completion_rate")] == [crashes, arrivals]
    assert sum(end["score"] for end in ends) == 3 - crashes and not any(end["valid"] for end in ends)
    assert ends[0]["reward"] == (0 if incidents == "ignore" else -2.5)


def test_crossing_an_edge_ends_a_trip():
    env = env_of(scene(vehicle((0, 0), (0, 30), math.pi / 2, 20)), rewards=NO_REWARDS | {"offroad": 1.5})
    env.reset(0)
    [(step, end)] = coast(env, 2)
    assert (step, end["offroad_rate"], end["collision_rate"], end["score"], end["reward"]) == (2, 1, 0, 0, -1.5)


def test_an_overpass_is_no_collision_and_is_not_seen():
    bridge = [line("lane", (20, -50, 6), (20, 50, 6)), line("road_edge", (24, -50, 6), (24, 50, 6))]
    cars = [vehicle((0, 0), (40, 0), speed=10), vehicle((20, -20, 6), (20, 20, 6), math.pi / 2, 10)]
    env = env_of(scene(*cars, roads=STREET + bridge))
    assert not env.reset(0).obs["partners"].any()
    assert [end["score"] for _, end in coast(env, 20)] == [1, 1]


def test_a_replayed_vehicle_follows_its_log_and_can_be_hit():
    oncoming = vehicle((23.5, 0), (0, 0), math.pi, 10, frames=91, mark_as_expert=True)
    env = env_of(scene(oncoming, vehicle((0, 0), (50, 0))))
    assert env.reset(0).valid.sum() == 1
    [(step, end)] = coast(env, 10)
    assert (step, end["collision_rate"]) == (10, 1)


def test_worlds_start_with_varying_numbers_of_clear_cars_and_weights_of_their_own():
    env = DriveEnv(DriveConfig(towns=4), 12)
    counts = env.reset(0).valid.view(12, -1).sum(1)
    assert counts.min() >= 16 and counts.max() <= 24 and len(counts.unique()) > 3
    for bodies, count in zip(env.bodies, counts, strict=True):
        boxes = np.array([box_of(body) for body in bodies[:count]])
        assert (shapely.distance(boxes[:, None], boxes) + 9 * np.eye(count)).min() > 0.99
    weights = env.bodies["weights"][env.bodies["status"] == DRIVING][:, TERMS.index("collision")]
    assert len(set(weights)) == len(weights) and weights.min() >= 0.5 and weights.max() <= 2


def test_goals_lie_30_to_100_m_along_the_road_and_a_small_map_takes_what_fits():
    env = env_of(opendrive(road(1, 0, 0, 0, 130)), ".xodr", worlds=20, cars=100)
    counts = env.reset(0).valid.view(20, -1).sum(1)
    cars = env.bodies[env.bodies["status"] == DRIVING]
    ahead = (cars["goal_x"] - cars["x"]) * cars["cos"]
    assert 30 <= ahead.min() < 32 and 95 < ahead.max() <= 100 and np.allclose(cars["goal_y"], cars["y"], atol=0.01)
    assert counts.min() >= 16 and counts.max() < 40


def test_slots_refill_and_worlds_move_on_to_other_maps():
    env = DriveEnv(DriveConfig(towns=4, world_seconds=6, trip_seconds=3), 1)
    before, seen, starts = env.reset(0).valid.clone(), set(), 0
    for step in wander(env, 400):
        done = step.terminated | step.truncated
        assert torch.equal(done, before & ~step.valid) and torch.equal(done, ~step.metrics["score"].isnan())
        assert not step.reward[~before].any()
        starts, before = starts + (step.valid & ~before).sum(), step.valid.clone()
        seen.add(env.worlds["map"][0])
    assert len(seen) > 2 and starts > 300


def test_threads_change_nothing_and_steps_keep_no_memory():
    outcomes = []
    for threads in (1, 2):
        with using_threads(threads):
            env = DriveEnv(DriveConfig(towns=2), 5)
            env.reset(3)
            outcomes.append([(copy.deepcopy(step.obs), step.reward.clone()) for step in wander(env, 40)])
            assert torch.get_num_threads() == threads
    assert_close(*outcomes, rtol=0, atol=0)
    large, action = DriveEnv(DriveConfig(towns=1), 500), torch.zeros(12_000, 2)
    large.reset(0)
    tracemalloc.start()
    large.step(action)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000  # under a byte for each car


def test_the_large_recipe_has_the_published_sizes_and_all_declare_theirs():
    for name in ("drive", "drive-city", "drive-gpu"):
        config, target, *_ = configure(name, {"env.towns": 1})
        with target.opened(config.env, 2) as env:
            env.reset(0)
            policy = Policy(env.spec, config.model)
            obs = env.step(policy.head.empty_actions(env.spec.slots)).obs
        assert {name: values.shape[1:] for name, values in obs.items()} == {
            name: group.shape for name, group in env.spec.observations.items()
        }
    assert sum(each.numel() for each in policy.parameters()) == pytest.approx(910_000, rel=0.005)
    assert (obs["partners"].shape[1], obs["road"].shape[1], env.spec.action.classes) == (31, 232, 12)


def test_a_run_resumes_exactly_and_restarts_its_trips_if_the_maps_changed(caplog):
    whole, half = hotlap.train("drive", **SMALL, steps=1200), hotlap.train("drive", **SMALL, steps=600)
    assert_same_state(hotlap.resume(half.folder, steps=1200, quiet=True), whole)
    config = half.folder / "config.yaml"
    config.write_text(config.read_text().replace("towns: 2", "towns: 1"))
    hotlap.resume(half.folder, steps=1800, quiet=True)
    assert "The maps differ" in caplog.text


def test_a_run_of_the_last_release_scores_and_goes_on_with_its_trips(caplog):
    """That release scored the stored run, and resumed it for one more rollout, with these results."""
    stored = Path(__file__).parents[1] / "runs"
    shutil.copytree(stored / "drive-format-3", "run")
    expected = json.loads((stored / "drive-format-3.json").read_text())
    found = hotlap.evaluate("run", episodes=8, env=expected["env"])
    assert {name: found[name] for name in expected["scores"]} == pytest.approx(expected["scores"], abs=1e-3)
    hotlap.resume("run", steps=expected["resumed"]["step"], quiet=True)
    last = read_metrics("run")[-1]
    assert {name: last[name] for name in expected["resumed"]} == pytest.approx(expected["resumed"], abs=1e-3)
    assert "The maps differ" not in caplog.text


def test_observations_go_straight_into_the_rollout_and_are_those_that_a_copy_gets():
    batches = []
    for in_place in (True, False):
        env = DriveEnv(DriveConfig(towns=1, trip_seconds=1), 2)
        env.observes_in_place = in_place
        policy = build_policy(env.spec, hotlap.ModelConfig(hidden=(8,)), Networks(), 0)
        collector = Collector(env, policy, 8, Accelerator("cpu", "fp32", "off"), 0)
        collector.next()
        batches.append(batch := collector.next())
        last = batch.obs["road"][-1].clone()
        assert torch.equal(env.reset(1).obs["road"], last) is False and torch.equal(batch.obs["road"][-1], last)
    assert len(batches[0].final_rows) and not batches[0].valid.all()
    assert_close(*[(each.obs, each.final_obs, each.reward) for each in batches], rtol=0, atol=0)


def test_the_commands(command):
    agent = hotlap.train("drive", **SMALL, steps=300, out="run")
    result = json.loads(command("eval", "run", "--json", "--episodes", 70, "env.towns=2").stdout)
    assert result["episodes"] == 70 and result["length_mean"] <= 150
    for name in ("score", "collision_rate", "offroad_rate", "completion_rate"):
        assert 70 * result[name] == pytest.approx(round(70 * result[name]))

    # Of three trips, one ends at its goal at once, and two in a collision.
    cars = [vehicle((0, 0), (3, 0), speed=10), vehicle((50, 0), (90, 0)), vehicle((51, 1), (90, 0))]
    env_of(scene(*cars))
    result = json.loads(command("eval", "run", "--json", "--episodes", 150, "env.maps=map.json").stdout)
    assert (result["score"], result["collision_rate"], result["length_mean"]) == pytest.approx((1 / 3, 2 / 3, 1))
    assert command("eval", "run", "env.maps=nowhere").returncode == 2

    assert command("play", "run", "--video", "cars.mp4", "env.towns=1", "env.trip_seconds=1").returncode == 0
    frames = imageio.mimread("cars.mp4")
    assert len(frames) == 5 and frames[0].shape == (800, 800, 3) and frames[0].std() > 5
    obs = {name: values.numpy() for name, values in DriveEnv(DriveConfig(towns=1), 1).reset(0).obs.items()}
    np.testing.assert_allclose(run_file(hotlap.export("run"), **obs), agent.act(obs), atol=1e-4)
    assert "No problems found" in command("check", "drive", "env.towns=1").stdout


def test_it_learns_to_drive_down_a_street():
    env_of(scene(*(vehicle((x, 0), (x + 25, 0)) for x in (-40, 0, 40, 80))))
    env, algo = {"maps": "map.json", "cars": 4, "segments": 4, "partners": 1}, {"horizon": 16, "minibatches": 2}
    agent = hotlap.train("drive", **SMALL | {"env": env, "algo": algo, "num_envs": 16}, steps=20_000)
    assert hotlap.evaluate(agent, episodes=4)["score"] == 1
