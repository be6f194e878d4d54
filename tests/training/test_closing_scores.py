"""A recipe that trains in one simulation and is evaluated in another ends each run by scoring both."""

import json
from pathlib import Path

import pytest
import torch
from helpers import TINY, TINY_ARGUMENTS

import hotlap
from hotlap.config import targets
from hotlap.config.recipes import ClosingScores
from hotlap.config.saved import read_config
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import DiscreteAction, Group, Spec
from hotlap.settings import Settings
from hotlap.store.folder import RunFolder


class Ice(Settings):
    physics: str = "cheap"
    slips: list[float] = [0.25]  # noqa: RUF012
    """The slip in each slot on `exact` physics, repeated as needed. On `cheap` physics it is 0.25."""
    windy: bool = True
    breaks: bool = False
    grip: float | None = None

    def chosen(self, spec):
        return {"grip": spec.deployment["grip"]}


class IceRink(Env):
    """Each episode is one step, which pays 1, or 2 without wind."""

    usual_grip = 0.7

    def __init__(self, config, slots):
        if config.breaks and config.physics == "exact":
            raise RuntimeError("the ice is too thin")
        self.spec = Spec(
            slots=slots,
            observations={"actor": Group(shape=(1,))},
            action=DiscreteAction(classes=2),
            deployment={"grip": config.grip or self.usual_grip},
        )
        self.slips = torch.tensor(config.slips if config.physics == "exact" else [0.25]).repeat(slots)[:slots]
        self.pay = 1.0 if config.windy else 2.0

    def reset(self, seed):
        return Step.first({"actor": torch.zeros(self.spec.slots, 1)})

    def step(self, action):
        yes = torch.ones(self.spec.slots, dtype=torch.bool)
        obs, metrics = self.reset(0).obs, {"slip": self.slips}
        return Step(obs=obs, reward=self.pay * yes, terminated=yes, truncated=~yes, valid=yes, metrics=metrics)


RINK = hotlap.Recipe(
    description="",
    make_env=IceRink,
    env_config=Ice,
    evaluation={"physics": "exact", "windy": False},
    closing_scores=ClosingScores(setting="physics", tolerances={"slip": 0.05}, steps_per_episode=4),
)


@pytest.fixture(autouse=True)
def _recipe(monkeypatch):
    load = targets.load_recipe
    monkeypatch.setattr(targets, "load_recipe", lambda name: RINK if name == "rink" else load(name))


def train(**settings):
    return hotlap.train("rink", **TINY | {"steps": 64, "out": "run"} | settings)


def stored(run="run"):
    return json.loads(Path(run, "scores.json").read_text())


def test_both_scores_are_shown_and_stored_and_a_gap_says_what_to_change(command):
    result = command("train", "rink", *TINY_ARGUMENTS, "steps=64", "env.slips=[0.5]", "out=run")
    output = result.stdout + result.stderr
    assert "In 16 episodes with env.physics=cheap: return_mean 2, slip 0.25\n" in output
    assert "In 16 episodes with env.physics=exact: return_mean 2, slip 0.5\n" in output
    assert "slip is 0.5 and not 0.25" in output and "Train it with env.physics=exact." in output
    assert stored()["step"] == 64 and stored()["scores"]["env.physics=exact"] == hotlap.evaluate("run", episodes=16)


@pytest.mark.parametrize(
    ("slips", "warns"),
    [
        ([0.29], False),
        ([0.31], True),
        ([0.19], True),
        ([1.25] + [0.25] * 15, False),  # One episode in 16 makes a gap of 0.06, which may be luck.
        ([1.25] + [0.25] * 2, True),
    ],
)
def test_only_a_gap_beyond_both_tolerance_and_luck_gets_a_warning(slips, warns, caplog):
    train(env={"slips": slips})
    assert len(stored()["scores"]) == 2 and ("scores differently" in caplog.text) == warns


def test_a_run_that_trains_as_it_is_evaluated_is_scored_once():
    train(env={"physics": "exact"})
    assert list(stored()["scores"]) == ["env.physics=exact"]


def test_scores_are_only_ever_those_of_the_finished_run():
    train(steps=32)  # This is too short for ten episodes.
    assert not Path("run/scores.json").exists()
    hotlap.resume("run", steps=64, quiet=True)
    assert stored()["step"] == 64
    hotlap.resume("run", steps=448, quiet=True, callback=lambda metrics: False)
    assert not Path("run/scores.json").exists()
    hotlap.resume("run", quiet=True)
    assert stored()["step"] == 448 and stored()["scores"]["env.physics=cheap"]["episodes"] == 100


def test_only_the_last_stage_is_scored():
    train(stages=[{"name": "first"}, {"name": "second", "steps": 96, "init": "previous"}])
    assert list(Path("run").rglob("scores.json")) == [Path("run/scores.json")] and stored()["step"] == 96


def test_a_failure_in_scoring_loses_nothing(caplog):
    train(env={"breaks": True})
    assert "trained and saved, but its closing scores failed: the ice is too thin" in caplog.text
    assert hotlap.evaluate("run", episodes=1, env={"breaks": False})["return_mean"] == 2


def test_a_run_keeps_the_value_that_its_task_chose(monkeypatch):
    train(steps=32)
    monkeypatch.setattr(IceRink, "usual_grip", 0.1)
    hotlap.resume("run", steps=64, quiet=True)
    hotlap.train("run/config.yaml", out="again", quiet=True)
    assert [read_config(RunFolder.open(run)).env["grip"] for run in ("run", "again")] == [0.7, 0.7]
