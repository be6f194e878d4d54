"""Collecting on a private Ray against collector processes, and what travels. Run it under tests/loopback-only."""

import argparse
import statistics
import tempfile
import time

from common import describe_machine, in_fresh_process, print_header, print_row, require_loopback_only, spread

import hotlap
from hotlap.config.configuring import configure
from hotlap.distributed.group import SINGLE_LEARNER
from hotlap.distributed.messages import decode, encode
from hotlap.training.assembly import assemble
from hotlap.training.launching import launched

SECONDS = 6.0
TASKS = {"gym:Acrobot-v1": {}, "go1-walk": {}, "mahjong": {"imitate": None, "algo": {"horizon": 64}}}


def collection_rate(target: str, **settings) -> float:
    config, *rest, _ = configure(target, TASKS[target] | {"workers": 2, "compile": "off"} | settings)
    with launched(config, *rest, SINGLE_LEARNER) as learners, learners.assembled(config) as loop:
        loop.source.next()
        started, steps = time.perf_counter(), 0
        while time.perf_counter() < started + SECONDS:
            steps += loop.source.next().steps
        return steps / (time.perf_counter() - started)


def rates(rounds: int) -> None:
    print_header("Two collectors, steps/s", "Processes", "Ray", "Ratio")
    for target in TASKS:
        rows = [
            [in_fresh_process(collection_rate, target, cluster=cluster) for cluster in (None, "local")]
            for _ in range(rounds)
        ]
        medians = (f"{statistics.median(column):,.0f}" for column in zip(*rows, strict=True))
        print_row(target, *medians, spread([ray / processes for processes, ray in rows]))


def acrobot(seeds: int) -> None:
    print_header("Acrobot's return", *(f"Seed {seed + 1}" for seed in range(seeds)))
    for name, settings in (("Inline", {}), ("On Ray", {"cluster": "local", "workers": 2})):
        scores = []
        for seed in range(1, seeds + 1):
            with tempfile.TemporaryDirectory() as out:
                agent = hotlap.train("gym:Acrobot-v1", **settings, steps=100_000, seed=seed, out=out, quiet=True)
                scores.append(f"{hotlap.evaluate(agent, episodes=100)['return_mean']:.0f}")
        print_row(name, *scores)


def sizes(_: int) -> None:
    print_header("Recipe", "Bytes per step", "Weights", "Gradient", "Updates per step", "Decoded, GB/s")
    for target in ("go1-walk", "g1-walk-gpu", "drive-gpu", "mahjong-gpu"):
        config, *rest, _ = configure(target, {"device": "cpu", "compile": "off"})
        per_act, _ = config.algo.updates(config.num_envs)
        few = {"num_envs": 64 if "walk" in target else 1, "imitate": None}
        with assemble(config.model_copy(update=few), *rest) as loop:
            batch, policy = loop.source.next(), loop.algorithm.policy
            message, slots = bytes(encode(batch)), policy.spec.agents * config.num_envs
            started = time.perf_counter()
            for _ in range(20):
                decode(message)
            decoded = 20 * len(message) / (time.perf_counter() - started)
        weights = len(encode(list(policy.acting_state().values())))
        gradient = sum(each.nbytes for each in policy.parameters())
        megabytes = (f"{each / 1e6:.2f} MB" for each in (weights, gradient))
        per_step = len(message) / batch.valid.numel()
        print_row(target, f"{per_step:,.0f}", *megabytes, f"1 in {slots / per_act:,.0f}", f"{decoded / 1e9:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rates, acrobot, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3, help="rounds, or seeds")
    arguments = parser.parse_args()
    require_loopback_only()
    describe_machine()
    for name in arguments.parts:
        parts[name](arguments.repeats)
        print()
