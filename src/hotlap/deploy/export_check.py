"""Comparing an exported file with the policy that it came from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotlap.deploy.deployed import Deployed
from hotlap.errors import RunError
from hotlap.nn.encoders.sets import SetInput
from hotlap.nn.heads.stochastic import ContinuousHead, MixedHead, SingleHead
from hotlap.nn.inputs import ClassInput, GroupInput, ImageInput
from hotlap.nn.normalizer import Normalizer

BATCH_SIZES = (1, 3, 32)
STEPS = 10
TOLERANCE = 1e-4  # relative to the action's size

Runner = Callable[..., Any]


def require_match(module: Deployed, runner: Runner, generator: torch.Generator) -> None:
    """Raise a RunError unless the file, which `runner` calls, acts as the policy does.

    They are compared over several steps. With memory, both start from one random state, and each carries on its own.
    """
    policy = module.policy
    for rows in BATCH_SIZES:
        state = theirs = (
            torch.rand(rows, policy.state_widths[0], generator=generator) - 0.5 if policy.memories else None
        )
        for _ in range(STEPS):
            inputs = plausible_inputs(module, rows, generator)
            mask = inputs[module.mask_input].flatten(1).bool() if module.mask_input else None
            parameters, state = policy(module.with_conditioning(inputs), state, mask=mask)
            if module.state_input and theirs is not None:
                inputs[module.state_input] = theirs
            outputs = runner(*inputs.values())
            outputs = [torch.as_tensor(each) for each in (outputs if isinstance(outputs, Sequence) else [outputs])]
            if state is not None:
                theirs = _same_shape(outputs.pop(), state)
                _require_small("recurrent states", (theirs - state).abs() / (1 + state.abs()))
            parts = policy.head.split(parameters) if isinstance(policy.head, MixedHead) else [(policy.head, parameters)]
            for (head, own), exported in zip(parts, outputs, strict=True):
                _require_small("actions", _action_error(head, own, exported))


def plausible_inputs(module: Deployed, rows: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Draw inputs that are spread like those of training. Far from those, the normaliser's clip would hide a fault."""
    inputs, policy = {}, module.policy
    for name, group in module.inputs.items():
        shape = (rows, *group.shape)
        if name == module.mask_input:
            values = torch.rand(shape, generator=generator) < 0.5
            values[policy.head.no_legal_action(values.flatten(1))] = True
        elif name == module.state_input:
            values = torch.zeros(shape)
        elif group.dtype == "bool":
            values = torch.rand(shape, generator=generator) < 0.2
        else:
            values = _observation(policy.input_of[name], shape, generator)
        inputs[name] = (values.clamp(0, 255) if group.dtype == "uint8" else values).to(group.torch_dtype)
    return inputs


def _observation(reader: GroupInput, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if isinstance(reader, ClassInput):
        share = torch.rand(shape[0], len(reader.first), generator=generator, dtype=torch.float64)
        return (reader.first + (share * (reader.last - reader.first + 1)).long()).view(shape)
    values = 2 * torch.randn(shape, generator=generator)
    if isinstance(reader, SetInput):
        if reader.normalizer is not None:
            values[..., : reader.numbers] = _raw(values[..., : reader.numbers], reader.normalizer, (-1,))
        if reader.types:
            values[..., -1] = torch.randint(reader.types, shape[:-1], generator=generator)
        fullness = torch.rand(shape[0], 1, 1, generator=generator) * 1.2 - 0.2  # some sets are empty
        return values * (torch.rand(*shape[:-1], 1, generator=generator) < fullness)
    if reader.normalizer is None:
        return values.abs() / (4 * reader.gain) if isinstance(reader, ImageInput) else values
    arranged = ((-1, 1, 1) if reader.channels_first else (-1,)) if isinstance(reader, ImageInput) else shape[1:]
    return _raw(values, reader.normalizer, arranged)


def _raw(standardized: Tensor, normalizer: Normalizer, arranged: tuple[int, ...]) -> Tensor:
    """Undo the normaliser. An element that it ignores varies too, to show that the file ignores it as well."""
    gain = torch.where(normalizer.gain > 0, normalizer.gain, 1.0)
    return normalizer.center.view(arranged) + standardized / gain.view(arranged)


def _action_error(head: SingleHead, parameters: Tensor, exported: Tensor) -> Tensor:
    """Return how far each exported action is from the head's own, relative to its size."""
    expected = head.control(parameters, head.mode(parameters))[0]
    exported = _same_shape(exported, expected).to(expected.dtype)
    if isinstance(head, ContinuousHead):
        if head.rounds:  # rounding may go either way at a half
            expected = (
                (head.offset + head.scale * head.mode(parameters)).clamp(head.low, head.high).view(expected.shape)
            )
        miss = ((exported - expected).abs() - 0.5 * head.rounds).clamp(min=0)
        return miss / (expected.abs() + head.scale.abs().view(head.shape)).clamp(min=1e-12)
    # Rounding may break a tie either way, so compare how good the chosen action is.
    logits = head.by_choice(parameters)
    chosen = (exported.view(logits.shape[:-1]) - head.start).unsqueeze(-1) == torch.arange(logits.shape[-1])
    best = logits.amax(-1)
    return (best - logits.masked_fill(~chosen, -torch.inf).amax(-1)) / best.abs().clamp(min=1)


def _same_shape(exported: Tensor, expected: Tensor) -> Tensor:
    if exported.shape != expected.shape:
        raise RunError(
            f"The export returns shape {tuple(exported.shape)}, not {tuple(expected.shape)}; it was not kept."
        )
    return exported


def _require_small(what: str, errors: Tensor) -> None:
    if not (error := float(errors.max())) <= TOLERANCE:
        raise RunError(f"The export's {what} differ from the policy's by {error:.3g}; it was not kept.")
