import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import TINY, read_metrics

import hotlap

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one as a script, and returns its last line of output and its run folder."""

    def run(name, steps):
        monkeypatch.setattr(sys, "argv", [name, str(steps)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        (folder,) = Path("runs").iterdir()
        return capsys.readouterr().out.splitlines()[-1], folder

    return run


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.py"))


@pytest.mark.slow
def test_mjlab_task(example):
    pytest.importorskip("mjlab")
    printed, folder = example("mjlab_task", 4096)
    assert Path(printed) == folder / "policy.onnx" and Path(printed).exists()


def test_own_environment(example):
    printed, folder = example("own_environment", 20_000)
    first, *_, last = (line["return_mean"] for line in read_metrics(folder))
    assert last > first + 2 and ast.literal_eval(printed)["episodes"] == 100


def test_own_loss(example):
    printed, folder = example("own_loss", 2048)
    assert ast.literal_eval(printed)["length_mean"] == 200 and read_metrics(folder)[-1]["effort"] > 0


def test_own_critic_loss(example):
    printed, folder = example("own_critic_loss", 1088)
    assert ast.literal_eval(printed)["length_mean"] == 200 and read_metrics(folder)[-1]["updates"] == 88
    assert len((EXAMPLES / "own_critic_loss.py").read_text().splitlines()) < 30


def test_auxiliary_network(example):
    first, *_, last = (line["prediction_error"] for line in read_metrics(example("auxiliary_network", 8192)[1]))
    assert last < first / 4 and len((EXAMPLES / "auxiliary_network.py").read_text().splitlines()) < 40


def test_camera_only(example):
    assert ast.literal_eval(example("camera_only", 1)[0])["length_mean"] == 9


@pytest.mark.slow
def test_camera_only_learns(example):
    assert ast.literal_eval(example("camera_only", 12_000)[0])["return_mean"] > 0.5  # random play gets -0.6


def test_multi_agent(example):
    pytest.importorskip("mpe2")
    printed, folder = example("multi_agent", 1)
    assert ast.literal_eval(printed)["length_mean"] == 25 and read_metrics(folder)[0]["step"] == 3 * 16 * 64


def test_deploy_onnx(example):
    printed, folder = example("deploy_onnx", 2048)
    agent, env = hotlap.load(folder), gym.make("CartPole-v1")
    obs, total, done = env.reset(seed=0)[0], 0.0, False
    while not done:
        obs, reward, *endings, _ = env.step(agent.act(obs[None])[0])
        total, done = total + reward, any(endings)
    assert printed == f"return: {total}"


@pytest.mark.slow
def test_unitree_controller():
    """It runs without hotlap or PyTorch. An untrained policy stands, and so errs by just the commanded speed."""
    from test_unitree import own_file

    bundle = hotlap.export(hotlap.train("go2-walk", **TINY, steps=1, compile="off").folder, "unitree")
    program = "import runpy, sys; sys.modules.update(hotlap=None, torch=None); del sys.argv[0]\n"
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    given = [EXAMPLES / "unitree_controller.py", bundle, own_file(), "--seconds=2", "--delay=0.02", "--payload=2"]
    result = subprocess.run([sys.executable, "-c", program, *given], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    printed = {name: float(number) for name, number in re.findall(r"(.+): (\S+)", result.stdout)}
    assert printed["falls"] == 0 and printed["commanded speed"] > 0.3
    assert printed["velocity error"] == pytest.approx(printed["commanded speed"], abs=0.05)


def test_connect_four(example):
    pytest.importorskip("pygame")
    results = ast.literal_eval(example("connect_four", 1)[0])
    assert results["episodes"] == 200 and 0 < results["win_rate"] < 1


@pytest.mark.slow
def test_connect_four_learns(example):
    pytest.importorskip("pygame")
    assert ast.literal_eval(example("connect_four", 30_000)[0])["win_rate"] > 0.75  # random play wins half
