from pathlib import Path

import pytest

import hotlap


@pytest.mark.parametrize("name", ["check", "profile"])
def test_seeds_and_jobs_are_refused_by_name(command, name):
    done = command(name, "gym:CartPole-v1", "seeds=1,2", "jobs=2")
    assert done.returncode == 2 and f"{name} tries a single run, so leave out seeds and jobs" in done.stderr


def test_a_file_for_several_seeds_can_be_tried():
    Path("run.yaml").write_text("target: gym:CartPole-v1\nseeds: [1, 2]\njobs: 2\nnum_envs: 3\nalgo: {horizon: 8}")
    assert hotlap.profile("run.yaml", seconds=0.01, compile="off").settings["num_envs"] == 3
