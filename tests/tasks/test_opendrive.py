"""OpenDRIVE's geometry against values worked out by hand."""

import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import shapely
from scipy.special import fresnel

from hotlap import ConfigError
from hotlap.tasks.driving.maps import read_map
from hotlap.tasks.driving.maps.packing import pack_maps
from hotlap.tasks.driving.maps.roadmap import distances_along


def cubic(tag, a, b=0, c=0, d=0, start=0):
    return f'<{tag} {"sOffset" if tag in ("width", "border") else "s"}="{start}" a="{a}" b="{b}" c="{c}" d="{d}"/>'


def lane(number, *records, kind="driving", more=""):
    return f'<lane id="{number}" type="{kind}" {more}>{"".join(records) or cubic("width", 4)}</lane>'


def section(*lanes, s=0, more=""):
    left, right = ("".join(each for each in lanes if ('id="-' in each) == negative) for negative in (False, True))
    sides = f'<left>{left}</left><center><lane id="0" type="driving"/></center><right>{right}</right>'
    return f'<laneSection s="{s}" {more}>{sides}</laneSection>'


def geometry(shape="<line/>", length=100, s=0, x=0, y=0, heading=0):
    return f'<geometry s="{s}" x="{x}" y="{y}" hdg="{heading}" length="{length}">{shape}</geometry>'


def curve(u, v, more=""):
    values = [
        f'{name}{axis}="{value}"' for axis, row in (("U", u), ("V", v)) for name, value in zip("abcd", row, strict=True)
    ]
    return f"<paramPoly3 {' '.join(values)} {more}/>"


def road(lanes=None, plan=None, inside="", more=""):
    plan, lanes = geometry() if plan is None else plan, lanes or section(lane(-1))
    return f'<road id="1" {more}><planView>{plan}</planView>{inside}<lanes>{lanes}</lanes></road>'


def read(*roads):
    Path("map.xodr").write_text(f"<OpenDRIVE>{''.join(roads)}</OpenDRIVE>")
    return read_map(Path("map.xodr"))


def assert_ends(roadmap, *expected):
    """Each lane as x and y of its start, then of its end."""
    found = [line[[0, -1], :2].flatten().round(3).tolist() for line in roadmap.lines["lane"]]
    np.testing.assert_allclose(sorted(found), sorted(expected), atol=0.003)


def y_at(line, *xs):
    return np.interp(xs, line[:, 0], line[:, 1]).tolist()


def test_a_border_is_a_signed_distance_from_the_reference_line_and_a_width_outranks_it():
    right = [lane(-1, cubic("border", -3)), lane(-2, cubic("border", -7, -0.02))]
    left = [lane(2, cubic("border", 9)), lane(1, cubic("width", 2), cubic("border", 5))]
    roadmap = read(road(section(*left, *right)))
    assert_ends(roadmap, [0, -1.5, 100, -1.5], [0, -5, 100, -6], [100, 1, 0, 1], [100, 5.5, 0, 5.5])
    assert shapely.LinearRing(roadmap.lines["road_edge"][0]).bounds == pytest.approx((0, -9, 100, 9), abs=0.02)


@pytest.mark.parametrize(
    ("rule", "direction", "forward", "backward"),
    [
        ("RHT", "standard", [-2], [2]),
        ("RHT", "reversed", [2], [-2]),
        ("LHT", "standard", [2], [-2]),
        ("lht", "reversed", [-2], [2]),
        ("RHT", "both", [-2, 2], [-2, 2]),
    ],
)
def test_traffic_follows_the_rule_and_each_lanes_direction(rule, direction, forward, backward):
    lanes = section(*(lane(number, more=f'direction="{direction}"') for number in (1, -1)))
    expected = [[0, y, 100, y] for y in forward] + [[100, y, 0, y] for y in backward]
    assert_ends(read(road(lanes, more=f'rule="{rule}"')), *expected)


def test_which_types_are_driven_on():
    kinds = ["onRamp", "HOV", "median", "Driving", "shoulder", "sidewalk"]
    roadmap = read(road(section(*(lane(-number, kind=kind) for number, kind in enumerate(kinds, 1)))))
    assert_ends(roadmap, *([0, y, 100, y] for y in (-2, -6, -14)))
    assert_ends(read(road(section(lane(-1, kind="bidirectional")))), [0, -2, 100, -2], [100, -2, 0, -2])
    turning = read(road(section(lane(1), lane(-1, kind="bidirectional"), lane(-2), lane(-3, cubic("width", 0)))))
    assert_ends(turning, [100, 2, 0, 2], [0, -6, 100, -6])
    assert len(turning.lines["road_edge"]) == 1


ARC_END = (102 * math.sin(1), 100 - 102 * math.cos(1))
# The parabola v = u² / 100 has a slope of 1 at u = 50, after 25 (√2 + asinh 1) m.
PARABOLA, PARABOLA_END = 25 * (math.sqrt(2) + math.asinh(1)), (50 + math.sqrt(2), 25 - math.sqrt(2))
BY_LENGTH = (0, 50 / PARABOLA, 0, 0), (0, 0, 25 / PARABOLA**2, 0)
# A curvature that grows to π / 100 over 100 m turns by a right angle, which is Fresnel's integrals at 1.
SPIRAL_END = (100 * fresnel(1)[1] + 2, 100 * fresnel(1)[0])


@pytest.mark.parametrize(
    ("shape", "length", "end"),
    [
        ('<arc curvature="0.01"/>', 100, ARC_END),
        ('<arc curvature="-0.01"/>', 100, (98 * math.sin(1), 98 * math.cos(1) - 100)),
        ('<arc curvature="1e-300"/>', 100, (100, -2)),
        ('<spiral curvStart="0.01" curvEnd="0.01"/>', 100, ARC_END),
        ('<spiral curvStart="0.01" curvEnd="0.010000000000000002"/>', 100, ARC_END),
        ('<spiral curvStart="0" curvEnd="-0.0"/>', 100, (100, -2)),
        (f'<spiral curvStart="0" curvEnd="{math.pi / 100}"/>', 100, SPIRAL_END),
        ('<poly3 a="0" b="0" c="0.01" d="0"/>', PARABOLA, PARABOLA_END),
        (curve((0, 50, 0, 0), (0, 0, 25, 0), 'pRange="normalized"'), PARABOLA, PARABOLA_END),
        (curve((0, 50, 0, 0), (0, 0, 25, 0)), PARABOLA, PARABOLA_END),
        (curve(*BY_LENGTH, 'pRange="arcLength"'), PARABOLA, PARABOLA_END),
        (curve(*BY_LENGTH), PARABOLA, PARABOLA_END),
        (curve((0, 0, 300, -200), (0, 0, 0, 0)), 100, (100, -2)),  # it starts and ends at rest
    ],
)
def test_each_shape_ends_where_it_should(shape, length, end):
    assert_ends(read(road(plan=geometry(shape, length))), [0, -2, *end])
    turned = read(road(plan=geometry(shape, length, x=6e5, y=5e6, heading=math.pi / 2)))
    assert_ends(turned, [6e5 + 2, 5e6, 6e5 - end[1], 5e6 + end[0]])


def test_each_record_counts_from_its_own_start():
    offsets = cubic("laneOffset", 1, start=10) + cubic("laneOffset", 1, 0.1, start=80)
    widths = cubic("width", 4), cubic("width", 4, 0, 0.005, start=10), cubic("width", 3, start=30.5)
    heights = cubic("elevation", 0) + cubic("elevation", 0, 0, 0, 1e-5, start=50)
    lanes = offsets + section(lane(-1)) + section(lane(-1, *widths), s=40) + section(lane(-1), s=100)
    first, second = read(road(lanes, inside=f"<elevationProfile>{heights}</elevationProfile>")).lines["lane"]
    assert y_at(first, 5, 9.9, 10.1, 40) == pytest.approx([-2, -2, -1, -1])
    assert y_at(second, 45, 60, 70, 70.6, 100) == pytest.approx([-1, -1.25, -2, -0.5, 1.5])
    assert second[-1, 2] == pytest.approx(1.25) and first[-1] == pytest.approx(second[0])


def test_a_single_sided_section_lets_the_other_side_run_on():
    first = section(lane(1, cubic("width", 4, 0.02)), lane(-1))
    single, whole = (
        section(lane(-1, cubic("width", 3)), s=60, more=f'singleSide="{each}"') for each in ("true", "false")
    )
    right = [0, -2, 60, -2], [60, -1.5, 100, -1.5]
    assert_ends(read(road(first + single)), [100, 3, 0, 2], *right)
    assert_ends(read(road(first + whole)), [60, 2.6, 0, 2], *right)


def test_a_banked_road_is_narrower_from_above_and_has_no_edge_between_its_lanes():
    bank = f"<lateralProfile>{cubic('superelevation', math.pi / 6)}</lateralProfile>"
    roadmap = read(road(section(lane(1), lane(-1), lane(-2, more='level="true"')), inside=bank))
    root = math.sqrt(3)
    starts = [line[0, 1:] for line in roadmap.lines["lane"]]
    np.testing.assert_allclose(starts, [[root, 1], [-root, -1], [-2 * root - 2, -2]], atol=1e-9)
    edges = shapely.MultiLineString(roadmap.lines["road_edge"])
    crossings = shapely.get_coordinates(edges.intersection(shapely.LineString([(50.3, -20), (50.3, 20)])))
    assert sorted(crossings[:, 1]) == pytest.approx([-2 * root - 4, 2 * root], abs=0.01)


def test_lanes_go_on_round_a_corner_of_the_reference_line():
    plan = geometry(length=50) + geometry(length=0, s=50, x=50) + geometry(length=50, s=50, x=50, heading=-0.6)
    roadmap = read(road(section(lane(1), lane(-1), lane(-2)), plan))
    for line, t in zip(roadmap.lines["lane"], (2, -2, -6), strict=True):
        assert distances_along(line)[-1] == pytest.approx(100 + 2 * t * math.tan(0.3), abs=0.3)
    assert (pack_maps([roadmap], ["lane"])[0].nodes["branches"] == 0).sum() == 3


def test_a_road_that_runs_over_itself_keeps_its_edges():
    edges = read(road(plan=geometry('<arc curvature="0.05"/>', 80 * math.pi))).lines["road_edge"]
    assert sorted(np.hypot(*(edge[:, :2] - [0, 20]).T).mean() for edge in edges) == pytest.approx([20, 24], abs=0.02)


def test_prefixes_offsets_road_works_and_other_content_change_nothing():
    works = f'<lanes layer="temporary">{section(lane(-1, cubic("width", 9)))}</lanes>'
    extra = '<objects><object id="1"/></objects><userData><road/><include file="a"/></userData>'
    text = f'<header><offset x="6e5" y="5e6" z="0" hdg="0"/></header>{road(inside=extra + works)}<junction/>'
    text = f"<OpenDRIVE xmlns:o='urn:example'>{text}</OpenDRIVE>".replace("<", "<o:").replace("<o:/", "</o:")
    Path("map.xodr").write_text(text)
    assert_ends(read_map(Path("map.xodr")), [0, -2, 100, -2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (road(more='rule="left"'), "rule='left', which is not one of RHT, LHT"),
        (road(section(lane(-1, more='direction="back"'))), "direction='back'"),
        (road(section(lane(-1, "<link/>"))), "lane -1 has neither a width nor a border"),
        (road(section(lane(-1, cubic("border", 4)))), "lane -1 is -4 m wide"),
        (road(cubic("laneOffset", 1) + section(lane(-1, cubic("border", -4)))), "both <border> and <laneOffset>"),
        (road(section(lane(-1), lane(-1))), "lane -1 is twice on the right"),
        (road().replace('id="-1"', 'id="1"'), "lane 1 is listed on the right"),
        (road(section(lane(-1, cubic("width", "3,5")))), "<width> has a='3,5', which is not a finite number"),
        (road(section(lane(-1, cubic("width", 3, d=1e308)))), "not a finite number"),
        (road(plan=geometry("<clothoid/>")), "a geometry has none of line, arc"),
        (road(plan=geometry("<arc/>")), "<arc> has no curvature"),
        (road(plan=geometry(length=-5)), "-5 m long"),
        (road(plan=geometry(curve((0,) * 4, (0,) * 4))), "describes a curve of 0 m"),
        (road(plan=geometry(curve((0, 1e308, 1e308, 0), (0,) * 4, 'pRange="arcLength"'))), "describes a curve of"),
        (road(plan=""), "no geometry"),
        (road() + '<include file="more.xodr"/>', "includes another file"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_the_standard_rules_out_is_refused(text, cause):
    with pytest.raises(ConfigError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (road(plan=geometry(curve((0, 5e5, 0, 0), (0,) * 4, 'pRange="normalized"'))), "500 km across"),
        (road(plan=geometry(length=150_000)), "150 km across"),
        (road(plan=geometry(length=1000) * 201), "roads total at least 201 km"),
        (road(plan=geometry('<arc curvature="9"/>', 19_000)), "circles, and the limit is 20"),
        (road(section(lane(-1, cubic("width", 1e9)))), "km across"),
        (road(inside=f"<elevationProfile>{cubic('elevation', 0, 1e6)}</elevationProfile>"), "km across"),
        (road(section(*(lane(-number) for number in range(1, 400))), geometry(length=9000)), "more points than"),
        (road("".join(section(lane(-1, cubic("width", 15_000)), s=s) for s in range(99))), "lines total"),
    ],
    ids=lambda value: value[-30:],
)
def test_an_oversized_map_is_refused_in_little_memory(text, cause):
    tracemalloc.start()
    with pytest.raises(ConfigError, match=cause):
        read(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6


def test_maps_that_cover_too_much_ground_together_are_refused(monkeypatch):
    monkeypatch.setattr("hotlap.tasks.driving.maps.packing.MAX_AREA", 3e6)
    wide = read(road(), road(plan=geometry(x=900, y=1000)))
    with pytest.raises(ConfigError, match="the maps cover more than the limit of 3 km²"):
        pack_maps([wide] * 3, ["lane"])
