"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016)."""

import copy
from collections.abc import Set
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Named
from hotlap.algos.dqn_config import DQNConfig
from hotlap.algos.off_policy import OffPolicy
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.target import TargetNetwork
from hotlap.algos.parts.update import Update
from hotlap.data.replay import Transitions
from hotlap.nn.policy import Policy
from hotlap.nn.transfer import temperature_of
from hotlap.ops.losses import categorical_kl


class DQN(OffPolicy):
    """To change it, override `critic_targets` or `critic_loss`. Both are compiled.

    Attributes:
        target: The target network.
    """

    Config: ClassVar[type[DQNConfig]] = DQNConfig
    config: DQNConfig

    def __init__(self, policy: Policy, config: DQNConfig, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        self.anchor = copy.deepcopy(policy).requires_grad_(False) if config.anchor else None
        self.target = TargetNetwork(policy)
        self.critic_step = Update(self.critic_loss, Adam(policy, self.config.lr, config.max_grad_norm), accel)
        self._epsilon_from = 0  # This is the step at which epsilon began to fall, which a branch may move.

    def explore(self) -> Named:
        """Let epsilon, the chance that a row explores, fall in a line from its first value to its last."""
        config = self.config
        share = min((self.steps_taken - self._epsilon_from) / int(config.epsilon_steps), 1)
        epsilon = config.epsilon_start + share * (config.epsilon_end - config.epsilon_start)
        self.policy.set_exploration(epsilon=1.0 if self.warming_up else epsilon)
        return {"epsilon": self.policy.get_buffer("head.epsilon")}

    def _rebased(self, numbers: dict[str, Any], changed: Set[str]) -> dict[str, Any]:
        anew = {"_epsilon_from": numbers.get("steps_taken", 0)} if changed & {"epsilon_start", "epsilon_steps"} else {}
        return super()._rebased(numbers, changed) | anew

    def learn(self, rows: Transitions) -> None:
        self.critic_step(rows)
        if self.minibatches_drawn % self.config.target_every == 0:
            self.target.follow(self.config.tau)

    @torch.no_grad()
    def critic_targets(self, rows: Transitions) -> Tensor:
        """Return y = r + discount * Q'(s', a') for each row [n].

        a' is the best legal action by the trained network, or without `double` by the target network.
        """
        if self.config.monte_carlo and self.policy.spec.turn_based:  # those games are never truncated
            return rows.reward
        values = self.target(rows.next_obs, mask=rows.next_mask)[0]
        best = (self.policy(rows.next_obs, mask=rows.next_mask)[0] if self.config.double else values).argmax(-1)
        # The newest mask may be empty, as the guard has not met it yet.
        discount = rows.discount if rows.next_mask is None else rows.discount * rows.next_mask.any(-1)
        return rows.reward + discount * self.policy.head.chosen(values, best)

    def critic_loss(self, rows: Transitions) -> tuple[Tensor, Named]:
        """Return the Huber loss between Q(s, a) and y for each row [n], and metrics [n]."""
        config, policy = self.config, self.policy
        target, values = self.critic_targets(rows), policy(rows.obs, mask=rows.mask)[0]
        value = policy.head.chosen(values, rows.action)
        loss = torch.nn.functional.huber_loss(value, target, reduction="none")
        metrics = {"value_loss": loss}
        if config.cql:  # Kumar et al., 2020: hold down the values of actions that were not taken
            metrics["cql_loss"] = values.logsumexp(-1) - value
            loss = loss + config.cql * metrics["cql_loss"]
        if self.anchor is not None:
            anchored, temperature = self.anchor(rows.obs, mask=rows.mask)[0], temperature_of(policy)
            metrics["anchor_kl"] = categorical_kl(values / temperature, anchored / temperature)
            loss = loss + config.anchor * metrics["anchor_kl"]
        return loss, metrics | {"value_mean": value * policy.return_scale.unit}
