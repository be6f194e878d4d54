"""The vector instructions that kernels are generated for, and the compiler that builds them."""

import os
import shlex
import shutil
from typing import NamedTuple

import torch


class Machine(NamedTuple):
    lanes: int
    """The floats in one vector."""
    bf16: bool
    """Whether matrix products can multiply in bf16."""
    flags: tuple[str, ...]
    """What tells the C++ compiler to use these instructions."""
    threads: int


def cxx_command() -> list[str] | None:
    """Return the command of the C++ compiler, which `CXX` may name, or None if there is none."""
    named = os.environ.get("CXX") or "g++"
    program, *options = [named] if shutil.which(named) else shlex.split(named)
    return [path, *options] if (path := shutil.which(program)) else None


def this_machine() -> Machine:
    """Follow PyTorch's own choice of instructions, which ATEN_CPU_CAPABILITY can lower, and its threads."""
    level, has, threads = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities(), torch.get_num_threads()
    if level != "AVX512":
        return Machine(8, False, ("-mavx2", "-mfma"), threads) if level == "AVX2" else Machine(4, False, (), threads)
    flags = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"]
    if bf16 := bool(has.get("avx512_bf16")):
        # Linux lets a process use AMX only after it has asked.
        flags += ["-DHAS_BF16", *["-DHAS_AMX"] * bool(has.get("amx_bf16") and torch.cpu._init_amx())]
    return Machine(16, bf16, tuple(flags), threads)
