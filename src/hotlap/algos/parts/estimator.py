"""The runner of an on-policy `estimate`: it values a rollout, scales its rewards, and counts its statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.spikes import SpikeLimit
from hotlap.data.batch import Batch
from hotlap.data.offload import on_device
from hotlap.envs.protocol import Observations
from hotlap.nn.normalizer import pooled
from hotlap.nn.policy import Policy
from hotlap.ops.returns import episode_sums

MAX_ENCODED_ROWS = 128  # A CPU encodes this many at once, as images are four times their size as floats.

Named = dict[str, Tensor]


class Outcomes(NamedTuple):
    """What happened in a rollout of T steps, in the critic's units. These are `generalized_advantages`' arguments."""

    reward: Tensor
    """[T, slots], and zero in invalid rows."""
    value: Tensor
    """[T + 1, slots]: `policy.value` of each observation, and of the one after the last step. Zero with no critic."""
    final_value: Tensor
    """[T, slots]: in a truncated row, the value of the final observation from before the reset."""
    terminated: Tensor
    """[T, slots]: nothing follows this step, so nothing is bootstrapped."""
    truncated: Tensor
    """[T, slots]: a time limit ended the episode at this step."""
    valid: Tensor
    """[T, slots]: the slot held an agent at this step."""


class Estimator:
    """Calls `estimate` on each batch, within one compiled step that also does the bookkeeping around it."""

    def __init__(
        self, estimate: Callable[[Outcomes], Named], policy: Policy, gamma: float, scales: bool, accel: Accelerator,
        max_rows: int,
    ) -> None:  # fmt: skip
        """`scales` says whether rewards are divided by the running size of the discounted returns.

        A GPU encodes up to `max_rows` at once.
        """
        self._encoded_rows = MAX_ENCODED_ROWS if accel.device.type == "cpu" else max_rows
        self._estimate, self._policy, self._gamma, self._scales, self._accel = estimate, policy, gamma, scales, accel
        # This counts observations [T, slots, ...] in the normalisers. An algorithm may replace it in its `__init__`.
        self.observe: Callable[[Observations, Tensor], None] = policy.observe
        self._running_return = torch.zeros(policy.spec.slots, device=accel.device)
        self._spikes = SpikeLimit(accel.device)
        self._step = accel.compile_alone(self._outcomes_and_estimate, "estimating")

    def __call__(self, batch: Batch) -> Named:
        policy, accel = self._policy, self._accel
        with accel.autocast():
            known = bootstrap_values(policy, batch, self._encoded_rows)
            if accel.offload:
                with pooled(policy, accel.group):
                    known |= visit_offloaded(policy, self.observe, batch, accel.max_inputs, "every" not in known)
        if "every" not in known and (mask := _value_mask(policy, batch.action_mask)):
            known |= mask
        flags = (batch.terminated, batch.truncated, batch.valid, batch.valid_after)
        return self._step({} if accel.offload else batch.obs, batch.reward, known, *flags)[0]

    def _outcomes_and_estimate(
        self, obs: Observations, reward: Tensor, known: Named, terminated: Tensor, truncated: Tensor, valid: Tensor,
        valid_after: Tensor,
    ) -> tuple[Named]:  # fmt: skip
        policy, scale, group = self._policy, self._policy.return_scale, self._accel.group
        reward = torch.where(valid, reward, 0.0)
        # An agent that vanishes in mid-episode leaves nothing to bootstrap from.
        terminated = terminated | ~(truncated | torch.cat([valid[1:], valid_after[None]]))
        if obs:
            with pooled(policy, group):
                self.observe({name: values[:-1] for name, values in obs.items()}, valid)
        if self._scales:
            reward = self._spikes.limited(reward, torch.where(scale.moments.count > 0, scale.unit, 0.0), group)
            returns, carry = episode_sums(reward, terminated | truncated, self._running_return, self._gamma)
            self._running_return.copy_(carry)
            scale.update(returns, valid, group)
        if (value := known.get("every")) is None:
            mask = known["mask"].flatten(0, 1) if "mask" in known else None
            with self._accel.autocast():
                value = policy.value({name: values.flatten(0, 1) for name, values in obs.items()}, mask=mask)
            value = value.view(len(reward) + 1, -1)
        results = self._estimate(Outcomes(reward / scale.unit, value, known["final"], terminated, truncated, valid))
        # A compiled step returns tensors of its own, and never views of its arguments.
        return ({name: each.clone() for name, each in ({"used": valid} | results).items()},)

    def state_dict(self) -> dict[str, Any]:
        return {
            "running_return": self._accel.group.all_gather_rows(self._running_return),
            "reward_peaks": self._spikes.peaks,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accel.group.load_own_rows(self._running_return, state["running_return"])
        self._spikes.peaks[:] = state["reward_peaks"]


def _value_mask(policy: Policy, mask: Tensor | None) -> Named:
    """Only the value of the best action depends on which actions are legal."""
    return {"mask": mask} if mask is not None and policy.networks.head == "action_values" else {}


def bootstrap_values(policy: Policy, batch: Batch, encoded_rows: int = MAX_ENCODED_ROWS) -> dict[str, Tensor]:
    """Return the values that a compiled step can't compute, as the number of final observations varies.

    "final" [T, slots] has those of final observations. "every" [T + 1, slots] has all the others if acting recorded
    them, or if they must be computed in pieces. Memory is read and never advanced.
    """
    memories, known = batch.memories, {"final": torch.zeros_like(batch.reward)}
    if policy.networks.critic == "none" and policy.networks.head != "action_values":
        return known | {"every": batch.reward.new_zeros(len(batch.reward) + 1, batch.reward.shape[1])}
    if len(batch.final_rows):
        context = {"state": memories.final} if memories else _value_mask(policy, batch.final_action_mask)
        known["final"].view(-1)[batch.final_rows] = _values(policy, batch.final_obs, context, encoded_rows)
    if "value" in batch.extras:
        context = {"state": memories.starts[-1], "first": memories.first[-1]} if memories else {}
        obs = on_device({name: values[-1] for name, values in batch.obs.items()}, batch.reward.device)
        last = _values(policy, obs, context, encoded_rows)
        known["every"] = torch.cat([batch.extras["value"], last[None]])
    elif policy.encoders:
        obs = {name: values.flatten(0, 1) for name, values in batch.obs.items()}
        context = {name: mask.flatten(0, 1) for name, mask in _value_mask(policy, batch.action_mask).items()}
        known["every"] = _values(policy, obs, context, encoded_rows).view(len(batch.reward) + 1, -1)
    return known


def visit_offloaded(
    policy: Policy, observe: Callable[[Observations, Tensor], None], batch: Batch, max_inputs: int, with_values: bool
) -> dict[str, Tensor]:
    """Bring observations to the device a few steps at a time, for the normalisers and, if asked, for their values."""
    steps, values = max(1, max_inputs // sum(each[0].numel() for each in batch.obs.values())), []
    for start in range(0, len(batch.valid) + 1, steps):
        obs = on_device({name: each[start : start + steps] for name, each in batch.obs.items()}, batch.valid.device)
        if len(valid := batch.valid[start : start + steps]):
            observe({name: each[: len(valid)] for name, each in obs.items()}, valid)
        if with_values:
            values.append(policy.value({name: each.flatten(0, 1) for name, each in obs.items()}))
    return {"every": torch.cat(values).view(len(batch.valid) + 1, -1)} if with_values else {}


def _values(policy: Policy, obs: dict[str, Tensor], context: dict[str, Tensor], encoded_rows: int) -> Tensor:
    rows = len(next(iter(obs.values())))
    size = encoded_rows if policy.encoders else rows

    def piece(columns: dict[str, Tensor], start: int) -> dict[str, Tensor]:
        return {name: column[start : start + size] for name, column in columns.items()}

    return torch.cat([policy.value(piece(obs, start), **piece(context, start)) for start in range(0, rows, size)])
