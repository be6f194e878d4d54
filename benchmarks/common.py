"""What the benchmarks share."""

import json
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path


def describe_machine() -> None:
    import torch

    cpu = torch.cpu.get_capabilities()
    print(f"{cpu['cpu_name']}, {torch.get_num_threads()} threads, torch {version('torch')}\n", flush=True)


def in_fresh_process(function, *arguments, **keywords):
    """So that no measurement inherits another's threads, heap or compiled code."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def require_loopback_only() -> None:
    if "HOTLAP_LOOPBACK_ONLY" not in os.environ:
        sys.exit("This starts Ray, so run it under tests/loopback-only.")


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def read_metrics(run: Path | str) -> list[dict]:
    """The complete lines so far."""
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().split("\n")[:-1]]


def print_row(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")
