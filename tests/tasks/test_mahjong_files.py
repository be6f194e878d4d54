"""Which files of a folder are read as MJAI logs."""

import os
from pathlib import Path

import pytest

from hotlap import ConfigError
from hotlap.tasks.mahjong.config import MahjongConfig


def touch(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()


def found(logs):
    return [str(file.relative_to(Path.cwd())) for file in MahjongConfig(logs=logs).input_files()["logs"]]


def test_no_logs_are_no_inputs_and_a_named_file_may_have_any_name():
    touch(".game.txt")
    assert MahjongConfig().input_files() == {} and found(".game.txt") == [".game.txt"]


def test_hidden_files_and_folders_are_left_out_unless_they_are_named():
    touch(".logs/b.MJSON", ".logs/a/c.json.gz", ".logs/._b.mjson", ".logs/.git/d.log", ".logs/notes.txt", ".logs/a.zip")
    assert found(".logs") == [".logs/a/c.json.gz", ".logs/b.MJSON"]


def test_links_are_followed_and_nothing_is_read_twice():
    touch("logs/a/1.mjson", "disk/2.mjson", "disk/deep/3.mjson", "beside.mjson")
    links = {"b": "../disk", "c": "../disk/deep", "d": "a", "e.mjson": "a/1.mjson", "a/back": "..", "up": ".."}
    for name, target in links.items():
        Path("logs", name).symlink_to(target)
    Path("disk/round").symlink_to("../logs")
    os.link("logs/a/1.mjson", "logs/f.mjson")
    assert found("logs") == ["logs/a/1.mjson", "logs/b/2.mjson", "logs/b/deep/3.mjson"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Path("logs/2024").symlink_to("../unplugged"), "2024: it is a link that leads nowhere"),
        (lambda: Path("logs/self.mjson").symlink_to("self.mjson"), r"self\.mjson: Too many levels"),
        (lambda: touch("logs/b.mjson.xz"), r"b\.mjson\.xz is not compressed with gzip"),
        (lambda: Path("logs").rename("moved"), "logs: No such file"),
    ],
)
def test_logs_that_cannot_be_read_are_not_skipped(make, message):
    touch("logs/a.mjson")
    make()
    with pytest.raises(ConfigError, match=message):
        found("logs")
