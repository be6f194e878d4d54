"""Kill a collector, its actor, a learner or a node at a random moment. Run it under tests/loopback-only.

Each run must recover, or fail promptly so that `resume` finishes it, and leave no process behind.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import print_header, print_row, read_metrics, require_loopback_only
from ray.cluster_utils import Cluster

STEPS, DEADLINE = 24 * 1024, 180
VICTIMS = ("collector", "actor", "learner 1", "learner 0", "node")


def workers() -> list[psutil.Process]:
    """Find this benchmark's workers, and no other run's, by a variable that they inherit wherever Ray starts them."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_ours = (process.info["environ"] or {}).get("KILLS_BENCHMARK") == str(os.getpid())
        if is_ours and "hotlap.distributed.serving" in (process.info["cmdline"] or ()):
            found.append(process)
    return found


def command(*arguments: object) -> subprocess.Popen:
    line = [sys.executable, "-m", "hotlap", *map(str, arguments)]
    variables = os.environ | {"KILLS_BENCHMARK": str(os.getpid())}
    return subprocess.Popen(line, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def kill(victim: str, run: subprocess.Popen, cluster: Cluster, rng: random.Random) -> None:
    leader = psutil.Process(run.pid)
    followers = [each for each in workers() if each.parent() == leader]
    collector = rng.choice([each for each in workers() if each not in followers])
    if victim != "node":
        chosen = {"collector": collector, "actor": collector.parent(), "learner 1": followers[0], "learner 0": leader}
        chosen[victim].kill()
        return
    (node,) = cluster.worker_nodes
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    for process in (raylet, *raylet.children(recursive=True)):  # as when its power fails
        with suppress(psutil.NoSuchProcess):
            process.kill()
    cluster.remove_node(node, allow_graceful=False)
    cluster.add_node(num_cpus=4)


def trial(victim: str, algo: str, cluster: Cluster, rng: random.Random, out: Path) -> None:
    settings = ["num_envs=16", "compile=off", "model.hidden=32", "algo.horizon=32", "checkpoint_seconds=0.3"]
    settings += ["algo.updates_per_step=0.2"] * (algo == "dqn") + [f"cluster={cluster.address}", f"out={out}"]
    run = command("train", "gym:CartPole-v1", f"algo={algo}", "learners=2", "workers=2", f"steps={STEPS}", *settings)
    moment, deadline = rng.uniform(1, 0.6 * STEPS), time.monotonic() + DEADLINE
    while not (out / "metrics.jsonl").exists() or sum(line["step"] for line in read_metrics(out)[-1:]) < moment:
        assert run.poll() is None and time.monotonic() < deadline, run.communicate(timeout=1)[1]
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 0.2))
    killed = time.monotonic()
    kill(victim, run, cluster, rng)
    errors = run.communicate(timeout=DEADLINE)[1]
    seconds, restarts = time.monotonic() - killed, read_metrics(out)[-1]["restarts"]
    orphans = psutil.wait_procs(workers(), 10)[1]
    if run.returncode:
        resumed = command("resume", out, "cluster=off", "workers=0", "learners=1")
        assert resumed.communicate(timeout=DEADLINE) and resumed.returncode == 0
    assert [line["step"] for line in read_metrics(out)][-1] >= STEPS and (run.returncode or restarts)
    said = next((line for line in errors.splitlines() if line.startswith(("Error", "Warning"))), "")
    outcome = f"status {run.returncode}, then resumed" if run.returncode else f"recovered, {restarts} restarts"
    print_row(victim, algo, outcome, f"{seconds:.1f} s", sum(each.status() != "zombie" for each in orphans), said[:90])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    require_loopback_only()
    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    nodes.add_node(num_cpus=4)
    print_header("Killed", "Algorithm", "Outcome", "From the kill to the exit", "Orphans", "Message")
    try:
        for number in range(arguments.kills):
            with tempfile.TemporaryDirectory() as scratch:
                victim, algo = VICTIMS[number % len(VICTIMS)], ("ppo", "dqn")[number % 2]
                trial(victim, algo, nodes, random.Random(number), Path(scratch, "run"))
    finally:
        nodes.shutdown()
