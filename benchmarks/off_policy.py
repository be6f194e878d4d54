"""Seconds for a whole process to train SAC on Pendulum and DQN on CartPole, against Stable-Baselines3.

Both have the same networks, batches and update ratios. Returns are measured afterwards, off the clock.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from common import describe_machine, print_header, print_row

EPISODES = 50
TASKS = {"sac": ("Pendulum-v1", 15_000), "dqn": ("CartPole-v1", 50_000)}
OURS = {
    "sac": "algo.lr=1e-3 algo.batch_size=256 algo.updates_per_step=1 algo.warmup_steps=100",
    "dqn": "algo.lr=2.3e-3 algo.batch_size=64 algo.horizon=256 algo.updates_per_step=0.5 "
    "algo.dueling=false algo.double=false",
}
# The RL Baselines3 Zoo's settings.
THEIRS = {
    "sac": {"learning_rate": 1e-3},
    "dqn": {
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
}


def timed(*arguments: object, **environment: str) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | environment, stdout=subprocess.DEVNULL, check=True
    )
    return time.perf_counter() - started


def run_hotlap(name: str, seed: int, steps: int) -> tuple[float, float]:
    import hotlap

    task = TASKS[name][0]
    with tempfile.TemporaryDirectory() as out:
        settings = f"algo={name} {OURS[name]} model.hidden=256,256 steps={steps} seed={seed} device=cpu"
        seconds = timed("-m", "hotlap", "train", f"gym:{task}", *settings.split(), f"out={out}")
        return seconds, hotlap.evaluate(out, episodes=EPISODES)["return_mean"]


def run_peer(name: str, seed: int, threads: int, steps: int) -> tuple[float, float]:
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    with tempfile.TemporaryDirectory() as out:
        seconds = timed(__file__, "--peer", name, seed, steps, f"{out}/model", OMP_NUM_THREADS=str(threads))
        model = getattr(stable_baselines3, name.upper()).load(f"{out}/model", device="cpu")
    return seconds, evaluate_policy(model, make_vec_env(TASKS[name][0], 10, seed=0), EPISODES)[0]


def train_peer(name: str, seed: int, steps: int, out: str) -> None:
    import stable_baselines3
    import torch

    torch.distributions.Distribution.set_default_validate_args(False)
    network = {"net_arch": [256, 256], "optimizer_kwargs": {"fused": True}}
    algorithm = getattr(stable_baselines3, name.upper())
    algorithm("MlpPolicy", TASKS[name][0], **THEIRS[name], policy_kwargs=network, seed=seed, device="cpu").learn(
        steps
    ).save(out)


def compare(name: str, seeds: int) -> None:
    steps = TASKS[name][1]
    trials = {threads: run_peer(name, 0, threads, steps // 12)[0] for threads in sorted({1, os.cpu_count()})}
    print(f"  {name}: the peer's short trials by threads: {trials}", file=sys.stderr)
    print(f"  {name}: filling the cache, {run_hotlap(name, 0, 2000)}", file=sys.stderr)
    rows = []
    for seed in range(1, seeds + 1):
        (ours, our_return), (theirs, their_return) = (
            run_hotlap(name, seed, steps),
            run_peer(name, seed, min(trials, key=trials.get), steps),
        )
        rows.append((ours, theirs, theirs / ours, our_return, their_return))
        print_row(name, seed, *(f"{value:.2f}" for value in rows[-1]))
    print_row(name, "median", *(f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        name, seed, steps, out = arguments.peer
        sys.exit(train_peer(name, int(seed), int(steps), out))
    describe_machine()
    print_header("Algorithm", "Seed", "hotlap, s", "Peer, s", "Ratio", "hotlap's return", "The peer's return")
    for name in arguments.algos:
        compare(name, arguments.seeds)
