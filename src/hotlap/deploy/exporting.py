"""Files that act like the agent and run without hotlap."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotlap.config.modules import Modules
from hotlap.deploy.conditioning import told_values
from hotlap.deploy.conversion import Inputs, onnx_bytes, onnx_session, traced_program
from hotlap.deploy.deployed import Deployed
from hotlap.deploy.export_check import Runner, plausible_inputs, require_match
from hotlap.deploy.run_folders import open_one_run
from hotlap.deploy.unitree.bundle import write_bundle
from hotlap.deploy.unitree.obstacles import require_deployable
from hotlap.errors import ConfigError, HotlapError, RunError, require_extra, suggest
from hotlap.nn.encoders.base import UserEncoder
from hotlap.store.experiments import require_outside_runs
from hotlap.store.files import prepare_output, written_atomically
from hotlap.store.folder import PathLike

METADATA_KEY, METADATA_FILE = "hotlap", "hotlap.json"
BUNDLE = "unitree"  # This format is a folder, and those in FORMATS are single files.
TRACING_ADVICE = "Use torch.where for branches on values and x.shape[0] for len(x), or try torchscript."


def export(
    run: PathLike,
    format: str = "onnx",
    output: PathLike | None = None,
    *,
    checkpoint: str | int = "last",
    modules: Any = None,
    env: Mapping[str, Any] | None = None,
) -> Path:
    """Write a run's deterministic policy as a file, or a robot's bundle, that runs without hotlap.

    It appears only after it has been loaded back and has matched the policy.

    Args:
        run: The run folder.
        format: `onnx`, `pt2` or `torchscript` for one file, or `unitree` for the folder that the controller of
            unitree_rl_lab reads.
        output: What to write. By default it is `policy.onnx`, `policy.pt2`, `policy.pt` or `unitree` in the run folder.
            That of a checkpoint chosen by its step has the step in its name, as in `policy-4096.onnx`.
        checkpoint: `last`, `best`, or the step of one that the run has kept.
        modules: The run's own encoder, as in `load`.
        env: For a policy that is conditioned on `env.*` settings, the values to build in. The others take their usual
            ones, and the file has no input for any of them.

    Returns:
        The path of the file or folder.
    """
    if format not in (*FORMATS, BUNDLE):
        raise ConfigError(f"Unknown format '{format}'. {suggest(format, [*FORMATS, BUNDLE])}")
    if format in ("onnx", BUNDLE):
        require_extra("export", "onnx", "onnxscript", "onnxruntime")
    folder, encoder = open_one_run(run), Modules.given(modules).encoder
    saved = folder.checkpoints.load(checkpoint)
    policy = saved.policy(encoder).requires_grad_(False)
    step = "" if checkpoint in ("last", "best") else f"-{int(saved.path.name)}"
    name = f"{BUNDLE}{step}" if format == BUNDLE else f"policy{step}{FORMATS[format][0]}"
    path = folder.path / name if output is None else Path(output).expanduser()
    require_outside_runs(path, [folder])
    told = told_values(policy, env) if env else None
    module, generator = Deployed(policy, told).eval(), torch.Generator().manual_seed(0)
    if format == BUNDLE:
        require_deployable(policy)
        with _silenced_exporters(), _naming_the_encoder(module, format):
            write_bundle(module, path, generator)
    else:
        _write_file(module, format, path, generator)
    return path


def _write_file(module: Deployed, format: str, path: Path, generator: torch.Generator) -> None:
    prepare_output(path)
    _, write = FORMATS[format]
    example = tuple(plausible_inputs(module, 2, generator).values())  # two rows, because one would fix the batch size
    with written_atomically(path) as draft, _silenced_exporters():
        with _naming_the_encoder(module, format):
            runner = write(module, example, draft)
        require_match(module, runner, generator)


def _write_onnx(module: Deployed, example: Inputs, path: Path) -> Runner:
    metadata = {METADATA_KEY: json.dumps(module.metadata())}
    path.write_bytes(onnx_bytes(traced_program(module, example), list(module.inputs), module.outputs, metadata))
    session = onnx_session(path.read_bytes())
    return lambda *inputs: session.run(module.outputs, dict(zip(module.inputs, map(np.asarray, inputs), strict=True)))


def _write_pt2(module: Deployed, example: Inputs, path: Path) -> Runner:
    with path.open("w+b") as file:
        torch.export.save(
            traced_program(module, example), file, extra_files={METADATA_FILE: json.dumps(module.metadata())}
        )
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
        traced_program(module, example)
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
