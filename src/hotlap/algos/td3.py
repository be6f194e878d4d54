"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018). It uses only hotlap's public names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, field_validator
from torch import Tensor

import hotlap


class TD3Config(hotlap.OffPolicyConfig):
    """The `algo.*` settings of TD3. Noise is in raw units, in which actions lie between -1 and 1."""

    name: Any = "td3"
    noise_std: float = Field(default=0.1, ge=0)
    """The spread of the noise that is added to actions while collecting."""
    target_noise: float = Field(default=0.2, ge=0)
    """The spread of the noise that is added to the target's actions."""
    target_noise_clip: float = Field(default=0.5, gt=0)
    """The limit on the noise that is added to the target's actions."""
    actor_every: int = Field(default=2, ge=1)
    """The critics' updates for each one of the actor and of the target networks."""
    action_bounds: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)] | None = None
    """One number, or one per dimension: how many raw units actions reach to either side."""
    anchor: Annotated[float, Field(ge=0)] | hotlap.Schedule = 0.0
    """The weight of the distance from the actions of the policy that `init` or `imitate` starts from. It may be a
    schedule. After a start from a clone, it is by default 0.4, and halves every 2,000 updates."""

    run_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 100_000,
        "model": {"hidden": (256, 256), "activation": "relu"},
    }

    @field_validator("action_bounds", mode="before")
    @classmethod
    def one_or_several(cls, bounds: Any) -> Any:
        """Accept `2` and `1,2`, as they are typed on the command line."""
        return str(bounds).split(",") if isinstance(bounds, str | int | float) else bounds

    @property
    def needs(self) -> hotlap.Needs:
        return replace(super().needs, anchored=self.anchor != 0)

    @property
    def networks(self) -> hotlap.Networks:
        return hotlap.Networks(head="deterministic", critic="twin", action_bounds=self.action_bounds)

    def idle(self, policy: hotlap.Policy, start: hotlap.Policy | None) -> dict[str, str]:
        return super().idle(policy, start) | ({} if self.target_noise else {"target_noise_clip": "there is no noise"})


class TD3(hotlap.OffPolicy):
    """Steps the critics on each minibatch, and the actor and the target networks on every few."""

    Config = TD3Config

    def __init__(self, policy: hotlap.Policy, config: TD3Config, accel: hotlap.Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        self.anchor = hotlap.ActionAnchor(policy) if config.needs.anchored else None
        self.target = hotlap.TargetNetwork(policy)
        critic = hotlap.Adam(policy.critic_parameters(), self.config.lr, config.max_grad_norm)
        actor = hotlap.Adam(policy.actor_parameters(), self.config.lr, config.max_grad_norm)
        self.critic_step = hotlap.Update(self.critic_loss, critic, accel)
        self.actor_step = hotlap.Update(self.actor_loss, actor, accel, after=self.move_targets)

    def explore(self) -> Mapping[str, Any]:
        self.policy.set_exploration(noise_std=self.config.noise_std)
        return {}

    def learn(self, rows: hotlap.Transitions) -> None:
        self.critic_step(rows, self.normal())
        if self.minibatches_drawn % self.config.actor_every == 0:
            self.actor_step(rows)

    def critic_loss(self, rows: hotlap.Transitions, normal: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return both twins' squared error [n] from y = r + discount * min Q'(s', pi'(s') + clipped noise)."""
        config, target = self.config, self.target.network
        with torch.no_grad():
            noise = (config.target_noise * normal).clamp(-config.target_noise_clip, config.target_noise_clip)
            next_action = (target.action(rows.next_obs) + noise).clamp(-1, 1)
            y = rows.reward + rows.discount * target.q_values(rows.next_obs, next_action).amin(0)
        loss = (self.policy.q_values(rows.obs, rows.action) - y).square().sum(0)
        return loss, {"value_loss": loss}

    def actor_loss(self, rows: hotlap.Transitions) -> tuple[Tensor, dict[str, Tensor]]:
        """Return -Q(s, pi(s)) for each row [n], by the first twin, with any anchor's penalty."""
        value = self.policy.q_values(rows.obs, action := self.policy.action(rows.obs))[0]
        loss = -value if self.anchor is None else self.config.anchor * self.anchor(rows.obs, action, value) - value
        return loss, {"policy_loss": loss, "value_mean": value * self.policy.return_scale.unit}

    def move_targets(self, means: dict[str, Tensor], taken: Tensor) -> None:
        self.target.follow(taken * self.config.tau)
