"""The one environment protocol: a batch of slots, each holding one agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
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
ABSENT = -(2.0**100)  # This stands for a number that a step's `info` lacks, as batches and checkpoints hold no NaN.


@dataclass(slots=True, kw_only=True)
class Step:
    """What an environment returns. Every tensor is [slots, ...], and may be overwritten by the next call.

    `obs`, `valid` and `action_mask` look ahead: where `valid` is false the slot holds no agent now, and its
    observation, its next action and that action's outcome are ignored. The rest describes the action just taken.
    A slot whose episode ended restarts by itself.
    """

    obs: Observations
    """What each slot sees now, by group. After the end of an episode, this already belongs to the next one."""
    reward: Tensor
    """The reward [slots] for the action just taken."""
    terminated: Tensor
    """Whether the episode ended for good, so that no value is bootstrapped: [slots]."""
    truncated: Tensor
    """Whether a time limit ended the episode, [slots]. If it also terminated, that wins."""
    valid: Tensor
    """Whether the slot holds an agent now, [slots]."""
    final_obs: Observations | None = None
    """The observations from before the restart. Only truncated rows are read, so without any it may be None."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Numbers [slots] to log, which are averaged over valid steps. NaN means that a step has no value."""
    action_mask: Tensor | None = None
    """Which actions are legal now, as [slots, spec.mask_width] booleans. Give it in every step or in none."""
    final_action_mask: Tensor | None = None
    """The legal actions at `final_obs`. Without it, the mask of the step before stands in."""
    success: Tensor | None = None
    """Whether the episode that ended at this step succeeded, [slots]. Other rows are ignored, and None means no.

    From the first step that has it, `success_rate` is reported.
    """
    episode_return: Tensor | None = None
    """The task's own return [slots], which is reported in place of the summed rewards. See `episode_length`."""
    episode_length: Tensor | None = None
    """The length [slots] of the task's own episode that ended at this step, and 0 where none did.

    It is for an environment that reshapes rewards, or cuts one game into several episodes for the learner. Give it with
    `episode_return`, in every step or in none. It then decides where an episode ends for every score, in valid rows and
    invalid ones alike, while learning goes by `reward`, `terminated` and `truncated`.
    """

    @classmethod
    def first(cls, obs: Observations, valid: Tensor | None = None, action_mask: Tensor | None = None) -> Self:
        """Make the step that `reset` returns, in which nothing has been earned and no episode has ended."""
        example = next(iter(obs.values()))
        never = torch.zeros(len(example), dtype=torch.bool, device=example.device)
        valid = ~never if valid is None else valid
        return cls(
            obs=obs, reward=never.float(), terminated=never, truncated=never, valid=valid, action_mask=action_mask
        )


class Env(ABC):
    """A batched environment. Each of its slots is the place of one agent, and all of them step together.

    A subclass sets `spec` and implements `reset` and `step`. The other methods are optional.
    """

    spec: Spec
    """The number of slots, and the shapes of observations and actions."""
    frames_per_second: float = 30.0
    """The rate at which `play` shows or films the steps."""
    multithreaded: bool = False
    """Whether `step` uses every core. The policy then acts on one thread, as PyTorch's others would spin in its way."""
    simulates_on: str | None = None
    """`cpu` or `cuda`, if that is fixed. With `cpu`, `device=auto` keeps a small network off the GPU."""
    observes_in_place: bool = False
    """Whether it has `observe_into`, which saves a copy of large observations."""
    agent_time_limit: int | None = None
    """The most steps in an episode of several agents, such as PettingZoo's `max_cycles`. The discount follows it."""

    @abstractmethod
    def reset(self, seed: int) -> Step:
        """Start a new episode in every slot."""

    @abstractmethod
    def step(self, action: Any) -> Step:
        """Apply an action [slots, ...] in every slot, and restart the episodes that end.

        The action is finite, scaled and clipped. It is on the policy's device, which is the CPU in evaluation.
        """

    def compile_steps(self, compiler: Callable[..., Any]) -> None:  # noqa: B027
        """Take the chance to compile parts of `step`, which work where it `simulates_on`. This precedes `reset`.

        `compiler(function, name)` returns that function, compiled as `Accelerator.compile` does if the run compiles.
        """

    def observe_into(self, obs: Observations) -> None:
        """Write these groups of the next observations into these tensors, which are contiguous and on the CPU.

        Only valid and truncated rows need be written. Any other group goes to the environment's own memory.
        """
        raise NotImplementedError(f"{type(self).__name__} sets observes_in_place, but has no observe_into")

    def summarize(self, episodes: Sequence[Sequence[Mapping[str, float]]]) -> dict[str, float] | None:
        """Return the results that `eval` reports in place of the means of `Step.metrics`, or None for those.

        `episodes` has a list for each environment, with the mean of each metric in each of its episodes. NAME_low and
        NAME_high are the ends of the 95% interval of a result NAME.
        """
        return None

    def state_dict(self) -> dict[str, Any] | None:
        """Return all that continuing exactly takes, as tensors, arrays and JSON values, or None if that can't be."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. This is called after `reset`, and tensors are on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} has a state_dict but no load_state_dict")

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call the method `name` for a callback, and return a list with one answer for each environment within.

        By default that is this object's own method. An `Env` that holds other environments passes the call on to them.
        """
        return call_each([self], name, args, kwargs)

    def render(self) -> np.ndarray:
        """Return a picture of the first slot, as [height, width, 3] uint8."""
        raise ConfigError(f"{type(self).__name__} has no render method, so it can't be filmed.")

    def show(self) -> bool:
        """Draw the first slot in a window. Returns False once the user has closed it."""
        raise ConfigError(f"{type(self).__name__} has no show method, so it can't open a window.")

    def close(self) -> None:  # noqa: B027
        """Release what the environment holds."""
