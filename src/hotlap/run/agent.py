"""A trained policy, ready to use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.envs import guard
from hotlap.envs.protocol import ContinuousAction, Observations
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.run.folder import PathLike, RunFolder


class Agent:
    """Acts deterministically, on the CPU, with its statistics frozen. `hotlap.load` and `hotlap.train` return one.

    Observations are raw and batched: one array, or a dict of arrays by group.
    """

    def __init__(self, policy: Policy, folder: Path) -> None:
        self._policy = policy.eval().requires_grad_(False)
        self.folder = folder

    def act(self, obs: Any, mask: Any = None, first: Any = None) -> np.ndarray:
        """Actions for `env.step`. `mask` [n, actions] marks the legal ones of a discrete space.

        `first` [n] marks the rows that begin an episode, which matters only to a policy with memory.
        """
        tensors = self._tensors(obs, self._policy.actor_groups)
        control = guarded_control(self._policy, tensors, self._mask(mask, len(next(iter(tensors.values())))))
        action = self._policy.spec.action
        return control.numpy().astype(action.dtype) if isinstance(action, ContinuousAction) else control.numpy()

    def value(self, obs: Any) -> np.ndarray:
        """The critic's estimate of the discounted return, in the environment's reward units: [n]."""
        value = self._policy.value(self._tensors(obs, self._policy.critic_groups))
        return (value * self._policy.return_scale.unit).numpy()

    def state_dict(self) -> dict[str, Tensor]:
        """Weights, normalisers and action scaling."""
        return dict(self._policy.state_dict())

    def _tensors(self, obs: Any, groups: Sequence[str]) -> Observations:
        if not isinstance(obs, Mapping):
            obs = {groups[0]: obs} if len(groups) == 1 else {}
        tensors = {}
        for name in groups:
            if name not in obs:
                raise ConfigError(f"Observation '{name}' is missing. Pass a dict with: {', '.join(groups)}.")
            group, values = self._policy.spec.observations[name], _tensor(obs[name])
            if values.ndim == 0 or values.shape[1:] != group.shape:
                wanted = ", ".join(map(str, ("n", *group.shape)))
                raise ConfigError(
                    f"Observation '{name}' must be a batch of shape ({wanted}), not {tuple(values.shape)}."
                )
            tensors[name] = values if group.classes else values.float()
        return tensors

    def _mask(self, mask: Any, rows: int) -> Tensor | None:
        if mask is None:
            return None
        legal, shape = _tensor(mask).bool(), (rows, self._policy.head.width)
        if isinstance(self._policy.spec.action, ContinuousAction) or legal.shape != shape:
            raise ConfigError(f"A mask needs discrete actions and the shape {shape}.")
        if not legal.any(-1).all():
            raise ConfigError(f"The mask has no legal action in row {int(legal.any(-1).int().argmin())}.")
        return legal


def load(run: PathLike, *, checkpoint: str = "last") -> Agent:
    """The `last` or `best` policy of a run. It needs no environment, and runs no code from the folder."""
    folder = RunFolder.open(run)
    return Agent(folder.checkpoints.load(checkpoint).policy(), folder.path)


def guarded_control(policy: Policy, obs: Observations, mask: Tensor | None = None, step: int | None = None) -> Tensor:
    """The most likely action, as the environment takes it."""
    parameters = policy(obs)
    action = policy.head.mode(parameters if mask is None else parameters.masked_fill(~mask, -torch.inf))
    control, action_fields = policy.head.control(parameters, action)
    fields = guard.observation_fields(obs) | action_fields
    if len(control) and not guard.verdict(fields):
        guard.explain(fields, step)
    return control


def _tensor(values: Any) -> Tensor:
    # np.array copies, which also takes care of read-only arrays and negative strides.
    return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
