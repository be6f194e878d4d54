"""From a traced graph to machine code. Every use of Inductor's private interfaces is in this file."""

import hashlib
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

Code = Callable[[list[Tensor]], Sequence[Tensor]]

CPU_OPTIONS: dict[str, Any] = {
    "pattern_matcher": False,  # it would fold biases back into addmm, and takes seconds to load
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add; NaN and infinity keep their meaning
    "cpp.enable_unsafe_math_opt_flag": False,  # the guard relies on that meaning
    "cpp.use_decompose_tanh": True,
    "aot_inductor.enable_line_tables": False,
}


def shared_library(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str) -> Code:
    """Build the graph as a CPU library, or find it in the cache.

    A call then runs no Python and no guards, and a cached library loads without importing the compiler.
    """
    path = cache_folder() / f"{_cache_key(graph, inputs, mode)}.so"
    if not path.exists():
        _build(graph, inputs, mode, path)
    try:
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run
    except RuntimeError:
        path.unlink(missing_ok=True)  # damaged, so let the next run rebuild it
        raise


def torch_compile(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str) -> Code:
    """The public way: for GPUs, and for the CPU if the interfaces above have changed."""
    compiled = torch.no_grad()(torch.compile(graph, mode=mode, fullgraph=True, dynamic=False))
    return lambda tensors: compiled(*tensors)


def cache_folder() -> Path:
    root = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "hotlap"


def _cache_key(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str) -> str:
    program = (graph.code, [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs], mode, CPU_OPTIONS)
    machine = (platform.platform(), dict(torch.cpu.get_capabilities()), torch.backends.cpu.get_cpu_capability())
    tools = (torch.__version__, shutil.which(os.environ.get("CXX", "g++")), torch.get_num_threads())
    return hashlib.sha256(repr((program, machine, tools)).encode()).hexdigest()


def _build(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str, path: Path) -> None:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx_aot

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's own internals
        options = {**list_mode_options(mode), **CPU_OPTIONS, "aot_inductor.output_path": f"{scratch}/step.so"}
        Path(str(compile_fx_aot(graph, list(inputs), config_patches=options))).replace(path)
