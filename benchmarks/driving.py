"""The driving recipes: their time, their scores in unseen towns and on real maps, and the effect of conditioning."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from common import describe_machine, environment_with_cache, print_header, print_row, run_timed

import hotlap

TRIPS = 3000
RESULTS = {
    "drive": ("score", "collision_rate", "offroad_rate"),
    "drive-city": ("goal_rate", "at_fault_rate", "red_light_rate", "collision_rate", "offroad_rate"),
}
COUNTS = ("km_per_infraction", "time_to_collision", "lights_crossed", "red_lights_met", "stop_signs_crossed")


def trained(recipe: str, seed: int, out: Path, source: Path | None = None) -> float:
    """Return the seconds of a whole process, with a warm compile cache. `source` has another version of hotlap."""
    variables = environment_with_cache(out.parent / "cache") | ({"PYTHONPATH": str(source)} if source else {})
    command = [sys.executable, "-m", "hotlap", "train", recipe, f"seed={seed}"]
    if not (warming := out.parent / f"warming-{recipe}-{bool(source)}").exists():
        run_timed(
            [*command, "steps=1", "compile=default" if source else "compile=kernels", f"out={warming}"], variables
        )
    return run_timed([*command, f"out={out}"], variables)[0]


def cells(run: Path, recipe: str, **env) -> list[str]:
    found = hotlap.evaluate(run, episodes=TRIPS, env=env)
    rates = [
        f"{found[name]:.3f} ({found[name + '_low']:.3f} to {found[name + '_high']:.3f})" for name in RESULTS[recipe]
    ]
    return rates + [f"{found[name]:.4g}" for name in COUNTS if recipe == "drive-city"]


def quick(folder: Path, seeds: list[int], earlier: Path | None) -> None:
    print_header("Version", "Seed", "Whole process", *RESULTS["drive"])
    for seed in seeds:
        for name, source in (("This", None), ("Earlier", earlier))[: 1 + bool(earlier)]:
            seconds = trained("drive", seed, run := folder / f"drive-{name}-{seed}", source)
            print_row(name, seed, f"{seconds:.0f} s", *cells(run, "drive"))


def city(run: Path, maps: list[Path]) -> None:
    print_header("Where", *RESULTS["drive-city"], *COUNTS)
    print_row("Unseen towns", *cells(run, "drive-city"))
    print_row("The same, at a collision cost of 0", *cells(run, "drive-city", rewards={"collision": 0}))
    for path in maps:
        print_row(path.stem, *cells(run, "drive-city", maps=str(path)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maps", nargs="*", type=Path, default=[], help="real maps to score drive-city on as well")
    parser.add_argument("--recipes", nargs="+", choices=tuple(RESULTS), default=tuple(RESULTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23])
    parser.add_argument("--earlier", type=Path, help="the src folder of an earlier hotlap, whose drive takes turns")
    parser.add_argument("--city", type=Path, help="a run of drive-city to score, in place of training one")
    arguments = parser.parse_args()
    describe_machine()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if "drive" in arguments.recipes:
            quick(Path(scratch), arguments.seeds, arguments.earlier)
        if "drive-city" in arguments.recipes and arguments.city:
            city(arguments.city, arguments.maps)
        elif "drive-city" in arguments.recipes:
            for seed in arguments.seeds:
                print(f"\nSeed {seed}: {trained('drive-city', seed, run := Path(scratch, f'city-{seed}')):.0f} s\n")
                city(run, arguments.maps)
