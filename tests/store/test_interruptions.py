"""Kills, closed terminals and full disks."""

import errno
import io
import os
import pty
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import pytest
from helpers import TEST_PATH, TINY, TINY_ARGUMENTS, assert_same_state, read_metrics, slow
from toys import Aim

import hotlap
from hotlap import ConfigError, RunError
from hotlap.store import files
from hotlap.store.folder import RunFolder
from hotlap.store.metrics import mend_log


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(("existing", "imitating"), [(False, False), (True, False), slow(False, True)])
def test_whatever_is_on_disk_between_two_writes_continues_to_the_same_weights(existing, imitating, monkeypatch):
    """A kill leaves the disk as it is, so a copy that is taken at some moment is what a kill would leave then."""
    settings = TINY | {"steps": 32}
    if imitating:
        settings["imitate"] = {"steps": 32, "algo": {"teacher": "toys:Aim.best", "horizon": 8}}
    Path("live/run" if existing else "live").mkdir(parents=True)
    moments, fsync = [], os.fsync

    def copy_the_disk(descriptor):
        moments.append(shutil.copytree("live", Path(f"moment-{len(moments)}")))

    monkeypatch.setattr(files.os, "fsync", copy_the_disk)
    whole = hotlap.train(Aim, **settings, out="live/run")
    monkeypatch.setattr(files.os, "fsync", fsync)

    started = [(moment / "run/run.json").exists() for moment in moments]
    assert started == sorted(started) and 3 < sum(started) < len(started) - 3
    for moment, is_run in zip(moments, started, strict=True):
        assert (moment / "run").exists() == (existing or is_run)
        run = moment / "run"
        assert_same_state(hotlap.resume(run, quiet=True) if is_run else hotlap.train(Aim, **settings, out=run), whole)
        assert names(moment) == ["run"] and [line["step"] for line in read_metrics(run)] == [32]


def test_a_cut_start_is_no_reason_to_clear_a_users_files():
    Path("run").mkdir()
    for name in ("config.yaml", "run.json.starting", "notes.txt"):
        Path("run", name).touch()
        if name != "run.json.starting":
            with pytest.raises(ConfigError, match="never overwrites"):
                hotlap.train(Aim, **TINY, steps=1, out="run")


@pytest.mark.parametrize("out", [None, "run"])
def test_two_runs_that_start_together_never_share_a_folder(out, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "-noon")
    rename, others = Path.rename, []

    def just_too_late(draft, path):
        monkeypatch.setattr(Path, "rename", rename)
        others.append(hotlap.train(Aim, **TINY, steps=64, out=out))
        return rename(draft, path)

    monkeypatch.setattr(Path, "rename", just_too_late)
    if out is None:
        assert hotlap.train(Aim, **TINY, steps=32).folder == Path("runs/Aim-noon-2")
    else:
        with pytest.raises(ConfigError, match="already exists"):
            hotlap.train(Aim, **TINY, steps=32, out=out)
    assert [line["step"] for line in read_metrics(others[0].folder)] == [32, 64]


class Talkative(Aim):
    def step(self, action):
        print("step", flush=True)
        return super().step(action)


@pytest.mark.parametrize(
    "settings",
    [["toys:Aim"], slow(["test_interruptions:Talkative"]), slow(["test_interruptions:Talkative", "workers=1"])],
)
def test_closing_the_terminal_saves(settings):
    ours, theirs = pty.openpty()
    own_terminal = "import os; os.login_tty(0); from hotlap.cli import main; main()"
    arguments = [*settings, *TINY_ARGUMENTS, "compile=off", "steps=1e9", "checkpoint_seconds=1000", "out=run"]
    variables = os.environ | {"PYTHONPATH": TEST_PATH, "TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([sys.executable, "-c", own_terminal, "train", *arguments], **streams, env=variables)
    try:
        os.close(theirs)
        shown, log = b"", Path("run/metrics.jsonl")
        while not log.exists() or log.read_bytes().count(b"\n") < 3:
            assert process.poll() is None and select.select([ours], [], [], 120)[0], shown.decode()
            with suppress(OSError):  # it has died, which the line above reports
                shown += os.read(ours, 1 << 16)
        os.close(ours)
        assert process.wait(120) == 129
    finally:
        process.kill()
    checkpoint = RunFolder.open("run").checkpoints.load()
    assert int(checkpoint.path.name) == read_metrics("run")[-1]["step"] >= 96
    assert "workers=1" in settings or checkpoint.training["source"]["env"] is not None


def test_under_nohup_training_goes_on():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        hotlap.train(Aim, **TINY, steps=96, callback=lambda _: signal.raise_signal(signal.SIGHUP), out="run")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert read_metrics("run")[-1]["step"] == 96


@pytest.mark.parametrize(
    ("text", "mended"),
    [
        (b'{"step": 1}\n{"step": 2}\n{"step": 3}\n', b'{"step": 1}\n{"step": 2}\n'),
        (b'{"step": 1}\n{"ste', b'{"step": 1}\n'),
        (b'{"step": 1}\r\n{"step": 2}', b'{"step": 1}\n{"step": 2}\n'),
        (b'{"st{"step": 1}\n\0\0\xff\n[]\n\n{"step": 2}\n', b'{"step": 2}\n'),
    ],
)
def test_a_log_keeps_its_whole_lines_up_to_the_checkpoint(text, mended):
    Path("log").write_bytes(text)
    mend_log(Path("log"), 2)
    assert Path("log").read_bytes() == mended


def test_resume_mends_a_cut_log():
    hotlap.train(Aim, **TINY, steps=64, out="run")
    log = Path("run/metrics.jsonl")
    for steps, kept in ((96, [32, 96]), (96, [32])):  # the second time, it has finished
        log.write_bytes(log.read_bytes()[:-20])
        hotlap.resume("run", steps=steps, quiet=True)
        assert [line["step"] for line in read_metrics("run")] == kept


@contextmanager
def files_of_at_most(size):
    """Writes then fail as they do on a full disk: first in part, and then with an error."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def one_error(result, message):
    (line,) = result.stderr.splitlines()
    assert result.returncode in (1, 2) and line.startswith("Error: Can't") and message in line


@pytest.mark.parametrize("size", [0, 60, 2000])
def test_a_full_disk_gives_one_error_and_loses_nothing(size, command):
    train = ["train", "toys:Aim", *TINY_ARGUMENTS, "steps=32"]
    assert command(*train, "out=run").returncode == 0
    Path("empty").mkdir()
    for words in ([*train, "out=new"], [*train, "out=empty"], ["resume", "run", "steps=64"], ["report", "run"]):
        with files_of_at_most(size):
            result = command(*words)
        one_error(result, "File too large")
    assert names() == ["empty", "run"] and not names("empty")
    assert command("resume", "run", "steps=64").returncode == 0
    assert [line["step"] for line in read_metrics("run")] == [32, 64]


def test_a_disk_that_fills_during_an_event_for_tensorboard(monkeypatch):
    from hotlap.store import metrics

    write = metrics.MetricsLog._write

    def until_full(log, event):
        with files_of_at_most(100):
            write(log, event)

    monkeypatch.setattr(metrics.MetricsLog, "_write", until_full)
    with pytest.raises(RunError, match="Can't write to run: File too large"):
        hotlap.train(Aim, **TINY, steps=32, out="run")


@pytest.mark.parametrize("name", [slow("film.gif"), slow("film.mp4")])
def test_a_video_that_does_not_fit_is_an_error(name, command):
    hotlap.train("gym:CartPole-v1", **TINY, steps=1, out="run")
    assert command("play", "run", "--video", name).returncode == 0
    size = Path(name).stat().st_size
    Path(name).unlink()
    with files_of_at_most(size - 100):
        result = command("play", "run", "--video", name)
    one_error(result, name)
    assert names() == ["run"]


def test_a_read_only_run_gives_one_error(command, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    hotlap.train(Aim, **TINY, steps=32, out="run")
    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    one_error(command("resume", "run", "steps=64"), "write to run: Read-only file system")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_an_error_but_does_not_stop_training(command, monkeypatch):
    def to_full_disk(*words):
        with monkeypatch.context() as patch, Path("/dev/full").open("w") as full:
            patch.setattr(sys, "stdout", full)
            return command(*words)

    assert to_full_disk("train", "toys:Aim", *TINY_ARGUMENTS, "steps=32", "out=run").returncode == 0
    result = to_full_disk("eval", "run", "--episodes", "1")
    assert (result.returncode, result.stderr) == (1, "Error: No space left on device.\n")


@pytest.mark.parametrize(("name", "shown"), [("速", r"\u901f"), ("\udcff", r"\udcff")], ids=["CJK", "undecodable"])
def test_a_name_that_the_terminal_cannot_encode_is_escaped(name, shown, command, monkeypatch):
    terminals = [io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminals[0])
        hotlap.train(Aim, **TINY | {"quiet": False}, steps=1, out=name)
        patch.setattr(sys, "stdout", terminals[1])
        assert command("report", name, "--output", f"{name}.html").returncode == 0
    assert all(shown in terminal.buffer.getvalue().decode() for terminal in terminals)
