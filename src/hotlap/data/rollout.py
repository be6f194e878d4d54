"""Preallocated storage for one rollout."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from hotlap.data.batch import Memories
from hotlap.data.offload import host_zeros, uploaded
from hotlap.data.row_writer import RowWriter, require_shape
from hotlap.data.small_arrays import cheap_view, known_to_be_clear
from hotlap.envs.masks import LATE_MASK
from hotlap.envs.protocol import Observations, Step
from hotlap.envs.spec import MASK, Spec
from hotlap.errors import ConfigError, RunError

Finals = tuple[Tensor, Observations, Tensor | None, Memories | None]
Named = dict[str, Tensor]


class Rollout:
    """Stores T steps of every slot. It copies what it is given at once, since environments reuse their buffers.

    Args:
        spec: The environment's spec.
        groups: The observation groups to keep.
        action: The storage [T, slots, ...] for raw actions, which also fixes the horizon and the device.
        extras: The names of the numbers that acting records, such as `log_prob`.
        state: A recurrent policy's state [slots, width], which is updated in place.
        segment: The steps between two stored copies of that state.
        offload: Whether observations stay in the host's memory.
        in_place: Whether the environment writes each step's observations into `obs_at` itself.
    """

    def __init__(
        self,
        spec: Spec,
        groups: tuple[str, ...],
        action: Tensor,
        extras: tuple[str, ...],
        state: Tensor | None = None,
        segment: int = 1,
        offload: bool = False,
        in_place: bool = False,
    ) -> None:
        horizon, slots = action.shape[:2]
        self.action, self.state, self._segment = action, state, segment

        def flags(*shape: int) -> Tensor:
            return action.new_zeros(shape, dtype=torch.bool)

        zeros = host_zeros if offload else torch.zeros
        self.obs = {
            name: zeros((horizon + 1, slots, *group.shape), dtype=group.torch_dtype, device=action.device)
            for name, group in spec.observations.items()
            if name in groups
        }
        self.valid, self._first = flags(horizon + 1, slots), flags(horizon + 1, slots)
        self.acted = self.valid[:-1]  # whether each of the T steps was valid
        self.mask = flags(horizon + 1, slots, spec.mask_width) if spec.masked else None
        self.reward = action.new_zeros(horizon, slots, dtype=torch.float32)
        self.extras = {name: torch.zeros_like(self.reward) for name in extras}
        self.terminated, self.truncated = flags(horizon, slots), flags(horizon, slots)
        self.metrics: dict[str, Tensor] = {}
        self.keeps_terminal_obs = False  # If so, terminated rows keep their final observations too.
        self._starts = action if state is None else state.new_zeros(horizon // segment + 1, *state.shape)
        self._finals: list[Any] = []  # Each entry has the rows, the final observations and the context of one step.
        self._unsifted = False  # Whether those entries have every slot's row.

        # Indexing costs as much as a small copy, so each step's views are made once.
        self.obs_at = [{name: values[t] for name, values in self.obs.items()} for t in range(horizon + 1)]
        self.valid_at = self.valid.unbind()
        self.context_at = [self._context(t) for t in range(horizon + 1)]
        self._copied = {} if in_place else self.obs
        ahead = [self.valid, *self._copied.values(), *([] if self.mask is None else [self.mask])]
        columns = [action, *self.extras.values(), self.reward, self.terminated, self.truncated]
        names = ("action", *extras, "reward", "terminated", "truncated", "valid", *self._copied, MASK)
        self._writer = RowWriter(names, [*columns, *(column[1:] for column in ahead)])
        self._carried = [
            cheap_view(column) for column in (*ahead, *(self.obs.values() if in_place else ()), self._first)
        ]
        self._no_finals = self._joined_finals()

    def _context(self, t: int) -> dict[str, Tensor]:
        """Return the policy's arguments at step t other than the observations: the mask and the memory."""
        context = {} if self.mask is None else {"mask": self.mask[t]}
        return context if self.state is None else context | {"state": self.state, "first": self._first[t]}

    def start_episodes(self, step: Step) -> None:
        """Take what `reset` returned as the place to begin from."""
        self.valid[-1] = require_shape("valid", step.valid, self.valid[-1].shape)
        for name, row in self.obs_at[-1].items():
            row.copy_(require_shape(name, step.obs[name], row.shape))
        if self.mask is not None:
            self.mask[-1] = require_shape(MASK, self._mask_of(step)[0], self.mask[-1].shape)
        self._first[-1] = True

    def write_step(self, t: int, action: Tensor, extras: Named, step: Step, stand_ins: Collection[str] = ()) -> None:
        """Store action t, its outcome, and observation t + 1. With memory, `extras` has the next `state` too.

        The final observations of the groups `stand_ins` are observation t, so they need no second copy.
        """
        given = [action, *map(extras.__getitem__, self.extras), step.reward, step.terminated, step.truncated]
        self._writer.write(t, [*given, step.valid, *map(step.obs.__getitem__, self._copied), *self._mask_of(step)])
        if self.state is not None:
            self._carry(t, self.state.copy_(extras["state"]))
        if step.final_obs is not None:
            ended = step.truncated | step.terminated if self.keeps_terminal_obs else step.truncated
            if ended.is_cpu:
                slots = ended.nonzero().flatten()
                final = {name: step.final_obs[name][slots] for name in self.obs}
            else:  # Finding the rows now would make the host wait, so `finish` finds those of all steps at once.
                slots, self._unsifted = torch.arange(len(ended), device=ended.device), True
                stored = self.obs_at[t]
                final = {name: stored[name] if name in stand_ins else step.final_obs[name].clone() for name in stored}
            self._finals.append((t * len(step.truncated) + slots, final, self._final_context(t, step, slots)))
        for name, values in step.metrics.items():
            if name not in self.metrics:
                self.metrics[name] = torch.full_like(self.reward, torch.nan)
            self.metrics[name][t].copy_(uploaded(values, self.action.device))

    def write_all_steps(
        self, columns: Named, obs: Observations, context: Named, final_obs: Observations, metrics: Named
    ) -> None:
        """Store a whole rollout in which every row is valid. Every tensor is [T, slots, ...].

        `obs` and `context` are those after each step. `columns` has the others by name, with any `final_mask`.
        """
        own = {"action": self.action, "reward": self.reward, "terminated": self.terminated, "truncated": self.truncated}
        for name, column in (own | self.extras).items():
            column.copy_(columns[name])
        for name, column in self.obs.items():
            column[1:] = obs[name]
        self.valid.fill_(True)
        self.metrics, final_context = metrics, {}
        if self.mask is not None:
            self.mask[1:] = context["mask"]
            if final_obs:
                final_context["mask"] = _unless_empty(columns["final_mask"], self.mask[:-1])
        if self.state is not None:
            self._first[1:], final_context["state"] = context["first"], context["state"]
            self._starts[1:] = context["state"][self._segment - 1 :: self._segment]
            self.state.copy_(context["state"][-1])
        if final_obs and len(rows := self.truncated.flatten().nonzero().flatten()):
            parts = (final_obs, final_context)
            self._finals.append(
                (rows, *({key: each.flatten(0, 1)[rows] for key, each in part.items()} for part in parts))
            )

    @property
    def first_state(self) -> Tensor:
        """The recurrent state [slots, width] before the first step."""
        return self._starts[0]

    def _final_context(self, t: int, step: Step, slots: Tensor) -> dict[str, Tensor]:
        slots = uploaded(slots, self.action.device)
        context = {} if self.state is None else {"state": self.state[slots]}
        if self.mask is not None:
            context["mask"] = self.mask[t, slots]  # The last mask stands in for a final one that is missing or empty.
            if step.final_action_mask is not None:
                context["mask"] = _unless_empty(step.final_action_mask.to(self.mask)[slots], context["mask"])
        return context

    def _mask_of(self, step: Step) -> list[Tensor]:
        if (step.action_mask is None) != (self.mask is None):
            if self.mask is None:  # Compiled steps and replay buffers have been laid out without a mask.
                raise ConfigError(" ".join(LATE_MASK))
            raise RunError("The environment must give an action_mask in every step, the first included, or in none.")
        return [] if step.action_mask is None else [step.action_mask]

    def _carry(self, t: int, state: Tensor) -> None:
        """Mark the slots that begin an episode after step t, and keep the state if a segment ends there."""
        torch.bitwise_or(self.terminated[t] | self.truncated[t], ~self.valid_at[t], out=self._first[t + 1])
        if (t + 1) % self._segment == 0:
            self._starts[(t + 1) // self._segment] = state

    def state_dict(self) -> dict[str, Any]:
        """Return what the next rollout begins from."""
        return {"obs": self.obs_at[-1], "valid": self.valid_at[-1], "context": self.context_at[-1]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.valid[-1] = state["valid"]
        for name, row in self.obs_at[-1].items():
            row.copy_(state["obs"][name])
        for name, row in self.context_at[-1].items():
            row.copy_(state["context"].get(name, True))  # The environment may have gained a mask since.

    def begin(self) -> None:
        """Start where the previous rollout ended."""
        for column in self._carried:
            column[0] = column[-1]
        if self.state is not None:
            self._starts[0] = self.state
        self._finals.clear()
        for values in self.metrics.values():
            values.fill_(torch.nan)

    def finish(self) -> Finals:
        """Zero every invalid row. Return the batch's `final_rows`, `final_obs`, `final_action_mask` and `memories`."""
        if not known_to_be_clear(~cheap_view(self.valid)):
            for values in self.obs.values():
                _blank(values, self.valid)
            for values in (self.reward, self.terminated, self.truncated):
                _blank(values, self.acted)
        if self._unsifted:
            self._sift_finals()
        return self._joined_finals() if self._finals else self._no_finals

    def _sift_finals(self) -> None:
        """Keep only the rows that ended. Each step's rows are taken where they lie, with no copy of the others."""
        ended = self.truncated | self.terminated if self.keeps_terminal_obs else self.truncated
        firsts = torch.stack([rows[0].to(ended.device) for rows, *_ in self._finals])
        marks = ended[firsts // ended.shape[1]].cpu()  # This is the rollout's one read for them.
        kept = []
        for (rows, *parts), chosen in zip(self._finals, marks, strict=True):
            if len(slots := chosen.nonzero().flatten()):
                slots = uploaded(slots, rows.device)
                picked = ({name: each[slots.to(each.device)] for name, each in part.items()} for part in parts)
                kept.append((rows[slots], *picked))
        self._finals, self._unsifted = kept, False

    def _joined_finals(self) -> Finals:
        rows = torch.cat(
            [self.valid.new_zeros(0, dtype=torch.int64), *(each[0].to(self.valid.device) for each in self._finals)]
        )
        needed = self.truncated | self.terminated if self.keeps_terminal_obs else self.truncated & ~self.terminated
        bootstraps = needed.flatten()[rows] if len(rows) else self.valid[0, :0]

        def joined(part: int, like: dict[str, Tensor]) -> dict[str, Tensor]:
            pieces = {name: [each[part].pop(name).to(row) for each in self._finals] for name, row in like.items()}
            return {name: _blank(torch.cat([row[:0], *pieces.pop(name)]), bootstraps) for name, row in like.items()}

        context = joined(2, {name: row for name, row in self.context_at[0].items() if name != "first"})
        memories = (
            None if self.state is None else Memories(first=self._first, starts=self._starts, final=context["state"])
        )
        return rows, joined(1, self.obs_at[0]), context.get("mask"), memories


def _unless_empty(mask: Tensor, other: Tensor) -> Tensor:
    return torch.where(mask.any(-1, keepdim=True), mask, other)


def _blank(values: Tensor, keep: Tensor) -> Tensor:
    if values.is_cpu:  # Touching only those rows is many times faster.
        values.numpy()[~keep.numpy(force=True)] = 0
        return values
    return values.masked_fill_(~keep.view(keep.shape + (1,) * (values.ndim - keep.ndim)), 0)
