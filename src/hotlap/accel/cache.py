"""The folder that keeps what was built for the CPU. Every file in it ends with its own checksum."""

import hashlib
import os
import platform
import shutil
import tempfile
from pathlib import Path

import torch

CHECKSUM_BYTES = 32
MISSES = (OSError, ValueError, RuntimeError)  # These mean that a file is absent, is damaged, or doesn't load.


def folder() -> Path:
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    # PyTorch sets the variable itself, to a temporary folder.
    if chosen and Path(chosen).parent == Path(tempfile.gettempdir()) and Path(chosen).name.startswith("torchinductor_"):
        chosen = None
    return Path(chosen or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotlap"


def path_for(program: object, suffix: str) -> Path:
    """Return the file for `program` in the cache. Its name also depends on the CPU, the compiler and PyTorch."""
    machine = (platform.uname()[:1], platform.libc_ver(), dict(torch.cpu.get_capabilities()))
    tools = (torch.__version__, shutil.which(os.environ.get("CXX", "g++")))
    key = (program, machine, tools, torch.backends.cpu.get_cpu_capability())
    return folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}{suffix}"


def write(path: Path, content: bytes) -> None:
    """Write a file atomically, with the checksum of its content at the end, where a loader of libraries ignores it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (draft := Path(scratch, path.name)).write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)


def read(path: Path) -> bytes:
    """Return what `write` was given, or raise one of MISSES."""
    stored = path.read_bytes()
    content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        raise ValueError(f"{path} is damaged.")
    return content
