"""Where settings come from, and which of them count as the user's changes."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from helpers import TINY, assert_same_state, tiny
from pydantic import BaseModel
from toys import Aim, Constant, Echo

import hotlap
from hotlap import ConfigError
from hotlap.config.configuring import configure
from hotlap.config.overrides import dump_yaml, merge, parse_overrides, read_yaml
from hotlap.config.recipes import load_recipe
from hotlap.config.run_config import Imitation
from hotlap.nn.config import CNNConfig


class Careful(hotlap.PPOConfig):
    lr: float = 1e-3  # PPO's own default, and not that of cartpole-ppo
    gamma: float = 0.5


class CarefulPPO(hotlap.PPO):
    class Config(Careful):
        patience: int = 3


@pytest.mark.parametrize("algo", [Careful(), CarefulPPO, CarefulPPO.Config(name=CarefulPPO)])
def test_the_defaults_of_a_subclass_outrank_a_recipe_and_yield_to_a_key(algo):
    chosen = configure("cartpole-ppo", {"algo": algo})[0].algo
    assert (chosen.lr, chosen.gamma, chosen.epochs) == (1e-3, 0.5, 8)
    assert configure("cartpole-ppo", {"algo.gamma": 0.7, "algo": algo})[0].algo.gamma == 0.7


def test_subclasses_of_the_other_sections_keep_their_defaults_too():
    class Eyes(CNNConfig):
        features: int = 7

    class Narrow(hotlap.ModelConfig):
        hidden: tuple[int, ...] = (5,)
        cnn: CNNConfig = Eyes()

    class Brief(hotlap.BCConfig):
        epochs: int = 2

    class Lesson(Imitation):
        steps: int = 77
        algo: hotlap.BCConfig = Brief()

    class Dense(load_recipe("mahjong").env_config):
        progress: float = 0.125

    config = configure("mahjong", {"model": Narrow(), "imitate": Lesson(), "env": Dense()})[0]
    assert (config.model.hidden, config.model.cnn.features, config.model.activation) == ((5,), 7, "relu")
    assert (config.imitate.steps, config.imitate.algo.epochs, config.imitate.algo.minibatches) == (77, 2, 16)
    assert config.env == {"progress": 0.125}


def test_a_model_of_a_factorys_arguments_gives_its_defaults():
    class Arguments(BaseModel):
        reward: float = 4.0

    assert configure(Constant, {"env": Arguments()})[0].env == {"reward": 4.0}


def test_a_subclass_is_refused_a_setting_that_no_algorithm_reads():
    with pytest.raises(ConfigError, match=r"Unknown key 'algo\.patience'"):
        configure(Aim, {"algo": CarefulPPO.Config()})


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        (("algo.lr", 0.1), ("algo", {"lr": 0.2}), "algo.lr"),
        (("algo", "sac"), ("algo.name", "dqn"), "algo.name"),
        (("model", {"cnn.features": 4}), ("model.cnn", {"features": 8}), "model.cnn.features"),
        (("imitate", False), ("imitate.steps", 5), "imitate"),
        (("env.goal", 1), ("env.goal.x", 2), "env.goal"),
    ],
)
def test_a_key_with_two_values_is_refused_in_any_spelling_and_order(first, second, key):
    for pairs in ([first, second], [second, first]):
        Path("run.yaml").write_text(dump_yaml({"target": "toys:Aim", **dict(pairs)}))
        for read in (
            partial(configure, "run.yaml", {}),
            partial(configure, Aim, dict(pairs)),
            partial(parse_overrides, [f"{name}={value}" for name, value in pairs]),
        ):
            with pytest.raises(ConfigError, match=f"'{key}' is given twice"):
                read()


def test_keys_that_agree_or_come_from_different_sources_are_not_repeated():
    with pytest.raises(ConfigError, match="'steps' is given twice"):
        parse_overrides(["steps=1", "steps=2"])
    with pytest.raises(ConfigError, match=r"'algo\.lr' is given twice"):
        configure(Aim, {"algo": hotlap.PPOConfig(lr=0.1), "algo.lr": 0.2})
    typed = ["steps=1e3", "steps=1000", "algo.lr=0.5", "algo=sac", "imitate=on", "imitate.steps=2"]
    assert parse_overrides(typed) == {"steps": 1000, "algo": {"lr": 0.5, "name": "sac"}, "imitate": {"steps": 2}}
    Path("run.yaml").write_text("target: toys:Aim\nalgo:\n  lr: 0.1\n")
    assert configure("run.yaml", {"algo.lr": 0.2})[0].algo.lr == 0.2


@pytest.mark.parametrize(
    ("target", "settings", "changes"),
    [
        ("drive", {}, []),
        ("drive", {"algo.priority": 0, "algo.vtrace": True, "model.hidden": "128,128"}, []),
        ("drive", {"algo.priority": 0.3, "model.sets.hidden": 8}, ["algo.priority", "model.sets.hidden"]),
        ("mahjong", {"imitate": False}, []),
        ("mahjong", {"imitate.algo.clip": 0.3, "imitate.algo.epochs": 1}, ["imitate.algo.clip"]),
    ],
)
def test_a_recipes_value_and_a_default_are_no_changes(target, settings, changes):
    assert sorted(configure(target, settings)[0].changes) == changes


def test_a_recipes_values_may_be_idle():
    assert configure("mahjong", {"imitate": False})[0].algo.anchor == 0
    with pytest.raises(ConfigError, match=r"algo\.anchor has no effect, as it needs the first weights"):
        configure("mahjong", {"imitate": False, "algo.anchor": 0.5})
    assert hotlap.train("gym:CartPole-v1", **TINY, **{"model.initial_std": 1.0}, steps=1).folder.exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"workers": 1, "worker_cores": 1, "worker_timeout": 5, "worker_device": "cuda"},
        {"learners": 2, "learner_timeout": 5, "eval_every": 10, "eval_episodes": 3},
        {"cluster": "local", "cluster_timeout": 5, "max_restarts": 1, "worker_gpus": 0.5},
        {"cluster": "local", "learners": 2, "cluster_learners": True, "worker_cores": 2},
    ],
)
def test_a_setting_is_accepted_with_the_one_that_it_needs(settings):
    assert configure(Aim, settings)[0].changes.keys() == settings.keys()


def test_init_refuses_what_the_copied_weights_would_replace():
    first = hotlap.train(Aim, **tiny("sac"), **{"model.initial_std": 0.3}, steps=1).folder
    assert hotlap.train(Aim, **tiny("sac"), init=first, steps=1).folder.exists()
    for key, value in (("model.initial_std", 0.9), ("algo.action_bounds", 0.5)):
        with pytest.raises(ConfigError, match=f"{key} has no effect, as branch or init"):
            hotlap.train(Aim, **tiny("sac"), **{key: value}, init=first)


def test_a_saved_config_with_idle_values_repeats_and_takes_overrides():
    first = hotlap.train(Echo, **TINY, steps=32, out="run")
    idle = {"algo": {"target_kl": 0.5, "vtrace_rho": 3}, "model": {"initial_std": 0.1}, "worker_timeout": 5}
    Path("run/config.yaml").write_text(dump_yaml(merge(read_yaml(Path("run/config.yaml")), idle)))
    assert_same_state(hotlap.train("run/config.yaml", quiet=True), first)
    assert_same_state(hotlap.train("run/config.yaml", steps=64, quiet=True), hotlap.train(Echo, **TINY, steps=64))
    with pytest.raises(ConfigError, match=r"^algo\.target_kl has no effect, as it needs algo\.schedule=adaptive\.$"):
        hotlap.train("run/config.yaml", **{"algo.target_kl": 0.25})


def test_resuming_refuses_an_idle_change_and_takes_saved_idle_values():
    hotlap.train(Echo, **TINY, steps=32, eval_every=32, eval_episodes=2, out="run")
    hotlap.resume("run", steps=64, eval_every=None, quiet=True)
    with pytest.raises(ConfigError, match="eval_episodes has no effect"):
        hotlap.resume("run", steps=96, eval_episodes=3)


def test_a_copy_of_a_saved_config_repeats_the_run_and_an_idle_edit_of_it_is_refused():
    settings = tiny("dqn", epsilon_steps="auto", epsilon_end=1.0)
    first = hotlap.train(Echo, **settings, steps=64, out="run")
    copy = Path(shutil.copy("run/config.yaml", "config.yaml"))
    assert_same_state(hotlap.train(copy, quiet=True), first)
    copy.write_text(copy.read_text().replace("memory_size: 64", "memory_size: 32"))
    with pytest.raises(ConfigError, match=r"model\.memory_size has no effect"):
        hotlap.train(copy)


STORED = sorted((Path(__file__).parents[1] / "runs").glob("format-*/"))
REPEATABLE = [folder for folder in STORED if "<__main__:" not in (folder / "config.yaml").read_text()]


@pytest.mark.parametrize("folder", REPEATABLE, ids=lambda path: path.name)
def test_a_config_of_an_earlier_format_has_no_changes(folder):
    shutil.copytree(folder, "run")
    Path("run/config.yaml").write_text(dump_yaml(read_yaml(folder / "config.yaml") | {"target": "toys:Aim"}))
    assert list(configure("run/config.yaml", {"seed": 5})[0].changes) == ["seed"]


def test_a_copy_of_an_earlier_sac_config_has_not_chosen_its_value_range():
    saved = read_yaml(Path(__file__).parents[1] / "runs/format-3-sac/config.yaml") | {"target": "toys:Aim"}
    assert saved["algo"]["value_range"] == 20
    Path("copy.yaml").write_text(dump_yaml(saved))
    assert "algo.value_range" not in configure("copy.yaml", {})[0].changes
    assert "algo.value_range" in configure("copy.yaml", {"algo.value_range": 30})[0].changes


@pytest.mark.parametrize(
    ("recipe", "context", "key", "value"),
    [
        ("go1-walk", {"env.randomize.enabled": False}, "env.randomize.kp", [1, 2]),
        ("g1-walk", {"env.commands.standing": 1}, "env.step_height", 0.2),
        ("drive", {"env.road_types": []}, "env.segments", 7),
    ],
)
def test_a_recipes_idle_env_setting_is_refused(recipe, context, key, value):
    assert configure(recipe, context)[0].env and configure(recipe, {key: value})[0].env
    with pytest.raises(ConfigError, match=f"{key} has no effect"):
        configure(recipe, context | {key: value})
