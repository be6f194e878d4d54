"""The scale of the rewards that are learned from replay."""

import math
from typing import Any

import torch
from torch import Tensor

from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.parts.outliers import Outliers
from hotlap.data.batch import Batch
from hotlap.data.hindsight import Reached
from hotlap.nn.policy import Policy
from hotlap.ops.returns import episode_sums

LARGEST_RETURN = 10.0  # with normalize_reward, in the critic's units


class RewardScale:
    """Follows the largest discounted return, with freak rewards capped, and sets the policy's unit of value by it."""

    def __init__(self, policy: Policy, config: OffPolicyConfig, measures: bool, device: torch.device) -> None:
        """`measures` asks for `largest_return` even if rewards are not normalised by it."""
        self._unit, self._gamma, self._normalizes = policy.return_scale.unit, config.gamma, config.normalize_reward
        self._measures, self.outliers = measures or self._normalizes, Outliers()
        self._summed_steps = config.summed_steps or 1 / max(1 - config.gamma, 1e-9)
        self._running_return = torch.zeros(policy.spec.slots, device=device)
        self._largest_paid = torch.zeros((), device=device)
        self.largest_return = self._largest_paid  # With hindsight, this also covers the returns of relabelled goals.

    def observe(self, batch: Batch, reached: Reached | None = None) -> tuple[Tensor, bool]:
        """Return the batch's rewards [T, slots] with outliers capped, and whether earlier statistics were dropped.

        Relabelled goals pay what real ones may never have, so what the batch has `reached` counts too.
        """
        largest_before, cap_before = max(self.outliers.largest, default=0.0), self.outliers.cap()
        self.outliers.observe(batch.reward if reached is None else torch.cat([batch.reward, reached.reward], 1))
        cap = self.outliers.cap()
        reward = batch.reward if cap == math.inf else batch.reward.clamp(-cap, cap)
        # An outlier that came before there were rewards to compare it with has gone into the statistics whole.
        if afresh := cap_before == math.inf and cap < largest_before:
            self._running_return.zero_()
            self._largest_paid.zero_()
        if self._measures:
            # Sums run on through time limits, as the values that bootstrap there do.
            sums, carry = episode_sums(reward, batch.terminated, self._running_return, self._gamma)
            self._running_return.copy_(carry)
            largest = self._largest_paid.clamp_(min=sums.abs().amax())
            if reached is not None:
                largest = self.largest_return = largest.clamp(min=reached.value)
            if self._normalizes:
                self._unit.copy_(torch.where(largest > 1e-12, largest / LARGEST_RETURN, 1.0))
        return reward, afresh

    def scale(self, summed: Tensor) -> None:
        """Turn the summed rewards [n] of transitions into the critic's units, in place."""
        if (cap := self.outliers.cap(self._summed_steps)) < math.inf:
            summed.clamp_(-cap, cap)
        summed.div_(self._unit)

    def state_dict(self) -> dict[str, Any]:
        returns = {"running_return": self._running_return, "largest_return": self._largest_paid}
        return returns | {"largest_rewards": self.outliers.largest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running_return.copy_(state["running_return"])
        self._largest_paid.copy_(state["largest_return"])
        self.outliers.largest = state["largest_rewards"]
