"""Someone else's run is safe to open."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import TINY, TINY_ARGUMENTS, read_metrics
from toys import Aim, Constant

import hotlap
from hotlap import ConfigError
from hotlap.config.overrides import dump_yaml, merge, parse_overrides, read_yaml
from hotlap.config.trust.refusal import refusal
from hotlap.training import launching

CARTPOLE = "gym:CartPole-v1"


@pytest.fixture
def become_another_user(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))


@pytest.fixture
def trap(monkeypatch):
    """A module that leaves a file behind when it is imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("trap.py").write_text("open('sprung', 'w').close()\ndef anything(*_, **__): ...\n")
    yield
    assert sys.modules.pop("trap", None) is None and not Path("sprung").exists()


def edit(run, **changes):
    file = Path(run, "config.yaml")
    file.write_text(dump_yaml(merge(read_yaml(file), changes)), encoding="utf-8")


def printed_call(result):
    assert result.returncode == 2 and "no record" in result.stderr
    program, *words = shlex.split(result.stderr.splitlines()[-1])
    assert program == "hotlap"
    return words


@pytest.mark.parametrize(
    "changes",
    [
        {"target": "trap:anything"},
        {"target": "gym:trap:CartPole-v1"},
        {"target": "os:makedirs", "env": {"name": "sprung"}},
        {"target": "envpool:CartPole-v1"},
        {"target": "gym:Ant-v5", "env": {"xml_file": "./sprung"}},
        {"model": {"encoder": "trap:anything"}},
    ],
    ids=str,
)
def test_no_command_uses_what_an_edited_folder_names(changes, command, trap):
    hotlap.train(CARTPOLE, **TINY, steps=32, out="run")
    edit("run", **changes)
    for words in (["eval", "run"], ["play", "run", "--video", "a.gif"], ["resume", "run", "steps=64"]):
        assert printed_call(command(*words))[: len(words)] == words
    assert "no record" in command("report", "run", "--episodes", "1").stderr
    for call in (lambda: hotlap.evaluate("run"), lambda: hotlap.resume("run", steps=64)):
        with pytest.raises(ConfigError, match="no record"):
            call()
    assert hotlap.load("run").act([[0, 0, 0, 0]]).shape == (1,)


def test_resume_imports_no_algorithm_or_teacher_of_the_folders_choosing(command, trap):
    imitate = {"steps": 32, "algo": {"teacher": "toys:Aim.best", "horizon": 8}}
    hotlap.train(Aim, **TINY, steps=32, imitate=imitate, out="run")
    shutil.rmtree("run/checkpoints/000000000000032")  # as if it were stopped in its first stage
    edit("run", algo={"name": "trap:anything"}, imitate={"algo": {"teacher": "trap:anything"}, "env": {"center": 9}})
    edit("run/imitation", algo={"teacher": "trap:anything"})
    words = ["imitate.env.center=9", "algo.name=trap:anything", "algo.teacher=trap:anything"]
    assert printed_call(command("resume", "run"))[2:] == words
    assert printed_call(command("resume", "run/imitation", "steps=64"))[3:] == words[2:]


def test_an_address_is_used_only_if_recorded_or_named(command, monkeypatch):
    addresses = []

    def no_connection(address, timeout):
        addresses.append(address)
        raise ConfigError("This test has no cluster.")

    monkeypatch.setattr(launching, "opened_cluster", no_connection)
    hotlap.train(CARTPOLE, **TINY, steps=32, out="run")
    for address in ("auto", "head.invalid:6379"):
        edit("run", cluster=address)
        words = printed_call(command("resume", "run", "steps=64"))
        with pytest.raises(ConfigError, match=f"cluster='{address}'"):
            hotlap.resume("run", lambda: gym.make("CartPole-v1"), steps=64)
        assert address not in addresses and "has no cluster" in command(*words).stderr and addresses[-1] == address
    assert command("resume", "run", "steps=64", "cluster=off").returncode == 0


def test_the_printed_call_opens_a_copied_run_and_resuming_records_it(command, become_another_user):
    own = ["model.encoder=test_modules:Small", "algo=test_modules:Pulled", "env.center=2.5"]
    assert command("train", "toys:Aim", *TINY_ARGUMENTS, *own, "steps=32", "out=run").returncode == 0
    shutil.move("run", run := "it's $(a) run")
    score = command("eval", run, "--json", "--episodes", "2").stdout
    assert json.loads(score)["length_mean"] == 5  # its owner may move it

    become_another_user()
    words = printed_call(command("eval", run, "--json", "--episodes", "2"))
    assert words[5:] == ["target=toys:Aim", "env.center=2.5", "model.encoder=test_modules:Small"]
    assert command(*words).stdout == score
    for position in (5, 6, 7):  # naming one thing vouches for no other
        assert words[position] in printed_call(command(*words[:position], *words[position + 1 :]))
    with pytest.raises(ConfigError) as refused:
        hotlap.evaluate(run)
    assert eval(str(refused.value).splitlines()[-1])["length_mean"] == 5

    words = printed_call(command("resume", run, "steps=64"))
    assert "can't change 'env.center'" in command(*(word.replace("2.5", "3") for word in words)).stderr
    assert command(*words).returncode == command("resume", run, "steps=96").returncode == 0
    assert read_metrics(run)[-1]["step"] == 96


def test_naming_a_finished_run_to_resume_records_it(command, become_another_user):
    hotlap.train("toys:Constant", **TINY, env={"ending": "terminated"}, steps=32, out="run")
    Path("run/run.json").write_text('{"format": 3}')
    for partly in ([], ["target=toys:Constant", "env.ending=truncated"]):
        assert command("resume", "run", *partly).returncode == 0
        assert "no record" in command("report", "run", "--episodes", "1").stderr
    assert "has finished" in command(*printed_call(command("resume", "run", "target=toys:Constant"))).stdout
    assert command("report", "run", "--episodes", "1").returncode == 0
    become_another_user()
    assert "no record" in command("eval", "run").stderr


def test_a_function_gets_the_settings_of_ones_own_run_on_a_plain_id():
    def make_env(max_episode_steps):
        return gym.make("CartPole-v1", max_episode_steps)

    agent = hotlap.train(CARTPOLE, **TINY, env={"max_episode_steps": 3}, steps=32)
    assert hotlap.evaluate(agent, make_env, episodes=1)["length_mean"] == 3


def test_a_function_in_the_call_gets_no_arguments_from_a_strangers_folder(become_another_user, trap):
    hotlap.train(Constant, **TINY, env={"reward": 7}, steps=32, out="run")
    become_another_user()
    for call in (hotlap.evaluate, lambda *both: hotlap.resume(*both, steps=64)):
        with pytest.raises(ConfigError, match=r"make_env, env=\{'reward': 7\}"):
            call("run", lambda **settings: Constant(**settings))
    assert hotlap.evaluate("run", Constant, env={"reward": 7}, episodes=1)["return_mean"] == 7

    edit("run", target="trap:anything")
    hotlap.resume("run", Constant, env={"reward": 7}, steps=64, quiet=True)
    with pytest.raises(ConfigError, match="no record"):  # another function vouches for nothing in the folder
        hotlap.evaluate("run")


def test_the_record_is_for_one_run_and_its_exact_arguments():
    for out in ("first", "second"):
        hotlap.train(Constant, **TINY, env={"reward": len(out), "length": 1}, steps=1, out=out)
    edit("first", env={"reward": 6})
    with pytest.raises(ConfigError, match="no record"):
        hotlap.evaluate("first")
    assert hotlap.evaluate("second", episodes=1)["return_mean"] == 6


def test_recipes_and_plain_ids_open_freely_but_text_for_a_third_partys_id_does_not(become_another_user, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Constant-v0", entry_point="toys:Constant")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    runs = {
        "cartpole-ppo": {},
        "gym:FrozenLake-v1": {"map_name": "8x8", "is_slippery": False},
        "gym:Constant-v0": {"reward": 3},
    }
    agents = [hotlap.train(target, **TINY, compile="off", env=env, steps=1) for target, env in runs.items()]
    worded = hotlap.train("gym:Constant-v0", **TINY, env={"reward": 3, "ending": "terminated"}, steps=1)
    assert hotlap.evaluate(worded, episodes=1)["return_mean"] == 3
    become_another_user()
    assert [hotlap.evaluate(agent.folder, episodes=1)["episodes"] for agent in agents] == [1, 1, 1]
    with pytest.raises(ConfigError, match=r"env=\{'ending': 'terminated'\}"):
        hotlap.evaluate(worded)


def test_the_record_shows_nothing_and_training_needs_no_home(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    hotlap.train(Constant, **TINY, env={"ending": "truncated"}, steps=1)
    (entry,) = Path("home/.local/state/hotlap/trained").iterdir()
    assert len(bytes.fromhex(entry.name)) == 32 and not entry.read_bytes() and not caplog.text

    monkeypatch.setenv("HOME", os.devnull)
    agent = hotlap.train(Constant, **TINY, env={"reward": 2}, steps=1)
    assert "can't be recorded" in caplog.text and hotlap.evaluate(agent, episodes=1)["return_mean"] == 2


@pytest.mark.parametrize(
    "env",
    [
        {"a": "$(touch x); 'b' \"c\"", "b": "line\nbreak \x1b[2K \u202e \U0001f600", "c": "", "d": "off", "e": "1e3"},
        {"a": None, "b": [1, 1e-8, 1e20, True, "x, y"], "c": {"d": {"e": -1}}, "f": {}, "g": "a:b", "h": "/x/y.z"},
        {"odd=key \x1b": 1, "--json": "a: b"},
    ],
)
def test_a_printed_call_is_one_harmless_line_that_means_the_same(env):
    _, line, python = str(refusal("eval", Path("run"), {"target": "a:b; rm\n", "env": env})).split("\n")
    assert line.isascii() and line.isprintable() and python.isascii() and python.isprintable()
    assert parse_overrides(shlex.split(line)[3:]) == {"target": "a:b; rm\n", "env": env}


def test_resume_writes_through_no_link():
    hotlap.train(CARTPOLE, **TINY, steps=32, out="run")
    Path("run/metrics.jsonl").unlink()
    Path("mine.txt").write_text("precious\n")
    Path("run/metrics.jsonl").symlink_to("../mine.txt")
    hotlap.resume("run", steps=64, quiet=True)
    assert Path("mine.txt").read_text() == "precious\n" and [line["step"] for line in read_metrics("run")] == [64]
