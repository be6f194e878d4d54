"""Whole runs with several learners. Each learner takes seconds to start, so tests check several things at once."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    TEST_PATH,
    TINY,
    TINY_ARGUMENTS,
    assert_same_state,
    finish,
    read_metrics,
    slow,
    start,
    tiny,
    wait_for_iterations,
)
from processes import children, descendants, gone, nothing_leaks  # noqa: F401
from toys import Aim, Echo, Scripted

import hotlap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Faulty(Aim):
    """Misbehaves at its 30th step, or when it is made: in the process `first`, or in one of the others."""

    def __init__(self, fault, first, in_first=False, at=30):
        super().__init__()
        self.fault, self.at, self.steps, self.chosen = fault, at, 0, (os.getpid() == first) == in_first
        self.strike()

    def strike(self):
        if self.chosen and self.steps == self.at and not Path("claimed").exists():
            Path("claimed").touch()
            if self.fault == "raise":
                raise KeyError("the gearbox")
            os.kill(os.getpid(), signal.SIGKILL) if self.fault == "die" else time.sleep(999)

    def step(self, action):
        self.steps += 1
        self.strike()
        return super().step(action)


def test_ppo_learns_with_totals_and_resumes_exactly_or_with_another_count():
    settings = tiny("ppo", lr=0.02) | {"num_envs": 5, "learners": 2}
    whole = hotlap.train(Aim, **settings, steps=1600, out="whole")
    lines = read_metrics("whole")
    assert [(line["step"], line["updates"]) for line in lines] == [(40 * i, 4 * i) for i in range(1, 41)]
    assert lines[-1]["episodes"] == 320 and lines[-1]["return_mean"] > lines[0]["return_mean"] / 2
    assert len(list(Path("whole").glob("events.*"))) == 1

    hotlap.train(Aim, **settings, steps=1600, out="parts", callback=lambda metrics: metrics["step"] < 800)
    assert_same_state(hotlap.resume("parts", quiet=True), whole)
    hotlap.resume("parts", learners=1, steps=1640, quiet=True)
    *_, before, after = read_metrics("parts")
    assert (after["step"], after["updates"], after["episodes"]) == (1640, 164, before["episodes"] + 5)


@pytest.mark.parametrize(("name", "workers"), [("fastsac", 1), slow("dqn", 0)])
def test_off_policy_learners_make_one_learners_run_and_take_over_its_replay(name, workers):
    make_env, settings = Echo if name == "dqn" else Aim, tiny(name, batch_size=15) | {"workers": workers}
    runs = [hotlap.train(make_env, **settings | {"workers": 0}, steps=96).folder for _ in range(2)]
    one, two = (
        hotlap.resume(run, steps=160, learners=n + 1, workers=workers, quiet=True) for n, run in enumerate(runs)
    )
    torch.testing.assert_close(one.state_dict(), two.state_dict(), rtol=1e-4, atol=1e-4)
    assert read_metrics(runs[1])[-1]["replay_rows"] == read_metrics(runs[0])[-1]["replay_rows"] > 128


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
def test_compiled_learners_match_eager_ones(name):
    make_env, settings = Echo if name == "dqn" else Aim, tiny(name) | {"learners": 2, "steps": 96}
    eager, compiled = (hotlap.train(make_env, **settings, compile=mode) for mode in ("off", "default"))
    torch.testing.assert_close(eager.state_dict(), compiled.state_dict(), rtol=1e-3, atol=1e-3)
    assert read_metrics(compiled.folder)[-1]["compile_seconds"] > 0


@pytest.mark.slow
def test_imitation_memory_and_workers_go_with_learners():
    settings = TINY | {"model": {"memory": "gru", "memory_size": 8}, "algo": TINY["algo"] | {"anchor": 0.1}}
    imitate = {"steps": 256, "algo": {"teacher": lambda obs: obs, "minibatches": 2}}
    run = hotlap.train(Echo, **settings, imitate=imitate, learners=2, workers=1, steps=64, eval_every=32).folder
    assert "workers: 2" in (run / "config.yaml").read_text() and read_metrics(run / "imitation")[-1]["step"] == 256
    hotlap.resume(run, learners=3, steps=96, quiet=True)
    assert [line["step"] for line in read_metrics(run)] == [32, 64, 96]


@pytest.mark.slow
def test_dqn_imitates_first_and_collectors_may_be_divided_anew():
    imitate = {"steps": 64, "algo": {"teacher": lambda obs: obs}}
    run = hotlap.train(Echo, **tiny("dqn") | {"num_envs": "auto"}, imitate=imitate, learners=2, steps=64).folder
    assert read_metrics(run)[-1]["step"] == 64
    run = hotlap.train(Aim, **TINY | {"num_envs": 12}, learners=2, workers=2, steps=96).folder
    hotlap.resume(run, workers=3, steps=192, quiet=True)
    assert [line["step"] for line in read_metrics(run)] == [96, 192]


@pytest.mark.slow
def test_batches_from_a_factory_add_up_so_another_count_needs_another_num_envs():
    run = hotlap.train(Scripted, **TINY | {"num_envs": "auto"}, learners=2, steps=64).folder
    with pytest.raises(hotlap.ConfigError, match="num_envs=8, but the environment is already a batch of 4"):
        hotlap.resume(run, learners=1, steps=96)
    hotlap.resume(run, learners=1, num_envs=4, steps=96, quiet=True)
    assert [line["step"] for line in read_metrics(run)] == [64, 96]


@pytest.mark.parametrize(
    ("fault", "where", "learners", "message"),
    [
        ("raise", {}, 3, r"^Learner [12] failed.*in strike.*KeyError: 'the gearbox'"),
        slow("raise", {"at": 0}, 2, r"^Learner 1 failed.*in strike.*KeyError: 'the gearbox'"),
        slow("die", {}, 3, r"^Learner [12] died from signal 9"),
        slow("hang", {}, 2, r"^Learner 1 hangs: the others waited 2 s.*in strike"),
        ("hang", {"in_first": True}, 2, r"Learner 0 hangs: the others waited 2 s.*in strike"),
    ],
)
def test_a_failing_learner_ends_the_rest_with_its_own_error(fault, where, learners, message):
    make_env = partial(Faulty, fault, os.getpid(), **where)
    with pytest.raises(hotlap.RunError, match=f"(?s){message}"):
        hotlap.train(make_env, **TINY, learners=learners, learner_timeout=2, checkpoint_seconds=0, steps=999, out="run")
    assert time.time() - Path("claimed").stat().st_mtime < 30
    if "at" not in where:
        hotlap.resume("run", make_env, learners=1, steps=160, quiet=True)
        assert [line["step"] for line in read_metrics("run")] == [32, 64, 96, 128, 160]


@pytest.mark.slow
def test_the_guard_names_the_learner_and_a_slow_callback_is_no_hang():
    def poisoned_elsewhere(first=os.getpid()):  # noqa: B008
        def tamper(number, step):
            step.obs["seen"][2, 1] = torch.nan if number == 12 and os.getpid() != first else 0

        return Scripted(tamper)

    settings = TINY | {"num_envs": 8, "learners": 2, "learner_timeout": 2, "callback": lambda _: time.sleep(5)}
    with pytest.raises(hotlap.GuardError, match=r"(?s)^Learner 1: .*at step 12, slot 2.*Step 64 is saved"):
        hotlap.train(poisoned_elsewhere, **settings, steps=999)


@pytest.mark.parametrize(
    ("number", "victim", "status"), [slow(signal.SIGKILL, 0, -9), slow(signal.SIGINT, 0, 130), (signal.SIGTERM, 1, 143)]
)
def test_a_signal_to_any_learner_ends_all(number, victim, status):
    process = start("train", "toys:Aim", *TINY_ARGUMENTS, "learners=2", "compile=off", "out=run")
    wait_for_iterations(process, "run", 3)
    others = descendants(process.pid)
    os.kill([process.pid, *children(process.pid)][victim], number)
    assert finish(process).returncode == status and gone(others)
    assert status < 0 or int(max(Path("run/checkpoints").iterdir()).name) == read_metrics("run")[-1]["step"]


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    variables = os.environ | {"PYTHONPATH": TEST_PATH, "GLOO_SOCKET_IFNAME": "lo"}
    port = f"--master-port={20_000 + os.getpid() % 10_000}"
    subprocess.run([*launcher, port, *arguments], env=variables, check=True, timeout=300)


@pytest.mark.slow
def test_torchrun_trains_and_resumes_as_spawned_learners_do():
    torchrun("-m", "hotlap", "train", "toys:Aim", *TINY_ARGUMENTS, "steps=64", "out=run")
    torchrun("-m", "hotlap", "resume", "run", "steps=128")
    assert_same_state(hotlap.load("run"), hotlap.train(Aim, **TINY, learners=2, steps=128))


@pytest.mark.slow
def test_under_torchrun_runs_with_their_own_folders_stay_apart():
    Path("sweep.py").write_text(
        "import os, hotlap, toys\nhotlap.train(toys.Aim, steps=1, num_envs=1, out='run' + os.environ['RANK'])"
    )
    torchrun("sweep.py")
    assert [read_metrics(f"run{rank}")[-1]["step"] for rank in range(2)] == [64, 64]


def test_more_learners_than_gpus_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(hotlap.ConfigError, match="Each of 2 learners needs a GPU, and this machine has 1"):
        hotlap.train(Aim, learners=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"num_envs": 1}, "learners=2 needs an environment"), slow({"algo": {"name": "sac", "batch_size": 1}}, "no row")],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        hotlap.train(Aim, learners=2, **settings)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_on_gpus(name):
    run = hotlap.train(Aim, **tiny(name, lr=0.01), learners=2, device="cuda", compile="default", steps=1600).folder
    assert read_metrics(run)[-1]["return_mean"] > read_metrics(run)[0]["return_mean"]
