"""go1-walk with its defaults: scores on reference physics, time, memory, and the share of the physics' own rate."""

import argparse
import resource
import sys
import tempfile
import time

from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics

import hotlap


def train(seed: int, out: str) -> dict:
    last = read_metrics(hotlap.train("go1-walk", seed=seed, out=out, quiet=True).folder)[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return last | {"peak": peak}


def physics_alone(run: str) -> float:
    """Steps per second of bare physics, replaying the joint targets that a run's policy chose."""
    import torch

    from hotlap.tasks.locomotion.recipes import GO1_WALK

    agent, env = hotlap.load(run), GO1_WALK.make_env(GO1_WALK.env_config(), GO1_WALK.settings["num_envs"])
    step, recording = env.reset(0), []
    for _ in range(200):
        recording.append((env.simulator.state.copy(), agent.act(step.obs)))
        step = env.step(torch.from_numpy(recording[-1][1]))
    seconds = 0.0
    for env.simulator.state[:], targets in recording:
        started = time.perf_counter()
        env.simulator.step(targets)
        seconds += time.perf_counter() - started
    return len(recording) * env.spec.slots / seconds


def errors(run: str, **env) -> str:
    results = hotlap.evaluate(run, episodes=100, env={"physics": "reference", **env})
    return f"{results['velocity_error']:.3f}, {results['yaw_error']:.3f}, {results['fall_rate']:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    print_header(
        "Seed", "Errors and falls", "Randomised, pushed", "Training", "Compiling", "Steps/s", "Physics alone", "Memory"
    )
    for seed in range(1, arguments.seeds + 1):
        with tempfile.TemporaryDirectory() as out:
            run = in_fresh_process(train, seed, out)
            rate, physics = run["step"] / run["seconds"], in_fresh_process(physics_alone, out)
            print_row(
                seed,
                errors(out),
                errors(out, randomize={"enabled": True}),
                f"{run['seconds']:.0f} s",
                f"{run['compile_seconds']:.0f} s",
                f"{rate / 1000:.1f}k",
                f"{physics / 1000:.1f}k ({rate / physics:.0%})",
                f"{run['peak'] / 1e9:.2f} GB",
            )
