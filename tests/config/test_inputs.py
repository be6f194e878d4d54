"""A run keeps the files that it reads, or their hashes."""

import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import TINY, assert_same_state, read_metrics, slow
from toys import Aim, Constant

import hotlap
from hotlap import ConfigError
from hotlap.config import inputs, targets
from hotlap.envs.adapters.adapt import adapt
from hotlap.settings import File, Settings


class Wages(Settings):
    """Each line of a sheet is a number or the path of another sheet, and each step pays the total."""

    sheet: File | None = None
    extra: list[File] = []  # noqa: RUF012

    def input_files(self):
        found = {"sheet": sheets(Path(self.sheet))} if self.sheet else {}
        return found | ({"extra": [file for each in self.extra for file in sheets(Path(each))]} if self.extra else {})


def sheets(path):
    if path.is_dir():
        return sorted(path.iterdir())
    if not path.is_file():
        raise ConfigError(f"There is no sheet at {path}.")
    return [path, *(file for line in path.read_text().split() if "." in line for file in sheets(path.parent / line))]


def make_wages(config, num_envs):
    lines = [line for files in config.input_files().values() for file in files for line in file.read_text().split()]
    return adapt(lambda: Constant(sum(int(line) for line in lines if "." not in line)), num_envs)


@pytest.fixture(autouse=True)
def _recipe(monkeypatch):
    wages, load = hotlap.Recipe(description="", make_env=make_wages, env_config=Wages), targets.load_recipe
    monkeypatch.setattr(targets, "load_recipe", lambda name: wages if name == "wages" else load(name))
    write("data/main/sheet.txt", "1 ../parts/more.txt")
    write("data/parts/more.txt", "10")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def train(**settings):
    return hotlap.train(
        "wages", **TINY | {"env": {"sheet": "data/main/sheet.txt"}, "steps": 32, "out": "run"} | settings
    )


def pay(run, **settings):
    return hotlap.evaluate(run, episodes=1, **settings)["return_mean"]


@pytest.mark.parametrize("workers", [0, slow(1)])
def test_a_moved_run_uses_its_copy_of_files_that_were_edited_and_then_removed(workers, monkeypatch):
    write("one/a.txt", "100")
    write("two.txt", "1000")
    train(env={"sheet": "data/main/sheet.txt", "extra": ["one", "two.txt"]})
    write("data/parts/more.txt", "20")
    write("one/b.txt", "200")
    assert pay("run") == 1111 and pay("run", env={"sheet": "data/main/sheet.txt"}) == 1121
    shutil.rmtree("data")
    Path("elsewhere").mkdir()
    shutil.move("run", "elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    hotlap.resume("moved", steps=64, eval_every=32, eval_episodes=1, workers=workers, quiet=True)
    again = hotlap.train("moved/config.yaml", quiet=True)
    shutil.rmtree("moved")
    assert read_metrics(again.folder)[-1]["eval_return_mean"] == pay(again) == 1111


def test_runs_on_other_contents_of_one_path_are_not_reported_as_seeds(command):
    for seed, wage in enumerate(["10", "10", "20"]):
        write("data/parts/more.txt", wage)
        train(seed=seed, out=f"run{seed}")
    assert command("report", "run0", "run1", "run2").returncode == 0
    assert re.findall(r"<small>(\d+) run", Path("report.html").read_text(encoding="utf-8")) == ["2", "1"]


def test_an_edit_during_training_reaches_no_evaluation():
    train(steps=64, eval_every=32, eval_episodes=1, callback=lambda _: write("data/parts/more.txt", "20"))
    assert [line["eval_return_mean"] for line in read_metrics("run")] == [11, 11]


def test_a_file_that_is_named_by_its_absolute_path_is_checked():
    write("data/main/sheet.txt", f"1 {Path('data/parts/more.txt').absolute()}")
    train()
    write("data/main/sheet.txt", "2")
    assert pay("run") == 11
    write("data/parts/more.txt", "20")
    with pytest.raises(ConfigError, match=r"env\.sheet=.*more\.txt has changed"):
        pay("run")


def test_without_its_copy_a_process_checks_the_original():
    train()
    shutil.rmtree("run/inputs")  # as on a machine that can't see the run folder
    assert pay("run") == 11
    write("data/parts/more.txt", "20")
    with pytest.raises(ConfigError, match=r"more\.txt has changed"):
        pay("run")


def test_large_inputs_are_refused_by_name_once_they_differ_and_may_be_moved(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_COPIED_BYTES", 2)
    write("logs/a.txt", "10")
    write("logs/b.txt", "2")
    train(env={"sheet": "logs"})
    assert not Path("run/inputs").exists() and pay("run") == 12
    write("logs/c.txt", "3")
    with pytest.raises(ConfigError, match=r"c\.txt has changed or is new"):
        pay("run")
    Path("logs/c.txt").unlink()
    Path("logs/b.txt").rename("b.txt")
    with pytest.raises(ConfigError, match=r"b\.txt is gone"):
        hotlap.resume("run", steps=64)
    Path("logs").rename("archive")
    with pytest.raises(ConfigError, match=r"b\.txt is gone"):
        hotlap.resume("run", steps=64, env={"sheet": "archive"})
    Path("b.txt").rename("archive/b.txt")
    hotlap.resume("run", steps=64, env={"sheet": "archive"}, quiet=True)
    assert pay("run") == read_metrics("run")[-1]["return_mean"] == 12


def test_the_imitation_stage_keeps_its_own_files(monkeypatch):
    write("first.txt", "5")
    teacher = {"teacher": "test_inputs:idle", "horizon": 8}
    train(imitate={"steps": 32, "env": {"sheet": "first.txt"}, "algo": teacher})
    Path("first.txt").unlink()
    assert pay("run/imitation") == 5
    shutil.rmtree("run/imitation")  # as if it were killed at its start
    shutil.rmtree("run/checkpoints/000000000000032")
    monkeypatch.chdir("data")
    hotlap.resume("../run", quiet=True)
    assert [read_metrics(stage)[-1]["return_mean"] for stage in ("../run/imitation", "../run")] == [5, 11]


def idle(obs):
    return np.zeros(len(obs), int)


@pytest.mark.parametrize("role", ["teacher", "opponent"])
def test_another_run_stays_as_it_was_when_it_is_trained_on_or_removed(role):
    from games import Nim

    make_env = Aim if role == "teacher" else Nim
    hotlap.train(make_env, **TINY, **{"algo.lr": 0.1}, steps=32, checkpoint_seconds=0, out="other")
    settings = TINY | ({"algo.name": "bc", "algo.teacher": "other"} if role == "teacher" else {"opponent": "other"})
    for out in ("first", "second", "third"):
        hotlap.train(make_env, **settings, steps=32, out=out)
    expected = hotlap.resume("first", steps=128, quiet=True)
    hotlap.resume("other", steps=320, quiet=True)
    assert_same_state(hotlap.resume("second", steps=128, quiet=True), expected)
    shutil.rmtree("other")
    assert_same_state(hotlap.resume("third", steps=128, quiet=True), expected)


def test_gymnasiums_xml_file_is_kept(monkeypatch):
    model = Path(gym.__file__).parent / "envs/mujoco/assets/inverted_pendulum.xml"
    write("robot/parts.xml", model.read_text())
    write("robot/cart.xml", '<mujoco><include file="parts.xml"/></mujoco>')
    agent = hotlap.train("gym:InvertedPendulum-v5", **TINY, env={"xml_file": "./robot/cart.xml"}, steps=1, out="run")
    before = hotlap.evaluate(agent, episodes=2)
    write("robot/parts.xml", model.read_text().replace("0 0 -9.81", "0 0 -99"))
    assert hotlap.evaluate(agent, episodes=2, env={"xml_file": "./robot/cart.xml"}) != before
    monkeypatch.chdir("data")
    assert hotlap.evaluate("../run", episodes=2) == before
