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

from hotlap.accel.trace import graphs_of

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
    # torch.compile loses in-place changes to a float64 input with no dimensions, so those go in with one.
    scalars = [tensor.ndim == 0 and tensor.dtype == torch.float64 for tensor in inputs]

    def reshaped(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
        return [tensor.view(shape) if scalar else tensor for tensor, scalar in zip(tensors, scalars, strict=True)]

    compiled = torch.compile(lambda tensors: graph(*reshaped(tensors, ())), mode=mode, fullgraph=True, dynamic=False)
    return torch.no_grad()(lambda tensors: compiled(reshaped(tensors, (1,))))


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if chosen == default_cache_dir():  # PyTorch sets the variable itself, to a temporary folder
        chosen = None
    return Path(chosen or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotlap"


def _cache_key(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str) -> str:
    code = [part.code for part in graphs_of(graph)]
    program = (code, [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs], mode, CPU_OPTIONS)
    machine = (platform.platform(), dict(torch.cpu.get_capabilities()), torch.backends.cpu.get_cpu_capability())
    tools = (torch.__version__, shutil.which(os.environ.get("CXX", "g++")), torch.get_num_threads())
    return hashlib.sha256(repr((program, machine, tools)).encode()).hexdigest()


def _build(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str, path: Path) -> None:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx_aot
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fake = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())  # a loop's counter needs a symbol
    examples: list[Any] = [fake.from_tensor(tensor, static_shapes=True) for tensor in inputs]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's own internals
        options = {**list_mode_options(mode), **CPU_OPTIONS, "aot_inductor.output_path": f"{scratch}/step.so"}
        Path(str(compile_fx_aot(graph, examples, config_patches=options))).replace(path)
