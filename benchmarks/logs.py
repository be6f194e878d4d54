"""IQL and behaviour cloning on Pendulum logs that are four-fifths random play, with their default settings."""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import describe_machine, print_header, print_row

import hotlap

TASK = "Pendulum-v1"
KEYS = ("observations", "actions", "rewards", "terminals", "timeouts")


def record(path: Path, episodes: int, seed: int) -> list[float]:
    """Write the logs, in which every fifth episode is a trained SAC's. Return each episode's return."""
    expert = hotlap.train("pendulum-sac", seed=seed, out=path.with_name("expert"), quiet=True)
    env, rows, returns = gym.make(TASK), [], []
    env.reset(seed=seed)
    env.action_space.seed(seed)
    for episode in range(episodes):
        obs, over, total = env.reset()[0], False, 0.0
        while not over:
            action = env.action_space.sample() if episode % 5 else expert.act(obs[None])[0]
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, terminated, truncated))
            obs, over, total = next_obs, terminated or truncated, total + reward
        returns.append(total)
    np.savez(path, **dict(zip(KEYS, map(np.array, zip(*rows, strict=True)), strict=True)))
    return returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23], help="the first also makes the logs")
    parser.add_argument("--episodes", type=int, default=250)
    arguments = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        returns = record(data := Path(folder, "logs.npz"), arguments.episodes, arguments.seeds[0])
        print(f"The logs' mean return is {np.mean(returns):.0f}, and the expert's {np.mean(returns[::5]):.0f}.\n")
        print_header("Algorithm", "Mean return", "Each seed's", "Seconds for all")
        for name in ("iql", "bc"):
            started = time.perf_counter()
            agents = hotlap.train(algo=name, data=data, seeds=arguments.seeds, out=Path(folder, name), quiet=True)
            seconds = time.perf_counter() - started
            scores = [hotlap.evaluate(agent, f"gym:{TASK}")["return_mean"] for agent in agents]
            print_row(name, f"{np.mean(scores):.0f}", "; ".join(f"{each:.0f}" for each in scores), f"{seconds:.0f}")
