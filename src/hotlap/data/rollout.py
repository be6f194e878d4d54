"""Preallocated storage for one rollout."""

import torch
from torch import Tensor

from hotlap.envs.guard import blank_invalid
from hotlap.envs.protocol import Observations, Spec, Step
from hotlap.errors import RunError


class Rollout:
    """Copies what it is given at once, since environments reuse their buffers."""

    def __init__(self, spec: Spec, groups: tuple[str, ...], action: Tensor) -> None:
        """action: storage [T, slots, ...] for the raw actions, which also fixes the horizon and the device."""
        horizon, slots = action.shape[:2]
        self.action = action
        self.obs = {
            name: action.new_zeros(horizon + 1, slots, *group.shape, dtype=group.torch_dtype)
            for name, group in spec.observations.items()
            if name in groups
        }
        self.valid = action.new_zeros(horizon + 1, slots, dtype=torch.bool)
        self.reward, self.log_prob = (action.new_zeros(horizon, slots, dtype=torch.float32) for _ in range(2))
        self.terminated, self.truncated = (action.new_zeros(horizon, slots, dtype=torch.bool) for _ in range(2))
        self.metrics: dict[str, Tensor] = {}
        self._finals: list[tuple[Tensor, Observations]] = []

        # Indexing costs as much as a small copy, so each step's views are made once.
        self.obs_at = [{name: values[t] for name, values in self.obs.items()} for t in range(horizon + 1)]
        self.valid_at = self.valid.unbind()
        self._decisions = list(zip(self.action, self.log_prob, strict=True))
        self._outcomes = list(zip(self.reward, self.terminated, self.truncated, strict=True))

    def write_observation(self, t: int, obs: Observations, valid: Tensor) -> None:
        for name, row in self.obs_at[t].items():
            _copy(row, obs[name], name)
        _copy(self.valid_at[t], valid, "valid")

    def write_decision(self, t: int, action: Tensor, log_prob: Tensor) -> None:
        action_row, log_prob_row = self._decisions[t]
        action_row.copy_(action)
        log_prob_row.copy_(log_prob)

    def write_step(self, t: int, step: Step) -> None:
        """Store the outcome of action t, and observation t + 1."""
        reward, terminated, truncated = self._outcomes[t]
        _copy(reward, step.reward, "reward")
        _copy(terminated, step.terminated, "terminated")
        _copy(truncated, step.truncated, "truncated")
        self.write_observation(t + 1, step.obs, step.valid)
        if step.final_obs is not None:
            # On an accelerator, finding the truncated rows would make the host wait, so all are kept.
            keep = step.truncated
            slots = keep.nonzero().flatten() if keep.is_cpu else torch.arange(len(keep), device=keep.device)
            self._finals.append((t * len(keep) + slots, {name: step.final_obs[name][slots] for name in self.obs}))
        for name, values in step.metrics.items():
            if name not in self.metrics:
                self.metrics[name] = torch.full_like(self.reward, torch.nan)
            self.metrics[name][t].copy_(values)

    def begin(self) -> None:
        """Start where the previous rollout ended."""
        self.write_observation(0, self.obs_at[-1], self.valid_at[-1])
        self._finals.clear()
        for values in self.metrics.values():
            values.fill_(torch.nan)

    def finish(self) -> tuple[Tensor, Observations]:
        """Blank every invalid row. Returns the rows that have a final observation, and those observations."""
        for values in self.obs.values():
            values.masked_fill_(~self.valid.view(self.valid.shape + (1,) * (values.ndim - 2)), 0)
        for values in (self.reward, self.terminated, self.truncated):
            values.masked_fill_(~self.valid[:-1], 0)
        if not self._finals:
            return self.valid.new_zeros(0, dtype=torch.int64), {name: obs[0, :0] for name, obs in self.obs.items()}
        rows = torch.cat([rows for rows, _ in self._finals]).to(self.valid.device)
        bootstraps = (self.truncated & ~self.terminated).flatten()[rows]
        return rows, {
            name: blank_invalid(torch.cat([obs[name] for _, obs in self._finals]).to(values), bootstraps)
            for name, values in self.obs.items()
        }


def _copy(row: Tensor, values: Tensor, name: str) -> None:
    if row.shape != values.shape:  # copy_ would broadcast
        raise RunError(f"The environment's '{name}' has shape {tuple(values.shape)}, not {tuple(row.shape)}.")
    row.copy_(values)
