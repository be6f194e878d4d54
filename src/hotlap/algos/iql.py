"""Implicit Q-learning (Kostrikov et al., 2021). It uses only hotlap's public names.

It learns from logs alone, and never asks a critic about an action that they lack. V is an upper expectile of Q over the
logged actions, Q is backed up from V, and the policy clones the logged actions, weighted by their advantages.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

import hotlap

# With `normalize_reward`, the largest return is 10. The paper scales rewards to about 1, which makes it about 100.
PAPERS_UNITS = 10.0


class IQLConfig(hotlap.OffPolicyConfig):
    """The `algo.*` settings of IQL."""

    name: Any = "iql"
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    normalize_reward: bool = True
    expectile: float = Field(default=0.7, gt=0, lt=1)
    """At 0.5, V is the mean value of the logged actions. Towards 1, it nears that of the best."""
    beta: float = Field(default=3.0, ge=0)
    """An action's weight is exp(beta * advantage), so 0 clones them all alike. With `normalize_reward`, advantages are
    in units in which the largest return is 100."""
    max_weight: float = Field(default=100.0, ge=1)
    """The limit on that weight."""

    run_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 30_000,
        "model": {"hidden": (256, 256), "activation": "relu"},
    }
    search_space: ClassVar[Mapping[str, Any]] = {
        "algo.lr": "1e-4..1e-2",
        "algo.expectile": (0.6, 0.7, 0.8, 0.9),
        "algo.beta": (1.0, 3.0, 10.0),
    }

    @property
    def needs(self) -> hotlap.Needs:
        return replace(super().needs, offline=True)

    def resolved_for(self, policy: hotlap.Policy, steps: int) -> Self:
        if policy.config.memory != "none":
            raise hotlap.ConfigError("IQL learns from single steps, so it can't have model.memory. algo=bc can.")
        return super().resolved_for(policy, steps)

    def idle(self, policy: hotlap.Policy, start: hotlap.Policy | None) -> dict[str, str]:
        return super().idle(policy, start) | ({} if self.beta else {"max_weight": "algo.beta is 0"})


class IQL(hotlap.OffPolicy):
    """Steps V, both Q and the policy together on each minibatch. To change it, override one of their losses.

    Attributes:
        twins: The two Q, which read the critic's features and the action. V is the policy's own critic.
        target: The slowly moving copy of the twins.
    """

    Config = IQLConfig

    def __init__(self, policy: hotlap.Policy, config: IQLConfig, accel: hotlap.Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        twins = hotlap.TwinCritic(policy.critic_width, policy.head.width, policy.config, atoms=1, limit=0.0)
        self.twins = twins.to(accel.device)
        self.target = hotlap.TargetNetwork(self.twins)
        optimizer = hotlap.Adam(policy, self.config.lr, config.max_grad_norm)
        self.step = hotlap.Update(self.loss, optimizer, accel, after=self.move_target)

    def learn(self, rows: hotlap.Transitions) -> None:
        self.step(rows)

    def loss(self, rows: hotlap.Transitions) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the sum of the three losses for each row [n], and metrics [n]. Each trains only its own network."""
        policy = self.policy
        parameters, value, _ = policy.forward_with_value(rows.obs, mask=rows.mask)
        features, action = policy.critic_features(rows.obs), policy.head.encoded(rows.action)
        with torch.no_grad():
            target_q = self.target(features, action).squeeze(-1).amin(0)
            y = rows.reward + rows.discount * policy.value(rows.next_obs)
        losses = {
            "value_loss": self.value_loss(target_q - value),
            "q_loss": self.q_loss(self.twins(features, action).squeeze(-1), y),
            "policy_loss": self.policy_loss(policy.head.log_prob(parameters, rows.action), target_q - value.detach()),
        }
        return torch.stack(list(losses.values())).sum(0), losses | {"value_mean": value * policy.return_scale.unit}

    def value_loss(self, advantage: Tensor) -> Tensor:
        """Return |expectile - 1(u < 0)| * u^2 [n], for the advantages u = min Q'(s, a) - V(s)."""
        return torch.where(advantage < 0, 1 - self.config.expectile, self.config.expectile) * advantage.square()

    def q_loss(self, q: Tensor, y: Tensor) -> Tensor:
        """Return the squared error [n] of both twins' values [2, n] from y = r + discount * V(s')."""
        return (q - y).square().sum(0)

    def policy_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Return -min(exp(beta * u), max_weight) * log pi(a | s) [n], for the advantages u."""
        beta = self.config.beta * (PAPERS_UNITS if self.config.normalize_reward else 1.0)
        return -(beta * advantage).exp().clamp(max=self.config.max_weight) * log_prob

    def move_target(self, means: dict[str, Tensor], taken: Tensor) -> None:
        self.target.follow(taken * self.config.tau)
