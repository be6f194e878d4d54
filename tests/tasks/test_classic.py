import json
import runpy
import sys
from pathlib import Path

import pytest
from helpers import read_metrics

import hotlap
from hotlap.config.configuring import configure
from hotlap.config.recipes import GymRecipe, load_recipe, recipe_names
from hotlap.config.saved import read_config
from hotlap.store.folder import RunFolder

ZOO = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/zoo.py"))["ZOO"]


def test_each_has_a_published_score_and_a_goal_within_a_tenth_of_it():
    assert set(ZOO) == {name for name in recipe_names() if isinstance(load_recipe(name), GymRecipe)}
    assert (ZOO["cartpole-ppo"].goal, ZOO["pendulum-sac"].goal) == pytest.approx((450, -172.7))


@pytest.mark.parametrize("name", ZOO)
def test_it_starts_and_would_end_within_the_zoos_steps(name):
    agent = hotlap.train(name, compile="off", quiet=True, callback=lambda metrics: False)
    config, iteration = read_config(RunFolder(agent.folder)), read_metrics(agent.folder)[0]["step"]
    assert config.target == name and config.algo.name == name.rpartition("-")[2]
    assert -(-config.steps // iteration) * iteration <= ZOO[name].steps


def test_it_takes_what_its_id_takes(command):
    assert command("train", "pendulum-ppo", "steps=1", "env.max_episode_steps=7", "out=run").returncode == 0
    assert command("resume", "run", "steps=1500").returncode == 0
    assert json.loads(command("eval", "run", "--json").stdout)["length_mean"] == 7
    assert "Did you mean 'env.g'" in command("train", "pendulum-ppo", "env.gg=1").stderr


@pytest.mark.parametrize(("name", "algo"), [("pendulum-ppo", "sac"), ("pendulum-sac", "ppo"), ("cartpole-ppo", "dqn")])
def test_another_algorithm_leaves_the_recipes_own_settings_out(name, algo):
    assert configure(name, {"algo": algo})[0] == configure(f"gym:{load_recipe(name).id}", {"algo": algo})[0]


def test_naming_its_own_algorithm_changes_nothing():
    assert configure("pendulum-sac", {"algo": "sac"})[0] == configure("pendulum-sac", {})[0]


def test_a_missing_simulator_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    result = command("train", "lunarlander-dqn")
    assert result.returncode == 2 and 'pip install ".[classic]"' in result.stderr
