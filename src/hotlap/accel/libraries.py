"""The cache of steps that were built for the CPU. Loading from it imports neither the tracer nor the compiler."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from hotlap.accel.cuda_graphs import Code
from hotlap.accel.fingerprint import Fingerprint

COMPILER_SOURCES = ("extremes.py", "fingerprint.py", "inductor.py", "loops.py", "rewrites.py", "trace.py")
CHECKSUM_BYTES = 32
MISSES = (OSError, ValueError, RuntimeError)  # These mean that a file is absent, is damaged, or doesn't load.


def cache_folder() -> Path:
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    # PyTorch sets the variable itself, to a temporary folder.
    if chosen and Path(chosen).parent == Path(tempfile.gettempdir()) and Path(chosen).name.startswith("torchinductor_"):
        chosen = None
    return Path(chosen or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotlap"


def cached_path(program: object, suffix: str) -> Path:
    """Return the file for `program` in the cache. Its name also depends on the CPU, compiler, threads and PyTorch."""
    machine = (platform.uname()[:1], platform.libc_ver(), dict(torch.cpu.get_capabilities()))
    tools = (torch.__version__, shutil.which(os.environ.get("CXX", "g++")), torch.get_num_threads())
    key = (program, machine, tools, torch.backends.cpu.get_cpu_capability())
    return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}{suffix}"


def load(library: Path) -> Code:
    """Load a library, or raise one of MISSES. Its checksum comes first, as loading half a file kills the process."""
    _read(library)
    return _runner(library)


def keep(built: Path, path: Path) -> Code:
    """Load a new library, and put it in the cache at `path` unless that is full or read-only."""
    try:
        _write(path, built.read_bytes())
    except OSError:
        return _runner(built)
    return _runner(path)


def _runner(library: Path) -> Code:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run


def _write(path: Path, content: bytes) -> None:
    """Write a file atomically, with the checksum of its content at the end, where a loader of libraries ignores it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (draft := Path(scratch, path.name)).write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)


def _read(path: Path) -> bytes:
    stored = path.read_bytes()
    content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        raise ValueError(f"{path} is damaged.")
    return content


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
            _write(_entry_path(step, mode), json.dumps({"library": library.name, "state": views}).encode())


def recall(step: Fingerprint, mode: str) -> tuple[Code, list[Tensor]] | None:
    """Return the library that `remember` wrote down for this step and the state that it takes, or None."""
    try:
        entry = json.loads(_read(_entry_path(step, mode)))
        state = [
            torch.empty(0, dtype=getattr(torch, dtype), device="cpu").set_(step.reached[place], *layout)
            for place, dtype, *layout in entry["state"]
        ]
        return load(cache_folder() / entry["library"]), state
    except MISSES:
        return None


def _entry_path(step: Fingerprint, mode: str) -> Path:
    return cached_path((step.digest, mode, _compiler_checksum()), ".json")


@cache
def _compiler_checksum() -> str:
    """Hash the files that turn a step into a library, so that changing one of them outdates every entry."""
    return hashlib.sha256(
        b"".join(Path(__file__).with_name(name).read_bytes() for name in COMPILER_SOURCES)
    ).hexdigest()
