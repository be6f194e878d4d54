"""On a GPU: CUDA graphs against plain compiling, and hotlap against rsl_rl with the simulator on the GPU too."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import peers
import torch
from common import in_fresh_process, print_header, print_row, read_metrics, spread
from free_env import SHAPES, Shape
from shapes import hotlap_rate

import hotlap

ITERATIONS = 30


def on_gpu(shape: Shape):
    return peers.free_tensor_env(shape, "cuda")


def ppo_rate(name: str, mode: str) -> float:
    return hotlap_rate(SHAPES[name], ITERATIONS, make_env=on_gpu, device="cuda", compile=mode)


def sac_rate(_: str, mode: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        algo = {"name": "sac", "warmup_steps": 128}
        hotlap.train("gym:Pendulum-v1", algo=algo, steps=3000, device="cuda", compile=mode, out=out, quiet=True)
        return statistics.median(line["steps_per_second"] for line in read_metrics(out)[5:])


def peer_rate(name: str, compile: bool, bf16: bool) -> float:
    torch.compiler.reset()  # or it would reach the limit on compiling one function, and run eagerly
    return peers.rsl_rl(SHAPES[name], ITERATIONS, compile, bf16, "cuda")


def own_rate(name: str, mode: str) -> float:
    return (ppo_rate if name in SHAPES else sac_rate)(name, mode)


def fill_the_cache(setups: list[str]) -> None:
    """Nothing is timed yet, so everything can be built at once."""
    jobs = [(own_rate, name, "default") for name in setups]
    jobs += [(peer_rate, name, True, bf16) for name in setups if name in SHAPES for bf16 in (False, True)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: in_fresh_process(*job), jobs))


def compare(name: str, rounds: int) -> None:
    rows = []
    best = name in SHAPES and max(itertools.product((False, True), repeat=2), key=lambda each: peer_rate(name, *each))
    for _ in range(rounds):
        graphs, plain = (own_rate(name, mode) for mode in ("reduce-overhead", "default"))
        rows.append((graphs, plain, *([peer_rate(name, *best)] if best else [])))
    print(f"  {name}: rsl_rl's compile and bf16 {best}, rounds {rows}", file=sys.stderr)
    rates = [f"{statistics.median(column):,.0f}" for column in zip(*rows, strict=True)]
    ratios = [spread([row[0] / row[column] for row in rows]) for column in range(1, len(rates))]
    print_row(name, *[*rates, ""][:3], *[*ratios, ""][:2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=[*SHAPES, "sac"], default=[*SHAPES, "sac"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    fill_the_cache(arguments.setups)
    print_header("Steps/s", "reduce-overhead", "default", "rsl_rl", "Over default", "Over rsl_rl")
    for name in arguments.setups:
        in_fresh_process(compare, name, arguments.rounds)
