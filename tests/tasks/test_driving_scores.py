"""Fault, the time to a collision, intervals and the presets, worked by hand on scenes that are written here."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from roads import coast, env_of, opendrive, road, scene, vehicle

import hotlap
from hotlap import ConfigError
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.scores import distance_per_event, share_with_interval, summarize_trips
from hotlap.tasks.driving.simulator.records import DRIVING, METRICS, REPLAYED, SIGNAL_METRICS

TINY = {"num_envs": 1, "env": {"towns": 1}, "algo": {"horizon": 4, "minibatches": 1}, "steps": 1, "quiet": True}


def other(start, heading, speed):
    return vehicle(start, (0, 0), heading, speed, frames=91, mark_as_expert=True)


@pytest.mark.parametrize(
    ("y", "speed", "second", "at_fault"),
    [
        (0, 0.1, other((10, 0), math.pi, 5), 0),  # It is hit head-on as it stands.
        (0, -2, other((-6, 0), 0, 0), 1),  # It backs into one that stands.
        (0, 5, other((-8, 0), 0, 10), 0),  # It is hit from behind.
        (0, 10, other((8, 0), 0, 5), 1),  # It runs into the one ahead.
        (0, 1, other((0, 5), -math.pi / 2, 5), 0),  # It is hit in the side, in its lane.
        (1.5, 1, other((0, 6.5), -math.pi / 2, 5), 1),  # The same, out of its lane.
    ],
)
def test_whose_fault_a_collision_is(y, speed, second, at_fault):
    env = env_of(scene(vehicle((0, y), (99, y), speed=speed), second), cars=1)
    env.reset(0)
    (_, end), *_ = coast(env, 12)
    assert (end["collision_rate"], end["at_fault_rate"], end["infractions"]) == (1, at_fault, 1)


def test_a_collision_of_two_scored_cars_is_one_infraction():
    env = env_of(scene(vehicle((0, 0), (99, 0), speed=10), vehicle((8.5, 0), (99, 0), speed=5)), cars=2)
    env.reset(0)
    ends = [end for _, end in coast(env, 5)]
    assert sorted((end["at_fault_rate"], end["infractions"]) for end in ends) == [(0, 0.5), (1, 0.5)]
    assert sum(end["km"] for end in ends) == pytest.approx(0.015, abs=0.002)


@pytest.mark.parametrize(
    ("second", "seconds"),
    [
        (other((21, 0), 0, 5), 16 / 5),  # After the step, the bumpers are 16 m apart.
        (other((14, 16), 0, 0), math.hypot(8, 14) / 6),  # The centres are 12 and 16 m apart, and close at 6 m/s.
        (other((14, 17), -math.pi / 2, 5), math.hypot(9, 13) / 10),  # Crossing, it closes at 6 + 4 m/s.
        (other((41, 0), 0, 5), 5),  # too far in time
        (other((56, 0), 0, -10), 5),  # 3 s away, but beyond 50 m
        (other((-12, 0), 0, 20), 5),  # straight behind
        (other((24, 3), math.pi, 10), 5),  # oncoming
        (other((10, 0), 0, 12), 5),  # drawing away
    ],
)
def test_the_time_to_a_collision(second, seconds):
    env = env_of(scene(vehicle((0, 0), (99, 0), speed=10), second), cars=1, trip_seconds=0.2)
    env.reset(0)
    assert env.step(torch.zeros(1, 2)).metrics["time_to_collision"].item() == pytest.approx(seconds, abs=1e-4)


def test_intervals_by_hand():
    # These are the textbook intervals of 10 in 100, and of a Poisson count of 4, which is 1.090 to 10.242.
    assert share_with_interval(np.ones(10), np.full(10, 10)) == pytest.approx((0.1, 0.0552, 0.1744), abs=1e-4)
    assert distance_per_event(np.full(4, 5.0), np.ones(4)) == pytest.approx((5, 20 / 10.242, 20 / 1.090), rel=1e-3)
    assert distance_per_event(np.full(4, 5.0), np.zeros(4)) == (20, pytest.approx(20 / 3.689, rel=1e-3), None)
    # With all ten in one world, the variance is 100 in place of 9, so the trips count as nine.
    clustered = share_with_interval(np.array([10] + [0] * 9), np.full(10, 10))
    assert clustered == pytest.approx(share_with_interval(np.array([0.9]), np.array([9])))
    assert share_with_interval(np.zeros(3), np.zeros(3)) == (0, 0, 1)


def test_rates_are_ratios_of_totals():
    zero = dict.fromkeys(METRICS + SIGNAL_METRICS, 0)
    first = zero | {"km": 1, "infractions": 1, "red_lights_met": 1, "red_lights_run": 1, "time_to_collision": 2}
    second = zero | {"km": 3, "red_lights_met": 3, "goal_rate": 1, "time_to_collision": 5}
    found = summarize_trips([[first], [], [second, second | {"stop_signs_crossed": 1}]])
    names = ("red_light_rate", "km_per_infraction", "goal_rate", "time_to_collision", "red_lights_met")
    assert [found[name] for name in names] == pytest.approx([1 / 7, 7, 2 / 3, 4, 7])
    assert all(found[f"{name}_low"] < found[name] < found[f"{name}_high"] for name in names[:4])


def test_a_scene_that_is_played_again_narrows_no_interval():
    trip = dict.fromkeys(METRICS, 0) | {"goal_rate": 1, "km": 1, "time_to_collision": 4}
    once, again = summarize_trips([[trip]]), summarize_trips([[trip, trip]] * 50)
    names = ("goal_rate_low", "km_per_infraction_low", "time_to_collision_low", "time_to_collision_high")
    assert [again[name] for name in names] == pytest.approx([once[name] for name in names])


CARS = [vehicle((x, 0), (x + 20, 0), speed=5, frames=91) for x in (0, 30, 60)]


@pytest.mark.parametrize(("preset", "driven"), [("womd_multi", [0, 1, 2]), ("womd_single", [1])])
def test_the_presets_of_scenes_drive_all_or_only_the_recorder(preset, driven):
    env = env_of(scene(*CARS, metadata={"sdc_track_index": 1}), preset=preset)
    env.reset(0)
    bodies = env.bodies[0]
    assert sorted(bodies["track"][bodies["status"] == DRIVING]) == driven
    assert (bodies["status"] == REPLAYED).sum() == 3 - len(driven)
    ends = coast(env, 90, (-4.0, 0.0) if preset == "womd_multi" else (0.0, 0.0))
    assert ends[0][0] in ((90,) if preset == "womd_multi" else (36, 37))


def test_in_carlas_preset_a_car_goes_on_from_its_goal():
    env = env_of(opendrive(road(1, 0, 0, 0, 5000)), ".xodr", preset="carla")
    assert env.reset(0).valid.sum() == 50
    env.bodies["speed"] = 10
    start = env.bodies["x"].copy()
    ends = [end for _, end in coast(env, 95)]
    assert sum(end["score"] * end["valid"] for end in ends) >= 140
    assert np.median(abs(env.bodies["x"] - start)) == pytest.approx(95)


def test_a_preset_is_refused_on_other_maps_and_beside_what_it_sets():
    with pytest.raises(ConfigError, match="sdc_track_index"):
        env_of(scene(*CARS), preset="womd_single")
    with pytest.raises(ConfigError, match=r"without recorded traffic, unlike .*map\.json"):
        DriveEnv(DriveConfig(maps="map.json", preset="carla"), 1)
    with pytest.raises(ConfigError, match="is for recorded scenes"):
        env_of(opendrive(road(1, 0, 0, 0, 200)), ".xodr", preset="womd_multi")
    hotlap.train("drive-city", **TINY, out="run")
    with pytest.raises(ConfigError, match=r"needs env\.maps=FOLDER"):
        hotlap.evaluate("run", env={"preset": "carla"})
    with pytest.raises(ConfigError, match=r"env\.cars has no effect, as env\.preset=womd_multi sets it"):
        hotlap.evaluate("run", env={"preset": "womd_multi", "maps": "map.json", "cars": 3})

    Path("map.json").write_text(scene(*CARS, metadata={"sdc_track_index": 0}))
    found = hotlap.evaluate("run", episodes=4, env={"preset": "womd_single", "maps": "map.json"})
    for name in ("goal_rate", "at_fault_rate", "red_light_rate", "time_to_collision", "km_per_infraction"):
        assert found[f"{name}_low"] <= found[name] + 1e-9
    assert found["lights_crossed"] == 0 and found["length_mean"] <= 90
