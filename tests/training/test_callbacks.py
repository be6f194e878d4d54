"""Callbacks that watch a run and that act on it, and evaluation on another environment."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_state, read_metrics, slow, tiny
from toys import Aim, Constant

import hotlap
from hotlap import ConfigError, RunError
from hotlap.config.overrides import dump_yaml, read_yaml

SMALL = TINY | {"compile": "off"}


class Ladder(Constant):
    """Each episode is one step, which pays the level that the environment had when the episode began."""

    level = 0

    def reset(self, *, seed=None, options=None):
        self.reward = float(self.level)
        return super().reset(seed=seed)

    def set_level(self, level):
        self.level = level
        return level


class Curriculum:
    def on_start(self, run):
        run.call_envs("set_level", run.state.setdefault("level", 1))

    def __call__(self, metrics, run):
        run.state["level"] += 1
        run.log("copies", len(run.call_envs("set_level", level=run.state["level"])))


class Paid(hotlap.PPO):
    def observe(self, batch):
        self.pay = {"least": batch.reward[batch.valid].min(), "most": batch.reward[batch.valid].max()}
        super().observe(batch)

    def update(self, progress):
        return super().update(progress) | self.pay


def pays_five():
    return Constant(reward=5.0)


def pays_two():
    return Constant(reward=2.0)


def test_all_callbacks_are_called_with_what_they_take_and_any_stops_the_run():
    seen = []

    def optional(metrics, extra="mine"):
        seen.append(extra)
        return metrics.pop("step") < 64

    def acting(metrics, run):
        seen.append((metrics["step"], run.step, run.progress, run.folder))

    hotlap.train(Aim, **SMALL, steps=128, callback=[optional, acting, lambda *all: seen.append(len(all))], out="run")
    assert seen == ["mine", (32, 32, 0.25, Path("run")), 1, "mine", (64, 64, 0.5, Path("run")), 1]


def test_the_agent_is_a_copy_of_that_iteration_and_using_it_changes_nothing():
    agents, scores = [], []

    def look(metrics, run):
        agents.append(run.agent)
        scores.append(hotlap.evaluate(run.agent, episodes=2)["return_mean"])
        assert run.agent.value(np.zeros((3, 2), np.float32)).shape == (3,)

    watched = hotlap.train(Aim, **SMALL, steps=64, callback=look)
    assert_same_state(watched, hotlap.train(Aim, **SMALL, steps=64))
    assert_same_state(agents[0], hotlap.train(Aim, **SMALL, steps=32))
    assert scores[1] == hotlap.evaluate(watched, episodes=2)["return_mean"]


def test_a_number_is_logged_in_its_iteration_and_replaces_none_of_the_runs():
    def note(metrics, run):
        run.log("step", -1)
        if run.step == 64:
            run.log("mine", torch.tensor(0.5, requires_grad=True))

    lines = read_metrics(hotlap.train(Aim, **SMALL, steps=96, callback=note).folder)
    assert [(line["step"], line["callback/step"], line.get("mine")) for line in lines] == [
        (32, -1, None),
        (64, -1, 0.5),
        (96, -1, None),
    ]


def test_a_callback_saves_a_checkpoint():
    hotlap.train(Aim, **SMALL, steps=128, callback=lambda _, run: run.save() if run.step == 64 else None, out="run")
    assert sorted(int(path.name) for path in Path("run/checkpoints").iterdir()) == [0, 64, 128]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda _, run: run.log("many", [1, 2]), ConfigError, "a single number, but 'many'"),
        (lambda _, run: run.log("text", "1"), ConfigError, "a single number, but 'text'"),
        (lambda _, run: run.call_envs("set_levle", 1), hotlap.HotlapError, "set_levle"),
        (lambda _, run: run.state.update(seen={1}), RunError, "Can't save the set at run.state/seen"),
    ],
)
def test_a_callbacks_mistake_is_named_and_the_run_is_saved(mistake, error, message):
    with pytest.raises(error, match=message):
        hotlap.train(Ladder, **SMALL, steps=32, callback=mistake, out="run")
    assert Path("run/checkpoints/000000000000032").exists() and len(read_metrics("run")) == 1


def test_the_run_can_not_be_used_after_its_end():
    kept = []
    hotlap.train(Aim, **SMALL, steps=32, callback=lambda _, run: kept.append(run))
    with pytest.raises(ConfigError, match="has ended"):
        kept[0].call_envs("reset")


@pytest.mark.parametrize("where", [{}, slow({"subprocesses": True}), slow({"learners": 2})], ids=str)
def test_a_curriculum_goes_on_from_its_level_when_resumed(where):
    hotlap.train(Ladder, **SMALL | {"algo.name": Paid}, **where, steps=64, callback=Curriculum(), out="run")
    hotlap.resume("run", steps=128, callback=Curriculum(), quiet=True)
    # An episode that is under way keeps its level, but those that a resumed run restarts have the new one.
    lines = [(line["least"], line["most"], line["copies"]) for line in read_metrics("run")]
    assert lines == [(0, 1, 4), (1, 2, 4), (3, 3, 4), (3, 4, 4)]


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"workers": 2}, {"learners": 2}], ids=str)
def test_a_call_reaches_other_processes_and_its_error_can_be_caught(where):
    def climb(metrics, run):
        with pytest.raises(hotlap.HotlapError, match="missing"):
            run.call_envs("missing")
        assert run.call_envs("set_level", 7) == [7] * 4

    run = hotlap.train(Ladder, **tiny("dqn"), **where, compile="off", steps=320, callback=climb).folder
    assert read_metrics(run)[-1]["return_mean"] == 7


def test_resuming_without_the_curriculum_warns(caplog):
    hotlap.train(Ladder, **SMALL, steps=32, callback=Curriculum(), out="run")
    hotlap.resume("run", steps=64, quiet=True)
    assert "A callback has called this run's environments" in caplog.text


def scores(run):
    return [line.get("eval_return_mean") for line in read_metrics(run)]


def test_eval_env_alone_is_evaluated_ten_times_without_the_training_settings():
    run = hotlap.train(Constant, **SMALL, env={"reward": -1}, steps=640, eval_env=pays_five, eval_episodes=1).folder
    assert scores(run) == [None, 5] * 10 and read_metrics(run)[-1]["return_mean"] == -1


def test_best_follows_the_latest_eval_env():
    hotlap.train(Constant, **SMALL, steps=32, eval_env=pays_five, eval_episodes=1, out="run")
    hotlap.resume("run", steps=64, quiet=True)
    hotlap.resume("run", steps=224, eval_env=f"{__name__}:pays_two", quiet=True)
    assert scores("run") == [5, 5, 2, 2, 2, 2, 2]
    kept = [json.loads(path.read_text())["score"] for path in Path("run/checkpoints").glob("*/checkpoint.json")]
    assert kept == [2, 2, 2]


def test_an_unnamed_eval_env_is_given_again_or_turned_off():
    hotlap.train(Constant, **SMALL, steps=32, eval_env=lambda: Constant(3.0), eval_episodes=1, out="run")
    with pytest.raises(ConfigError, match=r"eval_env=<.*Pass it again"):
        hotlap.resume("run", steps=64)
    hotlap.resume("run", steps=64, eval_env=lambda: Constant(3.0), quiet=True)
    hotlap.resume("run", steps=96, eval_every=None, quiet=True)
    assert scores("run") == [3, 3, None]


@pytest.mark.parametrize(
    ("eval_env", "message"),
    [("gym:CartPole-v1", "eval_env=gym:CartPole-v1: "), ("gym:Nope-v1", "Unknown"), (gym.Env(), "'eval_env'")],
    ids=["spaces", "id", "instance"],
)
def test_an_unsuitable_eval_env_is_refused_at_once(eval_env, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(Constant, **SMALL, eval_env=eval_env)
    assert not list(tmp_path.iterdir())


def test_a_saved_eval_env_is_imported_only_if_recorded_or_named(command):
    hotlap.train(Constant, **SMALL, steps=32, eval_every=32, eval_episodes=1, out="run")
    word = f"eval_env={__name__}:pays_two"
    Path("run/config.yaml").write_text(dump_yaml(read_yaml(Path("run/config.yaml")) | dict([word.split("=")])))
    refused = command("resume", "run", "steps=64")
    assert refused.returncode == 2 and word in refused.stderr
    assert command("resume", "run", "steps=64", word).returncode == command("resume", "run", "steps=96").returncode == 0
    assert scores("run") == [1, 2, 2]
