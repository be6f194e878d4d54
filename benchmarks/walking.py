"""The robots' recipes with their defaults: scores on reference physics, time and memory."""

import argparse
import itertools
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics

import hotlap
from hotlap.locomotion import write_example_clip
from hotlap.tasks.locomotion.simulation.simulator import Simulator

SAMPLE_EVERY = 25
HEAVY = Path(__file__).parents[1] / "examples/heavy_quadruped.xml"
FLAT = {"As trained": {}, "Randomised and pushed": {"randomize.enabled": True}}
STAIRS = {kind: {"terrain": {"kind": kind, "height": 0.1}} for kind in ("stairs_up", "stairs_down")}
UNEVEN = {
    "slopes": {"terrain": {"kind": "slopes", "slope": 0.2}},
    "noise": {"terrain": {"kind": "noise", "noise": 0.04}},
}
ENGINES = {name: {"backend": name, "physics": "fast"} for name in ("mujoco", "warp")}
# Each run has a recipe, its `env.*` settings, and by name those of each test.
RUNS = {
    "go1": ("go1-walk", {}, FLAT | ENGINES),
    "go2": ("go2-walk", {}, FLAT),
    "g1": ("g1-walk", {}, FLAT),
    "heavy": ("go1-walk", {"model": str(HEAVY)}, {"As trained": {}, "Fast physics": {"physics": "fast"}}),
    "go1-warp": ("go1-walk", {"backend": "warp"}, FLAT | ENGINES),
    "go1-rough": ("go1-rough", {}, STAIRS),
    "go2-rough": ("go2-rough", {}, STAIRS),
    "g1-rough": ("g1-rough", {}, UNEVEN),
    "g1-track": ("g1-track", {}, FLAT),
}


def train(name: str, seed: int, out: str) -> dict:
    """For Go1, bare physics takes turns with training: every SAMPLE_EVERY steps, that step first runs on its own."""
    step, calls, alone, pauses = Simulator.step, itertools.count(1), [], []

    def sampling_step(simulator, targets, delays):
        if simulator.slots > 100 and next(calls) % SAMPLE_EVERY == 0:  # Fewer robots are those of the closing scores.
            paused, state = time.perf_counter(), simulator.engine.save()
            for _ in range(3):  # The first two warm the caches, and outlast PyTorch's spinning threads.
                started = time.perf_counter()
                step(simulator, targets, delays)
                seconds = time.perf_counter() - started
                simulator.engine.load(state)
            alone.append(seconds / len(targets))
            pauses.append(time.perf_counter() - paused)
        step(simulator, targets, delays)

    if name == "go1":
        Simulator.step = sampling_step
    recipe, env, _ = RUNS[name]
    if name == "g1-track":
        write_example_clip(clip := f"{out}.csv")
        env = {"motion": clip}
    few_steps = {"algo": "fastsac", "steps": 300_000} if name == "go1-warp" else {}  # Warp is slow without a GPU.
    last = read_metrics(hotlap.train(recipe, env=env, **few_steps, seed=seed, out=out, quiet=True).folder)[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return last | {"paused": sum(pauses), "physics": alone and 1 / statistics.mean(alone), "peak": peak}


def scores(run: Path, tests: dict, episodes: int) -> str:
    """Return each stage's velocity error, yaw error and fall rate in each test, or completion rate and body error."""
    lines = []
    for stage, (test, env) in itertools.product([*run.glob("stages/*"), run], tests.items()):
        results = hotlap.evaluate(stage, episodes=episodes, env=env)
        label = test if stage == run else f"{stage.name}, {test}"
        keys = (
            ("completion_rate", "body_error")
            if "body_error" in results
            else ("velocity_error", "yaw_error", "fall_rate")
        )
        lines.append(f"{label}: {', '.join(f'{results[key]:.3f}' for key in keys)}")
    return "; ".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--out", type=Path, help="Keep the runs in this folder.")
    arguments = parser.parse_args()
    describe_machine()
    print_header("Run", "Seed", "Scores", "Whole process", "Steps/s of the last stage", "Memory")
    for name, seed in itertools.product(arguments.runs, arguments.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            out, started = (arguments.out or Path(scratch)) / f"{name}-{seed}", time.perf_counter()
            run = in_fresh_process(train, name, seed, str(out))
            whole, rate = time.perf_counter() - started - run["paused"], run["step"] / (run["seconds"] - run["paused"])
            print_row(
                name,
                seed,
                scores(out, RUNS[name][2], arguments.episodes),
                f"{whole:.0f} s",
                f"{rate / 1000:.1f}k" + (f" ({rate / run['physics']:.0%} of physics alone)" if run["physics"] else ""),
                f"{run['peak'] / 1e9:.2f} GB",
            )
