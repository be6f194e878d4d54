"""Routes, signals, scripted traffic and conditioning, on maps that are written here."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from helpers import assert_same_state
from roads import TOWNS, city_of, coast, heading_east, line, opendrive, road, scene, vehicle
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from test_export import run_file

import hotlap
from hotlap import ConfigError
from hotlap.tasks.driving.city_config import CONDITIONS, CityConfig, CityRewards
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.maps import load_maps
from hotlap.tasks.driving.maps.stop_lines import LIGHT, PLACED, STOP_SIGN
from hotlap.tasks.driving.simulator import records
from hotlap.tasks.driving.simulator.running import SHOW
from hotlap.tasks.driving.simulator.signals import GREEN, RED, YELLOW

NO_REWARDS = dict.fromkeys(CityRewards.model_fields, 0)
ONE_CAR = {"cars": 1, "goals": 1, "goal_distance": 280, "world_seconds": 0}
TIMES = {"green": 10, "yellow": 3, "all_red": 2}
SMALL = {"num_envs": 2, "env": {"towns": 1}, "algo": {"horizon": 8, "minibatches": 2, "schedule": "constant"}}
SMALL |= {"algo.priority_beta": 1, "compile": "off", "precision": "fp32", "quiet": True}


def signal(s, kind="1000001", orientation="+", inside="", name=1):
    return f'<signal id="{name}" s="{s}" t="-5" type="{kind}" orientation="{orientation}">{inside}</signal>'


def street(*signals):
    return opendrive(road(1, 0, 0, 0, 300, signals="".join(signals)))


def shown_now(env):
    env._run(SHOW)
    return env._state.shown.copy()


def wait_for(env, colour):
    """Set the world's clock to the first moment at which the first light shows that colour."""
    colours = []
    for env.worlds["seconds"] in np.arange(0, 31, 0.25):
        env._run(SHOW)
        colours.append(env._state.shown[0])
    env.worlds["seconds"] = next(t for t in range(1, len(colours)) if colours[t] == colour != colours[t - 1]) / 4


def follow_path(obs):
    """Steer at the path's second point, at 6 m/s, heeding nothing."""
    return torch.stack([(6 - 5 * obs["ego"][:, 3]).clamp(-2, 2), 0.35 * obs["route"][:, 3]], 1)


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        ([signal(100)], [(100, 1, LIGHT)]),
        ([signal(100, "1.000.001")], [(100, 1, LIGHT)]),
        ([signal(100, "206", "-")], [(100, -1, STOP_SIGN)]),
        ([signal(100, " r1-1 ", "none")], [(100, -1, STOP_SIGN), (100, 1, STOP_SIGN)]),
        ([signal(100, inside='<validity fromLane="1" toLane="1"/>')], [(100, -1, LIGHT)]),
        ([signal(100, inside='<validity fromLane="3" toLane="-3"/>')], [(100, 1, LIGHT)]),
        ([signal(100, "1000002"), signal(120, "274", name=2), '<signalReference id="2" s="9"/>'], []),
        ([signal(94, "206"), signal(100, name=2)], [(100, 1, LIGHT)]),
        (
            [
                '<signalReference id="1" s="40" orientation="-"/>',
                signal(9, inside='<validity fromLane="0" toLane="0"/>'),
            ],
            [(40, -1, LIGHT)],
        ),
    ],
)
def test_signals_are_read_from_opendrive(signals, expected):
    lines = city_of(street(*signals), **ONE_CAR).network.lines
    assert sorted((round(each["x"]), round(each["cos"]), each["kind"]) for each in lines) == expected


def test_a_malformed_signal_is_refused_only_where_signals_are_read():
    text = street(signal("far"))
    with pytest.raises(ConfigError, match=r"road 1 .*<signal> has s='far'"):
        city_of(text)
    assert DriveEnv(DriveConfig(maps="map.xodr"), 1).reset(0).valid.any()


@pytest.mark.parametrize("s", [0, 0.6, 9])
def test_a_signal_on_a_way_through_a_junction_stands_before_it(s):
    reference = f'<signalReference id="7" s="{s}" orientation="+"/>'
    roads = [road(1, 0, 0, 0, 100), road(2, 100, 0, 0, 20, junction=5, signals=reference)]
    roads += [road(3, 120, 0, 0, 200, signals=signal(0, inside='<validity fromLane="0" toLane="0"/>', name=7))]
    assert city_of(opendrive(*roads), **ONE_CAR).network.lines["x"].tolist() == pytest.approx([98])


def test_very_short_lanes_lead_only_forwards():
    pieces = [road(number, 100 + 0.3 * number, 0, 0, 0.3) for number in range(3)]
    nodes = city_of(opendrive(road(8, 0, 0, 0, 100), *pieces, road(9, 100.9, 0, 0, 200)), **ONE_CAR).maps.nodes
    for node in nodes:
        assert ((nodes["x"][node["next"][: node["branches"]]] - node["x"]) * np.cos(node["heading"]) > 0).all()
    assert (nodes["branches"] == 0).sum() == 2


def test_shares_of_signals_are_refused_where_the_map_has_its_own():
    with pytest.raises(ConfigError, match=r"env\.signals\.lights has no effect"):
        city_of(street(signal(100)), signals={"lights": 0.1})


def test_a_light_keeps_its_times_and_crossing_roads_are_never_green_together():
    env = DriveEnv(CityConfig(towns=1, signals=TIMES | {"lights": 1, "stop_signs": 0}), 1)
    env.reset(0)
    lines, history = env.network.lines, []
    for env.worlds["seconds"] in np.arange(0, 90, 0.5):
        env._run(SHOW)
        history.append(env._state.shown.copy())
    history, two = np.array(history), lines["phases"] == 2
    assert two.any() and (lines["kind"] == PLACED).all()
    for colour, seconds in ((GREEN, 10), (YELLOW, 3), (RED, 17)):
        assert ((history[:, two] == colour).sum(0) == 3 * 2 * seconds).all()
    directions = lines["cos"] + 1j * lines["sin"]
    crossing = (lines["junction"][:, None] == lines["junction"]) & (abs((directions[:, None] / directions).real) < 0.3)
    moving = history != RED
    assert crossing.any() and not (moving[:, :, None] & moving[:, None] & crossing).any()


@pytest.mark.parametrize(("colour", "run"), [(GREEN, 0), (YELLOW, 0), (RED, 1)])
@pytest.mark.parametrize("aside", [0, 3.5])  # The second is the oncoming lane.
def test_only_red_stops_a_car_in_any_lane(colour, run, aside):
    rewards = NO_REWARDS | {"stop_line": 2}
    env = city_of(street(signal(100)), **ONE_CAR, signals=TIMES, rewards=rewards)
    heading_east(env, 85, 10)["y"] += aside
    wait_for(env, colour)
    (step, end), *_ = coast(env, 120)
    assert (end["lights_crossed"], end["red_lights_met"], end["red_lights_run"]) == (1, run, run)
    assert (end["infractions"] - end["offroad_rate"], end["reward"]) == (run, -2.5 * run) and (step == 7) == run


def test_a_car_sees_red_waits_and_goes_on():
    env = city_of(street(signal(100)), **ONE_CAR, signals=TIMES)
    car = heading_east(env, 0, 4)
    car["x"] = 100 - 12.8 - car["length"] / 2
    wait_for(env, RED)
    # 12 m short of the line at 4 m/s, it would have to brake at 16 / 24 m/s².
    seen = env.step(torch.zeros(1, 2)).obs["signal"][0].tolist()
    assert seen == pytest.approx([0, 0, 1, 0, 0.5, 16 / 50, 0, 0, 1.6, 0, 0], abs=1e-5)
    assert not coast(env, 90, (-2.0, 0.0)) and car["speed"] == 0 and shown_now(env)[0] == GREEN
    [(_, end)] = coast(env, 100, (2.0, 0.0))
    assert (end["score"], end["lights_crossed"], end["red_lights_met"], end["red_lights_run"]) == (1, 1, 1, 0)


@pytest.mark.parametrize(("gap", "run"), [(3, 0), (9, 1)])
def test_a_stop_sign_needs_a_stop_just_before_its_line(gap, run):
    env = city_of(street(signal(100, "206")), **ONE_CAR)
    car = heading_east(env, 0)
    car["x"] = 100 - gap - car["length"] / 2
    coast(env, 2)
    assert env.step(torch.zeros(1, 2)).obs["signal"][0, 3] == run
    [(_, end)] = coast(env, 100, (2.0, 0.0))
    assert (end["stop_signs_crossed"], end["stop_signs_run"], end["score"]) == (1, run, 1 - run)


@pytest.mark.skipif(not TOWNS.exists(), reason="needs the shared maps")
def test_every_junction_of_a_real_town_without_signals_gets_a_line_on_each_road():
    lines = DriveEnv(CityConfig(maps=str(TOWNS / "Town02.xodr")), 1).network.lines
    assert np.unique(lines["junction"], return_counts=True)[1].tolist() == [3] * 8 and (lines["phases"] == 2).all()


def test_distances_to_the_goals_match_scipys_and_include_changes_of_lane():
    env = DriveEnv(CityConfig(towns=1, town_seed=2, cars=4), 1)
    env.reset(0)
    network, count = env.network, len(env.maps.nodes)
    assert (network.waypoints["sides"] >= 0).sum() > 100
    graph = csr_array((network.links["cost"], network.links["source"], network.link_starts), (count, count))
    for car, tables in zip(env.bodies[0], env._state.tables[0], strict=False):
        expected = dijkstra(graph, indices=car["goal_nodes"][:2])
        np.testing.assert_array_equal(tables[:, :count], np.where(expected < 10_000, expected, 65535))


def test_a_route_on_a_straight_road_by_hand():
    env = city_of(street(), cars=1, goal_distance=80, segments=40, rewards=NO_REWARDS | {"goal": 1, "progress": 5})
    car = heading_east(env, 0)
    first = car["goal_x"]
    car["x"], car["y"], car["speed"], car["distance"] = first - 26, car["y"] - 0.3, 10, 26
    step = env.step(torch.zeros(1, 2))
    ego, route, lanes = step.obs["ego"][0], step.obs["route"][0], step.obs["road"][0]
    assert (step.reward.item(), ego[2].item()) == pytest.approx((5 * 2 / 50, 24 / 50), abs=1e-3)
    assert route[:12].tolist() == pytest.approx([each for m in records.AHEAD for each in (0, 1.2 / m)], abs=1e-3)
    assert route[12:21:3].tolist() == pytest.approx([24 / 32, 104 / 112, 184 / 192], abs=0.003)
    # The piece of lane beside the car is as far from the goal as the car is. The oncoming lane never leads there.
    own, oncoming = (lanes[(lanes[:, 9] == 0) & (lanes[:, 3] * way > 0.9)] for way in (1, -1))
    assert own[own[:, 2].argmax(), 7:9].tolist() == pytest.approx([24 / 500, 0], abs=0.05)
    assert (oncoming[:, 7:9] == torch.tensor([1, 2])).all()
    rewards = [step.reward.item()]
    while not step.terminated:
        rewards.append((step := env.step(torch.zeros(1, 2))).reward.item())
    assert sum(each > 1 for each in rewards) == 3 and step.metrics["goal_rate"] == step.metrics["score"] == 1
    assert step.metrics["km"].item() == pytest.approx(0.184, abs=0.005)


def test_only_the_last_goal_needs_a_low_speed():
    env = city_of(street(), cars=1, goal_distance=80, goal_speed=5, world_seconds=0)
    heading_east(env, 5, 10)
    [(_, end)] = coast(env, 150)
    assert (end["goal_rate"], end["completion_rate"], end["offroad_rate"]) == pytest.approx((2 / 3, 0, 1))


def test_following_the_path_reaches_the_goals_of_varied_towns():
    plain = {"traffic": dict.fromkeys(CityConfig().traffic.model_dump(), 0), "signals": {"lights": 0, "stop_signs": 0}}
    env, ends = DriveEnv(CityConfig(towns=3, cars=8, incidents="ignore", goal_speed=20, **plain), 3), []
    step = env.reset(0)
    assert env.bodies["speed"].max() > 5
    for _ in range(700):
        step = env.step(follow_path(step.obs))
        ends += step.metrics["goal_rate"][step.terminated | step.truncated].tolist()
    assert len(ends) > 40 and np.mean(ends) > 0.97


def test_towns_have_three_lanes_parking_and_no_dead_end():
    towns = list(load_maps(CityConfig(towns=4, town_seed=1)))
    for town in towns:
        edges = shapely.multilinestrings([shapely.linestrings(each[:, :2]) for each in town.lines["road_edge"]])
        assert shapely.distance(edges, shapely.points(np.concatenate(town.lines["lane"])[::7, :2])).min() > 1.35
        assert all(1.05 < shapely.distance(edges, shapely.Point(at.x, at.y)) < 1.3 for at in town.parking)
    env = DriveEnv(CityConfig(towns=4, town_seed=1), 1)
    assert env.maps.nodes["branches"].min() == 1 and (env.network.waypoints["sides"] >= 0).all(1).any()
    assert sum(len(town.parking) for town in towns) > 20


@pytest.mark.parametrize(
    ("term", "reward"),
    [("speeding", -0.2 * 3), ("against_lane", -0.2 * 12), ("jerk", -0.2), ("velocity", 0), ("time", -0.2)],
)
def test_the_citys_rewards_by_hand(term, reward):
    env = city_of(street(), **ONE_CAR, speed_limit=9, rewards=NO_REWARDS | {term: 1})
    heading_east(env, 50, 11.2)["y"] += 3.5  # in the oncoming lane
    assert env.step(torch.tensor([[4.0, 0]])).reward.item() == pytest.approx(reward)


def test_velocity_and_centring_with_a_bias_by_hand():
    env = city_of(street(), **ONE_CAR, centre_bias=0.4, rewards=NO_REWARDS | {"velocity": 1, "centring": 2})
    heading_east(env, 50, 3)["y"] += 0.1
    assert env.step(torch.zeros(1, 2)).reward.item() == pytest.approx(0.2 * (1 - 2 * 0.3))


def test_a_cars_own_dynamics_by_hand():
    gains = {"throttle": 0.5, "steering": 1.5, "acceleration": 0.25, "top_speed": 0.5}
    env = city_of(street(), **ONE_CAR, gains=gains, step_seconds=0.1)
    cases = [(5, 1, 5.05), (5, 4, 5.1), (5, -4, 4.8), (10, 4, 10), (0.1, -4, 0), (0, -2.9, 0), (0, -4, -0.2)]
    for speed, pedal, expected in cases:
        car = heading_east(env, 50, speed)
        seen = env.step(torch.tensor([[pedal, 0.1]])).obs["conditioning"][0, -4:]
        assert (car["speed"], car["steering"]) == pytest.approx((expected, 0.15)) and seen.tolist() == [-1, 1, -1.5, -1]


def test_the_names_of_the_traits_match_their_keys():
    keys = [key.rpartition(".")[2].upper() for key in records.TRAITS]
    assert [getattr(records, key) for key in keys] == list(range(len(keys)))
    assert [key.removeprefix("rewards.") for key in CONDITIONS][:14] == list(CityRewards.model_fields)


@pytest.mark.parametrize(("kind", "hits"), [("trucks", 0), ("cyclists", 0), ("braking", 0), ("blind", 1)])
def test_only_a_blind_driver_runs_into_a_standing_car_and_none_has_a_slot(kind, hits):
    env = city_of(street(), **ONE_CAR, traffic={kind: 1})
    car, other = heading_east(env, 100), env.bodies[0, 1]
    other["x"], other["y"], other["heading"], other["cos"], other["sin"] = 60, car["y"], 0, 1, 0
    other["steps"], other["node"] = 999, np.hypot(env.maps.nodes["x"] - 62, env.maps.nodes["y"] - car["y"]).argmin()
    assert env.spec.slots == 1 and other["status"] == records.SCRIPTED
    ends = coast(env, 200)
    assert [(end["collision_rate"], end["at_fault_rate"]) for _, end in ends[:1]] == [(1, 0)] * hits
    assert hits or (other["speed"] == 0 and 0.5 < 100 - other["x"] - (car["length"] + other["length"]) / 2 < 6)


def test_scripted_traffic_keeps_to_the_road_obeys_signals_and_crosses_on_foot():
    traffic = {"trucks": 1, "cyclists": 1, "pedestrians": 2, "parked": 2, "blind": 1, "braking": 1}
    env = DriveEnv(CityConfig(towns=2, cars=2, traffic=traffic, lane_per_car=1e6, incidents="ignore"), 6)
    env.reset(0)
    scripted, lanes, farthest, walked = env.bodies[:, 2:], env.maps.nodes, [], 0.0
    for number in range(600):
        env.step(torch.zeros(12, 2))
        present = scripted["status"] == records.SCRIPTED
        walked = max(walked, scripted["metres"][present & (scripted["kind"] == records.PEDESTRIAN)].max())
        for body in scripted[present & ~np.isin(scripted["kind"], (records.PEDESTRIAN, records.PARKED))][
            number % 9 :: 9
        ]:
            near = lanes[max(body["node"] - 600, 0) : body["node"] + 600]
            farthest.append(np.hypot(near["x"] - body["x"], near["y"] - body["y"]).min())
    lights, met, run, signs, signs_run = scripted["signal_counts"].sum((0, 1))
    assert np.quantile(farthest, 0.99) < 2 and walked > 6 and set(scripted["kind"][present]) == set(range(6))
    assert min(lights, met, signs) > 5 and run + signs_run <= 0.05 * (lights + signs)


def test_a_recorded_goal_beside_the_lanes_is_where_the_path_leads():
    env = city_of(scene(vehicle((0, 0), (30, 6)), roads=[line("lane", (-50, 0), (150, 0))]), ".json", cars=1)
    env.reset(0)
    path = env.bodies[0, 0]["path"] - [50, 0]
    np.testing.assert_allclose(path[[0, 4, 5]], [[3, 0], [28, 0], [30, 12]], atol=0.01)


def test_a_run_resumes_exactly():
    whole, half = hotlap.train("drive-city", **SMALL, steps=1500), hotlap.train("drive-city", **SMALL, steps=600)
    assert_same_state(hotlap.resume(half.folder, steps=1500, quiet=True), whole)


def test_eval_and_an_export_are_told_how_to_drive(command):
    agent, env = hotlap.train("drive-city", **SMALL, steps=300, out="run"), {"towns": 1, "trip_seconds": 2}
    plain, bold = (hotlap.evaluate("run", episodes=4, env=env | more) for more in ({}, {"rewards.collision": 0.5}))
    assert plain["return_mean"] != bold["return_mean"] and plain["red_light_rate_high"] > plain["red_light_rate"]

    assert command("export", "run", "--format", "torchscript", "env.rewards.collision=0.5").returncode == 0
    told = hotlap.evaluate("run/policy.pt", episodes=4, env=env | {"rewards.collision": 0.5})
    assert told["return_mean"] == pytest.approx(bold["return_mean"], abs=1e-5)
    obs = {name: each.numpy() for name, each in DriveEnv(CityConfig(towns=1), 1).reset(0).obs.items()}
    values = {key: each.usual for key, each in CONDITIONS.items()} | {"rewards.collision": 0.5}
    obs["conditioning"][:] = [(values[key] - each.centre) / each.unit for key, each in CONDITIONS.items()]
    inputs = {name: each for name, each in obs.items() if name != "conditioning"}
    np.testing.assert_allclose(run_file(Path("run/policy.pt"), **inputs), agent.act(obs), atol=1e-5)

    for given, cause in [
        ({"rewards.collision": 50}, "outside the range that was trained"),
        ({"rewards": {"colision": 1}}, "Did you mean 'rewards.collision'"),
        ({"speed_limit": [8, 9]}, "one number"),
        ({"speed_limit": math.nan}, "one number"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            hotlap.export("run", "torchscript", env=given)
    assert json.loads(command("eval", "run", "--json", "--episodes", 2, "env.towns=1", "env.trip_seconds=1").stdout)
