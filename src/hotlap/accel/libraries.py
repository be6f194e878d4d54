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

BETWEEN_STEP_AND_GRAPH = ("extremes.py", "fingerprint.py", "inductor.py", "loops.py", "rewrites.py", "trace.py")
CHECKSUM_BYTES = 32
MISSES = (OSError, ValueError, RuntimeError)  # a file is absent, is damaged, or doesn't load


def cache_folder() -> Path:
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    # PyTorch sets the variable itself, to a temporary folder.
    if chosen and Path(chosen).parent == Path(tempfile.gettempdir()) and Path(chosen).name.startswith("torchinductor_"):
        chosen = None
    return Path(chosen or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotlap"


def cached_path(program: object, suffix: str) -> Path:
    """For this machine and these tools."""
    machine = (platform.uname()[:1], platform.libc_ver(), dict(torch.cpu.get_capabilities()))
    tools = (torch.__version__, shutil.which(os.environ.get("CXX", "g++")), torch.get_num_threads())
    key = (program, machine, tools, torch.backends.cpu.get_cpu_capability())
    return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}{suffix}"


def load(library: Path) -> Code:
    """Raises one of MISSES unless the file is whole. Loading one that was cut short would kill the process."""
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
    """Every file in the cache ends with the checksum of the rest, which a loader of libraries ignores."""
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
    if library.exists() and set(addresses) <= set(places):  # otherwise the step makes a constant, and is always traced
        views = [
            (places[address], str(each.dtype).removeprefix("torch."), each.storage_offset(), each.shape, each.stride())
            for address, each in zip(addresses, state, strict=True)
        ]
        with suppress(OSError):  # the run has its library, and only the next start is slower
            _write(_note(step, mode), json.dumps({"library": library.name, "state": views}).encode())


def recall(step: Fingerprint, mode: str) -> tuple[Code, list[Tensor]] | None:
    try:
        note = json.loads(_read(_note(step, mode)))
        state = [
            torch.empty(0, dtype=getattr(torch, dtype), device="cpu").set_(step.reached[place], *layout)
            for place, dtype, *layout in note["state"]
        ]
        return load(cache_folder() / note["library"]), state
    except MISSES:
        return None


def _note(step: Fingerprint, mode: str) -> Path:
    return cached_path((step.digest, mode, _own_code()), ".json")


@cache
def _own_code() -> str:
    return hashlib.sha256(
        b"".join(Path(__file__).with_name(name).read_bytes() for name in BETWEEN_STEP_AND_GRAPH)
    ).hexdigest()
