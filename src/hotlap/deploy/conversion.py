"""Turning a module into a traced program, and that into ONNX."""

from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

OPSET = 18

Inputs = tuple[Tensor, ...]


def traced_program(module: nn.Module, example: Inputs, *, any_batch: bool = True) -> ExportedProgram:
    """Trace the module for batches of any size, or else for just that of the example."""
    batch = torch.export.Dim("batch")
    shapes = tuple({0: batch} for _ in example) if any_batch else None
    with redirect_stderr(StringIO()):  # on failure it prints its whole graph
        program = torch.export.export(module, example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    return program


def onnx_bytes(
    program: ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    metadata: Mapping[str, str],
    *,
    any_batch: bool = True,
) -> bytes:
    """Return the contents of an ONNX file, with these names for its inputs and outputs."""
    import onnx

    converted = torch.onnx.export(
        program,
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=tuple({0: "batch"} for _ in inputs) if any_batch else None,
        opset_version=OPSET,
        verbose=False,
    )
    assert converted is not None
    # PyTorch declares the newest version of the file format, which older runtimes refuse unread.
    converted.model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", OPSET)])
    converted.model.metadata_props.update(metadata)
    return converted.model_proto.SerializeToString()


def onnx_session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # as a run's policy has, which leaves the cores to the simulator
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
