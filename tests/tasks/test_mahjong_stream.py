"""Logs as a stream: shared among collectors, held out, and checked as they are read."""

from collections import Counter
from pathlib import Path

import pytest
from helpers import assert_same_state, read_metrics
from mahjong_games import as_lines, play

import hotlap
from hotlap import ConfigError, RunError
from hotlap.store.folder import RunFolder
from hotlap.tasks.mahjong import files
from hotlap.tasks.mahjong.logs import stream
from hotlap.tasks.mahjong.logs.stream import LogStream

SMALL = {"workers": 0, "num_envs": 2, "quiet": True, "precision": "fp32", "env.logs": "logs"}
SMALL |= {"model.resnet": {"blocks": 1, "channels": 4, "features": 4}}
SMALL |= {"algo": {"name": "bc", "horizon": 128, "minibatches": 2, "schedule": "constant"}}


@pytest.fixture(scope="module")
def texts():
    return [as_lines(play(seed)[1]) for seed in range(44)]


@pytest.fixture
def logs(texts, monkeypatch):
    """A file for each game, which are too many to copy."""
    monkeypatch.setattr(files, "FEW_BYTES", 10_000)
    Path("logs").mkdir()
    for number, text in enumerate(texts):
        Path(f"logs/{number:02}.mjson").write_text(text)
    return Path("logs")


def walls(source, count):
    return Counter(source.draw(seed)[0].wall for seed in range(count))


@pytest.mark.parametrize("in_one_file", [False, True])
def test_readers_divide_the_games_and_none_reads_those_held_out(logs, texts, in_one_file):
    Path("all.mjson").write_text("".join(texts))
    first, second = (LogStream(Path("all.mjson") if in_one_file else logs, "single") for _ in range(2))
    first.take_share(0, 2, 0.2)
    second.take_share(1, 2, 0.2)
    shares = [set(walls(first, 150)), set(walls(second, 150)), {hand.wall for (hand,) in first.held_out_episodes()}]
    assert sum(map(len, shares)) == len(set.union(*shares)) == 44 and min(map(len, shares)) > 3


def test_only_the_first_files_are_read_at_the_start_and_memory_is_bounded(logs, monkeypatch):
    monkeypatch.setattr(stream, "MIXED_HANDS", 6)
    Path("logs/00.mjson").write_text(as_lines(play(0, mode="east")[1]))
    source = LogStream(logs, "single")
    assert (source.state_dict()["hashes"] > 0).sum() == 20
    assert len(walls(source, 120)) > 44 and 0 < len(source.state_dict()["buffer"]) < 15


def test_a_file_that_changes_between_passes_is_refused(logs, texts):
    source = LogStream(logs, "single")
    walls(source, 44)
    Path("logs/30.mjson").write_text(texts[0])
    with pytest.raises(RunError, match=r"30\.mjson has changed"):
        walls(source, 44)


def test_a_bad_file_saves_the_run_and_stops_it_and_the_run_goes_on_once_it_is_mended(logs, texts):
    Path("logs/43.mjson").write_text(texts[43].replace('"dahai"', '"dahia"', 1))
    with pytest.raises(ConfigError, match=r"(?s)43\.mjson, line 4: .*continue with: hotlap resume"):
        hotlap.train("mahjong", **SMALL, held_out=0, steps=5000, out="run")
    saved = int(RunFolder.open("run").checkpoints.load().path.name)
    assert saved == read_metrics("run")[-1]["step"] > 0
    Path("logs/43.mjson").unlink()
    hotlap.resume("run", steps=saved + 1, quiet=True)
    assert read_metrics("run")[-1]["step"] > saved


def test_a_few_logs_are_all_checked_before_a_run_copies_them(logs, texts, monkeypatch):
    monkeypatch.setattr(files, "FEW_BYTES", 10**6)
    Path("logs/43.mjson").write_text(texts[43][:-50])
    with pytest.raises(ConfigError, match=r"43\.mjson, line"):
        hotlap.train("mahjong", **SMALL, out="run")
    assert not Path("run").exists()


def test_a_run_reports_its_held_out_accuracy_and_resumes_exactly(logs, caplog):
    whole, half = (hotlap.train("mahjong", **SMALL, steps=steps) for steps in (768, 256))
    assert_same_state(hotlap.resume(half.folder, steps=768, quiet=True), whole)
    assert 0 < read_metrics(whole.folder)[-1]["held_out_accuracy"] < 1 and not caplog.text
