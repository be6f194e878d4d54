"""The one environment protocol: a batch of slots, each holding one agent."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field, model_validator
from torch import Tensor

from hotlap.errors import ConfigError
from hotlap.settings import Count, Settings

Observations = dict[str, Tensor]

# Spaces write "unbounded" as infinity or as some huge number.
UNBOUNDED = 1e12


class Group(Settings):
    """One named observation: an array or, with `classes`, an integer from `start` to `start + classes - 1`."""

    shape: tuple[Count, ...] = ()
    dtype: Literal["float32", "uint8", "int64"] = "float32"
    classes: Count | None = None
    start: int = 0

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


class DiscreteAction(Settings):
    """An integer from `start` to `start + classes - 1`."""

    classes: Count
    start: int = 0


class ContinuousAction(Settings):
    """The environment receives clip(offset + scale * a, low, high), where a is the policy's raw action.

    The four tuples are flat, with one entry per element of `shape`.
    """

    shape: tuple[Count, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    offset: tuple[float, ...]
    scale: tuple[float, ...]
    dtype: Literal["float16", "float32", "float64"] = "float32"

    @model_validator(mode="after")
    def _one_entry_per_element(self) -> Self:
        if {len(self.low), len(self.high), len(self.offset), len(self.scale)} != {math.prod(self.shape)}:
            raise ValueError(f"low, high, offset and scale each need {math.prod(self.shape)} entries")
        return self

    @classmethod
    def between(cls, low: ArrayLike, high: ArrayLike, dtype: Any = "float32") -> Self:
        """Map raw actions in [-1, 1] to the bounds. Dimensions that lack a bound are not scaled."""
        largest = float(np.finfo(np.float32).max)
        lower, upper = np.clip(np.array([low, high], np.float64).reshape(2, -1), -largest, largest)
        bounded = (lower > -UNBOUNDED) & (upper < UNBOUNDED)
        return cls(
            shape=np.shape(low),
            low=_round_to_float32(lower, towards=upper),
            high=_round_to_float32(upper, towards=lower),
            offset=np.where(bounded, (lower + upper) / 2, np.clip(0, lower, upper)).tolist(),
            scale=np.where(bounded, (upper - lower) / 2, 1).tolist(),
            dtype=dtype,
        )


def _round_to_float32(bound: np.ndarray, towards: np.ndarray) -> tuple[float, ...]:
    """Round inwards, so that a clipped float32 action still belongs to a float64 space."""
    rounded = bound.astype(np.float32)
    outside = (rounded - bound) * (towards - bound) < 0
    return tuple(np.where(outside, np.nextafter(rounded, towards.astype(np.float32)), rounded).tolist())


class Spec(Settings):
    """The sizes of an environment: all that is needed to build a policy for it."""

    slots: Count
    observations: dict[str, Group] = Field(min_length=1)
    action: ContinuousAction | DiscreteAction


def require_same_spaces(trained: Spec, given: Spec, groups: Iterable[str]) -> None:
    """Refuse an environment that a policy, which reads `groups`, was not trained for."""
    for name in groups:
        if given.observations.get(name) != trained.observations[name]:
            raise ConfigError(
                f"The policy reads observation '{name}' ({trained.observations[name]}), "
                f"but the environment has ({given.observations.get(name, 'none of that name')})."
            )
    # The policy carries its own offset and scale, so those may differ.
    ours, theirs = (spec.action.model_dump(exclude={"offset", "scale", "dtype"}) for spec in (trained, given))
    if ours != theirs:
        raise ConfigError(f"The policy's actions are {ours}, but the environment takes {theirs}.")


@dataclass(slots=True, kw_only=True)
class Step:
    """What an environment returns. Every tensor is [slots, ...], and may be overwritten by the next call.

    `obs` and `valid` look ahead: where `valid` is false the slot holds no agent now, and its observation, its next
    action and the outcome of that action are ignored. The other fields describe the action just taken.

    A slot whose episode ended restarts by itself, so `obs` already belongs to the next episode. `final_obs` has the
    observation from before the restart; only truncated rows are read, and it may be None when there are none.
    `metrics` are averaged over valid steps, leaving out NaN, which means "no value at this step".
    """

    obs: Observations
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    final_obs: Observations | None = None
    metrics: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def first(cls, obs: Observations, valid: Tensor | None = None) -> Self:
        """The step that `reset` returns."""
        example = next(iter(obs.values()))
        never = torch.zeros(len(example), dtype=torch.bool, device=example.device)
        valid = ~never if valid is None else valid
        return cls(obs=obs, reward=never.float(), terminated=never, truncated=never, valid=valid)


class Env(ABC):
    """A batch of slots. Subclasses set `spec` and implement `reset` and `step`; the rest is optional."""

    spec: Spec
    frames_per_second: float = 30.0
    # True if `step` uses every core. The policy then acts on one thread, as PyTorch's others would spin in its way.
    multithreaded: bool = False

    @abstractmethod
    def reset(self, seed: int) -> Step:
        """Start a new episode in every slot."""

    @abstractmethod
    def step(self, action: Tensor) -> Step:
        """Apply a finite action, already scaled and clipped: [slots, ...], on the policy's device (the CPU in eval)."""

    def state_dict(self) -> dict[str, Any] | None:
        """Everything needed to continue exactly, as tensors, arrays and JSON values; None if it can't be saved."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state_dict`. It is called after `reset`, and tensors come back on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} has a state_dict but no load_state_dict")

    def render(self) -> np.ndarray:
        """A picture of the first slot: [height, width, 3] uint8."""
        raise ConfigError(f"{type(self).__name__} has no render method, so it can't be filmed.")

    def show(self) -> bool:
        """Draw the first slot in a window. Returns False once the user has closed it."""
        raise ConfigError(f"{type(self).__name__} has no show method, so it can't open a window.")

    def close(self) -> None:  # noqa: B027
        """Release what the environment holds."""
