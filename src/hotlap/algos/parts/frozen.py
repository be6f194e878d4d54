"""A frozen policy that reads the learner's batches: an anchor, or a teacher."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.data.batch import Batch
from hotlap.data.offload import on_device
from hotlap.envs.protocol import Observations
from hotlap.nn.policy import Policy

ROWS_AT_ONCE = 512


class FrozenPolicy:
    """A policy that no longer learns. If it is recurrent, it carries its own state from batch to batch."""

    def __init__(self, policy: Policy, slots: int, accel: Accelerator) -> None:
        self.policy, self._accel = policy.to(accel.device).eval().requires_grad_(False), accel
        self._state = policy.initial_state(slots)
        self._forward_step = accel.compile(self._forward, "running a frozen policy")

    @classmethod
    def copy_of(cls, policy: Policy, accel: Accelerator) -> Self:
        return cls(copy.deepcopy(policy), policy.spec.slots, accel)

    @torch.no_grad()
    def parameters(self, batch: Batch) -> Tensor:
        """Return the parameters of its action distribution at each step of the batch: [T, slots, head.width]."""
        horizon, slots = batch.valid.shape
        most = 1 if self._state is not None else max(1, ROWS_AT_ONCE // slots)
        steps = next(count for count in range(most, 0, -1) if horizon % count == 0)
        if self._state is not None and not batch.continues:
            self._state.zero_()
        ended = batch.terminated | batch.truncated | ~batch.valid
        pieces: list[Tensor] = []
        for start in range(0, horizon, steps):
            span = slice(start, start + steps)
            obs = on_device({k: batch.obs[k][span].flatten(0, 1) for k in self.policy.actor_groups}, ended.device)
            context = {} if batch.action_mask is None else {"mask": batch.action_mask[span].flatten(0, 1)}
            pieces += self._forward_step(obs, context, ended[start])
        return torch.cat(pieces).view(horizon, slots, -1)

    def _forward(self, obs: Observations, context: dict[str, Tensor], ended: Tensor) -> tuple[Tensor]:
        with self._accel.autocast():
            parameters, state = self.policy(obs, self._state, **context)
        if self._state is not None and state is not None:
            self._state[:, : state.shape[1]] = torch.where(ended[:, None], 0.0, state)
        return (parameters,)

    def state_dict(self) -> dict[str, Any]:
        state = None if self._state is None else self._accel.group.all_gather_rows(self._state)
        return {"weights": self.policy.state_dict(), "state": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["weights"])
        if self._state is not None:
            self._accel.group.load_own_rows(self._state, state["state"])
