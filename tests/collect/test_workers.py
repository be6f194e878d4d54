"""Collector processes. Each takes seconds to start, so tests check several things at once."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    TEST_PATH,
    TINY,
    TINY_ARGUMENTS,
    assert_same_state,
    engine,
    finish,
    read_metrics,
    slow,
    start,
    tiny,
    wait_for_iterations,
)
from processes import children, gone, nothing_leaks  # noqa: F401
from test_compile import EVERYTHING, Everything
from toys import Aim, Counter, Echo, poisoned

import hotlap
from hotlap.data.joining import side_by_side
from hotlap.distributed import cores as cores_module
from hotlap.distributed import heartbeat, messages
from hotlap.distributed import processes as process_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Faulty(Aim):
    """Misbehaves in `place`, in the collector that first claims the file `claimed`."""

    def __init__(self, fault, place="step"):
        super().__init__()
        self.fault, self.place, self.steps = fault, place, 0
        self.strike("init")

    def strike(self, place):
        if place != self.place or Path("claimed").exists():
            return
        Path("claimed").write_text(str(subprocess.Popen(["sleep", "999"]).pid))  # a simulator of its own
        if self.fault == "raise":
            raise KeyError("the gearbox")
        if self.fault == "segfault":
            ctypes.string_at(0)
        os._exit(3) if self.fault == "exit" else time.sleep(999)

    def reset(self, *, seed=None, options=None):
        self.strike("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        self.strike("step" if self.steps == 30 else "")
        return super().step(action)


def test_joined_batches_keep_each_final_observation_with_its_row():
    batches = [
        engine(partial(Counter, length=length), copies, horizon=3)[0].next() for length, copies in ((2, 1), (3, 2))
    ]
    joined = side_by_side(batches, torch.device("cpu"))
    assert joined.truncated.int().tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 1]] and joined.steps == 9
    assert (joined.final_rows.tolist(), joined.final_obs["obs"].flatten().tolist()) == ([3, 7, 8], [2, 3, 3])


def test_tensors_travel_as_arrays():
    sent = bytes(messages.encode({"weights": torch.arange(4.0)[1:]}))
    assert b"torch" not in sent and messages.decode(sent)["weights"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("cores", "workers", "shares"), [(2, 1, (1, 1)), (2, 4, (1, 1)), (16, 3, (4, 4)), (9, 3, (3, 2))]
)
def test_cores_are_divided(monkeypatch, cores, workers, shares):
    monkeypatch.setattr(cores_module, "usable_cores", lambda: cores)
    assert cores_module.divide_cores(workers) == shares


@pytest.mark.traced
@pytest.mark.slow
def test_compiled_collectors_take_the_weights_with_a_bounded_lag_and_a_closure_for_a_factory():
    def make_env():
        assert torch.get_num_threads() == share
        return Echo()

    share = cores_module.divide_cores(2)[1]
    settings = tiny("ppo", lr=0.02) | {"num_envs": 5, "compile": "default", "worker_timeout": 2}  # less than compiling
    hotlap.train(make_env, **settings, workers=2, steps=2000, out="run")
    lines = read_metrics("run")
    assert [line["policy_lag"] for line in lines] == [0] + [1] * 49
    assert lines[0]["return_mean"] < 0.6 and lines[-1]["return_mean"] > 0.9 and lines[-1]["episodes"] == 2000


@pytest.mark.parametrize("name", [slow("fastsac"), "dqn"])
def test_replay_gets_every_step_at_the_configured_ratio(name):
    gym.register("OnlyHere-v0", Echo if name == "dqn" else Aim)
    try:
        settings = tiny(name, updates_per_step=1.5, n_step=1, gamma=0.1, lr=0.01, buffer_size=999)
        hotlap.train("gym:OnlyHere-v0", **settings, workers=2, steps=640, out="run")
    finally:
        del gym.registry["OnlyHere-v0"]
    lines = read_metrics("run")
    assert [(line["updates"], line["replay_rows"]) for line in lines] == [(12 * i, 32 * (i + 1)) for i in range(20)]
    assert lines[-1]["return_mean"] > (0.85 if name == "dqn" else lines[0]["return_mean"])


def test_a_run_with_cameras_memory_and_masks_repeats_and_resumes_inline():
    first, second = (hotlap.train(Everything, **TINY | EVERYTHING, workers=1, steps=96) for _ in range(2))
    assert_same_state(first, second)
    hotlap.resume(first.folder, steps=128, workers=0, quiet=True)
    assert [line["step"] for line in read_metrics(first.folder)] == [32, 64, 96, 128]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), [("ppo", {"memory": "gru"}), ("sac", {})])
def test_resuming_keeps_the_batch_that_was_under_way_and_so_is_exact(name, model):
    settings = tiny(name) | {"model": {"hidden": [16]} | model, "workers": 2, "steps": 160}
    whole = hotlap.train(Aim, **settings)
    stopped = hotlap.train(Aim, **settings, callback=lambda metrics: metrics["step"] < 96)
    assert_same_state(hotlap.resume(stopped.folder, quiet=True), whole)
    for key in ("policy_lag", "episodes", "return_mean"):
        assert [line[key] for line in read_metrics(stopped.folder)] == [
            line[key] for line in read_metrics(whole.folder)
        ]


@pytest.mark.parametrize(
    ("fault", "place", "message"),
    [
        ("raise", "init", "failed.*in strike.*KeyError: 'the gearbox'"),
        ("exit", "reset", "died with exit status 3"),
        slow("hang", "init", "hangs.*in strike"),
        ("segfault", "step", r"died from signal 11 \(SIGSEGV\).*in strike.*Step 96 is saved"),
        ("hang", "step", "hangs: it made no progress for 2 s.*in strike.*Step 96 is saved"),
    ],
)
def test_a_failing_collector_is_named_with_its_cause(fault, place, message):
    with pytest.raises(hotlap.RunError, match=f"(?s)^Collector 0 {message}"):
        hotlap.train(partial(Faulty, fault, place), **TINY, workers=1, worker_timeout=2, steps=999, out="run")
    assert gone([int(Path("claimed").read_text())]) and Path("run").exists() == (place == "step")


def slow_to_load():
    """A factory that reads files and then reports progress, each for longer than the timeout. Then it polls."""
    for number in range(12):
        time.sleep(0.2)
        Path(f"part-{number}").read_text()
    for _ in range(12):
        time.sleep(0.2)
        heartbeat.beat()
    Path("loaded").touch()
    while not Path("part-0").read_text():
        pass


def test_set_up_that_makes_progress_is_no_hang_until_it_stops():
    for number in range(12):
        Path(f"part-{number}").touch()
    with pytest.raises(hotlap.RunError, match=r"(?s)^Collector 0 hangs.*in slow_to_load"):
        hotlap.train(slow_to_load, **TINY, workers=1, worker_timeout=2)
    assert Path("loaded").exists()


def test_the_command_exits_with_1_and_resumes_afterwards(command):
    settings = ["algo=sac", "algo.warmup_steps=32", "num_envs=4", "algo.horizon=8", "workers=2", "steps=192", "out=run"]
    result = command("train", "test_workers:Faulty", "env.fault=raise", *settings)
    assert result.returncode == 1
    assert all(part in result.stderr for part in ("Collector", "the gearbox", "hotlap resume run"))
    assert command("resume", "run").returncode == 0
    assert [line["replay_rows"] for line in read_metrics("run")] == [32, 64, 96, 128, 160, 192]


def test_the_guard_speaks_through_a_collector():
    with pytest.raises(hotlap.GuardError, match=r"Collector 0: .*'seen' at step 20, slot 2"):
        hotlap.train(poisoned, **TINY, workers=1, steps=999)


@pytest.mark.parametrize(
    ("number", "status", "hanging"),
    [(signal.SIGKILL, -9, True), (signal.SIGINT, 130, True), slow(signal.SIGTERM, 143, False)],
)
def test_collectors_end_with_the_learner(number, status, hanging):
    target = ["test_workers:Faulty", "env.fault=hang"] if hanging else ["toys:Aim"]
    process = start("train", *target, *TINY_ARGUMENTS, "workers=2", "compile=off", "out=run")
    wait_for_iterations(process, "run", 3)
    while hanging and not (Path("claimed").exists() and Path("claimed").read_text()):
        time.sleep(0.05)
    collectors = children(process.pid)
    theirs = set().union(*map(children, collectors))
    process.send_signal(number)
    assert len(collectors) == 2 and gone(collectors | theirs)
    assert finish(process).returncode == status
    assert status < 0 or int(max(Path("run/checkpoints").iterdir()).name) >= 96


class Drifting(Aim):
    """Uses NumPy's global generator, and is slow to close."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.random(), *rest

    def close(self):
        time.sleep(0.3)
        Path(f"closed-{os.getpid()}").touch()


@pytest.mark.slow
def test_workers_keep_what_the_script_set_up_and_the_default_update_ratio(monkeypatch):
    monkeypatch.setattr(process_module, "CLOSE_SECONDS", 0.01)
    monkeypatch.setitem(gym.registry, "Pendulum-v1", gym.envs.registration.EnvSpec("Pendulum-v1", Drifting))
    settings = {"algo": {"name": "sac", "warmup_steps": 64}, "model.hidden": 8, "steps": 128, "quiet": True}
    socket.setdefaulttimeout(5)
    try:
        first, second = (hotlap.train("gym:Pendulum-v1", **settings, workers=2) for _ in range(2))
    finally:
        socket.setdefaulttimeout(None)
    assert_same_state(first, second)
    assert read_metrics(first.folder)[-1]["updates"] == 64 and len(list(Path().glob("closed-*"))) == 4


def test_mistakes_are_named():
    lock = threading.Lock()
    with pytest.raises(hotlap.ConfigError, match="holds something that can't be"):
        hotlap.train(lambda: lock and Aim(), **TINY, workers=1)
    with pytest.raises(hotlap.ConfigError, match="workers=5 needs an environment"):
        hotlap.train(Aim, **TINY, workers=5)
    with pytest.raises(hotlap.ConfigError, match="Did you mean 'CartPole-v1'"):
        hotlap.train("gym:CartPol-v1", **TINY, workers=1)


SWEEP = """
import multiprocessing
import hotlap
from toys import Echo

class Own(Echo):
    pass

def trial():
    hotlap.train(lambda: Own(), workers=1, steps=64, num_envs=1, out="run", quiet=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=trial)
    child.start()
    child.join()
"""


@pytest.mark.slow
def test_a_scripts_own_class_reaches_collectors_from_a_spawned_child():
    Path("sweep.py").write_text(SWEEP)
    subprocess.run([sys.executable, "sweep.py"], env=os.environ | {"PYTHONPATH": TEST_PATH}, timeout=200)
    assert read_metrics("run")[-1]["step"] == 64
