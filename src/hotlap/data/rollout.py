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
        outcomes = zip(self.action, self.log_prob, self.reward, self.terminated, self.truncated, strict=True)
        self._rows_at = [
            [*outcome, self.valid_at[t + 1], *self.obs_at[t + 1].values()] for t, outcome in enumerate(outcomes)
        ]
        self._row_names = ("action", "log_prob", "reward", "terminated", "truncated", "valid", *self.obs)
        self._row_shapes = [row.shape for row in self._rows_at[0]]

    def write_observation(self, t: int, obs: Observations, valid: Tensor) -> None:
        for name, row in self.obs_at[t].items():
            _require_shape(name, obs[name], row.shape)
            row.copy_(obs[name])
        _require_shape("valid", valid, self.valid_at[t].shape)
        self.valid_at[t].copy_(valid)

    def write_step(self, t: int, action: Tensor, log_prob: Tensor, step: Step) -> None:
        """Store action t, its outcome, and observation t + 1."""
        given = [action, log_prob, step.reward, step.terminated, step.truncated, step.valid]
        given += [step.obs[name] for name in self.obs]
        if [values.shape for values in given] != self._row_shapes:
            for field in zip(self._row_names, given, self._row_shapes, strict=True):
                _require_shape(*field)
        torch._foreach_copy_(self._rows_at[t], given)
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
        if not (self.valid.is_cpu and self.valid.numpy().all()):  # looking costs nothing on the CPU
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


def _require_shape(name: str, values: Tensor, shape: torch.Size) -> None:
    if values.shape != shape:  # a copy would broadcast
        raise RunError(f"The environment's '{name}' has shape {tuple(values.shape)}, not {tuple(shape)}.")
