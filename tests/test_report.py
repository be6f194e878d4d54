from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, tiny
from hypothesis import given, strategies
from toys import Constant

import hotlap
from hotlap.run import charts

HOSTILE = "<img src=x onerror=alert(1)>\"'&"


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
    assert {"2 runs", "1 run", "Evaluation return"} <= set(page.texts) and "polygon" in page.tags
    differing = page.texts[page.texts.index("Settings that differ") : page.texts.index("Settings in common")]
    assert {"algo.lr", "0.25", "env.ending"} <= set(differing) and "algo.gamma" not in differing

    assert command("report", "run2", "--episodes", "7", "--output", "new/one.html").returncode == 0
    assert "7" in Page("new/one.html").texts
    for arguments in (["nowhere"], ["run2", "--output", "run2/config.yaml"], ["run2", "--episodes", "0"]):
        assert command("report", *arguments).returncode == 2
    assert Path("run2/config.yaml").read_text() == config
    Path("run2/metrics.jsonl").write_text("[1]\n")
    assert "Line 1 of run2/metrics.jsonl" in command("report", "run2").stderr


def test_a_band_covers_the_runs_that_reach_each_step():
    logs = [
        [{"x": x, "y": y} for x, y in run] for run in ([(0, None), (1, 1), (3, 3), (4, 9)], [(1, 3), (2, 0), (3, 5)])
    ]
    x, mean, low, high = map(np.ndarray.tolist, charts.over_seeds(logs, "x", "y"))
    assert (x, mean, low, high) == ([1, 2, 3, 4], [2, 1, 4, 9], [1, 0, 3, 9], [3, 2, 5, 9])


@given(strategies.lists(strategies.floats(-1e15, 1e15, width=64, allow_subnormal=False), min_size=2, max_size=2))
def test_ticks_cover_the_range(ends):
    low, high = sorted(ends)
    found = charts.ticks(low, high)
    assert 2 <= len(found) <= 8 and len(set(map(charts.short, found))) == len(found)
    assert np.clip([low, high], found[0], found[-1]) == pytest.approx([low, high])
