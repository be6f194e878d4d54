"""The part of scores.py that times hotlap against Stable-Baselines3, in whole processes that take turns."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import in_fresh_process, print_row, read_metrics
from zoo import ZOO, make_model

import hotlap
from hotlap.analysis.reports.experiments import Entry
from hotlap.analysis.reports.reporting import write_page
from hotlap.config.recipes import load_recipe
from hotlap.ops.randomness import derive_seed

NAMES = {"hotlap": "hotlap", "peer": "Stable-Baselines3"}


def fill_cache(recipe: str) -> None:
    def no_update_yet(metrics):
        return metrics["updates"] < 2

    with tempfile.TemporaryDirectory() as out:
        hotlap.train(recipe, out=out, device="cpu", quiet=True, callback=no_update_yet)


def peer_trial(recipe: str, threads: int) -> float:
    """Seconds for its first updates."""
    import torch

    torch.set_num_threads(threads)
    model, started = make_model(recipe, load_recipe(recipe).id, 0), time.perf_counter()
    model.learn(getattr(model, "learning_starts", 0) + (200 if recipe.endswith("sac") else 1000))
    return time.perf_counter() - started


def peer_threads(recipe: str) -> int:
    return min(sorted({1, os.cpu_count()}), key=lambda threads: in_fresh_process(peer_trial, recipe, threads))


def run(library: str, recipe: str, seed: int, racing: bool, out: Path, environment: dict) -> dict:
    """Its steps, score and seconds."""
    shutil.rmtree(out, ignore_errors=True)  # a run that was cut short
    entrant = {"recipe": recipe, "task": load_recipe(recipe).id, "seed": seed, "racing": racing, "out": str(out)}
    entrant["evaluation_seed"] = derive_seed(0, "evaluation")
    command = [sys.executable, Path(__file__).with_name("entrants.py"), library, json.dumps(entrant)]
    started = time.perf_counter()
    printed = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout
    result = json.loads(printed.splitlines()[-1])
    return result | {"seconds": time.perf_counter() - started - result.pop("paused")}


def compare(recipe: str, seeds: range, libraries: list[str], racing: bool, folder: Path) -> None:
    tuned, stem = ZOO[recipe], f"{recipe}-race" if racing else recipe
    places = {(each, seed): folder / f"{stem}-{each}-{seed}" for seed in seeds for each in libraries}
    missing = {key: out for key, out in places.items() if not out.with_suffix(".json").exists()}
    environments = {"hotlap": {}}
    if any(library == "peer" for library, _ in missing):
        environments["peer"] = {"OMP_NUM_THREADS": str(peer_threads(recipe))}
    if any(library == "hotlap" for library, _ in missing):
        started = time.perf_counter()
        in_fresh_process(fill_cache, recipe)
        print(f"(Filling the compile cache for {recipe} took {time.perf_counter() - started:.0f} s.)", file=sys.stderr)
    for (library, seed), out in missing.items():
        result = run(library, recipe, seed, racing, out, environments[library])
        out.with_suffix(".json").write_text(json.dumps(result))

    results = {key: json.loads(out.with_suffix(".json").read_text()) for key, out in places.items()}
    for library in libraries:
        own = [result for key, result in results.items() if key[0] == library]
        steps, scores, seconds = ([result[name] for result in own] for name in ("steps", "score", "seconds"))
        listed = (
            ", ".join(f"{value:,.{digits}f}" for value in each)
            for each, digits in ((steps, 0), (scores, 1), (seconds, 1))
        )
        reached = f"{sum(score >= tuned.goal for score in scores)} of {len(seeds)}"
        print_row(recipe, NAMES[library], f"{tuned.goal:,.0f}", reached, f"{statistics.mean(scores):,.1f}", *listed)
    entries = [
        Entry(
            str(out),
            {"target": recipe, "algo.name": NAMES[library], "seed": seed},
            read_metrics(out),
            {"return_mean": results[library, seed]["score"], "process_seconds": results[library, seed]["seconds"]},
        )
        for (library, seed), out in places.items()
    ]
    write_page(entries, folder / f"{stem}.html")
