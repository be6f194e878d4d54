"""Runs on a real two-node cluster, and on a private Ray. Start it as: tests/loopback-only pytest THIS_FILE"""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import (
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
from processes import descendants, gone
from test_source_calls import levels_in, started_pool
from toys import Aim

import hotlap
from hotlap.distributed.cluster import opened_cluster

if "HOTLAP_LOOPBACK_ONLY" not in os.environ:
    pytest.skip("Ray is started only under tests/loopback-only", allow_module_level=True)


def host_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class Tracked(Aim):
    """Leaves its process's number in `folder`."""

    def __init__(self, folder, fault=None):
        super().__init__()
        Path(folder, f"pid-{os.getpid()}").touch()
        if fault == "raise":
            raise KeyError("the gearbox")
        self.fault = fault

    def step(self, action):
        if self.fault == "exit":
            os._exit(3)
        return super().step(action)


def pids():
    return [int(path.name[4:]) for path in sorted(Path().glob("pid-*"), key=lambda path: path.stat().st_mtime)]


class TestTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        cluster.add_node(num_cpus=4, num_gpus=1)
        yield cluster
        cluster.shutdown()

    @pytest.fixture(autouse=True)
    def _no_orphans(self):
        yield
        assert gone(pids())

    def test_own_code_arrives_and_a_lost_collector_and_node_are_replaced(self, cluster, monkeypatch, caplog):
        Path("only_here.py").write_text("from cluster_cases import Tracked\n\nclass Own(Tracked):\n    pass\n")
        monkeypatch.syspath_prepend(Path.cwd())

        def strike(metrics):
            if metrics["step"] == 320:
                os.kill(pids()[0], signal.SIGKILL)
            if metrics["step"] == 640:
                (node,) = cluster.worker_nodes
                cluster.add_node(num_cpus=4, num_gpus=1)
                cluster.remove_node(node, allow_graceful=True)

        settings = tiny("ppo", lr=0.02) | {"cluster": cluster.address, "workers": 2, "env": {"folder": str(Path.cwd())}}
        hotlap.train("only_here:Own", **settings, steps=1600, callback=strike, out="run")
        lines = read_metrics("run")
        assert [line["step"] for line in lines] == list(range(32, 1601, 32)) and lines[-1]["restarts"] == 3
        assert {line["policy_lag"] for line in lines} == {0, 1} and len(pids()) == 5
        assert lines[-1]["return_mean"] > lines[0]["return_mean"] / 2 and "died from signal 9" in caplog.text

    @pytest.mark.slow
    def test_a_sweep_trains_on_the_nodes_and_its_runs_come_back(self, cluster):
        settings = TINY | {"steps": 64, "env": {"folder": str(Path.cwd())}, "cluster": cluster.address, "jobs": 2}
        result = hotlap.sweep("cluster_cases:Tracked", {"algo.lr": [1e-5, 0.02]}, trials=2, seeds=[1], **settings)
        assert os.getpid() not in pids() and len(pids()) == 5  # one rehearsal, two trials and two finalists
        assert read_metrics(result.folder / "trials/trial-1")[-1]["step"] == 64
        assert hotlap.evaluate(result.runs / "seed-1", episodes=20, seed=1)["return_mean"] == result.score.mean
        Path(f"pid-{os.getpid()}").unlink()

    @pytest.mark.slow
    def test_a_replacement_catches_up_with_the_curriculum(self, cluster):
        with (
            opened_cluster(cluster.address, 60) as opened,
            started_pool(partial(opened.start_workers, ["Collector 0"], 1, 1, 0, 60, 1), [0]) as pool,
        ):
            state = pool.state_dict()
            state["workers"][0]["env"] = {"envs": [{"level": 10}] * 2}
            pool.load_state_dict(state)
            for by in (1, 2):
                pool.call_envs("raise_level", (by,), {})
            os.kill(pool.call_envs("pid", (), {})[0], signal.SIGKILL)
            batch = pool.next()
        assert batch.metrics["restarts"] == 1 and levels_in(batch) == [13, 13]

    @pytest.mark.slow
    @pytest.mark.parametrize("name", ["ppo", "sac"])
    def test_learners_and_collectors_on_the_cluster_make_the_same_run_as_processes(self, cluster, name):
        settings = tiny(name) | {"learners": 2, "workers": 2, "steps": 160}
        remote = hotlap.train(Aim, **settings, cluster=cluster.address, cluster_learners=True)
        assert_same_state(remote, hotlap.train(Aim, **settings))
        hotlap.resume(remote.folder, cluster_learners=False, steps=192, quiet=True)

    @pytest.mark.slow
    @pytest.mark.parametrize("part", ["collector", "actor"])
    def test_a_frozen_one_is_replaced(self, cluster, part, caplog):
        def freeze(metrics):
            if metrics["step"] == 64:
                os.kill(pids()[0] if part == "collector" else host_of(pids()[0]), signal.SIGSTOP)

        settings = TINY | {"cluster": cluster.address, "worker_timeout": 2, "callback": freeze}
        hotlap.train(partial(Tracked, Path.cwd()), **settings, steps=256, out="run")
        assert read_metrics("run")[-1]["restarts"] == 1 and "Collector 0 hangs" in caplog.text

    @pytest.mark.parametrize(
        ("fault", "settings", "error", "message"),
        [
            slow("raise", {}, hotlap.RunError, "^Collector 0 failed.*KeyError: 'the gearbox'"),
            slow("exit", {"max_restarts": 1}, hotlap.RunError, "exit status 3.*replaced 1 times.*hotlap.resume"),
            (None, {"worker_cores": 5, "cluster_timeout": 2}, hotlap.ConfigError, "needs 5 CPU.*has 4 CPU and 1 GPU"),
            slow(None, {"workers": 3, "worker_gpus": 0.5, "cluster_timeout": 15}, hotlap.ConfigError, "0.5 GPU"),
        ],
    )
    def test_failures_are_named(self, cluster, fault, settings, error, message):
        with pytest.raises(error, match=f"(?s){message}"):
            hotlap.train(partial(Tracked, Path.cwd(), fault), **TINY, cluster=cluster.address, steps=64, **settings)


@pytest.mark.slow
def test_an_address_where_nothing_listens():
    started = time.monotonic()
    result = finish(start("train", "toys:Aim", "cluster=127.0.0.1:9", "cluster_timeout=1"))
    assert result.returncode == 2 and "Can't connect to a Ray cluster at 127.0.0.1:9" in result.stderr
    assert time.monotonic() - started < 30


@pytest.mark.slow
def test_a_private_ray_wants_its_token_and_leaves_nothing():
    def intrude(metrics):
        import ray

        if metrics["step"] == 32:
            started.update(descendants(os.getpid()))
            address = ray.get_runtime_context().gcs_address
            other = finish(start("train", "toys:Aim", f"cluster={address}", RAY_AUTH_TOKEN="another"))
            assert other.returncode == 2 and "uthenticat" in other.stderr

    started, variables, folders = set(), dict(os.environ), set(Path("/tmp").glob("ray*"))
    first = hotlap.train(Aim, **TINY, cluster="local", steps=96, callback=intrude)
    assert len(started) > 4 and gone(started) and set(Path("/tmp").glob("ray*")) == folders
    assert {key: value for key, value in os.environ.items() if "RAY" in key}.items() <= variables.items()
    assert_same_state(first, hotlap.train(Aim, **TINY, cluster="local", steps=96))
    assert_same_state(first, hotlap.train(Aim, **TINY, workers=1, steps=96))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), slow(signal.SIGINT, 130)])
def test_a_private_ray_ends_with_the_learner(number, status):
    process = start("train", "toys:Aim", *TINY_ARGUMENTS, "cluster=local", "compile=off", "out=run")
    wait_for_iterations(process, "run", 3)
    started = descendants(process.pid)
    process.send_signal(number)
    assert finish(process).returncode == status and gone(started, 30)
