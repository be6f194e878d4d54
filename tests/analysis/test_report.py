import json
import re
import shutil
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import yaml
from helpers import TINY, tiny
from toys import Constant

import hotlap
from hotlap.analysis.reports import charts
from hotlap.analysis.reports.log_summary import LogSummary, read_log
from hotlap.config.redaction import dotted, shown_settings

HOSTILE = "<img src=x onerror=alert(1)>\"'&"
BAND = "opacity: 0.18"
STORED = Path(__file__).parents[1] / "runs"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_seeds_share_a_band_and_users_text_stays_text(command):
    for seed in (1, 2):
        hotlap.train(Constant, **TINY, steps=64, seed=seed, out=f"run{seed}")
    settings = tiny("ppo", lr=0.25) | {"env": {"ending": "terminated"}, "eval_every": 32, "eval_episodes": 2}
    hotlap.train(Constant, **settings, steps=64, out=HOSTILE)
    config = Path("run2/config.yaml").read_text()
    with Path("run1/metrics.jsonl").open("a") as log:
        log.write('{"step": 96, "<img src=x>": 1}\n{"step": 12')  # the last line is still being written

    assert command("report", "run1", "run2", "run1/", HOSTILE).stdout == "report.html\n"
    page = Page("report.html")
    assert not {"img", "script", "link"} & set(page.tags) and {HOSTILE, "<img src=x>"} <= set(page.texts)
    assert {"2 runs", "1 run", "Evaluation return"} <= set(page.texts) and BAND in Path("report.html").read_text()
    differing = page.texts[page.texts.index("Settings that differ") : page.texts.index("Settings in common")]
    assert {"algo.lr", "0.25", "env.ending"} <= set(differing) and "algo.gamma" not in differing

    assert command("report", "run2", "--episodes", "7", "--output", "new/one.html").returncode == 0
    assert "7" in Page("new/one.html").texts
    for arguments in (["nowhere"], ["run2", "--output", "run2/config.yaml"], ["run2", "--episodes", "0"]):
        assert command("report", *arguments).returncode == 2
    assert Path("run2/config.yaml").read_text() == config


def test_a_band_covers_the_runs_that_reach_each_step():
    logs = [
        LogSummary("run", [{"step": x, "y": y} for x, y in run])
        for run in ([(0, None), (1, 1), (3, 3), (4, 9)], [(1, 3), (2, 0), (3, 5)])
    ]
    x, mean, low, high = map(np.ndarray.tolist, charts.over_seeds([log.points("step", "y") for log in logs]))
    assert (x, mean, low, high) == ([1, 2, 3, 4], [2, 1, 4, 9], [1, 0, 3, 9], [3, 2, 5, 9])


def drawn(*groups, label="ppo"):
    return ElementTree.fromstring(charts.Plotter([label] * len(groups)).chart("step", groups))


def corners(path):
    return np.array(re.findall(r"([-\d.]+) ([-\d.]+)", path.get("d")), float)


def test_a_line_and_its_band_lie_where_the_axes_say():
    svg = drawn([np.array([[0, 0], [50, 0], [100, 2]]), np.array([[0, 0], [50, 8], [100, 2]])])
    across = {text.text: float(text.get("x")) for text in svg.iter("text") if "middle" in text.get("style")}
    ticks = [each for each in svg.iter("g") if len(each) == 2 and each.find("g/text") is not None]
    up = {tick.find("g/text").text: corners(tick.find("g/path"))[0, 1] for tick in ticks if tick.findall("g/path")}
    middle = (across["0"] + across["100"]) / 2
    line = [(across["0"], up["0"]), (middle, up["4"]), (across["100"], up["2"])]
    np.testing.assert_allclose(corners(svg.find(".//g[@class='curve']/path")), line, atol=0.01)
    (band,) = (corners(path) for path in svg.iter("path") if BAND in path.get("style"))
    np.testing.assert_allclose(band[[1, 4]], [(middle, up["0"]), (middle, up["8"])], atol=0.01)


@pytest.mark.parametrize("ends", [(0, 0), (5, 5), (-9e149, 9e149), (0, 5e-324), (1e15, 1e15 + 1), (-1e-9, 1e-9)])
def test_any_values_stay_inside_the_picture(ends):
    line = corners(drawn([np.array([[1, ends[0]], [2, ends[1]]])]).find(".//g[@class='curve']/path"))
    assert len(line) == 2 and (line > 0).all() and (line < [480, 280]).all()


def test_a_chart_needs_nothing_outside_it_and_ignores_the_users_matplotlib_settings():
    label, seeds = HOSTILE + r"$\frac$", [np.array([[1, 2], [3, 4]])]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        svg = drawn(seeds, label=label)
        assert matplotlib.rcParams["text.usetex"]
    assert svg.find(".//title").text == label and ElementTree.tostring(svg) == ElementTree.tostring(
        drawn(seeds, label=label)
    )
    assert not re.search(rb"http|href|url\(| id=", ElementTree.tostring(svg))


def stored(name, run="format-3-plain", environment=None, **settings):
    """Copy a stored run, with other settings."""
    folder = shutil.copytree(STORED / run, Path(name))
    config, marker = folder / "config.yaml", folder / "run.json"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"target": "mine:make"} | settings))
    if environment:
        marker.write_text(json.dumps(json.loads(marker.read_text()) | {"environment": environment}))
    return folder


@pytest.fixture
def reported(command):
    """Return the legend as {label: runs}, and all that the page and the terminal show."""

    def run(*folders):
        done = command("report", *folders)
        assert done.returncode == 0, done.stderr
        page = Path("report.html").read_text(encoding="utf-8")
        legend = re.findall(r"</svg> (.*) <small>(\d+) run", page)
        return {label: int(count) for label, count in legend}, page + done.stdout + done.stderr

    return run


def test_only_runs_that_are_shown_to_share_an_environment_are_seeds(reported):
    labels = ["lambda Taxi-v3 0123456789ab"] * 2 + ["lambda Taxi-v3 ba9876543210", None, None]
    runs = [stored(f"r{seed}", target=None, environment=label, seed=seed) for seed, label in enumerate(labels)]
    legend, shown = reported(*runs)
    assert legend == {
        "lambda Taxi-v3 #1 ppo": 2,
        "lambda Taxi-v3 #2 ppo": 1,
        "function #1 ppo": 1,
        "function #2 ppo": 1,
    }
    assert "0123456789ab" not in shown


def test_a_name_that_stood_for_other_spaces_is_another_environment(reported):
    runs = [stored(f"r{seed}", seed=seed) for seed in range(3)]
    shutil.rmtree("r1/checkpoints")
    assert reported(*runs)[0] == {"mine:make ppo": 3}
    shutil.rmtree("r2/checkpoints")
    shutil.copytree(STORED / "format-3-grouped/checkpoints", "r2/checkpoints")
    assert reported("r0", "r2")[0] == {"mine:make ppo spaces=kind #1": 1, "mine:make ppo spaces=kind #2": 1}


def secrets(word, number):
    return {
        "env": {
            "api_key": word,
            "dbPassword": number,
            "customer": number,
            "auth": {"name": word, word: 1},
            "broker": {"options": [{"token": word}], "feed": f"wss://me:{word}@feeds.invalid/x"},
            "source": f"https://data.invalid/{word}?sig={word}",
            "machine": f"{word}.invalid:5432",
            "arguments": ["--token", word],
            "flavour": f"Zx81{word}Q7",
            "weights": {f"https://{word}.invalid": 0.5},
            "data": f"/home/{word}/prices/train.csv",
            "folder": f"/Users/{word}",
            "windows": f"C:\\Users\\{word}",
        },
        "algo": {"name": "mine:Algorithm", "wandb_token": word},
        "cluster": f"{word}.invalid:6379",
        "init": f"/home/{word}/runs/first",
        "opponent": f"/home/{word}",
    }


def test_no_secret_is_shown_whether_or_not_it_differs(reported, command):
    first = stored("home/walnut/run-walnut", **secrets("walnut", 48151623)).absolute()
    second = stored("second", **secrets("quince", 27182818))
    with (first / "metrics.jsonl").open("a") as log:
        log.write('{"step": 500, "calls/walnut": 1, "eval_return_mean": 1, "eval_walnut": 2}\n')
    for runs in ([first], [first, second]):
        legend, shown = reported(*runs)
        assert list(legend.values()) == [1] * len(runs) and "env.api_key" in shown
        assert not re.search("walnut|quince|48151623|27182818|invalid", shown)
    assert "…/train.csv #2" in shown and "(hidden) #2" in shown

    stored("plain", env={"motto": "walnut"}, imitate={"env": {"motto": "quince"}})
    assert not re.search("walnut|quince", reported("plain")[1])
    stored("broken", cluster="ray://me:walnut@head.invalid")
    done = command("report", "broken")
    assert done.stderr == "Error: broken/config.yaml is not a valid config, at 'cluster'.\n"


@pytest.mark.parametrize(
    ("key", "values", "texts"),
    [
        ("mode", ["easy", "very_hard"], None),
        ("id", ["CartPole-v1", "Acrobot-v1"], None),
        ("start", ["2020-01-01", "2021-06-30"], None),
        ("gravity", [9.81, 1.62], None),
        ("max_tokens", [128, 256], None),
        ("capital", [1000000, 2500000], None),
        ("level", [1, "1"], ["1 #1", "1 #2"]),
        ("maps", ["/home/me/Town01.xodr", "/home/me/test"], ["…/Town01.xodr", "…/test"]),
        ("prompt", ["a b c d", "e f g h"], ["(hidden) #1", "(hidden) #2"]),
    ],
)
def test_ordinary_settings_tell_runs_apart(reported, key, values, texts):
    runs = [stored(f"r{number}", env={key: value, "api_key": "walnut"}) for number, value in enumerate(values)]
    assert reported(*runs)[0] == {f"mine:make ppo env.{key}={text}": 1 for text in texts or values}


def test_nothing_that_a_run_names_is_imported(reported, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    named = {"algo": {"name": "planted:Algorithm"}, "model": {"encoder": "planted:Encoder"}}
    legend, _ = reported(stored("a", target="planted:make", **named), stored("b", target="gym:planted:Mine-v0"))
    assert list(legend) == ["planted:make planted:Algorithm", "gym:planted:Mine-v0 ppo"]
    assert "planted" not in sys.modules and not Path("imported").exists()


def test_a_line_cut_at_any_byte_costs_only_that_line():
    lines = [json.dumps({"step": step, "a/b": step / 2}).encode() + b"\n" for step in (10, 20, 30)]
    for cut in range(len(lines[1]) - 1):
        for gap in (b"", b"\n", b"\0" * 9):
            Path("log").write_bytes(lines[0] + lines[1][:cut] + gap + lines[2])
            assert list(read_log(Path("log"))) == [{"step": 10, "a/b": 5}, {"step": 30, "a/b": 15}]
    Path("log").write_bytes(b"\xef\xbb\xbf" + b"".join(lines).replace(b"\n", b""))
    assert [line["step"] for line in read_log(Path("log"))] == [10, 20, 30]


def test_a_log_with_anything_in_it_is_reported(reported):
    junk = [b"[1]", b"\xff\xfe", b"[" * 5000, b'{"step": 5, "a": "text", "b": 1e308, "c": 5e-324, "d": NaN}']
    junk += [b'{"step": 6, "b": -1e308, "c": 0, "e": ' + b"9" * 5000 + b"}", b'{"step": -1, "return_mean": 77.5}']
    with (stored("run") / "metrics.jsonl").open("ab") as log:
        log.write(b"\n".join(junk))
    assert "<td>77.5</td>" in (shown := reported("run")[1]) and "damaged in 3 of its lines" in shown


def test_a_long_log_is_averaged_in_the_memory_of_a_short_one():
    peaks = []
    for length in (6400, 25_600):
        lines = (json.dumps({"step": step, "y": 2 * step, "steps_per_second": 1 + step}) for step in range(length))
        Path("log").write_text("\n".join(lines))
        tracemalloc.start()
        summary = LogSummary("run", read_log(Path("log")))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0] and summary.steps_per_second == pytest.approx(12_800, rel=1e-3)
    assert summary.points("step", "y").tolist() == [[x + 63.5, 2 * x + 127] for x in range(0, 25_600, 128)]


def test_the_function_takes_agents_folders_and_lists_of_them():
    agent = hotlap.train(lambda: Constant(), **TINY, steps=32, out="runs/a")
    hotlap.train(Constant, **TINY, steps=32, out="runs/b")
    page = hotlap.report(agent, "runs/b")
    assert page == Path("report.html") and {"runs/a", "runs/b"} <= set(Page(page).texts)
    assert Page(hotlap.report(sorted(Path("runs").iterdir()), output="other.html")).texts == Page(page).texts
    texts = Page(hotlap.report([agent, "runs/b"], episodes=2, make_env=lambda: Constant(7.25))).texts
    assert texts[texts.index("Evaluation") :].count("7.25") == 2 and "not ranked together" not in " ".join(texts)
    for runs, settings in (([], {}), ([3], {}), (agent, {"make_env": Constant})):
        with pytest.raises(hotlap.ConfigError):
            hotlap.report(runs, **settings)


def test_a_branch_shows_its_origin_and_step_and_a_stage_keeps_its_secrets():
    runs = [{"branch": f"/home/walnut/{name}:4096"} for name in ("runs/first", "Zx81quinceQ7")]
    assert shown_settings(runs) == {"branch": ["…/first:4096", "(hidden):4096"]}
    staged = dotted({"earlier": {"user": {"env": {"password": "quince"}}}})
    assert shown_settings([staged]) == {"earlier.user": ["(hidden)"]}
