"""Runs that learn from `data`, or fill their replay with it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_state, read_metrics, slow

import hotlap
from hotlap import ConfigError
from hotlap.config.saved import read_config
from hotlap.store.folder import RunFolder

EPISODES, LENGTH = 20, 6
SMALL = {"model": {"hidden": [16]}, "quiet": True}
BC = SMALL | {"num_envs": 8, "algo": {"name": "bc", "horizon": 8, "epochs": 2, "minibatches": 2, "lr": 0.02}}
REPLAY = {"horizon": 8, "batch_size": 16, "updates_per_step": 0.25}
IQL = SMALL | {"algo": REPLAY | {"name": "iql"}}


class Echo(gym.Env):
    """Pays for repeating the observation. Every step is counted."""

    steps = 0
    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.shown = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        Echo.steps, self.age = Echo.steps + 1, self.age + 1
        reward, self.shown = -float(np.abs(action - self.shown).sum()), -self.shown
        return self.shown, reward, False, self.age == LENGTH, {}


def record(path, act=lambda obs: obs):
    """Save EPISODES episodes of `Echo`, which are 120 transitions."""
    obs = np.random.default_rng(0).uniform(-1, 1, (EPISODES, 1, 1)) * (-1) ** np.arange(LENGTH)[:, None]
    last, rows = np.tile(np.arange(LENGTH) == LENGTH - 1, EPISODES), obs.reshape(-1, 1)
    flags = {"terminals": np.zeros(len(rows)), "timeouts": last}
    np.savez(
        path,
        observations=rows,
        next_observations=-rows,
        actions=act(obs).reshape(len(rows), -1),
        rewards=np.ones(len(rows)),
        **flags,
    )
    return str(path)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return record(tmp_path_factory.mktemp("data") / "echo.npz")


@pytest.fixture(scope="module")
def clone(logs, tmp_path_factory):
    return hotlap.train(data=logs, **BC, steps=1280, out=tmp_path_factory.mktemp("runs") / "clone")


def test_a_clone_needs_no_simulator(clone):
    lines = read_metrics(clone.folder)
    assert lines[-1]["held_out_error"] < 0.01 < lines[0]["held_out_error"]
    assert {line["return_mean"] for line in lines} == {None}
    assert clone.act(np.float32([[0.5]])).item() == pytest.approx(0.5, abs=0.15)
    least = min(lines, key=lambda line: line["held_out_error"])
    assert int(RunFolder(clone.folder).checkpoints.load("best").path.name) == least["step"]


def test_iql_is_not_ranked_by_how_well_it_copies(logs):
    checkpoints = RunFolder(hotlap.train(data=logs, **IQL, steps=64, checkpoint_seconds=0).folder).checkpoints
    assert checkpoints.load("best").path == checkpoints.load("last").path
    assert checkpoints.load().training["progress"]["score"] is None


def test_such_a_run_is_evaluated_wherever_its_actions_fit(clone, command):
    assert hotlap.evaluate(clone, Echo, episodes=2)["return_mean"] > -1
    for verb, *more in (["eval"], ["play", "--video", "run.gif"]):
        assert "no environment. Give one" in command(verb, clone.folder, *more).stderr


@pytest.mark.slow
def test_its_report_shows_the_held_out_error(clone, command):
    assert command("report", clone.folder).returncode == 0 and "held-out episodes" in Path("report.html").read_text()


def test_the_command_line_needs_no_target(command):
    record("choices.npz", lambda obs: obs > 0)
    result = command("train", "algo=bc", "data=choices.npz", "steps=1", "algo.epochs=1", "algo.minibatches=1")
    assert "inferred from the data: 'obs' is float32 [1]; 'action' is discrete, with 2 choices" in result.stdout
    assert "108 steps in 18 episodes" in result.stdout and "held-out error" in result.stdout
    (line,) = read_metrics(next(Path("runs").glob("choices-*")))
    assert line["held_out_accuracy"] == pytest.approx(1 - line["held_out_error"])
    assert "No problems found" in command("check", "algo=bc", "data=choices.npz").stdout


@pytest.mark.parametrize("settings", [slow(BC), IQL], ids=["bc", "iql"])
def test_held_out_episodes_are_never_learned_from(settings):
    def spoiled(obs):
        return np.where(np.isin(np.arange(EPISODES), held)[:, None, None], 2.0, obs)

    held, fixed = np.random.RandomState(0).permutation(EPISODES)[:2], {"steps": 128, "eval_every": None}
    clean, other = (
        hotlap.train(Echo, data=record(f"{number}.npz", act), **settings, **fixed)
        for number, act in enumerate([lambda obs: obs, spoiled])
    )
    assert_same_state(clean, other)
    assert read_metrics(other.folder)[-1]["held_out_error"] > read_metrics(clean.folder)[-1]["held_out_error"]


def test_a_target_is_only_evaluated_in(logs):
    Echo.steps = 0
    agent = hotlap.train(Echo, data=logs, **IQL, steps=160, eval_episodes=1)
    lines = read_metrics(agent.folder)
    assert sum("eval_return_mean" in line for line in lines) == 10 and Echo.steps == 10 * LENGTH
    assert {line["replay_rows"] for line in lines} == {108}
    assert (lines[0]["step"], lines[0]["updates"]) == (8, 2)


SAC = SMALL | {"target": "batched:Pendulum-v1", "algo": REPLAY | {"name": "sac", "warmup_steps": 8, "n_step": 3}}


@pytest.mark.parametrize(
    "settings",
    [slow(BC | {"model": {"hidden": [16], "memory": "gru", "memory_size": 4}}), IQL, SAC],
    ids=["bc", "iql", "sac"],
)
@pytest.mark.parametrize("stop", [slow(0), 64])
def test_resuming_is_exact(settings, stop):
    def interrupt(metrics):
        return metrics["step"] < stop

    def fail(metrics, run): ...

    fail.on_start = lambda run: 1 / 0
    rng = np.random.default_rng(0)
    rows = {"observations": rng.normal(size=(50, 3)), "actions": rng.uniform(-2, 2, 50), "rewards": rng.normal(size=50)}
    np.savez("logs.npz", **rows, terminals=np.arange(50) % 7 == 6)
    whole = hotlap.train(**settings, data="logs.npz", steps=128)
    if stop:
        hotlap.train(**settings, data="logs.npz", steps=128, callback=interrupt, out="part")
    else:
        with pytest.raises(ZeroDivisionError):
            hotlap.train(**settings, data="logs.npz", steps=128, callback=fail, out="part")
    assert_same_state(hotlap.resume("part", quiet=True), whole)
    assert read_metrics("part")[-1].get("replay_rows") == read_metrics(whole.folder)[-1].get("replay_rows")


def test_a_run_resumes_only_on_the_data_that_it_began_with():
    hotlap.train(data=record("logs.npz"), **BC, steps=1, out="run")
    Path("logs.npz").rename("moved.npz")
    record("logs.npz", lambda obs: obs / 2)
    for target in (None, Echo):
        with pytest.raises(ConfigError, match="npz has changed"):
            hotlap.resume("run", target, steps=128)
    hotlap.resume("run", steps=128, data="moved.npz", quiet=True)
    assert read_config(RunFolder.open("run")).data == str(Path("moved.npz").absolute())
    with pytest.raises(ConfigError, match="npz has changed"):
        hotlap.resume("run", steps=256, data="logs.npz")


@pytest.mark.parametrize("name", ["sac", slow("td3"), "dqn"])
def test_data_fills_replay_before_the_first_step(name):
    data = record("logs.npz", (lambda obs: obs > 0) if name == "dqn" else (lambda obs: obs))
    algo = REPLAY | {"name": name, "n_step": 1}
    agent = hotlap.train(Echo, data=data, env={"discrete": name == "dqn"}, algo=algo, num_envs=2, steps=32, **SMALL)
    assert [(line["step"], line["replay_rows"]) for line in read_metrics(agent.folder)] == [(16, 136), (32, 152)]
    assert agent.state_dict()["inputs.0.normalizer.moments.count"] == 152


@pytest.mark.parametrize("name", ["sac", slow("td3")])
def test_a_run_that_starts_from_a_clone_does_not_play_at_random(name, clone, logs):
    algo = {"name": name, "lr": 1e-6, "updates_per_step": 0.05}
    agent = hotlap.train(Echo, data=logs, init=clone.folder, algo=algo, steps=64, quiet=True)
    assert read_config(RunFolder(agent.folder)).algo.warmup_steps == 0
    assert hotlap.evaluate(agent, episodes=2)["return_mean"] > -1


@pytest.mark.parametrize("name", ["sac", slow("ppo")])
def test_imitation_clones_the_data_first(name, logs):
    stage = {"steps": 1280, "num_envs": 8, "algo": BC["algo"]}
    algo = {"name": name, "lr": 1e-6, "horizon": 8}
    agent = hotlap.train(Echo, data=logs, imitate=stage, algo=algo, steps=8, **SMALL)
    assert read_metrics(agent.folder / "imitation")[-1]["held_out_error"] < 0.01
    assert hotlap.evaluate(agent, episodes=2)["return_mean"] > -1
    assert read_metrics(agent.folder)[0].get("replay_rows") == (128 if name == "sac" else None)


def test_a_branch_keeps_its_data_and_takes_new_data_whole(logs):
    old = hotlap.train(data=logs, **IQL, steps=16).folder
    assert read_metrics(hotlap.train(branch=str(old), quiet=True).folder)[0]["replay_rows"] == 108
    assert read_metrics(hotlap.train(branch=str(old), held_out=0.5, quiet=True).folder)[0]["replay_rows"] == 60


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (Echo, {"algo": "ppo"}, "algo=ppo learns from its own actions.*algo=bc and algo=iql"),
        (Echo, {"algo": "pqn"}, "algo=pqn learns from its own actions"),
        (Echo, {"algo": "iql", "data": None}, "algo=iql learns only from recorded episodes"),
        (None, {"algo": "bc", "data": None}, "Give a target"),
        (None, {"algo": "sac"}, "needs a target. algo=iql"),
        (None, {"algo": "bc", "eval_every": 10}, "Give a target or eval_env"),
        (None, {"algo": "bc", "env.level": 2}, "has no effect, as the run has no target"),
        (None, {"algo": "bc", "workers": 2}, "workers has no effect, as the run learns only from data"),
        (None, {"algo": "iql", "algo.warmup_steps": 5}, "algo.warmup_steps has no effect"),
        (None, {"algo": "bc", "data": "missing.npz"}, "missing.npz: There is no such file"),
        (Echo, {"algo": "bc", "algo.teacher": np.sign}, "from data or from algo.teacher"),
        (Echo, {"algo": "sac", "algo.her": True}, "can't go with data"),
        (Echo, {"algo": "sac", "held_out": 0.5}, "held_out has no effect"),
        (Echo, {"algo": "sac", "algo.horizon": 4, "algo.buffer_size": 100}, "too small for data=.*141 rows"),
        (Echo, {"algo": "dqn", "env.discrete": True}, "'actions' has .* in row 0"),
    ],
)
def test_what_cannot_serve_is_refused_before_there_is_a_folder(target, settings, message, logs):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(target, **{"data": logs} | settings)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_clone_with_memory_recalls_what_it_no_longer_sees():
    cue = np.random.default_rng(0).integers(2, size=(200, 1))
    obs = np.where(np.arange(4) == 0, 2.0 * cue - 1, 0.0).reshape(-1, 1)
    ends = np.tile(np.arange(4) == 3, 200)
    np.savez("cues.npz", observations=obs, actions=cue.repeat(4), rewards=np.zeros(800), terminals=ends)
    model = {"hidden": [16], "memory": "gru", "memory_size": 8}
    agent = hotlap.train(data="cues.npz", **BC | {"model": model}, steps=2560)
    assert read_metrics(agent.folder)[-1]["held_out_accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("settings", [BC, IQL], ids=["bc", "iql"])
def test_several_learners_share_the_data(settings, logs):
    one, two = (hotlap.train(data=logs, **settings, steps=64, learners=count, precision="fp32") for count in (1, 2))
    name = "inputs.0.normalizer.moments.mean"
    torch.testing.assert_close(two.state_dict()[name], one.state_dict()[name])
    assert read_metrics(hotlap.resume(two.folder, steps=128, quiet=True).folder)[-1]["step"] == 128


@pytest.mark.slow
def test_seeds_and_a_profile_need_no_target(logs, command):
    given = ["algo=iql", f"data={logs}", "steps=64", "model.hidden=8", "compile=off"]
    assert "Mean held-out error of 2 of 2 seeds" in command("train", *given, "seeds=1,2", "jobs=1").stdout
    assert "The bottleneck is update" in command("profile", *given, "--seconds", "0.1").stdout
