import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from roads import opendrive, road, scene, vehicle

from hotlap.config.overrides import as_tree, merge
from hotlap.tasks.driving import drive
from hotlap.tasks.driving.city_config import CONDITIONS, CityConfig, Traffic
from hotlap.tasks.driving.config import DriveConfig, RewardWeights
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.maps import load_maps
from hotlap.tasks.driving.recipes import DRIVE

CHANGES = {
    "towns": 3,
    "town_seed": 5,
    "town_blocks": 3,
    "lane_width": 4.5,
    "cars": (2, 24),
    "lane_per_car": 20,
    "goal_distance": (40, 60),
    "goal_radius": 45,
    "after_trip": "continue",
    "trip_seconds": 1,
    "world_seconds": 1,
    "incidents": "remove",
    "wreck_seconds": 0.2,
    "dynamics": "jerk",
    "actions": "discrete",
    "step_seconds": 0.3,
    "partners": 3,
    "segments": 12,
    "road_types": ("lane", "road_edge", "crosswalk"),
    **{f"rewards.{name}": 7 for name in RewardWeights.model_fields},
}


def rollout(config):
    """Return a checksum of all that a learner would get, while cars speed up and veer off."""
    env, checksum = DriveEnv(config, 3), 0
    env.reset(0)
    action = torch.tensor([[4.0, 0.05]] * env.spec.slots)
    for _ in range(40):
        step = env.step(action if config.actions == "continuous" else torch.zeros(env.spec.slots, dtype=torch.long))
        for values in (*step.obs.values(), step.reward, step.valid):
            checksum = zlib.crc32(values.numpy().tobytes(), checksum)
    return checksum


@pytest.mark.parametrize(
    "context",
    [
        {"towns": 1},
        {"maps": "road.xodr"},
        {"maps": "road.xodr", "incidents": "ignore", "trip_seconds": 4},
        {"maps": "a.json"},
    ],
)
def test_each_setting_changes_the_rollout_or_is_idle(context):
    Path("road.xodr").write_text(opendrive(road(1, 0, 0, 0, 1500)), encoding="utf-8")
    crosswalk = '{"type": "crosswalk", "geometry": [{"x": 0, "y": 0, "z": 0}]}, '
    cars = scene(*(vehicle((x, 0), (x + 50, 0)) for x in (0, 4.1, 30)))
    Path("a.json").write_text(cars.replace('"roads": [', '"roads": [' + crosswalk))
    assert {key.partition(".")[0] for key in CHANGES} == DriveConfig.model_fields.keys() - {"maps", "preset"}
    before = rollout(DriveConfig(**context))
    for key, value in CHANGES.items():
        arrives = context | {"goal_radius": 45} if key == "after_trip" else context  # No car gets near its goal.
        config = DriveConfig(**merge(arrives, as_tree({key: value})))
        assert (rollout(config) == (before if arrives is context else rollout(DriveConfig(**arrives)))) == (
            key in config.idle()
        ), key


CITY_CHANGES = {
    **{key: 1.2 if key.startswith("gains") else 1.9 for key in CONDITIONS},
    **{f"traffic.{kind}": 2 for kind in Traffic.model_fields},
    **{
        "signals.lights": 0.1,
        "signals.stop_signs": 0.01,
        "signals.green": 1,
        "signals.yellow": 9,
        "signals.all_red": 9,
    },
    **{"goals": 1, "start_speed": 0},
}


@pytest.mark.parametrize("context", [{"towns": 1}, {"maps": "a.json"}])
def test_each_setting_of_the_city_changes_the_rollout_or_is_idle(context, monkeypatch):
    Path("a.json").write_text(scene(*(vehicle((x, 0), (x + 50, 0)) for x in (0, 4.1, 30))))
    maps = list(load_maps(CityConfig(**context)))
    monkeypatch.setattr(drive, "load_maps", lambda config: maps)  # Making a town takes longer than the rollout.
    assert {key.partition(".")[0] for key in CITY_CHANGES} >= CityConfig.model_fields.keys() - DriveConfig.model_fields
    before = rollout(CityConfig(**context))
    for key, value in CITY_CHANGES.items():
        config = CityConfig(**merge(context, as_tree({key: value})))
        assert (rollout(config) == before) == (key in config.idle()), key


def evaluated(**settings):
    trained = DriveConfig(**settings)
    return DriveConfig(**merge(trained.model_dump(), DRIVE.evaluation, trained.kept_in_evaluation()))


def test_evaluation_is_the_trained_task_in_other_towns():
    usual = evaluated()
    assert (usual.town_seed, usual.towns, usual.lane_width, usual.rewards.collision) == (10**6, 50, (3.5, 3.5), (2, 2))
    for key, value in CHANGES.items():
        change = as_tree({key: value})
        expected = usual if key in ("towns", "town_seed") else DriveConfig(**merge(usual.model_dump(), change))
        assert evaluated(**change) == expected, key
    assert evaluated(town_seed=usual.town_seed).town_seed != usual.town_seed


DRIVE_ONCE = """
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.simulator.running import run_worlds
print(DriveEnv(DriveConfig(towns=1, cars=3), 1).reset(0).valid.sum().item(), len(run_worlds.stats.cache_hits))
"""


def drive_once(**variables):
    """Return the number of cars, and whether the simulator came from the cache."""
    done = subprocess.run(
        [sys.executable, "-c", DRIVE_ONCE], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.slow
def test_it_drives_with_no_folder_for_its_cache():
    Path("file").touch()  # nothing can be made below a file, even by root
    only_there = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert drive_once(NUMBA_CACHE_DIR="file/cache", **only_there) == ["3", "0"]


@pytest.mark.slow
def test_a_damaged_cache_is_built_again():
    assert drive_once(NUMBA_CACHE_DIR="cache") == ["3", "0"]
    [library] = Path("cache").rglob("*.nbc")
    library.write_bytes(library.read_bytes()[:5000])
    assert [drive_once(NUMBA_CACHE_DIR="cache") for _ in range(2)] == [["3", "0"], ["3", "1"]]
