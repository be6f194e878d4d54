from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import TINY, assert_same_state, engine, read_metrics
from test_adapters import transitions
from toys import box

import hotlap
from hotlap import ConfigError, RunError
from hotlap.analysis.checking import check_target
from hotlap.config.saved import read_config
from hotlap.store.folder import RunFolder

pettingzoo = pytest.importorskip("pettingzoo")


class Shifts(pettingzoo.ParallelEnv):
    """Four steps. `early` terminates after two, `late` joins after one, and `whole` and `late` are truncated.

    Each agent sees the clock plus 10 times its number, and is paid the clock's new value. One action is legal.
    """

    possible_agents = ("whole", "early", "late")

    def __init__(self, masks="info", announces=True):
        self.masks, self.announces = masks, announces

    def observation_space(self, agent):
        return box(1) if self.masks == "info" else spaces.Dict({"obs": box(1), "action_mask": spaces.MultiBinary(3)})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _legal(self, name):
        return (self.clock + self.possible_agents.index(name)) % 3

    def _observe(self, names):
        obs = {name: np.float32([self.clock + 10 * self.possible_agents.index(name)]) for name in names}
        masks = {name: {"action_mask": np.int8(np.arange(3) == self._legal(name))} for name in names}
        return (obs, masks) if self.masks == "info" else ({name: {"obs": obs[name], **masks[name]} for name in obs}, {})

    def reset(self, seed=None, options=None):
        self.clock, self.agents = 0, ["whole", "early"]
        return self._observe(self.agents)

    def step(self, actions):
        assert actions == {name: self._legal(name) for name in self.agents}
        self.clock += 1
        self.agents = {1: ["late", "early", "whole"], 4: []}.get(self.clock, ["whole", "late"])
        names = {*actions, *self.agents}
        obs, infos = self._observe(names if self.announces else self.agents)
        terminated = {name: self.announces and (name, self.clock) == ("early", 2) for name in names}
        return obs, dict.fromkeys(names, self.clock), terminated, dict.fromkeys(names, self.clock == 4), infos

    def state_dict(self):
        return {"clock": self.clock, "agents": self.agents}

    def load_state_dict(self, state):
        self.clock, self.agents = state["clock"], state["agents"]


@pytest.mark.parametrize("masks", ["info", "observation"])
@pytest.mark.parametrize(
    ("slot", "episode"),
    [
        (0, [(0, 1, False, False, 1), (1, 2, False, False, 2), (2, 3, False, False, 3), (3, 4, False, True, 4)]),
        (4, [(10, 1, False, False, 11), (11, 2, True, False, -1)]),
        (5, [(21, 2, False, False, 22), (22, 3, False, False, 23), (23, 4, False, True, 24)]),
    ],
)
def test_agents_that_come_and_go_give_exactly_their_own_transitions(slot, episode, masks):
    collector, _ = engine(partial(Shifts, masks), copies=2, horizon=3)
    assert transitions(collector, slot, rollouts=4) == episode * 3


def test_an_agent_that_vanishes_has_ended():
    early, late = (transitions(engine(partial(Shifts, announces=False), horizon=4)[0], slot, 1) for slot in (1, 2))
    assert early[-1] == (11, 2, True, False, -1)
    assert late[-1] == (23, 4, False, True, 23)  # with no last observation, the one before stands in


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_steps_count_agents_in_play_and_evaluation_counts_whole_episodes(memory):
    agent = hotlap.train(Shifts, **TINY | {"model": {"hidden": [8], "memory": memory}}, steps=1, out="run")
    (metrics,) = read_metrics("run")
    assert (metrics["step"], metrics["episodes"]) == (4 * 2 * 9, 4 * 2 * 3)
    assert metrics["return_mean"] == pytest.approx((10 + 3 + 9) / 3)
    expected = {"episodes": 60, "return_mean": 22 / 3, "return_sem": 0, "length_mean": 3}
    assert hotlap.evaluate(agent, Shifts, episodes=60) == pytest.approx(expected)


def test_resuming_in_the_middle_of_an_episode_is_exact():
    train = partial(hotlap.train, Shifts, **TINY | {"algo": TINY["algo"] | {"horizon": 6}})
    train(steps=1, out="run")
    assert_same_state(hotlap.resume("run", steps=150, quiet=True), train(steps=150))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"possible_agents": ()}, ConfigError, "needs `possible_agents`"),
        ({"possible_agents": ("whole", "early"), "_legal": lambda *_: 0}, RunError, "'late' appeared"),
        ({"action_space": lambda _, agent: spaces.Discrete(len(agent))}, ConfigError, "'late' is Discrete.4.*Pad"),
        ({"_observe": lambda *_: ({}, {})}, RunError, "'whole' is in .* no observation"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    class Broken(Shifts):
        def _observe(self, names):
            return {name: np.zeros(1) for name in names}, {name: {"action_mask": [1, 0, 0]} for name in names}

        def _legal(self, name):
            return 0

    with pytest.raises(error, match=message):
        hotlap.train(type("Changed", (Broken,), changes), **TINY, steps=1)


@pytest.mark.parametrize(
    ("limit", "given", "gamma"), [(4, {}, 0.9), (50, {}, 0.95), (900, {}, 0.99), (None, {}, 0.99), (4, {"gamma": 1}, 1)]
)
def test_the_default_discount_looks_no_further_than_an_episode(limit, given, gamma):
    limited = type("Limited", (Shifts,), {"max_cycles": limit})
    hotlap.train(limited, **TINY | {"algo": TINY["algo"] | given}, steps=1, out="run")
    assert read_config(RunFolder.open("run")).algo.gamma == pytest.approx(gamma)


def test_check_finds_only_that_it_has_no_randomness():
    assert ["seed does nothing" in finding.problem for finding in check_target(Shifts, {}).findings] == [True]


@pytest.mark.parametrize("continuous", [False, True])
def test_simple_spread_trains_and_evaluates(continuous):
    pytest.importorskip("mpe2")
    env = {"max_cycles": 4, "continuous_actions": continuous}
    hotlap.train("mpe2.simple_spread_v4:parallel_env", **TINY, env=env, steps=96, out="run")
    assert [(row["step"], row["length_mean"]) for row in read_metrics("run")] == [(96, 4)]
    first, second = (hotlap.evaluate("run", episodes=2) for _ in range(2))
    assert first == second and first["length_mean"] == 4 and first["return_mean"] < 0
