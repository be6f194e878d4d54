import json
import math
from pathlib import Path

import numpy as np
import pytest
import shapely
from roads import STREET, TOWNS, coast, env_of, line, opendrive, road, scene, vehicle

from hotlap import ConfigError
from hotlap.tasks.driving import maps
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.maps.packing import pack_maps
from hotlap.tasks.driving.maps.roadmap import distances_along

STRAIGHT = road(1, 0, 0, 0, 200)


def read(text, suffix=".xodr", encoding="utf-8"):
    Path(f"map{suffix}").write_text(text, encoding=encoding)
    return maps.read_map(Path(f"map{suffix}"))


def shape(lines, low=-np.inf, high=np.inf):
    pairs = np.concatenate([np.stack([each[:-1], each[1:]], 1) for each in lines])
    return shapely.multilinestrings(pairs[(pairs[:, 0, 2] > low) & (pairs[:, 0, 2] < high)])


def test_lanes_run_with_the_traffic_and_edges_have_the_road_on_their_left():
    for rule, side in (("RHT", -1), ("LHT", 1)):
        lines = read(opendrive(road(1, 0, 0, 0, 200, rule=rule))).lines
        forward = next(lane for lane in lines["lane"] if lane[-1, 0] > lane[0, 0])
        np.testing.assert_allclose(forward[[0, -1]], [[0, 1.75 * side, 0], [200, 1.75 * side, 0]], atol=0.01)
    outline = shapely.LinearRing(lines["road_edge"][0])
    assert outline.is_ccw and outline.bounds == pytest.approx((0, -3.5, 200, 3.5), abs=0.05)


def test_an_arc_and_a_slope_by_hand():
    quarter = road(1, 0, 0, 0, 25 * math.pi, '<arc curvature="0.02"/>', z=(2, 0.1))
    outer = max(read(opendrive(quarter)).lines["lane"], key=lambda lane: distances_along(lane)[-1])
    np.testing.assert_allclose(outer[-1], [51.75, 50, 2 + 2.5 * math.pi], atol=0.02)


def test_crossing_lanes_are_no_edge_but_a_bridge_keeps_its_own():
    level, bridged = (read(opendrive(STRAIGHT, road(2, 100, -100, math.pi / 2, 200, z=(z, 0)))) for z in (0, 6))
    middle = shapely.Point(100, 0)
    assert shape(level.lines["road_edge"]).distance(middle) == pytest.approx(3.5 * math.sqrt(2), abs=0.2)
    for edges, beside in (
        (shape(bridged.lines["road_edge"], high=1), (100, 3.5)),
        (shape(bridged.lines["road_edge"], low=5), (103.5, 0)),
    ):
        assert edges.distance(middle) == pytest.approx(3.5, abs=0.05) and edges.distance(shapely.Point(beside)) < 0.05


def test_a_ramp_has_unbroken_edges_and_none_across_it():
    edges = shape(read(opendrive(road(1, 0, 0, 0, 200, z=(0, 0.06)))).lines["road_edge"])
    assert not edges.intersects(shapely.LineString([(1, 0), (199, 0)]))
    assert shapely.distance(edges, shapely.points(np.arange(1, 199, 0.25), 3.5)).max() < 0.05


def test_a_car_climbs_a_ramp():
    env = env_of(opendrive(road(1, 0, 0, 0, 300, z=(0, 0.1))), ".xodr", cars=1, goal_distance=100)
    env.reset(0)
    (_, end), *_ = coast(env, 40, (4.0, 0.0))
    assert end["score"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_generated_towns_have_curves_junctions_and_no_edge_in_any_lane(seed):
    towns = list(maps.load_maps(DriveConfig(towns=4, town_seed=seed, lane_width=3.5)))
    for town in towns:
        assert shape(town.lines["road_edge"]).distance(shape(town.lines["lane"])) == pytest.approx(1.75, abs=0.15)
    nodes = pack_maps(towns, ["lane"])[0].nodes
    assert nodes["branches"].min() == 1 and nodes["branches"].max() > 1  # no dead end
    assert np.histogram(nodes["heading"], 24)[0].min() > 0


@pytest.mark.skipif(not TOWNS.exists(), reason="needs the shared maps")
@pytest.mark.parametrize(
    ("name", "km", "extent"), [("01", 6.6, (398, 333)), ("02", 2.9, (201, 201)), ("03", 13.7, (406, 417))]
)
def test_real_towns_match_what_carla_reads(name, km, extent):
    town = maps.read_map(TOWNS / f"Town{name}.xodr")
    lanes = town.lines["lane"]
    assert sum(distances_along(lane)[-1] for lane in lanes) / 1000 == pytest.approx(km * 0.97, rel=0.03)
    assert np.ptp(np.concatenate(lanes), axis=0)[:2] == pytest.approx(extent, abs=2)
    ground = np.concatenate(lanes)[np.concatenate(lanes)[:, 2] < 0.5][::5]
    assert (shapely.distance(shape(town.lines["road_edge"], high=1), shapely.points(ground)) > 1.5).mean() > 0.99
    assert (pack_maps([town], ["lane"])[0].nodes["branches"] == 0).sum() <= 6


def test_files_as_they_are_really_saved_give_the_same_map():
    text = opendrive(STRAIGHT)
    tiny = '<geometry s="200" x="200" y="0" hdg="0" length="4e-11"><arc curvature="0.5"/></geometry></planView>'
    variants = [
        read(text, encoding="utf-8-sig"),
        read(text.replace("\n", "\r\n"), ".XODR", "utf-16"),
        read(text.replace("<OpenDRIVE>", '<OpenDRIVE xmlns="urn:example"><!-- a remark -->'), ".xml"),
        read(text.replace("</planView>", tiny).replace("<line/>", '<arc curvature="0"/>')),
        read(scene(roads=[line("lane", (200, 1.75), (0, 1.75))]), ".json", "utf-8-sig"),
    ]
    for variant in variants:
        np.testing.assert_allclose(variant.lines["lane"][0][[0, -1]], [[200, 1.75, 0], [0, 1.75, 0]], atol=1e-6)


def test_a_national_grids_coordinates_lose_no_precision():
    observed = [env_of(opendrive(road(1, x, 10 * x, 0.3, 200)), ".xodr").reset(0).obs["ego"].clone() for x in (0, 5e5)]
    np.testing.assert_allclose(*observed, atol=1e-3)


GOOD = scene(vehicle((0, 0), (50, 0)))


@pytest.mark.parametrize(
    ("text", "suffix", "cause"),
    [
        (opendrive(STRAIGHT)[:-80], ".xodr", "cut off"),
        ("", ".xodr", "cut off"),
        ("<html/>", ".xml", "not <OpenDRIVE>"),
        (opendrive(), ".xodr", "no driving lanes"),
        (opendrive(road(1, 0, 0, 0, 200, kind="sidewalk")), ".xodr", "no driving lanes"),
        (opendrive(road(7, "east", 0, 0, 200)), ".xodr", "road 7 at line 2 is malformed"),
        (opendrive(road(7, 0, 0, 0, "1e300")), ".xodr", "the limit is 200"),
        (opendrive(STRAIGHT, road(2, 1e5, 0, 0, 50)), ".xodr", "km across, and the limit is 20 km"),
        (opendrive(road(1, 0, 0, 0, 25)), ".xodr", "no lane that a car fits on and can follow for the 30 m"),
        (GOOD[:-30], ".json", "cut off"),
        ("[" * 100_000, ".json", "is not JSON"),
        ("[]", ".json", "not a GPUDrive scene"),
        (scene(roads=STREET[1:]), ".json", "no lanes"),
        (GOOD.replace('"x": 150', '"x": NaN'), ".json", "roads.0.geometry.1.x: Input should be a finite"),
        (scene(vehicle((0, 0), (9, 0), valid=[True])), ".json", "objects.0 has lists of different lengths"),
        (scene(vehicle((0, 0), (9, 0), width=0)), ".json", "above zero"),
        (scene(vehicle((0, 0), (9, 0), mark_as_expert=True)), ".json", "has a vehicle with a start and a goal"),
        (GOOD, ".csv", "has no maps"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_map_is_named_with_its_fault(text, suffix, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        env_of(text, suffix)
    assert f"map{suffix}" in str(error.value) and not list(Path().glob("*.pdf"))


def test_a_file_past_the_size_limit_is_not_read():
    with Path("huge.xodr").open("wb") as file:
        file.truncate(maps.MAX_FILE_BYTES + 1)
    with pytest.raises(ConfigError, match=r"huge\.xodr: its size is 64\.0 MB, and the limit is 64 MB"):
        DriveEnv(DriveConfig(maps="huge.xodr"), 1)


def test_a_folder_may_mix_formats_and_other_files():
    Path("maps").mkdir()
    files = {"a.xodr": opendrive(STRAIGHT), "b.json": GOOD, "README.md": "Maps", "._a.xodr": "junk"}
    for name, text in files.items():
        Path("maps", name).write_text(text, encoding="utf-8")
    cars = DriveEnv(DriveConfig(maps="maps", cars=4), 2).reset(0).valid.view(2, 4).sum(1)
    assert sorted(cars.tolist()) == [1, 4]
    read_files = [Path.cwd() / "maps" / name for name in ("a.xodr", "b.json")]
    assert DriveConfig(maps="maps").input_files() == {"maps": read_files}
    assert DriveConfig(maps="maps/b.json").input_files() == {"maps": read_files[1:]}
    assert DriveConfig().input_files() == {}
    Path("maps/c.xodr").symlink_to("moved.xodr")
    with pytest.raises(ConfigError, match=r"c\.xodr is a link to a file that is not there"):
        DriveEnv(DriveConfig(maps="maps"), 1)


def test_a_scenes_missing_values_parked_cars_and_walkers_are_not_driven():
    late = vehicle((30, 4), (80, 4), valid=[False, True, True])
    late["position"][0] = {"x": -10000, "y": -10000, "z": -10000}
    others = [late, vehicle((20, 4), (20.5, 4)), vehicle((9, 6), (30, 6), type="pedestrian")]
    tracks = read(json.dumps(json.loads(scene(vehicle((0, 0), (50, 1)), *others)) | {"tl_states": {}}), ".json").tracks
    assert [track.goal for track in tracks] == [(50, 1, 0), None, None, None]


@pytest.mark.parametrize(("heading", "speed"), [(2.0, 5), (-0.1, 5), (3.0, 0), (7.0, 5)])
def test_headings_in_degrees_or_radians_give_the_same_scene(heading, speed):
    for written in (heading, math.degrees(heading)):
        car = vehicle((0, 0), (50, 0), heading, speed) | {"heading": [written] * 3}
        assert read(scene(car), ".json").tracks[0].log[:, 3] == pytest.approx(heading)


def test_a_car_that_reverses_or_slips_keeps_its_radians():
    for heading, course in ((math.pi, 0), (3.0, 0.0), (0.2, 0.17)):
        car = vehicle((0, 0), (50, 0), course, 5) | {"heading": [heading] * 3}
        assert read(scene(car), ".json").tracks[0].log[0, 3] == heading


@pytest.mark.parametrize("height", [{}, {"z": -10000}, {"z": None}])
def test_what_has_no_height_lies_on_the_nearest_lane(height):
    def without_height(points):
        return [{"x": each["x"], "y": each["y"]} | height for each in points]

    car, roads = vehicle((10, 0, 77), (50, 0, 77)), [line("LANE", (0, 0, 40), (100, 0, 50)), line("road_edge", (20, 4))]
    flat = [each | {"geometry": without_height(each["geometry"])} for each in roads]
    assert not read(scene(car, roads=flat), ".json").tracks[0].log[:, 2].any()
    car |= {"position": without_height(car["position"]), "type": " TYPE_VEHICLE "}
    found = read(scene(car, roads=[roads[0], flat[1]]), ".json")
    assert found.tracks[0].log[:, 2] == pytest.approx(41) and found.lines["road_edge"][0][0, 2] == pytest.approx(42)
    assert found.tracks[0].goal[:2] == (50, 0)


def test_a_scene_of_too_many_points_is_not_parsed():
    with pytest.raises(ConfigError, match="and the limit is 1,500,000"):
        read('{"roads": [' + "{}," * 1_500_000 + "{}]}", ".json")
