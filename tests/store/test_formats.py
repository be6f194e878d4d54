"""Run folders written by earlier releases, and what those releases made of them. runs/record.py wrote them."""

import json
import runpy
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import read_metrics, slow
from test_export import run_file

import hotlap
from hotlap.store.folder import FORMAT

RUNS = Path(__file__).parents[1] / "runs"
RECORDER = runpy.run_path(str(RUNS / "record.py"))

FOLDERS = sorted(path.name for path in RUNS.glob("format-*/"))

# Exporting takes longest, and loads a run as acting does. These cover each format.
EXPORTED = ["1-grouped", "1-plain", "2-dqn", "2-sac", "3-nested", "3-own", "4-fastsac"]


def each_folder(quick):
    return pytest.mark.parametrize("folder", [name if quick(name) else slow(name) for name in FOLDERS])


every_folder = each_folder(lambda name: "workers" not in name)


@pytest.fixture
def recorded(folder):
    shutil.copytree(RUNS / folder, "run")
    return json.loads((RUNS / f"{folder}.json").read_text())


@pytest.fixture
def kind(folder):
    return RECORDER["KINDS"][folder.split("-")[2]]


def assert_behaves(agent, kind, expected):
    for name, values in RECORDER["behaviour"](agent, kind).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-3, atol=1e-3, err_msg=name)


@every_folder
def test_it_acts_and_scores_as_it_did(recorded, folder, kind):
    if not folder.endswith("own"):  # nothing normalised that class's observations, so all were clipped to one value
        assert np.ptp(recorded["saved"]["values"]) > 0
    for checkpoint in ("last", "best"):
        assert_behaves(hotlap.load("run", checkpoint=checkpoint), kind, recorded["saved"])
    assert json.loads(Path("run/run.json").read_text())["format"] == int(folder.split("-")[1])


@each_folder(lambda name: name.removeprefix("format-") in EXPORTED)
def test_it_exports_with_the_inputs_that_it_had(recorded, kind):
    obs = RECORDER["observations"](kind)
    actions = run_file(hotlap.export("run"), **obs if kind == "grouped" else {"obs": obs})
    np.testing.assert_allclose(actions, recorded["saved"]["actions"], atol=1e-4)


@every_folder
def test_it_resumes_as_it_would_have(recorded, folder, kind, caplog):
    def make_env():
        return RECORDER["Panel"](kind)

    resume = partial(hotlap.resume, "run", make_env, modules=RECORDER["CLASSES"].get(folder.split("-")[2]), quiet=True)
    assert_behaves(resume(steps=512), kind, recorded["resumed"])
    resume(steps=640)  # now from a checkpoint of today
    assert [line["step"] for line in read_metrics("run")] == [128, 256, 384, 512, 640]
    assert json.loads(Path("run/run.json").read_text())["format"] == FORMAT and not caplog.text
