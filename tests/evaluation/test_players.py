"""Baseline functions and exported files are scored just as runs are."""

import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from games import Nim
from gymnasium import spaces
from helpers import TINY, slow
from toys import Aim, Counter, Echo, Scripted

import hotlap
from hotlap import ConfigError, GuardError


class Nested(gym.Env):
    """Shows nested values that float32 can't hold, masks gear 2, and pays the gear plus the push, for three steps."""

    observation_space = spaces.Dict(
        arm=spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-9, 9, (1,), np.float64)]),
        count=spaces.Box(0, 2**40, (1,), np.int64),
    )
    action_space = spaces.Dict(gear=spaces.Discrete(3, start=1), push=spaces.Box(-1, 1, (2,), np.float64))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe()

    def _observe(self):
        self.obs = {"arm": (6, self.np_random.random(1)), "count": np.array([2**30 + 1])}
        return self.obs, {"action_mask": np.array([1, 0, 1], bool)}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        obs, info = self._observe()
        return obs, action["gear"] + action["push"].sum(), self.age == 3, False, info


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent") / "run"
    hotlap.train(Nested, **TINY | {"model.memory": "lstm"}, steps=32, out=folder)
    return folder


def test_a_baseline_gets_the_environments_own_observation_and_mask():
    env, seen = Nested(), []

    def baseline(obs, mask):
        assert env.observation_space.contains(obs) and type(obs["arm"][0]) is int
        seen.append((obs["arm"][1] == env.obs["arm"][1], obs["count"].item(), mask.tolist()))
        return {"gear": 3, "push": [0.25, 7]}  # The second is clipped, as a policy's action would be.

    assert hotlap.evaluate(baseline, lambda: env, episodes=1)["return_mean"] == 3 * (3 + 1.25)
    assert seen == [(True, 2**30 + 1, [True, False, True])] * 3


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (None, "returned None, but 'action/gear' must be one number"),
        ({"gear": 1}, r"'action/push' must be an array of numbers with the shape \(2,\)"),
        ({"gear": 1, "push": [0, 0, 0]}, r"shape \(2,\)"),
        ({"gear": 1, "push": [0, np.nan]}, "must be finite"),
        ({"gear": 0, "push": [0, 0]}, "whole numbers from 1 to 3"),
        ({"gear": 1.5, "push": [0, 0]}, "whole numbers from 1 to 3"),
        ({"gear": 2, "push": [0, 0]}, "chose 2 for 'action/gear', which the environment's action mask forbids"),
    ],
)
def test_a_bad_action_never_reaches_the_environment(action, message):
    with pytest.raises(GuardError, match=message):
        hotlap.evaluate(lambda obs: action, Nested, episodes=1)


def test_what_is_no_policy_is_refused():
    for policy, message in [
        (lambda: 0, "can't be called with an observation"),
        (Counter, "define __call__"),
        (3, "not this int"),
    ]:
        with pytest.raises(ConfigError, match=message):
            hotlap.evaluate(policy, Echo)
    with pytest.raises(ConfigError, match="opponent=self needs a run"):
        hotlap.evaluate(lambda obs: 1, Nim, opponent="self")


@pytest.mark.parametrize("target", ["gym:CartPole-v1", "batched:CartPole-v1", Aim])
def test_a_function_that_acts_as_a_run_does_gets_the_runs_rows(target):
    agent = hotlap.train(target, **TINY, steps=32)
    ours, theirs = (
        hotlap.evaluate(policy, target, episodes=3, rows=True)["rows"]
        for policy in (agent, lambda obs: agent.act(obs[None])[0])
    )
    assert theirs == [row | {"return": pytest.approx(row["return"], rel=1e-5)} for row in ours]


class Clock:
    """Checks that it has seen each step of a `Counter` since its episode began."""

    def __init__(self):
        self.ticks = 0

    def __call__(self, obs):
        assert obs.item() == self.ticks
        self.ticks += 1
        return 0


class Rewinding(Clock):
    def reset(self):
        self.ticks = 0


@pytest.mark.parametrize("baseline", [Clock, Rewinding(), Rewinding().__call__])
def test_each_episode_of_each_slot_has_its_own_state(baseline):
    def make():
        return gym.vector.SyncVectorEnv([partial(Counter, length=length) for length in (2, 3)])

    assert hotlap.evaluate(baseline, make, episodes=6)["length_mean"] == 2.5


def test_a_closure_sees_one_copy_at_a_time():
    angles = []
    hotlap.evaluate(lambda obs: angles.append(obs[2]) or 0, "gym:CartPole-v1", episodes=3, env={"max_episode_steps": 2})
    # A pole keeps nearly its angle through its first step.
    assert len(angles) == 6 and angles[0::2] == pytest.approx(angles[1::2], abs=1.1e-3)


def test_a_baseline_on_named_groups_gives_float32():
    env, shapes = Scripted(), set()
    hotlap.evaluate(lambda obs: shapes.add(obs["seen"].shape) or torch.tensor([0.5, -3]), lambda: env, episodes=4)
    assert shapes == {(3,)} and env.actions[0].tolist() == [[0.5, -1]] * 4 and env.actions[0].dtype == torch.float32


@pytest.mark.parametrize("format", ["torchscript", slow("onnx"), slow("pt2")])
def test_an_export_gets_the_results_of_its_run(recurrent, format):
    file = hotlap.export(recurrent, format)
    shutil.copy(file, "elsewhere.bin")
    for keywords in ({"episodes": 3}, {"seeds": [4, 5]}):
        expected = pytest.approx(hotlap.evaluate(recurrent, **keywords), rel=1e-5, abs=1e-6)
        assert hotlap.evaluate(file, **keywords) == expected
        assert hotlap.evaluate("elsewhere.bin", Nested, **keywords) == expected
    with pytest.raises(ConfigError, match="reads observation 'arm/0'"):
        hotlap.evaluate(file, Echo)


def test_a_file_that_is_no_export_is_refused():
    torch.save({"weights": torch.zeros(1)}, "model.pt")
    Path("cut.onnx").write_bytes(b"\x08")
    for name, message in [("model.pt", "not written by"), ("cut.onnx", "Can't load"), ("gone.onnx", "no file at")]:
        with pytest.raises(ConfigError, match=message):
            hotlap.evaluate(name, Echo)


def test_the_export_of_a_step_has_a_name_of_its_own(recurrent, command):
    written = command("export", recurrent, "--format", "torchscript", "--checkpoint", "32").stdout
    assert written.strip() == str(recurrent / "policy-32.pt")
    assert hotlap.evaluate(recurrent, episodes=1, checkpoint=32) == hotlap.evaluate(recurrent, episodes=1)
