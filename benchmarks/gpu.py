"""On a GPU, within a time limit: the GPU tests, and then hotlap beside rsl_rl, with the simulators on the GPU too.

Whatever the limit cuts short is marked so in the table. A second run finds its kernels built, and gets further.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import peers
import torch
from common import print_header, print_row, read_metrics, spread
from free_env import SHAPES, Shape
from shapes import hotlap_rate

import hotlap
from hotlap.config.recipes import load_recipe
from hotlap.envs.tensor.classic import TASKS

ITERATIONS, ROUNDS = 12, 3
# The tests, and then building kernels, must end by these shares of the time limit.
TESTS_END, BUILDING_ENDS = 0.35, 0.6
PPO_SETUPS = {
    "pendulum": Shape(envs=65_536, horizon=32, observations=3, actions=1, hidden=(64, 64), epochs=4),
    "go1": Shape(envs=4096, horizon=24, observations=131, actions=12, hidden=(512, 256, 128), epochs=5),
    **SHAPES,
}
TITLES = {
    "g1": "`g1-walk-gpu` on Warp, FastSAC",
    "pendulum": "`batched:Pendulum-v1`, PPO (rsl_rl steps it eagerly)",
    "go1": "The Go1 on Warp, PPO",
    **{name: f"The {name} shape, PPO" for name in SHAPES},
}
PEER_OPTIONS = list(itertools.product((False, True), repeat=2))  # These are whether it compiles, and uses bf16.


def sized(name: str, device: str) -> Shape:
    return replace(PPO_SETUPS[name], envs=8, horizon=4) if device == "cpu" else PPO_SETUPS[name]


def make_env(name: str, shape: Shape, device: str):
    if name == "go1":
        recipe = load_recipe("go1-walk")
        return recipe.make_env(recipe.env_config(backend="warp"), shape.envs)
    if name == "pendulum":
        env = TASKS["Pendulum-v1"](TASKS["Pendulum-v1"].Config(), shape.envs)
        env.to(device)
        return env
    return peers.free_tensor_env(shape, device)


def own_rate(name: str, device: str, mode: str) -> float:
    if name != "g1":
        shape = sized(name, device)
        return hotlap_rate(
            shape, ITERATIONS, make_env=lambda _: make_env(name, shape, device), device=device, compile=mode
        )
    sizes = {"num_envs": 8, "algo.batch_size": 16, "algo.warmup_steps": 8, "algo.buffer_size": 999, "steps": 160}
    sizes = sizes if device == "cpu" else {"steps": 2048 * 100}
    with tempfile.TemporaryDirectory() as out:
        hotlap.train("g1-walk-gpu", env={"backend": "warp"}, **sizes, device=device, compile=mode, out=out, quiet=True)
        lines = read_metrics(out)
    return statistics.median(line["steps_per_second"] for line in lines[len(lines) // 2 :])


def peer_rate(name: str, device: str, compile: bool, bf16: bool) -> float:
    torch.compiler.reset()  # Otherwise it would reach the limit on compiling one function, and run eagerly.
    torch.backends.cuda.matmul.allow_tf32 = True
    env = make_env(name, shape := sized(name, device), device)
    env = env if name in SHAPES else peers.as_vec_env(env, device, "default" if device == "cuda" else "off")
    return peers.rsl_rl(shape, ITERATIONS, compile, bf16, device, env)


def measure(name: str, device: str) -> None:
    """Print each round's rates as a line of JSON: with CUDA graphs, without, and rsl_rl's at its best options."""
    modes = ("reduce-overhead", "default") if device == "cuda" else ("off", "off")
    options = PEER_OPTIONS if device == "cuda" else PEER_OPTIONS[:1]
    best = name != "g1" and max(options, key=lambda each: peer_rate(name, device, *each))
    for _ in range(ROUNDS):
        rates = [own_rate(name, device, mode) for mode in modes]
        print(json.dumps(rates + ([peer_rate(name, device, *best)] if best else [])), flush=True)


def build(name: str, device: str, whose: str) -> None:
    own_rate(name, device, "default") if whose == "own" else peer_rate(name, device, True, whose == "bf16")


def run_until(deadline: float, *arguments: str) -> tuple[int | None, str]:
    """Return a Python process's exit status, which is None if the deadline came first, and what it printed."""
    if deadline <= time.monotonic():
        return None, ""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        printed = process.communicate(timeout=deadline - time.monotonic())[0]
        return process.returncode, printed
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return None, process.communicate()[0]
    finally:
        with contextlib.suppress(ProcessLookupError):  # Ctrl-C doesn't reach a session of its own.
            os.killpg(process.pid, signal.SIGKILL)


def cells(status: int | None, printed: str) -> list[str]:
    if not (
        rounds := [json.loads(line) for line in printed.splitlines() if line.startswith("[") and line[1].isdigit()]
    ):
        return ["out of time" if status is None else "failed", "", "", "", "0"]
    rates = [f"{statistics.median(column):,.0f}" for column in zip(*rounds, strict=True)]
    peer = [spread([each[0] / each[2] for each in rounds])] if len(rates) == 3 else ["", ""]
    return [*rates, *peer, str(len(rounds))]


def main(arguments: argparse.Namespace) -> bool:
    """Write the table, and return whether nothing failed."""
    started, device, seconds = (
        time.monotonic(),
        arguments.device,
        arguments.seconds - 20,
    )  # Starting and ending take some.
    card = torch.cuda.get_device_name() if device == "cuda" else "No GPU, at sizes that mean nothing"
    tests = Path(__file__).parents[1] / "tests"
    workers = str(min(8, os.cpu_count()))
    tested, printed = run_until(
        started + TESTS_END * seconds, "-m", "pytest", tests, "--all", "-m", "gpu", "-v", "-n", workers
    )
    print(printed)
    passed, failed = (len(re.findall(rf"^\[gw\d+\].* ({word}) ", printed, re.M)) for word in ("PASSED", "FAILED|ERROR"))
    verdict = f"{passed} passed and {failed} failed" + ", and the rest ran out of time" * (tested is None)

    jobs = [(name, whose) for name in arguments.setups for whose in ("own", "fp32", "bf16")[: 1 if name == "g1" else 3]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Nothing is timed yet, so everything can be built at once.
        for job in jobs if device == "cuda" else ():
            pool.submit(run_until, started + BUILDING_ENDS * seconds, __file__, "--build", *job)

    results = {}
    for done, name in enumerate(arguments.setups):  # Each may take up to twice an even share of the time that is left.
        left = started + seconds - time.monotonic()
        deadline = time.monotonic() + min(left, 2 * left / (len(arguments.setups) - done))
        results[name] = run_until(deadline, __file__, "--device", device, "--measure", name)

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        print(f"{card}, torch {torch.__version__}. The GPU tests: {verdict}.\n")
        print_header("Steps/s", "With CUDA graphs", "Without", "rsl_rl", "Graphs over rsl_rl", "Rounds")
        for name, result in results.items():
            print_row(TITLES[name], *cells(*result))
    print(arguments.out.read_text(encoding="utf-8"), f"Written to {arguments.out}", sep="\n")
    return not any([tested, failed, *(status for status, _ in results.values())])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-%Y%m%d-%H%M%S.md")))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this script out.")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--build", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device. The quick start says how to get a build.")
    if given.measure:
        measure(given.measure, given.device)
    elif given.build:
        build(given.build[0], given.device, given.build[1])
    else:
        sys.exit(not main(given))
