"""The guard: verdicts that stay on the device, and the error that explains a failed one.

A check is a mapping from a field's name to its values. `verdict` folds it into one boolean with no host read, and
`explain` goes through the same mapping again, slowly, only after that boolean came back false. A field of booleans
[slots] marks the slots that are at fault, and its name says how.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from hotlap.envs.protocol import Control, Env, Observations, Step
from hotlap.errors import GuardError

# Learning squares observations and returns, and float32 ends at 3e38.
LIMIT = 1e15


def observation_fields(obs: Observations, kind: str = "observation") -> dict[str, Tensor]:
    """Return the groups of floats, under the names that an error gives them."""
    return {f"{kind} '{name}'": values for name, values in obs.items() if values.is_floating_point()}


def blank_invalid(values: Tensor, valid: Tensor) -> Tensor:
    """Zero the rows where `valid`, which covers the leading dimensions, is false."""
    return torch.where(valid.reshape(valid.shape + (1,) * (values.ndim - valid.ndim)), values, False)


def verdict(fields: Mapping[str, Tensor]) -> Tensor:
    """Return whether every value is within ±LIMIT and no slot is marked. Invalid rows must be blank already."""
    sizes = [torch.where(each, torch.inf, 0.0) if each.dtype == torch.bool else each.abs() for each in fields.values()]
    return torch.stack([size.amax() for size in sizes]).amax() <= LIMIT  # NaN spreads to the maximum, and fails this


def within_limit(values: Any) -> Any:
    """Return the verdict on one field of numbers, which may be a NumPy array as well as a tensor."""
    return abs(values).max() <= LIMIT


def step_env(env: Env, control: Control, step: int) -> Step:
    """Step the environment. If its own checks raise a `GuardError`, add the step's number to the message."""
    try:
        return env.step(control)
    except GuardError as error:
        raise GuardError(f"At step {step}: {error}") from error


def explain(fields: Mapping[str, Tensor], step: int | None = None) -> NoReturn:
    """Raise the error for a failed verdict. Fields are [slots, ...], with causes listed before their effects."""
    where = "in row" if step is None else f"at step {step}, slot"
    for name, values in fields.items():
        if values.dtype == torch.bool:
            if values.any():
                raise GuardError(f"{name} {where} {int(values.int().argmax())}.")
            continue
        rows = values.reshape(len(values), -1)
        bad = (~(rows.abs() <= LIMIT)).nonzero()
        if len(bad):
            slot, index = bad[0].tolist()
            value = rows[slot, index]
            element = f", element {index}" if rows.shape[1] > 1 else ""
            if value.isfinite():
                raise GuardError(f"The {name} {where} {slot}{element} is {value:g}, beyond the limit of ±{LIMIT:g}.")
            raise GuardError(f"Non-finite {name} {where} {slot}{element}: {value:g}.")
    raise GuardError(f"A non-finite number at step {step}, in one of: {', '.join(fields)}.")
