"""Weights & Biases, through its real client in offline mode. A small stand-in plays a client that fails."""

import json
import os
import random
import signal
import struct
import sys
import threading
import time
from pathlib import Path

import gymnasium
import pytest
from helpers import TINY, TINY_ARGUMENTS, assert_same_state, finish, read_metrics, slow, start, wait_for_iterations

import hotlap
from hotlap.config.saved import read_config
from hotlap.store.experiments import Seeds, Sweep, finalist_folder, seed_folder, trial_folder
from hotlap.store.folder import RunFolder
from hotlap.training import wandb_process
from hotlap.training.tracking import _describe
from hotlap.training.wandb_process import BURST_LINES, Thinner, lines_to_log

pytestmark = pytest.mark.skipif(os.name != "posix", reason="signals")
SECRET = "PLANTED9f3a7c"
STAGES = [{"name": "easy", "steps": 32}, {"name": "hard", "init": "previous", "steps": 64}]


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "no-settings"))


class Telling(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {SECRET: 2}


def make_env(api_key="", gravity=9.8):
    print(api_key)
    return Telling(gymnasium.make("CartPole-v1"))


def records(file):
    """Read a .wandb file, which holds protocol buffers in the blocks of a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(pending)
            pending = b""


def tracked(folder):
    """Return the run's record, config, history and exit status, for each time that the client ran in the folder."""

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    found = []
    for file in sorted(Path(folder).glob("wandb/*/*.wandb")):
        every = list(records(file))
        run = next(each.run for each in every if each.HasField("run"))
        history = [values(each.history.item) for each in every if each.HasField("history")]
        status = [each.exit.exit_code for each in every if each.HasField("exit")]
        found.append((run, values(run.config.update), history, *status))
    return found


@pytest.fixture
def _real_client():
    pytest.importorskip("wandb")


@pytest.mark.usefixtures("_real_client")
def test_every_metric_arrives_and_no_secret_does(command, monkeypatch, tmp_path):
    Path("config-defaults.yaml").write_text(f"leak: {{value: {SECRET}}}")
    monkeypatch.setenv("WANDB_PROJECT", "rockets")
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    run = Path(f"with-{SECRET}")
    settings = [f"env.api_key={SECRET}", "env.gravity=3", "steps=96", "eval_every=96", "eval_episodes=1", f"out={run}"]
    done = command("train", "test_tracking:make_env", "tracker=wandb", *settings, *TINY_ARGUMENTS)
    assert done.returncode == 0 and "W&B" not in done.stderr

    ((record, config, history, status),) = tracked(run)
    assert (record.project, record.entity, record.display_name, status) == ("rockets", "lab", "with-(hidden)", 0)
    assert [config[key] for key in ("env.api_key", "env.gravity", "model.hidden")] == ["(hidden)", 3, [16]]
    assert [row["_step"] for row in history] == [32, 64, 96] and "eval_return_mean" in history[-1]
    for row, line in zip(history, read_metrics(run), strict=True):
        expected = {name.replace(SECRET, "(hidden)"): value for name, value in line.items() if value is not None}
        assert {name: value for name, value in row.items() if not name.startswith("_")} == expected

    written = b"".join(path.read_bytes() for path in run.glob("wandb/**/*") if path.is_file())
    for private in (SECRET, tmp_path, sys.prefix, RunFolder(run).read_marker().id):
        assert str(private).encode() not in written
    assert not record.host and not record.git.commit
    assert {path.name for path in Path().iterdir()} == {run.name, "config-defaults.yaml"}


@pytest.mark.slow
@pytest.mark.usefixtures("_real_client")
def test_resume_continues_the_run_and_the_users_own_is_left_alone(monkeypatch, tmp_path):
    import wandb

    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path))
    own = wandb.init(settings=wandb.Settings(**wandb_process.PRIVATE))
    try:
        handler, numbers = signal.getsignal(signal.SIGINT), random.getstate()
        plain = hotlap.train(make_env, steps=32, out="plain", **TINY)
        after_plain = random.getstate()
        random.setstate(numbers)
        assert_same_state(hotlap.train(make_env, steps=32, out="run", tracker="wandb", **TINY)._policy, plain._policy)
        assert random.getstate() == after_plain and signal.getsignal(signal.SIGINT) is handler
        # In someone else's run, this file could name another server.
        Path("run/wandb/settings").write_text("[default]\nproject = theirs\n")
        hotlap.resume("run", make_env, steps=96, quiet=True)
        hotlap.resume("plain", make_env, steps=64, tracker="wandb", quiet=True)
        assert wandb.run is own
        own.log({"mine": 1})
    finally:
        own.finish()
        wandb.teardown()
    first, second, late = *tracked("run"), *tracked("plain")
    assert first[0].run_id == second[0].run_id != late[0].run_id and second[0].project == "hotlap"
    assert [[row["_step"] for row in each[2]] for each in (first, second, late)] == [[32], [64, 96], [32, 64]]
    assert [row.get("mine") for row in tracked(".")[0][2]] == [1]


@pytest.mark.slow
@pytest.mark.usefixtures("_real_client")
def test_stages_share_a_group_and_several_learners_log_once():
    hotlap.train(make_env, stages=STAGES, out="run", tracker="wandb", learners=2, **TINY)
    (easy,), (hard,) = tracked("run/stages/easy"), tracked("run")
    assert easy[0].run_group == hard[0].run_group != "" and easy[0].run_id != hard[0].run_id
    assert [(each[0].job_type, len(each[2])) for each in (easy, hard)] == [("easy", 1), ("hard", 2)]


@pytest.mark.slow
@pytest.mark.usefixtures("_real_client")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_last_lines_arrive_when_training_is_stopped(number):
    process = start("train", "gym:CartPole-v1", "tracker=wandb", "out=run", "steps=100000000", *TINY_ARGUMENTS)
    wait_for_iterations(process, "run", 2)
    process.send_signal(number)
    finish(process)
    deadline = time.monotonic() + 30
    while not any(each.HasField("exit") for file in Path("run").glob("wandb/*/*.wandb") for each in records(file)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    ((_, _, history, status),) = tracked("run")
    assert (history[-1]["_step"], status) == (read_metrics("run")[-1]["step"], 255 if number == signal.SIGINT else 1)


def test_seeds_and_a_sweeps_runs_share_a_group():
    hotlap.train(make_env, steps=32, out="run", **TINY)
    config = read_config(RunFolder(Path("run")))

    def described(path):
        path.mkdir(parents=True)
        (path / "run.json").write_text(json.dumps({"id": str(path)}))
        return _describe(config, RunFolder(path), 0)

    seeds, sweep = Path("seeds"), Path("sweep")
    for record, folder in [
        (Seeds(id="a", call={"target": "cartpole"}, seeds=[1, 2]), seeds),
        (Sweep(id="b", call={"target": "cartpole"}, space={}), sweep),
        (Seeds(id="c", call={"target": "cartpole"}, seeds=[1]), finalist_folder(sweep, 0)),
    ]:
        folder.mkdir(parents=True)
        record.write(folder)
    runs = [seed_folder(seeds, 1), seed_folder(seeds, 2), trial_folder(sweep, 0), seed_folder(folder, 1), Path("one")]
    jobs = list(map(described, runs))
    assert [job.name for job in jobs] == [run.as_posix() for run in runs] and len({job.id for job in jobs}) == 5
    assert jobs[0].group == jobs[1].group != jobs[2].group == jobs[3].group and jobs[4].group is None


def test_quick_iterations_are_thinned_but_no_metric_is_lost():
    thinner = Thinner()
    assert all(thinner.add({"step": step, "seconds": 0}) for step in range(BURST_LINES))
    assert thinner.add({"step": 1001, "seconds": 0.125, "rare": 5}) is None
    assert thinner.add({"step": 1002, "seconds": 0.25}) == {"step": 1002, "seconds": 0.25, "rare": 5}
    assert thinner.add({"step": 1003, "seconds": 0.25, "eval_return_mean": 1})["step"] == 1003


def test_a_line_that_is_half_written_is_waited_for():
    log, ended = Path("log"), threading.Event()
    log.write_text('{"step": 1}\n{"step": 2, "none": null}\n{"ste')
    lines = lines_to_log(log, 1, ended)
    assert next(lines) == {"step": 2}
    with log.open("a") as file:
        file.write('p": 3}\n{"step')
    ended.set()
    assert list(lines) == [{"step": 3}]


STAND_IN = """
import os, time
class Run:
    project = run_name = run_group = run_job_type = disabled = None
    offline = True
    def log(self, *_, **__): {log}
    def finish(self, status): {finish}
Run.settings, Settings = Run, dict
def setup(settings): return Run
def init(**_): {init}; return Run()
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"init": "raise ValueError('No API key.\\nLog in.')"}, "No API key. Log in. Every"),
        ({"log": "os._exit(3)"}, "status 3"),
        ({"init": "time.sleep(600)"}, "not finished in time"),
        slow({"log": "time.sleep(600)"}, "not finished in time"),
        slow({"finish": "time.sleep(600)"}, "not finished in time"),
        slow({"finish": "raise OSError"}, "OSError"),
    ],
)
def test_a_client_that_fails_or_hangs_costs_one_warning(fault, reason, monkeypatch, tmp_path, caplog):
    Path("wandb.py").write_text(STAND_IN.format(**dict.fromkeys(("init", "log", "finish"), "pass") | fault))
    monkeypatch.syspath_prepend(tmp_path)
    if "time" in reason:
        monkeypatch.setattr(wandb_process, "FINISH_SECONDS", 0.5)
    hotlap.train(make_env, stages=STAGES, out="run", tracker="wandb", **TINY)
    assert read_metrics("run")[-1]["step"] == 64
    (warning,) = [message for message in caplog.messages if "W&B" in message]
    assert reason in warning


def test_a_link_in_the_run_is_not_written_through(tmp_path, caplog):
    hotlap.train(make_env, steps=32, out="run", **TINY)
    Path("mine").mkdir()
    Path("run/wandb").symlink_to(tmp_path / "mine")
    pytest.importorskip("wandb")
    hotlap.resume("run", make_env, steps=64, tracker="wandb", quiet=True)
    assert "is a link" in caplog.text and not any(Path("mine").iterdir())


def test_a_missing_extra_is_refused_before_anything_is_made(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    done = command("train", "gym:CartPole-v1", "tracker=wandb", "out=run")
    assert done.returncode == 2 and 'pip install ".[wandb]"' in done.stderr and not Path("run").exists()
