"""`keep_checkpoints`, and choosing a checkpoint by its step."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_state, tiny
from toys import Aim

import hotlap
from hotlap.store import checkpoints
from hotlap.store.checkpoints import Checkpoints, choice_of


def kept(run):
    return sorted(int(path.name) for path in Checkpoints(Path(run, "checkpoints")).paths())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has kept every iteration, and its agent after each of them."""
    run, agents = tmp_path_factory.mktemp("kept") / "run", {}
    settings = TINY | {"steps": 160, "checkpoint_seconds": 0, "keep_checkpoints": "all"}
    hotlap.train(Aim, out=run, callback=lambda _, live: agents.update({live.step: live.agent}), **settings)
    return run, agents


@pytest.mark.parametrize("written", [4096, np.int64(4096), 4096.0, "4096", "4,096", "4_096", "4.096e3", "0004096"])
def test_a_step_is_read_as_people_write_it(written):
    assert choice_of(written) == 4096


@pytest.mark.parametrize("written", ["first", "", None, True, -1, 1.5, "40,96", "4.096", "1.25e1", "1e999", "9" * 5000])
def test_anything_else_is_refused(written):
    with pytest.raises(hotlap.ConfigError, match="a step such as 4096"):
        choice_of(written)


def test_each_step_gives_the_policy_of_that_moment(trained):
    run, agents = trained
    assert kept(run) == [0, 32, 64, 96, 128, 160]
    for step, agent in agents.items():
        assert_same_state(hotlap.load(run, checkpoint=step), agent)
    assert not torch.equal(*(agents[step].state_dict()["actor.0.weight"] for step in (32, 64)))


def test_a_step_that_is_not_kept_is_refused_with_those_that_are(trained, monkeypatch):
    with pytest.raises(hotlap.ConfigError, match=r"no checkpoint of step 100\. .* steps 0, 32, 64, 96, 128, 160\."):
        hotlap.load(trained[0], checkpoint="1e2")
    monkeypatch.setattr(checkpoints, "MAX_LISTED", 2)
    with pytest.raises(hotlap.ConfigError, match=r"6 steps, of which the nearest are 96, 128\."):
        hotlap.load(trained[0], checkpoint=100)


def test_only_last_and_best_fall_back_from_a_damaged_checkpoint(trained):
    run = shutil.copytree(trained[0], Path("run"))
    (run / f"checkpoints/{160:015d}/policy.safetensors").write_bytes(b"")
    assert_same_state(hotlap.load(run), trained[1][128])
    with pytest.raises(hotlap.RunError, match="160 is damaged"):
        hotlap.load(run, checkpoint=160)


def test_a_checkpoint_that_training_removes_during_the_read_gives_way_to_the_newer(trained, monkeypatch, caplog):
    old, new = (Path(f"checkpoints/{step:015d}") for step in (32, 64))
    shutil.copytree(trained[0] / old, old)
    read = checkpoints.read_checkpoint

    def overtaken(path, *arguments):
        if path == old:
            shutil.copytree(trained[0] / new, new)
            shutil.rmtree(old)
        return read(path, *arguments)

    monkeypatch.setattr(checkpoints, "read_checkpoint", overtaken)
    assert Checkpoints(Path("checkpoints")).load().path == new and not caplog.text


@pytest.mark.parametrize("keep", [1, 4])
def test_the_latest_are_kept_with_their_replay_and_the_best_without(keep, monkeypatch):
    monkeypatch.setattr(checkpoints, "_score", lambda path: (0, int(path.name) == 32))
    settings = tiny("sac", warmup_steps=1000) | {"steps": 192, "checkpoint_seconds": 0, "keep_checkpoints": keep}
    hotlap.train(Aim, out="run", **settings)
    latest = [96, 128, 160, 192][-keep:]
    assert kept("run") == [32, *latest]
    assert sorted({int(path.parent.name) for path in Path("run").glob("checkpoints/*/*replay*")}) == latest
