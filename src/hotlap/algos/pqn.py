"""Parallelised Q-learning (Gallici et al., 2025). It uses only hotlap's public names.

It has no replay and no target network: LayerNorm and many environments keep it stable instead.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor

import hotlap


class PQNConfig(hotlap.OnPolicyConfig):
    """The `algo.*` settings of PQN."""

    name: Any = "pqn"
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    epochs: int = Field(default=4, ge=1)
    max_grad_norm: float = Field(default=10.0, gt=0)
    q_lambda: float = Field(default=0.95, ge=0, le=1)
    """The decay of the trace in Q(λ) targets. With 0 they look one step ahead."""
    epsilon_start: float = Field(default=1.0, ge=0, le=1)
    """The chance that a row explores at the start."""
    epsilon_end: float = Field(default=0.2, ge=0, le=1)
    """The chance that a row explores after `epsilon_share` of the run."""
    epsilon_share: float = Field(default=0.2, gt=0, le=1)
    """The share of the run's steps over which the chance of exploring falls, in a line."""

    default_num_envs: ClassVar[int] = 32
    run_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 500_000,
        "model": {"hidden": (128, 128), "activation": "relu", "layer_norm": True},
    }

    @property
    def networks(self) -> hotlap.Networks:
        return hotlap.Networks(head="action_values", critic="none")

    def idle(self, policy: hotlap.Policy, start: hotlap.Policy | None) -> dict[str, str]:
        falls = self.epsilon_start != self.epsilon_end
        return super().idle(policy, start) | ({} if falls else {"epsilon_share": "epsilon doesn't change"})


class PQN(hotlap.OnPolicy):
    """Collects a rollout epsilon-greedily, computes its targets once, and regresses on them for a few epochs."""

    Config = PQNConfig

    def __init__(self, policy: hotlap.Policy, config: PQNConfig, accel: hotlap.Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        self.step = hotlap.Update(self.loss, hotlap.Adam(policy, self.config.lr, config.max_grad_norm), accel)

    def explore(self) -> dict[str, float]:
        config = self.config
        fall = hotlap.Schedule(start=config.epsilon_start, end=config.epsilon_end, until=config.epsilon_share)
        self.policy.set_exploration(epsilon=(epsilon := fall.at(self.run_progress)))
        return {"epsilon": epsilon}

    def estimate(self, outcomes: hotlap.Outcomes) -> dict[str, Tensor]:
        """Return the Q(λ) targets [T, slots]: G = r + gamma * (λ G' + (1 - λ) V'), where V' = max Q(s').

        Subtracting V from both sides gives the recursion of GAE, so G is V plus that advantage.
        """
        advantage = hotlap.generalized_advantages(*outcomes, self.config.gamma, self.config.q_lambda)
        return {"target": outcomes.value[:-1] + advantage}

    def update(self, progress: float) -> dict[str, Tensor]:
        for _ in range(self.config.epochs):
            self.step.for_each(self.minibatches())
        return {"lr": self.step.optimizer.lr}

    def loss(self, rows: hotlap.Rows) -> tuple[Tensor, dict[str, Tensor]]:
        """Return (Q(s, a) - G)^2 / 2 for each row [n]."""
        value = self.policy.head.chosen(self.policy(rows.obs, mask=rows.mask)[0], rows.action)
        loss = 0.5 * (value - rows.columns["target"]).square()
        return loss, {"value_loss": loss, "value_mean": value * self.policy.return_scale.unit}
