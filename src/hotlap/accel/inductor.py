"""From a traced graph to machine code, through Inductor's private interfaces or else its public one."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from hotlap.accel import cache, libraries
from hotlap.accel.cuda_graphs import Code
from hotlap.accel.trace import graphs_of

CPU_OPTIONS: dict[str, Any] = {
    "pattern_matcher": False,  # It would fold biases back into addmm, and takes seconds to load.
    # This fuses multiplies with adds. NaN and infinity keep their meaning.
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.enable_unsafe_math_opt_flag": False,  # The guard relies on that meaning.
    "cpp.use_decompose_tanh": True,
    "aot_inductor.enable_line_tables": False,
    # The wrapper only calls kernels, and O1 takes twice as long to build.
    "aot_inductor.compile_wrapper_opt_level": "Og",
}


def shared_library(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str) -> Code:
    """Build the graph as a CPU library, or find it in the cache. A call then runs no Python and no guards."""
    path = library_path(graph, inputs, mode)
    with suppress(*cache.MISSES):
        return libraries.load(path)
    with _build_folder() as scratch:
        return libraries.keep(_build(graph, inputs, mode, scratch), path)


def torch_compile(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str) -> Code:
    """Compile through the public `torch.compile`. This serves GPUs, and the CPU if building a library fails."""
    # torch.compile loses in-place changes to a float64 input with no dimensions, so those go in with one.
    scalars = [tensor.ndim == 0 and tensor.dtype == torch.float64 for tensor in inputs]

    def reshaped(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
        return [tensor.view(shape) if scalar else tensor for tensor, scalar in zip(tensors, scalars, strict=True)]

    def run(tensors: list[Tensor]) -> Sequence[Tensor]:
        return graph(*reshaped(tensors, ()))

    # Otherwise all steps would count as one function, which PyTorch compiles only eight times.
    run.__code__ = run.__code__.replace()
    # Unasked, Inductor would time several kernels for each sum on a GPU, and those round differently.
    choices: dict[str, Any] = {"options": {"deterministic": True}} if mode == "default" else {"mode": mode}
    compiled = torch.compile(run, fullgraph=True, dynamic=False, **choices)
    return torch.no_grad()(lambda tensors: compiled(reshaped(tensors, (1,))))


def library_path(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str) -> Path:
    """Return where the cache keeps the library of this graph, for inputs of these shapes."""
    code, layout = (
        [part.code for part in graphs_of(graph)],
        [(each.shape, each.stride(), each.dtype) for each in inputs],
    )
    return libraries.cached_path((code, layout, mode, CPU_OPTIONS), ".so")


@contextmanager
def _build_folder() -> Iterator[str]:
    """Yield a temporary folder to build in, such that every path that Inductor uses meanwhile is a single shell word.

    Inductor quotes no path for the C++ compiler. So if its cache or the temporary folder has a space or a quotation
    mark in its path, the whole build moves to /tmp. Only the precompiled headers can't be moved, so none are used.
    """
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    paths = tempfile.gettempdir() + str(Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "/")).absolute())
    if os.name == "nt" or not any(each.isspace() or each in "'\"\\" for each in paths):
        with tempfile.TemporaryDirectory() as scratch:
            yield scratch
        return
    no_headers = {"aot_inductor.precompile_headers": False, "cpp_cache_precompile_headers": False}
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, temporary_cache_dir(scratch), config.patch(no_headers):
        yield scratch


def _build(graph: fx.GraphModule, inputs: Sequence[Tensor], mode: str, folder: str) -> Path:
    """Build the graph ahead of time as a shared library in `folder`, and return its path."""
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx_aot
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fake = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())  # A loop's counter needs a symbolic shape.
    examples: list[Any] = [fake.from_tensor(tensor, static_shapes=True) for tensor in inputs]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # These are about PyTorch's own internals.
        options = {**list_mode_options(mode), **CPU_OPTIONS, "aot_inductor.output_path": f"{folder}/step.so"}
        existing = config.get_config_copy()  # PyTorch 2.11 has no setting for line tables.
        options = {name: value for name, value in options.items() if name in existing}
        return Path(str(compile_fx_aot(graph, examples, config_patches=options)))
