import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY, TINY_ARGUMENTS, assert_same_state, finish, read_metrics, start
from toys import Aim, Constant, Scripted

import hotlap
from hotlap import ConfigError
from hotlap.config.overrides import dump_yaml, parse_overrides, read_yaml
from hotlap.evaluation import tally
from hotlap.training.display import Display

CARTPOLE = "gym:CartPole-v1"


def test_train_eval_and_retrain_from_the_saved_config(command):
    trained = command("train", CARTPOLE, *TINY_ARGUMENTS, "steps=1e2", "env.max_episode_steps=5e0", "out=007")
    assert (trained.returncode, trained.stderr) == (0, "")
    assert "step 128/100" in trained.stdout and "\x1b" not in trained.stdout
    wanted = {"step", "updates", "seconds", "return_mean", "kl", "clip_fraction", "entropy", "explained_variance"}
    assert wanted <= set(read_metrics("007")[0])
    assert "auto" not in Path("007/config.yaml").read_text()

    results = json.loads(command("eval", "007", "--json", "--episodes", "3").stdout)
    assert results == {"episodes": 3, "return_mean": 5, "return_sem": 0, "length_mean": 5}
    assert json.loads(command("eval", "007", "--json", "env.max_episode_steps=2").stdout)["length_mean"] == 2

    assert command("train", "007/config.yaml", "out=again").returncode == 0
    assert_same_state(hotlap.load("again"), hotlap.load("007"))


def test_a_module_in_the_working_folder_is_a_target(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_task.py").write_text("from toys import chatty as make\n")
    assert command("train", "my_task:make", *TINY_ARGUMENTS, "steps=1").returncode == 0
    (run,) = Path("runs").iterdir()
    assert json.loads(command("eval", run, "--json").stdout)["episodes"] == 100


def test_list_names_the_recipes(command):
    names = [line.split()[0] for line in command("list").stdout.splitlines()]
    assert names == sorted(names) and len(names) == 26 and {"cartpole-ppo", "drive", "go1-walk", "mahjong"} < set(names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["go1-wlak"], "Did you mean 'go1-walk'"),
        (["CartPole-v1"], "Did you mean 'gym:CartPole-v1'"),
        (["gym:CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["gym:CartPole-v9"], "CartPole-v1"),
        (["gym:"], "Can't make"),
        (["gym:a:b:c"], "gym:module:ID"),
        (["gym:Pendulum-v1", "env.g=abc"], "can't step with env.g"),
        (["missing.yaml"], "missing.yaml: No such file"),
        (["nowhere:make"], "no module named 'nowhere'"),
        (["toys:Aimm"], "Did you mean 'Aim'"),
        (["./toys.py:Aim"], "package.module:factory"),
        (["builtins:object"], "returned a object"),
        (["toys:Aim", "env.centre=1"], "Did you mean 'env.center'"),
        (["toys:Scripted", "num_envs=3"], "already a batch of 4"),
        (["gym:Pendulum-v1", "env.gg=1"], "Did you mean 'env.g'"),
        ([CARTPOLE, "step=1"], "Did you mean 'steps'"),
        ([CARTPOLE, "lr=0.1"], "Did you mean 'algo.lr'"),
        ([CARTPOLE, "algo.gama=0.9"], "Did you mean 'algo.gamma'"),
        ([CARTPOLE, "algo.gamma=1.5"], "Bad value 1.5 for 'algo.gamma'"),
        ([CARTPOLE, "algo.lr=.nan"], "'algo.lr'"),
        ([CARTPOLE, "algo=ppp"], "Did you mean 'ppo'? Your own is package.module:Class"),
        ([CARTPOLE, "steps=0"], "'steps'"),
        ([CARTPOLE, "steps=1.5"], "'steps'"),
        ([CARTPOLE, "steps=true"], "'steps'"),
        ([CARTPOLE, "steps"], "KEY=VALUE"),
        ([CARTPOLE, "seed=-1"], "'seed'"),
        ([CARTPOLE, "num_envs=0"], "'num_envs'"),
        ([CARTPOLE, "model=big"], "model.KEY=VALUE"),
        ([CARTPOLE, "model.hidden=[64,0]"], "'model.hidden'"),
        ([CARTPOLE, "model.hidden=[64"], "Can't read the value of 'model.hidden'"),
        ([CARTPOLE, "model.actor_groups=ob"], "Did you mean 'obs'"),
        ([CARTPOLE, "algo.minibatches=1e6"], "more than a rollout's"),
        ([CARTPOLE, "algo.horizon=1e12"], "A rollout needs about"),
        ([CARTPOLE, "compile=reduce-overhead"], "CUDA graphs"),
        ([CARTPOLE, "compile=max-autotune"], "CUDA graphs"),
        ([CARTPOLE, "cluster=ray://head:10001"], "HOST:PORT"),
        ([CARTPOLE, "out=/dev/null/run"], "Can't create a run"),
        (["go1-walk", "env.rewards.gate=1"], "Did you mean 'env.rewards.gait'"),
        (["go1-walk", "env.physics=exact"], "'fast' or 'reference'"),
        (["go1-walk", "env.commands.forward=[1,-1]"], "[low, high]"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing(command, tmp_path, arguments, message):
    result = command("train", *arguments)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_or_device_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "mjbatch", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for arguments, message in (
        (["go1-walk"], 'pip install ".[robots]"'),
        ([CARTPOLE, "device=cuda"], "no CUDA device"),
    ):
        result = command("train", *arguments)
        assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "elsewhere"], "no run folder"),
        (["resume", "."], "not a hotlap run"),
        (["eval", "run", "--episodes", "0"], "'episodes'"),
        (["eval", "run", "--checkpoint", "first"], "'last' or 'best'"),
        (["eval", "run", "algo.lr=1"], "Unknown key 'algo'"),
        (["export", "run", "--format", "onxx"], "Did you mean 'onnx'"),
        (["export", "run", "--output", "run"], "is a folder"),
        (["export", "run", "--output", "run/config.yaml"], "part of a run"),
        (["play", "run", "--video", "out.txt"], ".mp4 or .gif"),
        (["play", "run", "--video", "out.mp4"], "render_mode='rgb_array'"),
        (["train", "toys:Aim", "out=run"], "never overwrites"),
    ],
)
def test_mistakes_around_an_existing_run(command, tmp_path, arguments, message):
    hotlap.train(Aim, **TINY, steps=1, out="run")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    result = command(*arguments)
    assert result.returncode == 2 and message in result.stderr
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_failure_while_running_exits_with_1(command):
    result = command("train", "toys:poisoned", *TINY_ARGUMENTS, "steps=100")
    assert result.returncode == 1
    assert result.stderr == "Error: Non-finite observation 'seen' at step 20, slot 2, element 1: nan.\n"


def test_values_mean_what_they_look_like():
    typed = [
        "a=1e6",
        "b=3e-4",
        "c=010",
        "d=1:30",
        "e=2026-01-01",
        "f=1_000",
        "g=off",
        "h=[1e3, .5]",
        "i.j=None",
    ]
    expected = {"a": 10**6, "b": 3e-4, "c": 10, "d": "1:30", "e": "2026-01-01", "f": 1000, "g": False, "h": [1000, 0.5]}
    assert repr(parse_overrides(typed)) == repr(expected | {"i": {"j": None}})


def test_text_that_looks_like_a_number_survives_the_config_file():
    values = {"env": {"a": "1e6", "b": "None", "c": "off", "d": 1e-8, "e": 1e20, "f": "é: #"}}
    Path("config.yaml").write_text(dump_yaml(values), encoding="utf-8")
    assert read_yaml(Path("config.yaml")) == yaml.safe_load(dump_yaml(values)) == values


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_yaml_file_as_people_save_it(encoding, newline):
    text = (
        "# café\ntarget: toys:Aim\nsteps: 1e1\ncompile: off\nalgo: ppo\nalgo.lr: 3e-4\nmodel:\n  hidden: 8, 8\nenv:\n"
    )
    Path("my run.YML").write_text(text, encoding=encoding, newline=newline)
    saved = read_yaml(hotlap.train("my run.YML", seed=4, quiet=True).folder / "config.yaml")
    chosen = (saved["steps"], saved["seed"], saved["compile"], saved["algo"]["lr"], saved["model"]["hidden"])
    assert chosen == (10, 4, "off", 3e-4, [8, 8])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("steps: 5", "names no target"),
        ("target: a\nsteps: 1\nsteps: 2", "line 3: 'steps' is given twice"),
        ("algo:\n\tlr: 1", "line 2"),
        ("target: !!python/name:os.getcwd", "constructor"),
        ("a: &a [*a]", "nested 16 deep"),
        ("a: " + "[" * 2000, "nested more than 16"),
        ("#" * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_yaml_file_names_the_cause(text, message):
    Path("run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        hotlap.train("run.yaml")


def test_typed_configs_work_like_dicts():
    typed = {"algo": hotlap.PPOConfig(**TINY["algo"]), "model": hotlap.ModelConfig(hidden=[16])}
    assert_same_state(hotlap.train(Aim, **TINY | typed, steps=32), hotlap.train(Aim, **TINY, steps=32.0))


def test_an_agent_takes_a_bare_array_only_where_that_is_clear():
    agent = hotlap.train(Scripted, **TINY, **{"model.actor_groups": "seen"}, steps=1)
    seen = torch.zeros(5, 3)
    assert agent.act(seen).shape == (5, 2)
    assert agent.value({"seen": seen, "secret": torch.zeros(5, 2)}).shape == (5,)
    with pytest.raises(ConfigError, match="Pass a dict with: seen, secret"):
        agent.value(seen)
    with pytest.raises(ConfigError, match=r"batch of shape \(n, 3\), not \(3,\)"):
        agent.act(seen[0])


def test_evaluation_gives_up_on_endless_episodes(monkeypatch):
    monkeypatch.setattr(tally, "MAX_EPISODE_STEPS", 50)
    agent = hotlap.train(Constant, **TINY, env={"ending": "never"}, steps=1)
    assert read_metrics(agent.folder)[0]["return_mean"] is None
    with pytest.raises(hotlap.RunError, match="time limit"):
        hotlap.evaluate(agent, episodes=1)


def test_a_terminal_gets_a_live_panel_in_which_text_stays_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal()
    display = Display(terminal)
    with display.showing(0, 1000):
        display.update({"step": 500, "seconds": 2.0, "steps_per_second": 250.0, "[bold]mine": 0.125}, last=False)
    assert all(text in terminal.getvalue() for text in ("step 500/1,000", "00:02 left", "[bold]mine", "0.125", "\x1b["))


LEAVES_A_FILE_OPEN = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

LOG = open("log.txt", "w")

class Logging(CartPoleEnv):
    def close(self):
        LOG.write("closed")

gymnasium.register("Logging-v0", Logging)
"""


@pytest.mark.slow
def test_a_file_that_an_environment_leaves_open_is_written_at_exit():
    Path("leaving.py").write_text(LEAVES_A_FILE_OPEN)
    result = finish(start("train", "gym:leaving:Logging-v0", *TINY_ARGUMENTS, "steps=32", "compile=off"))
    assert result.returncode == 0, result.stderr
    assert Path("log.txt").read_text() == 4 * "closed"


def test_help_imports_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hotlap", "--help"], capture_output=True, text=True
    )
    assert "train" in result.stdout and "torch" not in result.stderr


def test_every_public_name_resolves():
    assert [getattr(hotlap, name).__name__ for name in hotlap.__all__] == hotlap.__all__
