"""Compiling generated C++ into a shared library, or finding that in the cache."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from hotlap.accel import cache as files
from hotlap.accel.kernels.machine import Machine, cxx_command
from hotlap.accel.kernels.source import Source

HERE = Path(__file__).parent
# The loops are vectors already, so little optimising is needed. Multiplies fuse with adds, and NaN keeps its meaning.
FLAGS = "-std=c++17 -O1 -fexpensive-optimizations -ffp-contract=fast -fno-math-errno -fno-trapping-math -fwrapv"
FLAGS += " -fno-strict-aliasing -fno-exceptions -fopenmp -fPIC -fvisibility=hidden -w -pipe"
CHARACTERS_PER_PROCESS = 8000  # Less source than this compiles in about the time that starting a compiler takes.


def library(source: Source, machine: Machine) -> ctypes.CDLL:
    if (found := cxx_command()) is None:
        raise RuntimeError("No C++ compiler was found. Install g++, or name another in CXX.")
    command = [*found, *FLAGS.split(), *machine.flags, f"-DVECTOR_LANES={machine.lanes}"]
    path = files.path_for((source, command, _runtime_checksum()), ".so")
    with suppress(*files.MISSES):
        files.read(path)  # Loading half a file would kill the process.
        return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory() as folder:
        built = _build(source, command, Path(folder))
        with suppress(OSError):  # With a full or read-only cache, only the next start is slower.
            files.write(path, built.read_bytes())
            return ctypes.CDLL(str(path))
        return ctypes.CDLL(str(built))


def _build(source: Source, command: list[str], folder: Path) -> Path:
    """Compile the loops in several processes at once. The runtime is compiled only once for all steps."""
    runtime, kept = folder / "runtime.o", files.path_for((command, _runtime_checksum()), ".o")
    jobs = []
    try:
        runtime.write_bytes(files.read(kept))
    except files.MISSES:
        jobs.append([*command, "-O2", "-c", str(HERE / "runtime.cpp"), "-o", runtime.name])
    pieces = sorted([*source.functions, source.main], key=len, reverse=True)
    cores = os.cpu_count() or 1
    count = max(1, min(cores - len(jobs), sum(map(len, pieces)) // CHARACTERS_PER_PROCESS))
    for part in range(count):
        (folder / f"{part}.cpp").write_text("\n".join(['#include "vectors.h"', *pieces[part::count]]))
        jobs.append([*command, f"-I{HERE}", "-c", f"{part}.cpp"])
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(_run, jobs, [folder] * len(jobs)))
    if len(jobs) > count:
        with suppress(OSError):
            files.write(kept, runtime.read_bytes())
    _run([*command, "-shared", runtime.name, *(f"{part}.o" for part in range(count)), "-o", "step.so"], folder)
    return folder / "step.so"


def _run(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")


@cache
def _runtime_checksum() -> str:
    return hashlib.sha256(b"".join((HERE / name).read_bytes() for name in ("vectors.h", "runtime.cpp"))).hexdigest()
