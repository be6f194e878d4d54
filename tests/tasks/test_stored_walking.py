"""Walking runs of earlier releases keep their observations. runs/walking/record.py wrote them."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from helpers import read_metrics
from numpy.testing import assert_allclose

import hotlap
from hotlap.config.configuring import configure
from hotlap.config.saved import read_config
from hotlap.locomotion import GO1, WalkConfig, WalkEnv
from hotlap.store.folder import RunFolder

RUNS = Path(__file__).parents[1] / "runs/walking"
next_steps = runpy.run_path(str(RUNS / "record.py"))["next_steps"]


@pytest.fixture(params=["format-1", "format-3"])
def recorded(request):
    shutil.copytree(RUNS / request.param, "run")
    return json.loads((RUNS / f"{request.param}.json").read_text())


def test_its_robots_go_on_as_they_would_have(recorded):
    folder = RunFolder.open("run")
    env = WalkEnv(GO1, WalkConfig(**read_config(folder).env), 2)
    env.reset(5)
    env.load_state_dict(folder.checkpoints.load(for_training=True).training["source"]["env"])
    for name, values in next_steps(env).items():
        assert_allclose(values, recorded[name], atol=2e-4, err_msg=name)


def test_it_resumes_scores_and_branches_with_the_observations_that_it_had(recorded, caplog):
    assert hotlap.evaluate("run", episodes=1, env={"episode_seconds": 0.1})["length_mean"] == 5
    branch = hotlap.train("go1-walk", branch="run", steps=16, quiet=True, out="branch")
    hotlap.resume("run", steps=32, quiet=True)
    resumed = hotlap.resume("run", steps=48, quiet=True)  # This one starts from a checkpoint of today.
    assert [line["step"] for line in read_metrics("run")] == [16, 32, 48] and not caplog.text
    for agent in (branch, resumed):
        assert {name: group.shape for name, group in agent._policy.spec.observations.items()} == {
            "actor": (50,),
            "privileged": (13,),
        }


def test_its_config_repeats_its_task_and_not_todays(recorded):
    env = configure("run/config.yaml", {})[0].env
    assert (env["history"], env["noise"], env["observe_velocity"], env["randomize"]["joint_zeros"]) == (1, 0, True, 0)
