"""Lists of seeds and options, the row of each episode, and comparisons on the same episodes."""

import csv
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from games import Nim
from gymnasium import spaces
from helpers import TINY
from toys import Scripted, box

import hotlap
from hotlap import ConfigError, RunError
from hotlap.store.experiments import Seeds, Sweep, finalist_folder


class Walk(gym.Env):
    """Pays its seed, plus `bonus` and the action, at each of `length` steps. It lists its resets."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, resets=None):
        self.resets, self.pay = [] if resets is None else resets, 0

    def reset(self, *, seed=None, options=None):
        self.resets.append((seed, dict(options or {})))
        options = options or {}
        self.pay, self.left = (seed or 0) % 100 + options.pop("bonus", 0), options.get("length", 1)
        return np.float32([self.pay]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.pay]), self.pay + action, not self.left, False, {}


class Pair(pettingzoo.ParallelEnv):
    """Pays `a` its seed and `b` the option `bonus`, and ends."""

    metadata, possible_agents = {}, ("a", "b")

    def __init__(self, resets):
        self.resets = resets

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.resets.append((seed, options))
        self.agents, self.pay = ["a", "b"], {"a": seed, "b": options["bonus"]}
        return {name: np.float32([0]) for name in self.agents}, {}

    def step(self, actions):
        self.agents = []
        return {}, self.pay, dict.fromkeys(actions, True), {}, {}


class Piles(Nim):
    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.stones = options["stones"] if options else self.stones


def stay(obs):
    return 0


def move(obs):
    return 1


def returns(*arguments, **keywords):
    return [row["return"] for row in hotlap.evaluate(*arguments, rows=True, **keywords)["rows"]]


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """A sweep's best settings, trained from two seeds on a pendulum that swings for five steps."""
    sweep = tmp_path_factory.mktemp("sweep")
    folder = finalist_folder(sweep, 3)
    for seed in (1, 2):
        settings = {"env": {"max_episode_steps": 5}, "steps": 32, "seed": seed, "out": folder / f"seed-{seed}"}
        hotlap.train("gym:Pendulum-v1", **TINY, **settings)
    Seeds(id="a", call={"target": "cartpole"}, seeds=[1, 2, 3]).write(folder)
    Sweep(id="b", call={"target": "cartpole"}, space={}, best=3).write(sweep)
    return folder


def test_a_users_own_loop_gives_the_same_returns(seeds):
    agent, env, expected = hotlap.load(seeds / "seed-1"), gym.make("Pendulum-v1", max_episode_steps=5), []
    options = [{"x_init": 0.1, "y_init": 0.1}, None, {"x_init": 3}]
    for seed, each in zip([7, 7, 2**40], options, strict=True):
        obs, total = env.reset(seed=seed, options=each)[0], 0
        for _ in range(5):
            obs, reward, *_ = env.step(agent.act(obs[None])[0])
            total += reward
        expected.append(total)
    assert returns(agent, seeds=np.array([7, 7, 2**40]), options=options) == pytest.approx(expected, rel=1e-6)


def test_the_environment_gets_exactly_the_listed_resets():
    resets, options = [], [{"bonus": 10, "length": 2, "a.b": (1, 2)}, {3: "x"}]
    assert returns(stay, partial(Walk, resets), seeds=range(1, 3), options=options) == [22, 2]
    assert resets == [(1, options[0]), (2, options[1])] and options[0]["bonus"] == 10


def test_options_alone_get_seeds_that_repeat_them():
    rows = hotlap.evaluate(stay, Walk, options=[{"bonus": 100}, {"bonus": 200}], rows=True)["rows"]
    assert [row["return"] - row["seed"] % 100 for row in rows] == [100, 200] and rows[0]["seed"] != rows[1]["seed"]


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_environment_plays_each_episode_in_its_first_copy(mode):
    def make():
        return gym.vector.SyncVectorEnv([Walk] * 2, autoreset_mode=mode)

    assert returns(stay, make, seeds=[5, 1, 3], options=[{"length": 3}, {"bonus": 10}, None]) == [15, 11, 3]


def test_pettingzoo_gets_the_seeds_and_options():
    resets, options = [], [{"bonus": 10}, {"bonus": 20}]
    assert returns(stay, partial(Pair, resets), seeds=[2, 4], options=options) == [6, 12]
    assert resets == [(2, options[0]), (4, options[1])]


def test_a_game_gets_the_options_and_the_policy_moves_round_the_table():
    def take_all(obs):
        return min(obs["observation"], 3)

    # Whoever begins with three stones wins, and whoever begins with four loses.
    assert returns(take_all, Piles, options=[{"stones": 3}, {"stones": 4}] * 2) == [1, 1, 1, 1]
    tables = iter([Nim(stuck=1), Nim()])
    with pytest.raises(RunError, match="Episode 0, with seed 5, met a deadlock"):
        hotlap.evaluate(take_all, lambda: next(tables), seeds=[5])


@pytest.mark.parametrize("target", ["batched:CartPole-v1", "gym:CartPole-v1"])
def test_an_episode_depends_only_on_its_own_seed(target):
    forwards = returns(stay, target, seeds=range(6))
    assert returns(stay, target, seeds=range(6)[::-1]) == forwards[::-1] and len(set(forwards)) > 1


@pytest.mark.parametrize(
    ("target", "keywords", "message"),
    [
        (Walk, {"seeds": [1, 2], "episodes": 3}, "3 episodes, but seeds has 2"),
        (Walk, {"seeds": [1, 2], "options": [{}]}, "2 episodes, but options has 1"),
        (Walk, {"seeds": [1], "seed": 3}, "seed has no effect"),
        (Walk, {"seeds": []}, "empty list"),
        (Walk, {"seeds": [1, -1]}, "Bad value -1 for 'seeds'"),
        (Walk, {"seeds": [1.5]}, "Bad value 1.5 for 'seeds'"),
        (Walk, {"seeds": range(10**12)}, "10,000 at most"),
        (Walk, {"options": {"bonus": 1}}, "a dict of reset options for each episode"),
        (Walk, {"options": [{}, 3]}, "episode 1 has one of type int"),
        (Walk, {"options": "levels.csv"}, r"\.json or \.yaml"),
        (Walk, {"checkpoint": "best"}, "needs a run folder"),
        ("batched:CartPole-v1", {"options": [{}]}, "takes only a seed"),
        (Scripted, {"options": [{}]}, "Scripted's takes only a seed"),
        (None, {}, "no environment of its own"),
    ],
)
def test_what_would_be_ignored_is_refused(target, keywords, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.evaluate(stay, target, **keywords)


def test_rows_without_a_list_are_the_episodes_of_the_usual_results(seeds):
    plain, results = (hotlap.evaluate(seeds / "seed-1", episodes=60, rows=rows) for rows in (False, True))
    rows = results.pop("rows")
    assert results == plain and np.mean([row["return"] for row in rows]) == pytest.approx(plain["return_mean"])
    assert [(row["episode"], row["length"]) for row in rows] == [(number, 5) for number in range(60)]
    seeded = [row for row in rows if row["seed"] is not None]  # Each of the 50 copies begins from a seed.
    assert len(seeded) == 50
    assert returns(seeds / "seed-1", seeds=[seeded[7]["seed"]]) == pytest.approx([seeded[7]["return"]])


def test_the_file_keeps_numbers_and_plain_words_and_hides_secrets(command):
    options = [
        {
            "bonus": -2,
            "terrain": "ice",
            "api_key": "hunter2",
            "=cmd": 1,
            "note": "=1+1",
            "db": {"password": "swordfish"},
        },
        {"bonus": 0.5, "terrain": "sand", "api_key": "hunter2"},
    ]
    Path("levels.json").write_text(json.dumps(options, indent="\t"))
    call = ["eval", "test_chosen_episodes:move", "target=test_chosen_episodes:Walk", "seeds=3,4", "options=levels.json"]
    assert json.loads(command(*call, "--csv", "out/rows.csv", "--json").stdout)["return_mean"] == 3.75
    columns = ["episode", "seed", "options.bonus", "options.terrain", "options.api_key", "return", "length"]
    assert [[row[name] for name in columns] for row in read_csv("out/rows.csv")] == [
        ["0", "3", "-2", "ice", "(hidden)", "2.0", "1"],
        ["1", "4", "0.5", "sand", "(hidden)", "5.5", "1"],
    ]
    assert not any(text in Path("out/rows.csv").read_text() for text in ("hunter2", "swordfish", "="))
    assert "is an input" in command(*call, "--csv", "levels.json").stderr
    assert command(*call[:-1], "options=[{bonus: 1e1}, null]").stdout.split()[:4] == [
        "episodes",
        "2",
        "return_mean",
        "9.5",
    ]


def test_rows_never_replace_a_runs_own_files(seeds):
    for path in (seeds / "seed-2" / "metrics.jsonl", seeds / "seeds.json"):
        with pytest.raises(ConfigError, match="part of a run"):
            hotlap.evaluate(seeds / "seed-1", csv=path)


def test_a_comparison_has_a_paired_interval(command):
    results = hotlap.compare(
        move, stay, Walk, seeds=[10, 50, 90], options=[{"length": n} for n in (1, 2, 3)], csv="a.csv"
    )
    # The differences are 1, 2 and 3, and t(0.975, 2) is 4.3027.
    assert [results[f"difference_{name}"] for name in ("mean", "sem", "low", "high")] == pytest.approx(
        [2, 3**-0.5, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5], abs=1e-4
    )
    assert (results["wins"], results["ties"], results["losses"], results["b"]["return_mean"]) == (3, 0, 0, 380 / 3)
    assert [(row["a.return"], row["b.return"], row["difference"]) for row in read_csv("a.csv")][1] == (
        "102.0",
        "100.0",
        "2.0",
    )
    names = [f"test_chosen_episodes:{name}" for name in ("stay", "move", "Walk")]
    shown = command("eval", names[0], "--against", names[1], f"target={names[2]}", "--episodes", 4).stdout
    assert ["difference_low", "-1"] in map(str.split, shown.splitlines())


class Lottery(Walk):
    """Draws its prize from NumPy's global generator. Action 1 draws again, and makes the episode longer."""

    def reset(self, *, seed=None, options=None):
        self.prize, self.left = np.random.rand(), 3
        return np.float32([0]), {}

    def step(self, action):
        self.left -= 1 if action and np.random.rand() else 3
        return np.float32([0]), self.prize * (self.left == 0), self.left == 0, False, {}


def test_episodes_stay_paired_whatever_the_policies_drew_before():
    results = hotlap.compare(stay, move, Lottery, episodes=5)
    assert results["ties"] == 5 and results["a"]["return_sem"] > 0 and results["b"]["length_mean"] == 3


def test_a_baseline_is_compared_in_the_runs_environment(seeds):
    results = hotlap.compare(stay, seeds / "seed-1", seeds=[1, 2])
    assert results["b"] == hotlap.evaluate(seeds / "seed-1", seeds=[1, 2]) and results["a"]["length_mean"] == 5


def test_a_folder_of_seeds_has_each_result_and_their_interval(seeds, command, caplog):
    one, two = (hotlap.evaluate(seeds / f"seed-{seed}", episodes=2) for seed in (1, 2))
    results = hotlap.evaluate(seeds, episodes=2, csv="rows.csv")
    mean, error = (one["return_mean"] + two["return_mean"]) / 2, abs(one["return_mean"] - two["return_mean"]) / 2
    assert results["seeds"] == {1: one, 2: two} and (results["runs"], results["episodes"]) == (2, 2) and error > 0
    assert [results[f"return_{name}"] for name in ("mean", "sem", "low", "high")] == pytest.approx(
        [mean, error, mean - 12.7062047 * error, mean + 12.7062047 * error]
    )
    assert [row["run_seed"] + row["episode"] for row in read_csv("rows.csv")] == ["10", "11", "20", "21"]
    assert "have no run, and are left out: 3." in caplog.text
    sweep = seeds.parent.parent
    assert json.loads(command("eval", sweep, "--episodes", 2, "--json").stdout)["return_mean"] == mean
    assert command("eval", seeds, "--episodes", 2).stdout.splitlines()[1].split()[:2] == [
        "1",
        f"{one['return_mean']:.5g}",
    ]


@pytest.mark.parametrize("function", [hotlap.load, hotlap.export, hotlap.play, partial(hotlap.compare, stay)])
def test_what_takes_one_run_names_one_inside_the_folder(seeds, function):
    for folder in (seeds, seeds.parent.parent):
        with pytest.raises(ConfigError, match=r"holds several runs.*trial-3/seed-1"):
            function(folder)
