"""What `auto` means on this machine. It follows from hardware and shapes, never from a timing, so runs repeat."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from hotlap.accel.cuda_graphs import GRAPH_MODES
from hotlap.accel.kernels.machine import cxx_command
from hotlap.accel.kernels.tiling import MOST_BATCHES
from hotlap.errors import ConfigError

EAGER_VARIABLE = "HOTLAP_EAGER"  # Set to 1, it makes `compile=auto` mean `off`, as suits a suite of tiny tests.

# These are rough seconds that Inductor saves, timed on Xeons of 2.1 to 2.6 GHz, and the seconds that it builds for.
SAVED_PER_ACT = 2e-4
SAVED_PER_UPDATE = 2e-3
SAVED_PER_UNROLLED_STEP = 5e-4
SAVED_PER_ACTIVATION = 5e-9
COMPILE_SECONDS = 25.0

# A thread needs this many multiplies in a minibatch's forward pass. With fewer, threads mostly wait for each other.
MULTIPLIES_PER_THREAD = 2e6

# A GPU repays its launches, and a transfer at each step of a simulator on the CPU, from about this many multiplies in
# a minibatch's forward pass. That is an estimate, and no measurement.
SMALLEST_FOR_A_GPU = 2e8

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Workload:
    """The size of a whole run."""

    acts: int
    """The calls of the acting step."""
    updates: int
    """The optimiser steps."""
    rows: int
    """The rows in each update."""
    multiplies: int
    """The multiplies of one row in a forward pass."""
    activations: int
    """The numbers that the layers output for one row."""
    unrolled: int = 0
    """The steps of recurrent cells in each update."""
    mlp: bool = False
    """Whether all weights are those of linear layers and LayerNorms."""
    set_elements: int = 0
    """The elements of the largest set that a network reads."""


def choose_device(setting: str, key: str = "device") -> str:
    """Resolve `auto` to CUDA if there is a GPU. `key` is the setting's name, for the error message."""
    if setting == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"{key}=cuda, but PyTorch finds no CUDA device. The quick start says how to get a build.")
    return setting if setting != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def has_fast_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def repays_a_gpu(work: Workload) -> bool:
    return work.rows * work.multiplies >= SMALLEST_FOR_A_GPU


def choose_precision(setting: str, device: str, work: Workload, acting: str | None = None) -> str:
    """Resolve `auto` to bf16 if the matmuls are large enough to repay the casts, and else to TF32 on a GPU.

    Collectors act in the learner's precision, so their device, `acting`, must have fast bf16 too.
    """
    if setting != "auto":
        return "fp32" if (setting, device) == ("tf32", "cpu") else setting
    smallest = 1e9 if device == "cuda" else 5e7
    if work.rows * work.multiplies >= smallest and all(map(has_fast_bf16, {device, acting or device})):
        return "bf16"
    return "tf32" if device == "cuda" else "fp32"


def require_mode_fits(setting: str, device: str) -> None:
    if setting in GRAPH_MODES and device != "cuda":
        raise ConfigError(
            f"compile={setting} replays CUDA graphs, and this run is on the CPU. Use compile={GRAPH_MODES[setting]}."
        )
    if setting == "kernels" and device != "cpu":
        raise ConfigError("compile=kernels generates code for the CPU, and this run is on a GPU. Use compile=default.")


def choose_compile_mode(setting: str, device: str, work: Workload) -> str:
    """Take generated kernels for linear layers on the CPU, and otherwise compile if that repays Inductor's time.

    `auto` never takes CUDA graphs, as none has run on a GPU.
    """
    if setting != "auto":
        return setting
    if os.environ.get(EAGER_VARIABLE) == "1" or (device == "cpu" and cxx_command() is None):
        return "off"
    fits_kernels = device == "cpu" and work.set_elements <= MOST_BATCHES  # Inductor is faster on larger sets.
    if fits_kernels and work.mlp:
        return "kernels"
    per_update = SAVED_PER_UPDATE + SAVED_PER_ACTIVATION * work.rows * work.activations
    per_update += SAVED_PER_UNROLLED_STEP * work.unrolled
    if work.acts * SAVED_PER_ACT + work.updates * per_update <= COMPILE_SECONDS:
        return "off"
    return "kernels" if fits_kernels else "default"


def choose_threads(setting: int | str, work: Workload, cores: int) -> int:
    """Resolve `auto` to as many threads as a minibatch keeps busy, within `cores` and PyTorch's own default."""
    if isinstance(setting, int):
        return setting
    return max(1, min(torch.get_num_threads(), cores, int(work.rows * work.multiplies / MULTIPLIES_PER_THREAD)))


def memory_bytes(device: str) -> float:
    """Return the device's total memory. For the CPU, a container's limit counts if it is lower."""
    if device == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # The file may be missing, or say "max".
            limits.append(int(path.read_text()))
    return min(limits)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's temporaries back to the kernel. Faulting them in again costs a third more."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # These are the numbers of the options in malloc.h.
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)  # This is the most that glibc accepts.
        libc.mallopt(trim_threshold, 512 << 20)
