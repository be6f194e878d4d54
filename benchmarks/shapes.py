"""PPO's steps per second on three shapes, against Stable-Baselines3 and rsl_rl.

Each peer first tries its settings, and the fastest then takes turns with hotlap.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from functools import partial

import peers
import torch
from common import describe_machine, in_fresh_process, print_header, print_row, read_metrics, spread
from free_env import MINIBATCHES, SHAPES, FreeEnv, Shape

import hotlap
from hotlap.accel.hardware import has_fast_bf16, keep_freed_memory

ITERATIONS = {"small": 30, "medium": 8, "large": 4}


def hotlap_settings(shape: Shape) -> dict:
    """With the guard, both normalisers and logging, and with every option that rsl_rl's loss has."""
    algo = {"horizon": shape.horizon, "epochs": shape.epochs, "minibatches": MINIBATCHES}
    algo |= {"value_clip": 0.2, "entropy_coef": 0.01, "normalize_advantage": True}
    return {"algo": algo, "model": {"hidden": shape.hidden, "activation": "elu"}, "device": "cpu", "compile": "auto"}


def hotlap_rate(shape: Shape, iterations: int, learners: int = 1, make_env=FreeEnv, **settings) -> float:
    """Each learner has the shape's environments."""
    steps, settings = iterations * learners * shape.envs * shape.horizon, hotlap_settings(shape) | settings
    with tempfile.TemporaryDirectory() as out:
        hotlap.train(partial(make_env, shape), **settings, steps=steps, learners=learners, out=out, quiet=True)
        lines = read_metrics(out)
    assert lines[-1]["updates"] == iterations * shape.epochs * MINIBATCHES
    return learners * peers.median_rate(shape, [line["seconds"] for line in lines])


def peer_rate(peer, shape: Shape, iterations: int, threads: int, **settings) -> float:
    torch.set_num_threads(threads)
    keep_freed_memory()  # not a setting that the peers have, but hotlap's own trick would help them too
    return peer(shape, iterations, **settings)


def best_settings(peer, name: str, trials: int) -> dict:
    most = torch.get_num_threads()
    options = {"threads": sorted({1, most}) if name == "small" else [most], "compile": [False, True]}
    if peer is peers.rsl_rl and has_fast_bf16("cpu"):
        options["bf16"] = [False, True]
    rates = []
    for values in trials * list(itertools.product(*options.values())):
        settings = dict(zip(options, values, strict=True))
        rates.append((in_fresh_process(peer_rate, peer, SHAPES[name], ITERATIONS[name], **settings), settings))
        print(f"  {name} {peer.__name__} {settings}: {rates[-1][0]:,.0f}", file=sys.stderr)
    return max(rates, key=lambda tried: tried[0])[1]


def compare(name: str, rounds: int, trials: int) -> None:
    shape, iterations = SHAPES[name], ITERATIONS[name]
    best = {peer: best_settings(peer, name, trials) for peer in (peers.stable_baselines3, peers.rsl_rl)}
    in_fresh_process(hotlap_rate, shape, 3)  # fills the cache
    rows = []
    for _ in range(rounds):
        ours = in_fresh_process(hotlap_rate, shape, 3 * iterations)
        tuned = {peer: in_fresh_process(peer_rate, peer, shape, iterations, **best[peer]) for peer in best}
        rows.append((ours, *tuned.values(), ours / max(tuned.values())))
        print(f"  {name} round: {[round(value, 2) for value in rows[-1]]}", file=sys.stderr)
    columns = list(zip(*rows, strict=True))
    rates = (f"{statistics.median(column) / 1000:.1f}k" for column in columns[:3])
    ratios = map(spread, columns[3:])
    print_row(name, *rates, *ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=2, help="of each setting, so that a slow moment doesn't choose")
    arguments = parser.parse_args()
    describe_machine()
    print_header("Shape", "hotlap", "Stable-Baselines3", "rsl_rl", "Ratio")
    for name in arguments.shapes:
        compare(name, arguments.rounds, arguments.trials)
