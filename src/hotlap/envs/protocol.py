"""The one environment protocol: a batch of slots, each holding one agent."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.calls import call_each
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError

Observations = dict[str, Tensor]
Control = Tensor | dict[str, Tensor]  # what an environment receives; a dict if the spec's action is one


@dataclass(slots=True, kw_only=True)
class Step:
    """What an environment returns. Every tensor is [slots, ...], and may be overwritten by the next call.

    `obs`, `valid` and `action_mask` look ahead: where `valid` is false the slot holds no agent now, and its
    observation, its next action and that action's outcome are ignored. The rest describes the action just taken.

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
    action_mask: Tensor | None = None  # [slots, spec.mask_width], true where legal; in every step, or in none
    final_action_mask: Tensor | None = None  # of final_obs; without it, the mask of the step before stands in

    @classmethod
    def first(cls, obs: Observations, valid: Tensor | None = None, action_mask: Tensor | None = None) -> Self:
        """The step that `reset` returns."""
        example = next(iter(obs.values()))
        never = torch.zeros(len(example), dtype=torch.bool, device=example.device)
        valid = ~never if valid is None else valid
        return cls(
            obs=obs, reward=never.float(), terminated=never, truncated=never, valid=valid, action_mask=action_mask
        )


class Env(ABC):
    """A batch of slots. Subclasses set `spec` and implement `reset` and `step`; the rest is optional."""

    spec: Spec
    frames_per_second: float = 30.0
    # True if `step` uses every core. The policy then acts on one thread, as PyTorch's others would spin in its way.
    multithreaded: bool = False
    agent_time_limit: int | None = None  # PettingZoo's time limit, which the default discount follows

    @abstractmethod
    def reset(self, seed: int) -> Step:
        """Start a new episode in every slot."""

    @abstractmethod
    def step(self, action: Any) -> Step:
        """Apply a finite action, already scaled and clipped: [slots, ...], on the policy's device (the CPU in eval)."""

    def state_dict(self) -> dict[str, Any] | None:
        """Everything needed to continue exactly, as tensors, arrays and JSON values; None if it can't be saved."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state_dict`. It is called after `reset`, and tensors come back on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} has a state_dict but no load_state_dict")

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call the method `name` for a callback, and return a list with one answer for each environment within.

        By default that is this object's own method. An `Env` that holds other environments passes the call on to them.
        """
        return call_each([self], name, args, kwargs)

    def render(self) -> np.ndarray:
        """A picture of the first slot: [height, width, 3] uint8."""
        raise ConfigError(f"{type(self).__name__} has no render method, so it can't be filmed.")

    def show(self) -> bool:
        """Draw the first slot in a window. Returns False once the user has closed it."""
        raise ConfigError(f"{type(self).__name__} has no show method, so it can't open a window.")

    def close(self) -> None:  # noqa: B027
        """Release what the environment holds."""
