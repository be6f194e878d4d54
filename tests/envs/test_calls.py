"""`call_envs` in every adapter."""

import itertools
import os
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import TEST_PATH
from test_rsl_rl import Robots
from toys import Constant, Scripted

from hotlap import ConfigError, RunError
from hotlap.envs import calls
from hotlap.envs.adapters.adapt import adapt


class Levels:
    level = 0

    def raise_level(self, by, *, times=1):
        self.level += by * times
        return self.level

    def fail(self):
        raise KeyError("the gearbox")

    def pid(self):
        return os.getpid()

    def lock(self):
        return threading.Lock()


class Paid(Levels, Constant):
    """Pays its level at every step."""

    def step(self, action):
        self.reward = self.level
        return super().step(action)

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def with_levels(kind):
    return type(kind.__name__, (Levels, kind), {})


def wrapped():
    return gym.wrappers.TimeLimit(Paid(), 9)


def parallel():
    from test_pettingzoo import Shifts

    return with_levels(Shifts)()


def turn_based():
    wrappers = pytest.importorskip("pettingzoo.utils.wrappers")
    from games import Nim

    return wrappers.OrderEnforcingWrapper(with_levels(Nim)())


# The factory, whether it runs in subprocesses, and the number of answers when three copies are asked for.
KINDS = {
    "copies": (wrapped, False, 3),
    "subprocesses": (wrapped, True, 3),
    "sync": (lambda: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([wrapped] * 2)), False, 2),
    "async": (lambda: AsyncVectorEnv([wrapped] * 2), False, 2),
    "own vector": (lambda: with_levels(SyncVectorEnv)([Constant] * 2), False, 1),
    "parallel": (parallel, False, 3),
    "turn-based": (turn_based, False, 3),
    "rsl_rl": (with_levels(Robots), False, 1),
    "own": (with_levels(Scripted), False, 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_reaches_every_environment_and_a_mistake_leaves_them_whole(kind):
    make_env, subprocesses, count = KINDS[kind]
    with closing(adapt(make_env, 3, subprocesses)) as env:
        env.reset(0)
        assert env.call_envs("raise_level", (2,), {"times": 3}) == [6] * count
        for name in ("raise_levle", "level"):
            with pytest.raises(ConfigError, match=f"has no method '{name}'"):
                env.call_envs(name, (), {})
        with pytest.raises(ConfigError, match="can't call 'reset'"):
            env.call_envs("reset", (), {})
        with pytest.raises(RunError if kind in ("subprocesses", "async") else KeyError, match="the gearbox"):
            env.call_envs("fail", (), {})
        assert env.call_envs("raise_level", (1,), {}) == [7] * count


@pytest.mark.parametrize("kind", ["subprocesses", "async"])
def test_what_cannot_cross_to_a_subprocess_is_named(kind):
    with closing(adapt(KINDS[kind][0], 2, KINDS[kind][1])) as env:
        with pytest.raises(ConfigError, match="call of 'raise_level' is sent to other processes"):
            env.call_envs("raise_level", (threading.Lock(),), {})
        with pytest.raises(RunError, match="cannot pickle"):
            env.call_envs("lock", (), {})
        assert env.call_envs("raise_level", (1,), {}) == [1, 1]


def test_answers_are_in_order_and_no_copy_is_called_if_one_lacks_the_method():
    numbers = itertools.count()
    env = adapt(lambda: type("Numbered", (Paid,), {"level": next(numbers)})(), 3)
    assert env.call_envs("raise_level", (10,), {}) == [10, 11, 12]
    env = adapt(iter([first := Paid(), Constant()]).__next__, 2)
    with pytest.raises(ConfigError, match="Constant, has no method"):
        env.call_envs("raise_level", (1,), {})
    assert first.level == 0


def test_a_table_that_replaces_a_deadlocked_one_repeats_the_calls(monkeypatch):
    env = adapt(turn_based, 2)
    env.reset(0)
    for by in (1, 2):
        env.call_envs("raise_level", (by,), {})
    broken = env.tables[0]
    broken.max_turns = 0
    env.reset(0)
    assert env.tables[0] is not broken and env.call_envs("raise_level", (0,), {}) == [3, 3]
    monkeypatch.setattr(calls, "MAX_HISTORY_BYTES", 10)
    env.tables[0].max_turns = 0
    with pytest.raises(RunError, match="can't catch up"):
        env.reset(0)


SCRIPT = """
import enum, gymnasium, toys
from hotlap.envs.adapters.adapt import adapt

class Level(enum.Enum):
    HARD = 1

class Own(toys.Counter):
    def judge(self, level, function):
        return function(level is Level.HARD), Level.HARD

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    gymnasium.register("Own-v0", Own)
    make_env = (lambda: gymnasium.make("Own-v0")) if sys.argv[1] == "fork" else lambda: Own()
    env = adapt(make_env, 2, subprocesses=True)
    print(env.call_envs("judge", (Level.HARD, int), {}) == [(1, Level.HARD)] * 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_scripts_own_classes_keep_their_identity_in_subprocesses(start_method):
    Path("script.py").write_text(f"import multiprocessing, sys{SCRIPT}")
    variables = os.environ | {"PYTHONPATH": TEST_PATH}
    done = subprocess.run([sys.executable, "script.py", start_method], env=variables, capture_output=True, timeout=200)
    assert done.stdout == b"True\n", done.stderr.decode()
