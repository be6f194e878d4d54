"""Seconds for a whole process to reach a mean return of 475 over 100 training episodes of CartPole, and exit."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine, print_header, print_row, read_metrics

THRESHOLD, MAX_STEPS = 475, 300_000


def time_hotlap(seed: int) -> float:
    """The plain command, stopped as a user would stop it. It saves a checkpoint before it exits."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "hotlap", "train", "gym:CartPole-v1", f"seed={seed}", f"out={out}"]
        started, log = time.perf_counter(), Path(out, "metrics.jsonl")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not (
                log.exists() and any((line["return_mean"] or 0) >= THRESHOLD for line in read_metrics(Path(out)))
            ):
                if process.poll() is not None:
                    return float("inf")
                time.sleep(0.05)
            process.terminate()
        return time.perf_counter() - started


def time_peer(settings: str, seed: int) -> float:
    started = time.perf_counter()
    command = [sys.executable, __file__, "--peer", settings, str(seed)]
    solved = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode == 0
    return time.perf_counter() - started if solved else float("inf")


def train_peer(settings: str, seed: int) -> bool:
    """`zoo` is RL Baselines3 Zoo's tuned recipe. `ours` is hotlap's batch, which is cheaper per step."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def falling(start: float):
        return lambda remaining: start * max(remaining, 0)

    if settings == "zoo":
        envs, steps = 8, 100_000
        options = {"n_steps": 32, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, "clip_range": falling(0.2)}
    else:
        envs, steps, options = 16, MAX_STEPS, {"n_steps": 64, "n_epochs": 5}
    torch.distributions.Distribution.set_default_validate_args(False)
    env = make_vec_env("CartPole-v1", envs, seed=seed)
    model = PPO("MlpPolicy", env, batch_size=256, learning_rate=falling(1e-3), seed=seed, device="cpu", **options)

    def solved() -> bool:
        episodes = model.ep_info_buffer
        return len(episodes) == 100 and sum(episode["r"] for episode in episodes) >= 100 * THRESHOLD

    model.learn(steps, callback=lambda step, _: not (step["dones"].any() and solved()))
    return solved()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        sys.exit(not train_peer(arguments.peer[0], int(arguments.peer[1])))
    describe_machine()
    print_header("Seed", "hotlap", "Stable-Baselines3, zoo settings", "Stable-Baselines3, hotlap's batch")
    rows = []
    for seed in range(1, arguments.seeds + 1):
        rows.append((time_hotlap(seed), time_peer("zoo", seed), time_peer("ours", seed)))
        print_row(seed, *(f"{seconds:.1f}" for seconds in rows[-1]))
    print_row("median", *(f"{statistics.median(column):.1f}" for column in zip(*rows, strict=True)))
