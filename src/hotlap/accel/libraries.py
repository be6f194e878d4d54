"""The steps that Inductor has built for the CPU. Loading one imports neither the tracer nor the compiler."""

import functools
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from hotlap.accel import cache
from hotlap.accel.cuda_graphs import Code
from hotlap.accel.fingerprint import Fingerprint

COMPILER_SOURCES = ("extremes.py", "fingerprint.py", "inductor.py", "loops.py", "rewrites.py", "trace.py")


def cached_path(program: object, suffix: str) -> Path:
    """Return the file for `program` in the cache. Inductor builds the number of threads into its code."""
    return cache.path_for((program, torch.get_num_threads()), suffix)


def load(library: Path) -> Code:
    """Load a library, or raise one of `cache.MISSES`. The checksum comes first, as half a file kills a process."""
    cache.read(library)
    return _runner(library)


def keep(built: Path, path: Path) -> Code:
    """Load a new library, and put it in the cache at `path` unless that is full or read-only."""
    try:
        cache.write(path, built.read_bytes())
    except OSError:
        return _runner(built)
    return _runner(path)


def _runner(library: Path) -> Code:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run


def remember(step: Fingerprint, mode: str, library: Path, state: Sequence[Tensor]) -> None:
    """Write down which library serves this step, and where its state lies in the memory that the step reaches."""
    places = {storage.data_ptr(): index for index, storage in enumerate(step.reached)}
    addresses = [tensor.untyped_storage().data_ptr() for tensor in state]
    # Otherwise the step makes a constant, and is traced at every start.
    if library.exists() and set(addresses) <= set(places):
        views = [
            (places[address], str(each.dtype).removeprefix("torch."), each.storage_offset(), each.shape, each.stride())
            for address, each in zip(addresses, state, strict=True)
        ]
        with suppress(OSError):  # The run has its library, and only the next start is slower.
            cache.write(_entry_path(step, mode), json.dumps({"library": library.name, "state": views}).encode())


def recall(step: Fingerprint, mode: str) -> tuple[Code, list[Tensor]] | None:
    """Return the library that `remember` wrote down for this step and the state that it takes, or None."""
    try:
        entry = json.loads(cache.read(_entry_path(step, mode)))
        state = [
            torch.empty(0, dtype=getattr(torch, dtype), device="cpu").set_(step.reached[place], *layout)
            for place, dtype, *layout in entry["state"]
        ]
        return load(cache.folder() / entry["library"]), state
    except cache.MISSES:
        return None


def _entry_path(step: Fingerprint, mode: str) -> Path:
    return cached_path((step.digest, mode, _compiler_checksum()), ".json")


@functools.cache
def _compiler_checksum() -> str:
    """Hash the files that turn a step into a library, so that changing one of them outdates every entry."""
    return hashlib.sha256(
        b"".join(Path(__file__).with_name(name).read_bytes() for name in COMPILER_SOURCES)
    ).hexdigest()
