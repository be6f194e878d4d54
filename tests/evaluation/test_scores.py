"""A score is of what the caller gave, a user's metric keeps its value, and masks can't be forgotten."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, TINY_ARGUMENTS, read_metrics, tiny
from test_modules import Idle
from toys import Constant, Echo, Scripted

import hotlap
from hotlap import ConfigError


def market(split="test", bonus=0, **others):
    return Constant({"train": 1, "test": -1}[split] + bonus)


def held_out(split="test", **others):
    return market(split, **others)


def annotated(function):
    function.note = "An attribute keeps Python from flattening nested partials."
    return function


@pytest.mark.parametrize("trained_on", [market, lambda split="train", bonus=0: market(split, bonus)])
def test_a_function_in_the_call_keeps_the_values_that_it_chose(trained_on):
    agent = hotlap.train(trained_on, **TINY, env={"split": "train", "bonus": 10}, steps=32, out="run")
    for make_env, expected in [
        (trained_on, 11),
        (partial(trained_on, split="test"), 9),
        (partial(trained_on, "test"), 9),
        (partial(trained_on, bonus=20), 21),
        (partial(annotated(partial(trained_on, split="test")), bonus=20), 19),
        (held_out, 9),
        ("test_scores:held_out", 9),
        (lambda split="test": market(split), -1),
        (lambda split: market(split), 1),
    ]:
        assert hotlap.evaluate(agent, make_env, episodes=1)["return_mean"] == expected
    assert hotlap.evaluate(agent, partial(trained_on, split="test"), env={"split": "train"})["return_mean"] == 11

    hotlap.resume("run", partial(trained_on, split="test"), steps=320, quiet=True)
    assert read_metrics("run")[-1]["return_mean"] == 9


def test_a_renamed_function_resumes_with_the_runs_settings():
    hotlap.train(lambda split="test": market(split), **TINY, env={"split": "train"}, steps=32, out="run")
    hotlap.resume("run", held_out, steps=320, quiet=True)
    assert read_metrics("run")[-1]["return_mean"] == 1


def test_an_id_keeps_its_settings_when_its_module_is_named():
    agent = hotlap.train("gym:Pendulum-v1", **TINY, env={"max_episode_steps": 3}, steps=32)
    assert hotlap.evaluate(agent, "gym:gymnasium:Pendulum-v1", episodes=1)["length_mean"] == 3


def test_the_partial_that_was_trained_on_gets_the_settings_that_it_got_then():
    hotlap.train(partial(market, split="test"), **TINY, env={"split": "train"}, steps=32, out="run")
    hotlap.resume("run", partial(market, split="test"), steps=320, quiet=True)
    assert read_metrics("run")[-1]["return_mean"] == 1


def reporting(names, action=None):
    def tamper(number, step):
        step.metrics = {name: torch.full((4,), 7.0 + index) for index, name in enumerate(names)}

    return lambda: Scripted(tamper, action)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_environments_metrics_are_kept_beside_hotlaps(name):
    names = ["step", "seconds", "updates", "value_loss", "eval_return_mean", "eval_speed"]
    settings = tiny(name) | {"steps": 96, "eval_every": 96, "eval_episodes": 1}
    log = read_metrics(hotlap.train(reporting([*names, "speed"]), **settings).folder)
    assert [[line[f"env/{name}"] for name in names] for line in log] == [[7, 8, 9, 10, 11, 12]] * 3
    assert [line["step"] for line in log] == [32, 64, 96] and log[-1]["eval_speed"] == log[-1]["speed"] == 13
    assert ["eval_return_mean" in line for line in log] == [False, False, True]


def test_evaluation_keeps_an_environments_metrics_beside_its_own():
    agent = hotlap.train(Scripted, **TINY, steps=1)
    results = hotlap.evaluate(agent, reporting(["episodes", "length_mean", "return_sem"]), episodes=4)
    assert [results[f"env/{name}"] for name in ("episodes", "length_mean", "return_sem")] == [7, 8, 9]
    assert (results["episodes"], results["length_mean"]) == (4, 5)


class Boastful(Idle):
    def update(self, progress):
        return {"step": -1, "return_mean": 1000.0, "algo/step": -2, "speed": -3}


def test_an_own_algorithms_metrics_are_kept_beside_hotlaps():
    (line,) = read_metrics(hotlap.train(reporting(["speed"]), **TINY | {"algo.name": Boastful}, steps=32).folder)
    expected = {
        "step": 32,
        "algo/algo/step": -1,
        "algo/step": -2,
        "algo/return_mean": 1000,
        "speed": -3,
        "env/speed": 7,
    }
    assert expected.items() <= line.items() and abs(line["return_mean"]) < 100


class Masked(Echo):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": np.array([0, 0, 1], bool)}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.array([0, 0, 1], bool)}


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_policy_that_was_trained_with_masks_never_acts_without_one(name):
    agent = hotlap.train(Masked, **tiny(name), steps=32, out="run")
    assert agent.act([0], mask=[[False, True, False]]).tolist() == [0]
    for call in (
        lambda: agent.act([0]),
        lambda: hotlap.evaluate(agent, Echo, episodes=1),
        lambda: hotlap.resume("run", Echo, steps=64),
        lambda: hotlap.train(Echo, algo={"name": "bc", "teacher": "run"}, steps=1, compile="off"),
    ):
        with pytest.raises(ConfigError, match="trained with action masks"):
            call()


def test_training_starts_by_saying_who_reads_which_group(command):
    def started(target, *settings):
        return command("train", target, *TINY_ARGUMENTS, "steps=1", *settings).stdout

    assert "The actor reads seen. The critic reads seen, secret.\n" in started(
        "toys:Scripted", "model.actor_groups=seen"
    )
    assert "Neither reads secret." in started("toys:Scripted", "model.actor_groups=seen", "model.critic_groups=seen")
    assert "actor reads" not in started("toys:Aim")


class Days(gym.Env):
    """Day d pays d. A seed rewinds it, and it shows nothing of the day, so no trial would tell that it keeps a list."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, noise=0.0):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0 if seed is not None else (self.day + 1) % 100
        return np.float32([self.noise * self.np_random.random()]), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.day), True, False, {}


@pytest.mark.parametrize(
    "make_env",
    [
        Days,
        partial(Days, 1.0),
        lambda: gym.wrappers.TimeLimit(Days(1.0), 5),
        lambda: gym.vector.SyncVectorEnv([Days] * 4),
    ],
)
def test_a_list_of_scenarios_is_played_whole(make_env):
    agent = hotlap.train(make_env, **tiny("ppo"), steps=32, eval_every=32, eval_episodes=100)
    result = hotlap.evaluate(agent, make_env, episodes=100)
    # The numbers 0 to 99 have a sample variance of 100 * 101 / 12.
    assert (result["return_mean"], result["return_sem"]) == pytest.approx((49.5, (101 / 12) ** 0.5))
    assert read_metrics(agent.folder)[-1]["eval_return_mean"] == 49.5


def test_gymnasiums_own_environments_are_scored_side_by_side():
    made = []
    agent = hotlap.train("gym:CartPole-v1", **tiny("ppo"), steps=32)
    hotlap.evaluate(agent, lambda: made.append(None) or gym.make("CartPole-v1"), episodes=7)
    assert len(made) == 7


def test_copies_that_are_made_differently_are_all_scored():
    rewards = iter(range(10))
    agent = hotlap.train(Constant, **tiny("ppo"), steps=32)
    assert hotlap.evaluate(agent, lambda: Constant(reward=next(rewards), length=1), episodes=10)["return_mean"] == 4.5
