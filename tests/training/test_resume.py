import errno
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TINY,
    TINY_ARGUMENTS,
    assert_same_state,
    finish,
    read_metrics,
    slow,
    start,
    tiny,
    wait_for_iterations,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Aim, Constant, Echo

import hotlap
from hotlap import ConfigError, RunError
from hotlap.config.saved import read_config
from hotlap.store.folder import FORMAT, RunFolder
from hotlap.store.state import join_state, split_state


def learning_curve(run):
    return [{**line, "seconds": 0, "steps_per_second": 0, "compile_seconds": 0} for line in read_metrics(run)]


def checkpoints(run):
    return RunFolder.open(run).checkpoints.paths()


def test_four_iterations_equal_two_and_then_two_in_a_new_process():
    settings = tiny("ppo", schedule="adaptive", target_kl=1e-4)
    whole = hotlap.train(Aim, **settings, steps=128, out="whole")
    hotlap.train(Aim, **settings, steps=64, out="halves")
    result = finish(start("resume", "halves", "steps=128"))
    assert (result.returncode, result.stderr) == (0, "")
    assert_same_state(hotlap.load("halves"), whole)
    assert learning_curve("halves") == learning_curve("whole")
    assert len({line["lr"] for line in read_metrics("whole")}) > 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), slow(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_run_resumes_bit_for_bit(number, status):
    seconds = 0.05 if number == signal.SIGKILL else 1000
    arguments = [each.replace("constant", "cosine") for each in TINY_ARGUMENTS]
    arguments += ["steps=6400", f"checkpoint_seconds={seconds}"]
    process = start("train", "toys:Aim", *arguments, "out=cut")
    wait_for_iterations(process, "cut", 20)
    process.send_signal(number)
    result = finish(process)
    assert (result.returncode, result.stderr) == (status, "")
    if number != signal.SIGKILL:
        assert int(checkpoints("cut")[0].name) == read_metrics("cut")[-1]["step"] < 6400
        assert "hotlap resume cut" in result.stdout

    whole = hotlap.train(Aim, **tiny("ppo", schedule="cosine"), steps=6400, out="whole")
    assert_same_state(hotlap.resume("cut", quiet=True), whole)
    assert learning_curve("cut") == learning_curve("whole")


def test_it_says_when_episodes_restart(caplog):
    hotlap.train(lambda: Echo(), **TINY, steps=64, out="run")
    with pytest.raises(ConfigError, match="Pass it again"):
        hotlap.resume("run", steps=96)
    hotlap.resume("run", Echo, steps=96, quiet=True)
    assert "episodes restart" in caplog.text
    assert [line["updates"] for line in read_metrics("run")] == [4, 8, 12]


def test_resume_refuses_what_would_change_the_run(tmp_path):
    hotlap.train(Aim, **TINY, steps=64, out="run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match="can't change 'seed'"):
        hotlap.resume("run", seed=3)
    with pytest.raises(ConfigError, match="already taken 64"):
        hotlap.resume("run", steps=10)
    with pytest.raises(ConfigError, match="The policy reads observation 'obs'"):
        hotlap.resume("run", Echo, steps=128)
    with RunFolder.open("run").locked(), pytest.raises(ConfigError, match="Another process"):
        hotlap.resume("run", steps=128)
    hotlap.resume("run", quiet=True)  # finished already
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("name", ["checkpoint.json", "policy.safetensors", "training.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, flip_last_bit, lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_a_torn_checkpoint_falls_back_to_the_one_before(name, damage, caplog):
    whole = hotlap.train(Aim, **TINY, steps=96, checkpoint_seconds=0, out="run")
    curve = learning_curve("run")
    damage(checkpoints("run")[0] / name)
    assert_same_state(hotlap.load("run"), hotlap.train(Aim, **TINY, steps=64))
    assert "is damaged" in caplog.text
    assert_same_state(hotlap.resume("run", quiet=True), whole)
    assert learning_curve("run") == curve


def test_an_edited_manifest_counts_as_damage(caplog):
    hotlap.train(Aim, **TINY, steps=32, out="run")
    manifest = checkpoints("run")[0] / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"shuffles": 1', '"shuffles": 7'))
    assert RunFolder.open("run").checkpoints.load().path == checkpoints("run")[1]
    assert "checkpoint.json doesn't match" in caplog.text


def test_with_no_whole_checkpoint_loading_fails():
    hotlap.train(Aim, **TINY, steps=32, out="run")
    for path in checkpoints("run"):
        (path / "policy.safetensors").write_bytes(b"")
    with pytest.raises(RunError, match="no whole checkpoint"):
        hotlap.load("run")


@pytest.mark.parametrize("writes_left", [0, 2, 6, 7, 8])
def test_a_full_disk_loses_no_earlier_checkpoint(writes_left, monkeypatch, tmp_path):
    write_bytes, budget = Path.write_bytes, iter(range(writes_left))

    def until_full(path, content):
        if next(budget, None) is None:
            write_bytes(path, content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(Path, "write_bytes", until_full)
        hotlap.train(Aim, **TINY, steps=128, checkpoint_seconds=0, out="run")
    if writes_left < 3:  # not even the first checkpoint's three files
        assert not list(tmp_path.iterdir())
    else:
        assert sorted(int(path.name) for path in Path("run/checkpoints").iterdir()) == [0, 32]
        assert_same_state(hotlap.resume("run", quiet=True), hotlap.train(Aim, **TINY, steps=128))


def test_the_latest_three_checkpoints_and_the_best_are_kept():
    agent = hotlap.train(Aim, **TINY, steps=1, out="run")
    store, policy = RunFolder.open("run").checkpoints, agent._policy
    for step, score in zip(range(100, 106), [1.0, 9.0, 2.0, None, 3.0, 4.0], strict=True):
        policy.value_head.bias.data.fill_(step)
        store.save(step, score, False, policy, policy.spec, {}, keep=3)
    assert [int(path.name) for path in store.paths()] == [105, 104, 103, 101]
    assert [hotlap.load("run", checkpoint=which).state_dict()["value_head.bias"] for which in ("last", "best")] == [
        105,
        101,
    ]


def test_state_survives_json():
    state = {"a": [torch.ones(2), np.arange(6).reshape(2, 3).T], 3: (np.float32(0.1), 2**100, None), "$tensor": "text"}
    tensors = {}
    restored = join_state(json.loads(json.dumps(split_state(state, tensors, {}))), tensors, None)
    assert repr(restored) == repr(state)
    with pytest.raises(RunError, match="Can't save the object at /a/0"):
        split_state({"a": [object()]}, {}, {})


def test_tensorboard_shows_the_logged_metrics():
    hotlap.train(Aim, **TINY, steps=64, out="run")
    hotlap.resume("run", steps=128, quiet=True)
    points = {event.step: event.value for event in EventAccumulator("run").Reload().Scalars("return_mean")}
    lines = {line["step"]: line["return_mean"] for line in read_metrics("run")}
    assert {64, 128} <= set(points) and points == pytest.approx({step: lines[step] for step in points})


def test_a_run_opens_after_a_move_without_its_target_but_not_in_a_newer_format():
    agent = hotlap.train(Aim, **TINY, steps=32, out="run")
    shutil.move("run", "moved")
    Path("moved/config.yaml").write_text("target: nowhere:nothing")
    assert_same_state(hotlap.load("moved"), agent)
    Path("moved/run.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ConfigError, match="Upgrade hotlap"):
        hotlap.load("moved")


def test_a_signal_that_also_ends_the_environment_saves_the_last_iteration(caplog):
    class Doomed(Aim):
        def step(self, action):
            self.actions.append(action)
            if len(self.actions) == 20:  # in the third rollout
                signal.raise_signal(signal.SIGTERM)
                raise EOFError("a worker process is gone")
            return super().step(action)

        def close(self):
            raise BrokenPipeError

    with pytest.raises(SystemExit, match="143"):
        hotlap.train(Doomed, **TINY, steps=128, out="run")
    assert_same_state(hotlap.load("run"), hotlap.train(Aim, **TINY, steps=64))
    hotlap.resume("run", Aim, quiet=True)
    assert "episodes restart" in caplog.text


def test_a_function_passed_again_gets_the_saved_settings_that_it_accepts():
    def make_env(reward=1):
        return Constant(reward)

    agent = hotlap.train(make_env, **TINY, env={"reward": 7}, steps=32, out="run")
    assert hotlap.evaluate(agent, make_env, episodes=1)["return_mean"] == 7
    hotlap.resume("run", lambda: Constant(7), steps=64, quiet=True)
    assert read_config(RunFolder.open("run")).env == {"reward": 7}


def test_a_state_of_none_restarts_episodes_and_one_that_cannot_be_saved_leaves_no_folder(monkeypatch, caplog):
    monkeypatch.setattr(Aim, "state_dict", lambda self: {"names": np.array(["a"])})
    with pytest.raises(RunError, match="Can't save the ndarray"):
        hotlap.train(Aim, **TINY, steps=32, out="run")
    monkeypatch.setattr(Aim, "state_dict", lambda self: None)
    hotlap.train(Aim, **TINY, steps=32, out="run")
    hotlap.resume("run", steps=64, quiet=True)
    assert "episodes restart" in caplog.text


def test_an_edited_config_is_refused():
    hotlap.train(Aim, **TINY, steps=32, out="run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("num_envs: 4", "num_envs: 8"))
    with pytest.raises(ConfigError, match="differs from the checkpoint's"):
        hotlap.resume("run", steps=64)
