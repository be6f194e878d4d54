"""Seconds for a whole process to train SAC or PPO on Pendulum, against RLtools, SBX and Rejax.

All entrants have the networks, steps and updates of race_rules.py. `make peers` installs the peers.

First each entrant fills its compile cache, and each peer tries its options. Then, in every round, each entrant runs
once with an empty cache and once with the filled one. hotlap's time includes its logs and checkpoints, which the
peers don't write.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from common import describe_machine, environment_with_cache, print_header, print_row, read_metrics, run_timed, spread
from race_rules import HIDDEN, PPO, RACES, SAC, mean_return

import hotlap

GOAL = -200  # A run of hotlap with a lower score has lost, however fast it was.
CACHES = ("warm", "cold")

HOTLAP_SETTINGS = {
    "sac": {
        "algo": "sac",
        "num_envs": 1,
        "algo.horizon": SAC.burst,
        "algo.warmup_steps": SAC.warmup_steps,
        "algo.batch_size": SAC.batch_size,
        "algo.tau": SAC.tau,
        "algo.initial_alpha": SAC.initial_alpha,
    },
    "ppo": {
        "num_envs": PPO.envs,
        "algo.horizon": PPO.horizon,
        "algo.epochs": PPO.epochs,
        "algo.minibatches": PPO.minibatches,
        "algo.gae_lambda": PPO.gae_lambda,
        "algo.clip": PPO.clip,
        "algo.entropy_coef": PPO.entropy_coef,
        "algo.normalize_advantage": True,
        "algo.schedule": "linear",
        "model.initial_std": PPO.initial_std,
    },
}

# The environment variables that may make a peer faster. Which of them do depends on the machine.
JAX_OPTIONS = (
    {},
    {"PJRT_NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0", "OMP_NUM_THREADS": "1"},  # one thread
    {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"},  # an older code generator, which compiles sooner
)
MKL_OPTIONS = ({"MKL_NUM_THREADS": "1"}, {"MKL_NUM_THREADS": str(os.cpu_count())})
PEER_OPTIONS = {"rltools": MKL_OPTIONS, "sbx": JAX_OPTIONS, "rejax": JAX_OPTIONS}


class Setup(NamedTuple):
    option: dict[str, str]
    cache: Path | None  # With none, a run gets an empty one.


class Result(NamedTuple):
    seconds: float
    score: float
    steps: int
    updates: int


@dataclass
class Hotlap:
    """The plain command, which chooses its own threads, precision and way of compiling."""

    target: str = "gym:Pendulum-v1"
    changes: dict = field(default_factory=dict)
    races: tuple[str, ...] = tuple(RACES)
    options = ({},)

    def run(self, race: str, seed: int, variables: dict[str, str]) -> Result:
        rules = RACES[race]
        settings = HOTLAP_SETTINGS[race] | {"steps": rules.steps, "algo.lr": rules.lr, "algo.gamma": rules.gamma}
        settings |= {"model.hidden": list(HIDDEN), "model.activation": "relu", "device": "cpu", "seed": seed}
        with tempfile.TemporaryDirectory() as out:
            words = [f"{key}={value}" for key, value in (settings | self.changes | {"out": out}).items()]
            seconds, _ = run_timed([sys.executable, "-m", "hotlap", "train", self.target, *words], variables)
            last = read_metrics(out)[-1]
            return Result(seconds, mean_return(hotlap.load(out).act), last["step"], last["updates"])


@dataclass
class Peer:
    """A script that runs in the peer's own virtual environment. Its options are sets of environment variables."""

    python: Path
    script: Path
    options: tuple[dict[str, str], ...]
    races = tuple(RACES)

    def run(self, race: str, seed: int, variables: dict[str, str]) -> Result:
        seconds, printed = run_timed([self.python, self.script, race, str(seed)], variables)
        report = json.loads(printed.splitlines()[-1])
        return Result(seconds - report.pop("paused"), **report)


def all_entrants(peers: Path) -> dict[str, Hotlap | Peer]:
    entrants = {
        "hotlap": Hotlap(),
        # This updates after every step, as RLtools and Rejax do, and not in bursts.
        "hotlap-stepwise": Hotlap(changes={"algo.horizon": 1}, races=("sac",)),
        "hotlap-batched": Hotlap("batched:Pendulum-v1", races=("ppo",)),
    }
    for name, options in PEER_OPTIONS.items():
        entrants[name] = Peer(peers / name / "bin/python", Path(__file__).with_name(f"race_{name}.py"), options)
    return entrants


def run(name: str, entrant: Hotlap | Peer, race: str, seed: int, setup: Setup) -> Result:
    option, cache = setup
    warm = cache is not None and any(cache.iterdir())
    with tempfile.TemporaryDirectory() as empty:
        variables = environment_with_cache(cache or empty) | {"JAX_PLATFORMS": "cpu"} | option
        if cache is not None:  # JAX keeps no cache unless it is asked to, so a cold run is spared writing one.
            variables |= {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        result = entrant.run(race, seed, variables)
    if (result.steps, result.updates) != (RACES[race].steps, RACES[race].updates):
        sys.exit(f"{name} didn't do the work of the {race} race: {result}")
    label = f"{race}, {name}, seed {seed}, {'warm' if warm else 'cold'}"
    print(f"  {label}: {result.seconds:.2f} s, return {result.score:.0f} {option or ''}", file=sys.stderr)
    return result


def prepare(name: str, entrant: Hotlap | Peer, race: str, trials: int, caches: str) -> dict[str, Setup]:
    """Return the fastest setup for warm runs, with its cache filled, and the fastest for cold ones."""
    options = trials * entrant.options if trials and len(entrant.options) > 1 else entrant.options[:1]
    setups = [Setup(option, Path(tempfile.mkdtemp(dir=caches))) for option in options]
    # The run that fills a cache starts with an empty one, so it is also the option's cold trial.
    filling = [run(name, entrant, race, 0, setup).seconds for setup in setups]
    cold = Setup(options[filling.index(min(filling))], cache=None)
    if len(setups) == 1:
        return {"warm": setups[0], "cold": cold}
    return {"warm": min(setups, key=lambda setup: run(name, entrant, race, 0, setup).seconds), "cold": cold}


def compete(race: str, entrants: dict, seeds: range, trials: int) -> dict[str, dict[str, list[Result]]]:
    """Return the result of every round, by entrant and by cache."""
    results = {name: {cache: [] for cache in CACHES} for name in entrants}
    with tempfile.TemporaryDirectory() as caches:
        best = {name: prepare(name, entrant, race, trials, caches) for name, entrant in entrants.items()}
        for seed, cache, name in itertools.product(seeds, CACHES, entrants):
            results[name][cache].append(run(name, entrants[name], race, seed, best[name][cache]))
    return results


def print_results(race: str, results: dict[str, dict[str, list[Result]]]) -> None:
    def ratios(name: str, rivals: list[str], cache: str) -> str:
        rounds = zip(results[name][cache], *(results[rival][cache] for rival in rivals), strict=True)
        return spread([ours.seconds / min(each.seconds for each in theirs) for ours, *theirs in rounds])

    peers, ours = [name for name in results if name in PEER_OPTIONS], [n for n in results if n not in PEER_OPTIONS]
    scores = {name: [each.score for cache in CACHES for each in results[name][cache]] for name in results}
    print_header(race.upper(), "Warm, seconds", "Cold, seconds", "Return")
    for name in results:
        seconds = (spread([each.seconds for each in results[name][cache]], digits=1) for cache in CACHES)
        print_row(name, *seconds, spread(scores[name], digits=0))
    for name in ours:
        # The batched Pendulum is compared with Rejax's, as neither is stepped in Python.
        label, rivals = ("rejax", ["rejax"]) if name == "hotlap-batched" else ("the fastest peer", peers)
        if rivals and set(rivals) <= set(peers):
            print_row(f"{name} over {label}", *(ratios(name, rivals, cache) for cache in CACHES), "")
    print()
    for name in ours:
        if min(scores[name]) < GOAL:
            print(f"{name} ended below {GOAL} in some round, so its time doesn't count.\n")


if __name__ == "__main__":
    names = list(all_entrants(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--entrants", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1, help="each round takes the next; 0 fills the caches")
    parser.add_argument("--trials", type=int, default=1, help="of each option of a peer; with 0 it takes its first")
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"), help="the folder of their environments")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or min(arguments.trials, arguments.first_seed) < 0:
        parser.error("--rounds must be at least 1, and --trials and --first-seed at least 0.")
    chosen = {name: entrant for name, entrant in all_entrants(arguments.peers).items() if name in arguments.entrants}
    for entrant in chosen.values():
        if isinstance(entrant, Peer) and not entrant.python.exists():
            parser.error(f"{entrant.python} is missing. Install the peers with: make peers PEERS={arguments.peers}")
    describe_machine()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.rounds)
    for race in arguments.races:
        if entrants := {name: entrant for name, entrant in chosen.items() if race in entrant.races}:
            print_results(race, compete(race, entrants, seeds, arguments.trials))
