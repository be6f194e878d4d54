"""Which GPU a process uses, and PyTorch's global switches for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    """Return the names of this process's GPUs in PyTorch's order. They are numbers, or UUIDs such as `GPU-8f2c`."""
    given = os.environ.get(VISIBLE)
    return [name.strip() for name in given.split(",")] if given else list(map(str, range(torch.cuda.device_count())))


def own_gpu_first() -> dict[str, str]:
    """Return the variables with which a child process takes this one's GPU by default, and still sees the others."""
    gpus, own = visible_gpus(), torch.cuda.current_device()
    return {VISIBLE: ",".join(gpus[own:] + gpus[:own])}


@contextmanager
def gpu_switches(precision: str) -> Iterator[None]:
    """Let matrix products use TF32 or not, and have cuDNN choose its kernels by shape and never by timing them."""
    backends: Any = torch.backends
    on_gpu, on_cpu, cudnn = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn
    before = on_gpu.fp32_precision, on_cpu.fp32_precision, cudnn.benchmark, cudnn.deterministic
    # PyTorch has an older and a newer switch, and raises if they differ. This sets both, and only the newer is read.
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        yield
    finally:
        older = "medium" if before[1] == "bf16" else "high" if before[0] == "tf32" else "highest"
        torch.set_float32_matmul_precision(older)
        on_gpu.fp32_precision, on_cpu.fp32_precision, cudnn.benchmark, cudnn.deterministic = before
