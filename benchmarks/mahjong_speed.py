"""Decisions per second, of every seat: batched against one table, and the recipe against the bare engine."""

import random
import statistics
import tempfile
import time
from contextlib import ExitStack

from common import describe_machine, print_header, print_row
from riichienv import RiichiEnv

import hotlap
from hotlap.accel.hardware import using_threads
from hotlap.config.configuring import configure
from hotlap.training.assembly import assemble

ROUNDS, SECONDS = 5, 3.0
SELF_PLAY = {"workers": 0, "opponent": "self", "model": {"resnet": {"blocks": 8, "channels": 128, "features": 256}}}


def engine_alone() -> float:
    started, decisions = time.perf_counter(), 0
    while time.perf_counter() < started + SECONDS:
        engine = RiichiEnv(game_mode="4p-red-single", seed=random.getrandbits(63), skip_mjai_logging=True)
        views = engine.reset()
        while not engine.done():
            decisions += len(views)
            views = engine.step({seat: random.choice(view.legal_actions()) for seat, view in views.items()})
    return decisions / (time.perf_counter() - started)


def collection(resources: ExitStack, start=None, **settings):
    """A function that measures it, and the network's size."""
    loop = resources.enter_context(assemble(*configure("mahjong", settings)[:3], start))

    def rate() -> float:
        with using_threads(loop.config.threads):
            loop.source.next()  # workers have had this one ready for a while
            before, started = loop.source.next().metrics["decisions"], time.perf_counter()
            while time.perf_counter() < started + SECONDS:
                after = loop.source.next().metrics["decisions"]
            measured = (after - before) / (time.perf_counter() - started)
            loop.source.state_dict()  # waits until workers are idle
            return measured

    return rate, sum(each.numel() for each in loop.algorithm.policy.parameters())


def compare(name: str, ours, reference) -> None:
    rounds = [(ours(), reference()) for _ in range(ROUNDS)]
    ratios = [first / second for first, second in rounds]
    rates = (f"{statistics.median(column):,.0f}" for column in zip(*rounds, strict=True))
    print_row(name, *rates, f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    describe_machine()
    print_header("Comparison", "Rate", "Reference", "Ratio")
    with ExitStack() as resources:
        # Trained, as the engine is much slower on the closed hands of good play than on random ones.
        out = resources.enter_context(tempfile.TemporaryDirectory())
        clone = hotlap.train("mahjong", algo="bc", workers=0, steps=10_000, out=out, quiet=True)._policy
        for name, workers in (("The recipe", 2), ("With workers=0", 0)):
            rate, _ = collection(resources, clone, workers=workers, algo={"horizon": 32}, compile="default")
            compare(f"{name}, and the engine's random moves", rate, engine_alone)
        alone = [
            collection(resources, **SELF_PLAY, num_envs=1, algo={"horizon": 64}, compile="off", threads=n)[0]
            for n in (1, 2)
        ]
        batched, parameters = collection(
            resources, **SELF_PLAY, num_envs=64, algo={"horizon": 16}, compile="default", threads=2
        )
        name = f"{parameters / 1e6:.1f}M parameters in all seats: 64 tables compiled, and one eager"
        compare(name, batched, max(alone, key=lambda rate: rate()))
