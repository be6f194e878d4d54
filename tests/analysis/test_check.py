import contextlib
import re
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import finish, start
from toys import Scripted, box

import hotlap
from hotlap.analysis import checking, deadline


@pytest.fixture(autouse=True)
def _shorter_checks(monkeypatch):
    monkeypatch.setattr(checking, "MIN_STEPS", 100)
    monkeypatch.setattr(checking, "MAX_STEPS", 300)


class Flawed(gym.Env):
    """Sound, but for the flaws that it is given. Those of a single step come at the seventh."""

    observation_space, action_space = box(2, bound=1), spaces.Discrete(3, start=-1)

    def __init__(self, flaws=""):
        self.flaws = flaws.split("+")
        if "unbounded" in self.flaws:
            self.action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf]))
        if "offset" in self.flaws:
            self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self._hang_in("making")

    def _hang_in(self, call):
        while call in self.flaws:
            with contextlib.suppress(Exception):
                time.sleep(10)

    def close(self):
        self._hang_in("closing")

    def _has(self, flaw):
        return flaw in self.flaws and self.age == 7

    def _observe(self):
        rng = np.random.default_rng() if "unseeded" in self.flaws else self.np_random
        obs = rng.uniform(-1, 1, 2).astype(np.float32) if "constant" not in self.flaws else np.zeros(2)
        obs[1] = 1.5 if self._has("outside") else np.nan if self._has("nan") else obs[1]
        obs = obs + np.array([0, 1e9]) if "offset" in self.flaws else obs
        masked = {"empty", "wide"} & set(self.flaws) or ("late" in self.flaws and self.age)
        mask = np.full(4 if "wide" in self.flaws else 3, not self._has("empty"))
        return obs[:1] if self._has("shape") else obs, {"action_mask": mask} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._hang_in("resetting")
        self.age = 0
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action)
        self.age += 1
        if self.age == 7:
            self._hang_in("stepping")
        if self._has("raises"):
            raise KeyError("pit lane")
        obs, info = self._observe()
        return obs, np.inf if self._has("reward") else 0.0, False, self.age == 10 and "endless" not in self.flaws, info


@pytest.mark.parametrize(
    ("flaw", "problem", "fix"),
    [
        ("outside", "outside its space at step 7, slot 0, element 1: it is 1.5, not within -1 to 1", "Widen"),
        ("nan", "Observation 'obs' is non-finite .* step 7, slot 0, element 1", "division by zero"),
        ("reward", "reward is non-finite .* step 7", "division by zero"),
        ("unseeded", "seed is ignored", "self.np_random"),
        ("constant", "seed does nothing", "self.np_random"),
        ("unbounded", "unbounded in element 1", "finite low and high"),
        ("empty", "mask is empty at step 7, slot 0", "End the episode"),
        ("wide", "4 entries. It needs 3", "agree"),
        ("late", "reset doesn't", "from reset too"),
        ("offset", "element 1, varies from 999999999.0.* rounds those changes away", "Subtract an offset"),
        ("endless", "No episode ended in 300 steps", "TimeLimit"),
        ("shape", r"After 6 steps: .* shape \(1,\)", "agree"),
        ("raises", r"After 6 steps it raised KeyError: 'pit lane' \(.*test_check.py, line", "any legal action"),
    ],
)
def test_each_flaw_is_one_finding_with_its_fix(flaw, problem, fix):
    (finding,) = hotlap.check(Flawed, env={"flaws": flaw}).findings
    assert re.search(problem, finding.problem) and fix in finding.fix


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (lambda step: setattr(step, "final_obs", None), "without final_obs"),
        (lambda step: setattr(step, "reward", torch.zeros(4, 1)), "'reward' has shape (4, 1)"),
        (lambda step: setattr(step, "action_mask", torch.ones(4, 2)), "'action_mask' has shape (4, 2)"),
        (lambda step: step.obs.pop("secret"), "'secret' is in the spec"),
        (lambda step: step.obs.update(seen=torch.zeros(4, 9)), "'seen' has shape (4, 9)"),
    ],
)
def test_it_holds_a_hotlap_env_to_the_protocol(tamper, problem):
    assert problem in str(hotlap.check(lambda: Scripted(lambda _, step: tamper(step))))


def test_a_time_limit_beyond_the_checks_reach_is_trusted():
    gym.register("Long-v0", Flawed, max_episode_steps=5000, kwargs={"flaws": "endless"})
    try:
        assert not hotlap.check("gym:Long-v0").findings
    finally:
        del gym.registry["Long-v0"]


@pytest.mark.parametrize("name", ["CartPole", "Pendulum", "Taxi", "FrozenLake", "Blackjack", "MountainCarContinuous"])
def test_sound_gymnasium_environments_have_no_findings(name):
    newest = max(each for each in gym.registry if each.startswith(f"{name}-v"))
    assert list(hotlap.check(f"gym:{newest}").findings) == []


def test_the_go1_has_no_findings():
    pytest.importorskip("mjbatch")
    report = hotlap.check("go1-walk")
    assert not report.findings and "'privileged': float32 (16,), read as numbers by the critic" in str(report)


def test_the_exit_status_tells_findings_from_mistakes_in_the_call(command):
    sound = command("check", "test_check:Flawed")
    assert sound.returncode == 0 and sound.stdout.endswith("No problems found.\n")
    flawed = command("check", "test_check:Flawed", "env.flaws=nan+endless+unbounded")
    assert (flawed.returncode, flawed.stdout.count("Fix:")) == (1, 3) and "3 problems found" in flawed.stdout
    for mistake in (
        ["gym:Nothing-v0"],
        ["test_check:Flawed", "env.flaw=1"],
        ["gym:CartPole-v1", "model.actor_groups=x"],
    ):
        assert command("check", *mistake).returncode == 2


def test_an_algorithm_that_does_not_suit_the_actions_is_a_mistake(command):
    result = command("check", "gym:CartPole-v1", "algo=sac")
    assert result.returncode == 2 and "needs continuous actions" in result.stderr


@pytest.mark.parametrize(
    ("flaws", "call"),
    [("making", "Making it"), ("resetting", "Resetting it"), ("stepping+closing", "Step 7"), ("closing", "Closing it")],
)
def test_a_call_that_hangs_is_interrupted_and_named(flaws, call, monkeypatch):
    monkeypatch.setattr(deadline, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(deadline.faulthandler, "dump_traceback_later", lambda *_, **__: None)  # it would end pytest
    hotlap.check(Flawed)  # so that no import counts against the short limit
    handler = signal.getsignal(signal.SIGALRM)
    (finding,) = hotlap.check(Flawed, env={"flaws": flaws}, timeout=0.5).findings
    assert re.match(rf"{call} did not finish within 0.5 s \(.*test_check.py, line", finding.problem)
    assert signal.getsignal(signal.SIGALRM) == handler and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def deaf():
    """Hangs as compiled code does, where no signal is handled."""
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(600)


@pytest.mark.slow
def test_a_hang_that_cannot_be_interrupted_ends_the_process_with_its_place():
    result = finish(start("check", "test_check:deaf", "timeout=10"))
    assert result.returncode == 1 and "in deaf" in result.stderr
