"""Files that act like the agent and run without hotlap."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.config.modules import Modules
from hotlap.deploy.deployed import Deployed
from hotlap.deploy.export_check import Runner, plausible_inputs, require_match
from hotlap.deploy.run_folders import open_one_run
from hotlap.errors import ConfigError, HotlapError, RunError, require_extra, suggest
from hotlap.nn.encoders.base import UserEncoder
from hotlap.store.experiments import require_outside_runs
from hotlap.store.files import prepare_output, written_atomically
from hotlap.store.folder import PathLike

METADATA_KEY, METADATA_FILE = "hotlap", "hotlap.json"
OPSET = 18
TRACING_ADVICE = "Use torch.where for branches on values and x.shape[0] for len(x), or try torchscript."

Inputs = tuple[Tensor, ...]


def export(
    run: PathLike,
    format: str = "onnx",
    output: PathLike | None = None,
    *,
    checkpoint: str | int = "last",
    modules: Any = None,
) -> Path:
    """Write a run's deterministic policy as one file that runs without hotlap.

    The file appears only after it has been loaded back and has matched the policy.

    Args:
        run: The run folder.
        format: `onnx`, `pt2` or `torchscript`.
        output: The file to write. By default it is `policy.onnx`, `policy.pt2` or `policy.pt` in the run folder.
            That of a checkpoint chosen by its step has the step in its name, as in `policy-4096.onnx`.
        checkpoint: `last`, `best`, or the step of one that the run has kept.
        modules: The run's own encoder, as in `load`.

    Returns:
        The path of the file.
    """
    if format not in FORMATS:
        raise ConfigError(f"Unknown format '{format}'. {suggest(format, FORMATS)}")
    if format == "onnx":
        require_extra("export", "onnx", "onnxscript", "onnxruntime")
    suffix, write = FORMATS[format]
    folder, encoder = open_one_run(run), Modules.given(modules).encoder
    saved = folder.checkpoints.load(checkpoint)
    policy = saved.policy(encoder).requires_grad_(False)
    name = "policy" if checkpoint in ("last", "best") else f"policy-{int(saved.path.name)}"
    path = folder.path / f"{name}{suffix}" if output is None else Path(output).expanduser()
    require_outside_runs(path, [folder])
    prepare_output(path)
    module, generator = Deployed(policy).eval(), torch.Generator().manual_seed(0)
    example = tuple(plausible_inputs(module, 2, generator).values())  # two rows, because one would fix the batch size
    with written_atomically(path) as draft, _silenced_exporters():
        with _naming_the_encoder(module, format):
            runner = write(module, example, draft)
        require_match(module, runner, generator)
    return path


def _program(module: Deployed, example: Inputs) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    with redirect_stderr(StringIO()):  # on failure it prints its whole graph
        program = torch.export.export(module, example, dynamic_shapes=tuple({0: batch} for _ in example))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    return program


def _write_onnx(module: Deployed, example: Inputs, path: Path) -> Runner:
    import onnx
    import onnxruntime

    program = torch.onnx.export(
        _program(module, example),
        input_names=list(module.inputs),
        output_names=module.outputs,
        dynamic_shapes=tuple({0: "batch"} for _ in example),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    # PyTorch declares the newest version of the file format, which older runtimes refuse unread.
    program.model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", OPSET)])
    program.model.metadata_props[METADATA_KEY] = json.dumps(module.metadata())
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda *inputs: session.run(module.outputs, dict(zip(module.inputs, map(np.asarray, inputs), strict=True)))


def _write_pt2(module: Deployed, example: Inputs, path: Path) -> Runner:
    with path.open("w+b") as file:
        torch.export.save(_program(module, example), file, extra_files={METADATA_FILE: json.dumps(module.metadata())})
        file.seek(0)
        return torch.export.load(file).module()


def _write_torchscript(module: Deployed, example: Inputs, path: Path) -> Runner:
    for encoder in module.policy.encoders:
        if isinstance(encoder, UserEncoder) and not _is_traceable(module, example):
            encoder.module = torch.jit.script(encoder.module)  # a trace would keep one branch, without a word
    traced = torch.jit.trace(module, example)
    torch.jit.save(traced, path, _extra_files={METADATA_FILE: json.dumps(module.metadata())})
    return torch.jit.load(path)


FORMATS = {"onnx": (".onnx", _write_onnx), "pt2": (".pt2", _write_pt2), "torchscript": (".pt", _write_torchscript)}


def _is_traceable(module: Deployed, example: Inputs) -> bool:
    try:
        _program(module, example)
    except Exception:
        return False
    return True


@contextmanager
def _naming_the_encoder(module: Deployed, format: str) -> Iterator[None]:
    """Turn an exporter's failure into an error that names the user's encoder, if there is one."""
    try:
        yield
    except Exception as error:
        if module.policy.config.encoder is None or isinstance(error, HotlapError | OSError):
            raise
        cause = next(iter(str(error).strip().splitlines()), "")
        advice = "" if format == "torchscript" else f" {TRACING_ADVICE}"
        raise RunError(
            f"{module.policy.config.encoder} can't be exported as {format} ({type(error).__name__}: {cause}).{advice}"
        ) from error


@contextmanager
def _silenced_exporters() -> Iterator[None]:
    """Silence the exporters' warnings about their own internals. A real fault shows when the file is checked."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
