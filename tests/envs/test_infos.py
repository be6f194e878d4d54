"""The numbers in `info`, successes, and the scores of a RecordEpisodeStatistics beneath other wrappers."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import TINY, assert_same_state, engine, read_metrics, slow
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import hotlap
from hotlap.accel.accelerator import Accelerator
from hotlap.collect.episodes import EpisodeTracker, Totals, joined_totals
from hotlap.collect.turns import make_collector
from hotlap.envs.adapters.adapt import adapt
from hotlap.envs.adapters.infos import InfoSums, columns_in, numbers_in
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Game(gymnasium.Env):
    """Each game has four steps that pay 10. Every second game is a success, and only those mention it."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.games = self.age = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.games, self.age = self.games + 1, 0
        return np.zeros(1, np.float32), {"age": 1000, "of_reset": 1}

    def step(self, action):
        self.age += 1
        info = {"age": self.age, "motor": {"hot": np.bool_(self.age == 1)}, "text": "1", "array": np.ones(2)}
        if self.age == 4:
            info |= {"games": self.games} | ({} if self.games % 2 else {"is_success": np.True_})
        return np.full(1, self.age, np.float32), 10.0, self.age == 4, False, info


class Lives(gymnasium.Wrapper):
    """Ends the learner's episode every two steps, resets only when the game is over, and passes on no info."""

    over = True

    def step(self, action):
        self.obs, reward, self.over, _, _ = self.env.step(action)
        return self.obs, reward, self.obs[0] % 2 == 0, False, {}

    def reset(self, **arguments):
        return (self.env.reset(**arguments)[0] if self.over else self.obs), {}


class VectorLives(VectorWrapper):
    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        return obs, np.sign(reward), terminated | (obs[:, 0] == 2), truncated, info


def clipped():
    return wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Game()), -1, 1)


def vector(make_env, mode, kind=SyncVectorEnv):
    return kind([make_env] * 2, autoreset_mode=mode)


def batchings(make_env):
    """Each way to batch a factory, with the steps that two episodes of four steps then take."""
    return [
        pytest.param(make_env, 8, id="single"),
        pytest.param(partial(vector, make_env, NEXT), 10, id="next-step"),
        pytest.param(partial(vector, make_env, SAME), 8, id="same-step"),
        pytest.param(partial(vector, make_env, DISABLED), 8, id="disabled"),
        pytest.param(partial(vector, make_env, SAME, AsyncVectorEnv), 8, id="async"),
        pytest.param(lambda: wrappers.vector.DictInfoToList(vector(make_env, NEXT)), 10, id="list"),
    ]


def collected(make_env, horizon=8, **options):
    env = adapt(make_env, 2, **options)
    try:
        policy = build_policy(env.spec, hotlap.ModelConfig(hidden=(4,)), Networks(), 0)
        return make_collector(env, policy, horizon, Accelerator(), 0).next().metrics
    finally:
        env.close()


OF_GAME = {"return_mean": 40, "length_mean": 4, "episodes": 4, "success_rate": 0.5}
OF_GAME |= {"info/age": 2.5, "info/motor/hot": 0.25, "info/games": 1.5}


@pytest.mark.parametrize(("make_env", "horizon"), batchings(Game))
def test_numbers_are_averaged_over_the_steps_that_gave_them(make_env, horizon):
    assert collected(make_env, horizon) == OF_GAME


@pytest.mark.parametrize(("make_env", "horizon"), batchings(clipped))
def test_the_recorded_score_is_the_return(make_env, horizon):
    assert collected(make_env, horizon) == OF_GAME | {"learner_return_mean": 4}


def test_subprocesses_give_the_same():
    assert collected(clipped, subprocesses=True) == OF_GAME | {"learner_return_mean": 4}


@pytest.mark.parametrize(("make_env", "horizon"), batchings(lambda: Lives(clipped())))
def test_a_lost_life_does_not_end_the_scored_episode(make_env, horizon):
    scores = {"return_mean": 40, "length_mean": 4, "learner_return_mean": 2, "episodes": 4}
    assert collected(make_env, 12 if horizon == 10 else 8) == scores


@pytest.mark.parametrize(("make_env", "horizon"), batchings(lambda: wrappers.TimeLimit(clipped(), 3)))
def test_a_time_limit_above_the_recorder_does_end_it(make_env, horizon):
    metrics = collected(make_env, 8)
    assert [metrics[name] for name in ("return_mean", "length_mean", "learner_return_mean", "episodes")] == [
        30,
        3,
        3,
        4,
    ]


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_a_vector_recorder_beneath_lost_lives(mode):
    metrics = collected(lambda: VectorLives(wrappers.vector.RecordEpisodeStatistics(vector(Game, mode))), 9)
    assert [metrics[name] for name in ("return_mean", "length_mean", "episodes")] == [40, 4, 4]
    assert metrics["learner_return_mean"] == (2 if mode is SAME else 1.5)  # Next-step takes one step for a filler.
    assert not any(name.startswith("info/episode") for name in metrics)


def test_a_reset_that_reaches_a_vector_recorder_ends_the_score():
    metrics = collected(lambda: VectorLives(wrappers.vector.RecordEpisodeStatistics(vector(Game, DISABLED))))
    assert [metrics[name] for name in ("return_mean", "length_mean", "episodes")] == [20, 2, 8]


def test_only_single_finite_numbers_under_plain_names_are_kept():
    info = {"flag": True, "half": np.float16(0.5), "tensor": torch.tensor(2), "array": np.array(3.0), 7: 7, "_own": 1}
    info |= {"nan": math.nan, "inf": -math.inf, "huge": 10**400, "complex": 1j, "list": [1], "none": None, (1, 2): 1}
    info |= {"": 1, "x" * 101: 1, "line\nbreak": 1, "\ud800": 1, "span": np.timedelta64(1, "s"), "text": np.array("1")}
    info["loop"] = {"n": 1}
    info["loop"]["in"] = info["loop"]
    sums = InfoSums()
    sums.add(numbers_in(info))
    kept = {"flag": 1, "half": 0.5, "tensor": 2, "array": 3, "7": 7, "_own": 1, "loop/n": 1, "loop/in/n": 1}
    assert sums.take() == {f"info/{name}": [1, value] for name, value in (kept | {"loop/in/in/n": 1}).items()}
    assert sums.take() == {}


def test_a_batch_may_give_tensors_lists_and_one_number_for_all():
    info = {"tensor": torch.tensor([1.0, 2, 4]), "list": [1, None, 3], "all": 5, "wide": np.ones((3, 2))}
    info |= {3: np.array([6, 0, 0]), "_3": np.array([True, False, False]), "nan": np.array([np.nan, np.inf, 1])}
    sums = InfoSums()
    sums.add_columns(columns_in(info, 3), np.array([True, True, False]))
    assert sums.take() == {"info/tensor": [2, 3], "info/list": [1, 1], "info/all": [2, 10], "info/3": [1, 6]}


def test_collectors_are_weighted_by_how_often_each_gave_a_number():
    quiet, telling = Totals(3, 30, 9, sums={"info/x": [1, 8]}), Totals(1, 2, 3, 1, 1, sums={"info/x": [3, 0]})
    metrics = EpisodeTracker(1, torch.device("cpu")).report(joined_totals([quiet, telling]))
    assert metrics == {"return_mean": 8, "length_mean": 3, "episodes": 4, "success_rate": 0.25, "info/x": 2}


class Pair(ParallelEnv):
    """Two agents play for two steps, and only the first succeeds."""

    metadata, possible_agents, render_mode = {}, ("first", "second"), None

    def observation_space(self, agent):
        return Game.observation_space

    def action_space(self, agent):
        return Game.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.age = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {name: {} for name in self.agents}

    def step(self, actions):
        self.age += 1
        each = partial(dict.fromkeys, self.possible_agents)
        self.agents = self.agents if self.age < 2 else []
        infos = {"first": {"age": self.age, "is_success": self.age == 2}, "second": {"age": 3 * self.age}}
        return each(np.zeros(1, np.float32)), each(1.0), each(self.age == 2), each(False), infos


@pytest.mark.parametrize("make_env", [Pair, lambda: parallel_to_aec(Pair())])
def test_each_agent_has_its_own_info(make_env):
    metrics = collected(make_env, 7 if make_env is not Pair else 8)
    assert (metrics["info/age"], metrics["success_rate"]) == (3, 0.5)


def test_the_bookkeeping_of_envpool_is_left_out():
    envpool = pytest.importorskip("envpool")
    metrics = collected(partial(envpool.make_gymnasium, "CartPole-v1", num_envs=2))
    assert metrics.keys() == {"return_mean", "length_mean", "episodes"}


def test_a_misshapen_score_is_refused():
    collector, _ = engine(clipped)
    collector.env._step.episode_return = None
    with pytest.raises(hotlap.RunError, match=r"episode_return must be a tensor of shape \[4\], but it is None"):
        collector.next()


class Saved(gymnasium.Wrapper):
    """Saves the game, but not what a recorder has summed."""

    def state_dict(self):
        return {"games": self.unwrapped.games, "age": self.unwrapped.age}

    def load_state_dict(self, state):
        vars(self.unwrapped).update(state)


def saved():
    return Saved(clipped())


@pytest.mark.parametrize("layout", [{}, slow({"subprocesses": True}), slow({"workers": 2}), slow({"learners": 2})])
def test_a_resumed_run_logs_the_same(layout):
    settings = TINY | {"algo": TINY["algo"] | {"horizon": 6}} | layout
    whole = hotlap.train(saved, steps=96, out="whole", **settings)
    hotlap.train(saved, steps=24, out="parts", **settings)
    assert_same_state(hotlap.resume("parts", saved, steps=96, quiet=True)._policy, whole._policy)
    names = [*OF_GAME, "learner_return_mean"]
    lines, resumed = (
        [[line[name] for name in names if name in line] for line in read_metrics(run)] for run in ("whole", "parts")
    )
    assert lines == resumed
    assert lines[-1] == [40, 4, 24, 0.5, pytest.approx(17 / 6), pytest.approx(1 / 6), 5.5, 4]


class SavedVector(VectorWrapper):
    def state_dict(self):
        return {"copies": [each.state_dict() for each in self.unwrapped.envs]}

    def load_state_dict(self, state):
        for each, own in zip(self.unwrapped.envs, state["copies"], strict=True):
            each.load_state_dict(own)


@pytest.mark.parametrize(
    "make_env",
    [
        partial(vector, saved, SAME),
        lambda: wrappers.vector.RecordEpisodeStatistics(vector(lambda: Saved(Game()), SAME)),
    ],
)
def test_what_the_recorders_of_a_vector_have_summed_is_saved(make_env):
    first, second = (engine(lambda: SavedVector(make_env()), horizon=2, minibatches=1)[0] for _ in range(2))
    first.next()
    second.load_state_dict(first.state_dict())
    assert second.next().metrics["return_mean"] == 40


def test_what_is_learned_does_not_depend_on_info():
    def silent():
        return wrappers.ClipReward(Game(), -1, 1)

    agents = [hotlap.train(make_env, steps=64, **TINY) for make_env in (clipped, silent)]
    assert_same_state(*(agent._policy for agent in agents))


class Inventive(Game):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"steady": 1} | {f"{self.np_random.random()}": 1 for _ in range(10)}


def test_endless_names_stop_at_the_limit(caplog):
    hotlap.train(Inventive, steps=96, out="run", eval_every=96, eval_episodes=1, **TINY)
    assert caplog.text.count("Only the first 100 names") == 1
    hotlap.resume("run", Inventive, steps=160, quiet=True)
    lines = read_metrics("run")
    assert len({name.removeprefix("eval_") for line in lines for name in line if "info/" in name}) == 100
    assert all(line["info/steady"] == 1 for line in lines)
