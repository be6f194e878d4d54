import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from helpers import TINY, assert_same_state, read_metrics
from test_adapters import Turns
from toys import Aim, Counter

import hotlap
from hotlap import ConfigError, RunError
from hotlap.distributed import processes
from hotlap.envs.adapters import subprocesses
from hotlap.envs.adapters.adapt import adapt

train = partial(hotlap.train, **TINY | {"num_envs": 2})


@pytest.fixture(autouse=True)
def _no_children_are_left(monkeypatch):
    monkeypatch.setattr(processes, "CLOSE_SECONDS", 0.1)
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


class Failing(Counter):
    """Fails in the second subprocess only."""

    def __init__(self, how, when):
        super().__init__()
        self.how, self.when = how, when
        self._reach("construction")

    def _reach(self, place):
        if place == self.when and multiprocessing.current_process().name.endswith("-1"):
            if self.how == "raises":
                raise ValueError("the tyre burst")
            os._exit(3) if self.how == "dies" else time.sleep(60)

    def reset(self, **options):
        self._reach("reset")
        return super().reset()

    def step(self, action):
        self._reach("step")
        return super().step(action)

    def close(self):
        self._reach("close")


@pytest.mark.parametrize("make_env", [Counter, lambda: Aim(center=3), Turns, partial(Turns, "observation")])
def test_subprocesses_train_the_same_weights_as_inline(make_env):
    assert_same_state(train(make_env, steps=48), train(make_env, steps=48, subprocesses=True))


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_resuming_is_exact_with_or_without_them(before, after):
    train(Aim, steps=32, subprocesses=before, out="run")
    assert_same_state(hotlap.resume("run", steps=64, subprocesses=after, quiet=True), train(Aim, steps=64))


def test_periodic_evaluation_uses_them_too():
    train(Counter, steps=32, subprocesses=True, eval_every=16, eval_episodes=2, out="run")
    assert read_metrics("run")[-1]["eval_return_mean"] == 3


@pytest.mark.parametrize("when", ["construction", "reset", "step"])
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"(?s)failed.*in _reach.*ValueError: the tyre burst"),
        ("dies", "died with exit status 3"),
        ("hangs", "hangs: it made no progress for 1 s"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_failure_names_the_subprocess_and_the_cause(how, when, message, monkeypatch):
    monkeypatch.setattr(subprocesses, "CLOSE_SECONDS", 0.1)
    monkeypatch.setattr(subprocesses, "DEADLINE_SECONDS", 1 if how == "hangs" else 60)
    with pytest.raises(RunError, match=message) as failure:
        train(partial(Failing, how, when), steps=16, subprocesses=True)
    assert "subprocess 1" in str(failure.value)


def test_a_close_that_hangs_is_cut_short_and_leaks_no_descriptor(monkeypatch):
    monkeypatch.setattr(subprocesses, "CLOSE_SECONDS", 0.1)
    descriptors, started = len(list(Path("/dev/fd").iterdir())), time.monotonic()
    adapt(partial(Failing, "hangs", "close"), 3, subprocesses=True).close()
    assert time.monotonic() - started < 30 and len(list(Path("/dev/fd").iterdir())) <= descriptors


def test_each_environment_is_closed_in_its_own_process():
    class Tidy(Counter):
        def close(self):
            Path(f"closed-{os.getpid()}").touch()

    adapt(Tidy, 3, subprocesses=True).close()
    assert len(list(Path().glob("closed-*"))) == 4  # one was made here, for its spaces


def test_global_generators_differ_between_processes_and_info_need_not_pickle():
    class Careless(Counter):
        def reset(self, **options):
            return np.float32([np.random.rand()]), {"lock": threading.Lock()}

        def step(self, action):
            return self.array, torch.rand(1).item(), False, False, {"lock": threading.Lock()}

    with closing(adapt(Careless, 3, subprocesses=True)) as env:
        assert len(env.reset(0).obs["obs"].unique()) == len(env.step(torch.zeros(3)).reward.unique()) == 3


def test_signals_are_left_to_the_run():
    with closing(adapt(Counter, 2, subprocesses=True)) as env:
        env.reset(0)
        for worker in env._processes.members:
            os.kill(worker.pid, signal.SIGINT)
            os.kill(worker.pid, signal.SIGTERM)
        assert env.step(torch.zeros(2)).reward.tolist() == [1, 1]


def test_children_end_when_the_run_is_killed():
    script = (
        "import os, gymnasium; from hotlap.envs.adapters.adapt import adapt\n"
        "env = adapt(lambda: gymnasium.make('CartPole-v1'), 2, True); print('up', flush=True); os.kill(os.getpid(), 9)"
    )
    # The children share this pipe, so it ends only when they all have.
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=120).stdout == b"up\n"


def test_a_batched_environment_is_refused():
    with pytest.raises(ConfigError, match="one Gymnasium Env"):
        train(lambda: SyncVectorEnv([Counter] * 2), subprocesses=True)
