"""What the benchmarks share."""

import json
import multiprocessing
import os
import shlex
import statistics
import subprocess
import sys
import time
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


def environment_with_cache(folder: Path | str) -> dict[str, str]:
    """Return the variables for a timed process that keeps all that it compiles in `folder`."""
    # Python's bytecode is no part of a compile cache, as pip writes it when it installs a package.
    unset = ("TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    # hotlap's cache follows XDG_CACHE_HOME, and those of Inductor and RLtools follow TMPDIR.
    variables |= {"XDG_CACHE_HOME": str(folder), "TMPDIR": str(folder)}
    return variables | {"HOTLAP_STRICT_COMPILE": "1"}  # A run that fell back to eager steps must not be timed.


def run_timed(command: list, variables: dict[str, str]) -> tuple[float, str]:
    """Return the seconds from launching a process until it exits, and what it printed."""
    started = time.perf_counter()
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"This failed: {shlex.join(map(str, command))}\n{process.stdout}{process.stderr}")
    return time.perf_counter() - started, process.stdout


def require_loopback_only() -> None:
    if "HOTLAP_LOOPBACK_ONLY" not in os.environ:
        sys.exit("This starts Ray, so run it under tests/loopback-only.")


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def read_metrics(run: Path | str) -> list[dict]:
    """The complete lines so far."""
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().split("\n")[:-1]]


def print_row(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")
