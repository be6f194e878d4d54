"""Files that act like the agent and run without hotlap."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hotlap.errors import ConfigError, RunError, require_extra, suggest
from hotlap.nn.heads import GaussianHead
from hotlap.nn.policy import Policy
from hotlap.run.agent import guarded_control, load
from hotlap.run.files import prepare_output, written_atomically
from hotlap.run.folder import PathLike, RunFolder

CHECKED_BATCH_SIZES = (1, 3, 64)
TOLERANCE = 1e-4  # relative to the action's size

Inputs = tuple[Tensor, ...]
Runner = Callable[..., Any]


class Deployed(nn.Module):
    """Raw observations in, one argument per group that the actor reads; the environment's action out."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *obs: Tensor) -> Tensor:
        parameters = self.policy(dict(zip(self.policy.actor_groups, obs, strict=True)))
        return self.policy.head.control(parameters, self.policy.head.mode(parameters))[0]


def export(run: PathLike, format: str = "onnx", output: PathLike | None = None, *, checkpoint: str = "last") -> Path:
    """Write a run's policy as `onnx`, `pt2` or `torchscript`, and return the path, by default in the run folder.

    The file appears only after it has been loaded back and has matched the policy.
    """
    if format not in FORMATS:
        raise ConfigError(f"Unknown format '{format}'. {suggest(format, FORMATS)}")
    if format == "onnx":
        require_extra("export", "onnx", "onnxscript", "onnxruntime")
    suffix, write = FORMATS[format]
    agent = load(run, checkpoint=checkpoint)
    path = agent.folder / f"policy{suffix}" if output is None else Path(output).expanduser()
    if RunFolder(agent.folder).owns(path):
        raise ConfigError(f"{path} is part of the run. Export to another file.")
    prepare_output(path)
    policy, generator = agent._policy, torch.Generator().manual_seed(0)
    with written_atomically(path) as draft, _without_exporter_chatter():
        # Traced with two rows, because one would fix the batch size.
        runner = write(Deployed(policy).eval(), _plausible_inputs(policy, 2, generator), draft)
        for rows in CHECKED_BATCH_SIZES:
            inputs = _plausible_inputs(policy, rows, generator)
            _require_match(policy, inputs, torch.as_tensor(runner(*inputs)))
    return path


def _program(module: Deployed, example: Inputs) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    program = torch.export.export(module, example, dynamic_shapes=(tuple({0: batch} for _ in example),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    return program


def _write_onnx(module: Deployed, example: Inputs, path: Path) -> Runner:
    import onnxruntime

    names = module.policy.actor_groups
    torch.onnx.export(
        _program(module, example),
        f=path,
        input_names=names,
        output_names=["next_action" if "action" in names else "action"],
        dynamic_shapes=(tuple({0: "batch"} for _ in example),),
        opset_version=18,
        external_data=False,
        verbose=False,
    )
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))[0]


def _write_pt2(module: Deployed, example: Inputs, path: Path) -> Runner:
    with path.open("w+b") as file:
        torch.export.save(_program(module, example), file)
        file.seek(0)
        return torch.export.load(file).module()


def _write_torchscript(module: Deployed, example: Inputs, path: Path) -> Runner:
    torch.jit.save(torch.jit.trace(module, example), path)
    return torch.jit.load(path)


FORMATS = {"onnx": (".onnx", _write_onnx), "pt2": (".pt2", _write_pt2), "torchscript": (".pt", _write_torchscript)}


def _plausible_inputs(policy: Policy, rows: int, generator: torch.Generator) -> Inputs:
    """Spread like the observations of training, since far from those the normaliser's clip would hide a mistake."""
    inputs = []
    for name in policy.actor_groups:
        group, normalizer = policy.spec.observations[name], policy.input_of[name].normalizer
        shape = (rows, *group.shape)
        if group.classes is not None:
            values = torch.randint(group.start, group.start + group.classes, shape, generator=generator)
        else:
            values = 2 * torch.randn(shape, generator=generator)
            if normalizer is not None:
                values = (normalizer.center + values.reshape(rows, -1) / normalizer.gain).reshape(shape)
        inputs.append((values.clamp(0, 255) if group.dtype == "uint8" else values).to(group.torch_dtype))
    return tuple(inputs)


def _require_match(policy: Policy, inputs: Inputs, exported: Tensor) -> None:
    obs = dict(zip(policy.actor_groups, inputs, strict=True))
    expected = guarded_control(policy, obs)
    if exported.shape != expected.shape:
        raise RunError(
            f"The export returns shape {tuple(exported.shape)}, not {tuple(expected.shape)}; it was not kept."
        )
    if isinstance(policy.head, GaussianHead):
        size = (expected.abs() + policy.head.scale.abs().view(policy.head.shape)).clamp(min=1e-12)
        error = float(((exported - expected).abs() / size).max())
    else:  # rounding may break a tie either way, so compare how good the chosen action is
        logits = policy(obs)
        error = float((logits.amax(-1) - logits[range(len(logits)), exported - policy.head.start]).max())
    if not error <= TOLERANCE:
        raise RunError(f"The export's actions differ from the policy's by {error:.3g}; it was not kept.")


@contextmanager
def _without_exporter_chatter() -> Iterator[None]:
    """The exporters warn about their own internals and optional packages. The check is what counts."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
