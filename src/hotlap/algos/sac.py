"""Soft actor-critic (Haarnoja et al., 2018), with the options that make it FastSAC (Seo et al., 2025).

Each minibatch steps the critics, the temperature and the target critics, and then the actor.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Named
from hotlap.algos.off_policy import OffPolicy
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.anchor import ActionAnchor
from hotlap.algos.parts.target import TargetNetwork
from hotlap.algos.parts.update import Update
from hotlap.algos.parts.value_range import CHECK_EVERY, ValueRange
from hotlap.algos.sac_config import FastSACConfig, SACConfig
from hotlap.data.batch import Batch
from hotlap.data.replay import Transitions
from hotlap.nn.policy import Cache, Policy
from hotlap.ops.projection import project


class SAC(OffPolicy):
    """To change it, override `critic_targets`, `critic_error`, `critic_loss` or `actor_loss`. All are compiled.

    Attributes:
        target: The target critics. They read the encoders' current features, as in DrQ-v2 (Yarats et al., 2022).
        log_alpha: The logarithm [1] of the temperature, which weighs entropy against reward.
    """

    Config: ClassVar[type[SACConfig]] = SACConfig
    config: SACConfig

    def __init__(self, policy: Policy, config: SACConfig, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        self.anchor = ActionAnchor(policy) if config.needs.anchored else None
        self.target = TargetNetwork(policy.twins)
        self.log_alpha = nn.Parameter(torch.full((1,), math.log(config.initial_alpha), device=accel.device))
        options = (self.config.lr, config.max_grad_norm, (0.9, config.beta2))
        critic = Adam(policy.critic_parameters(), *options, weight_decay=config.weight_decay)
        actor = Adam(policy.actor_parameters(), *options, weight_decay=config.weight_decay)
        self.critic_step = Update(self.critic_loss, critic, accel, after=self._after_critic_step)
        self.actor_step = Update(self.actor_loss, actor, accel)
        self.alpha_optimizer = Adam({"log_alpha": self.log_alpha}, *options)
        self._range = ValueRange(policy.twins, config, policy.action_size) if config.atoms > 1 else None

    def learn(self, rows: Transitions) -> None:
        self.critic_step(rows, self.normal())
        if self.minibatches_drawn % self.config.actor_every == 0:
            self.actor_step(rows, self.normal())
        if self._range is not None and self.minibatches_drawn % CHECK_EVERY == 0:
            self._range.check(self.accel.group)

    @torch.no_grad()
    def critic_targets(self, rows: Transitions, normal: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the twins should output [2 or 1, n, atoms], and the next actions' log-densities [n].

        The target is y = r + discount * (Q'(s', a') - alpha * log pi(a' | s')), where `normal` draws a' from pi.
        With atoms, the whole distribution of Q' moves in that way, and is projected back (Bellemare et al., 2017).
        """
        policy, twins, discount = self.policy, self.target.network, rows.discount[:, None]
        cache: Cache = {}
        next_action, log_prob = policy.sample(rows.next_obs, normal, cache)
        outputs = twins(policy.critic_features(rows.next_obs, cache), next_action)
        if self.config.critics == "min":
            first, second = twins.expected(outputs)
            outputs = torch.where(((first < second) | first.isnan())[:, None], outputs[:1], outputs[1:])
        gain = (rows.reward - rows.discount * self.log_alpha.exp() * log_prob)[:, None]
        if self._range is None:
            return gain + discount * outputs, log_prob
        probabilities, positions = outputs.softmax(-1), gain / twins.stretch + discount * twins.support
        self._range.record(probabilities, positions, rows.discount)
        return project(probabilities, positions, twins.limit), log_prob

    def critic_error(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return the error [2, n, atoms] of the twins' outputs: (Q - y)^2 / 2, or with atoms the cross-entropy."""
        return 0.5 * (outputs - target).square() if self.config.atoms == 1 else -target * outputs.log_softmax(-1)

    def critic_loss(self, rows: Transitions, normal: Tensor) -> tuple[Tensor, Named]:
        """Return both twins' error in each row [n], and metrics [n]. The temperature learns from their `entropy`."""
        target, log_prob = self.critic_targets(rows, normal)
        outputs = self.policy.twins(self.policy.critic_features(rows.obs), rows.action)
        loss = self.critic_error(outputs, target).sum((0, 2))
        return loss, {"value_loss": loss, "entropy": -log_prob, "alpha": self.log_alpha.exp().expand_as(loss)}

    def _after_critic_step(self, means: Named, taken: Tensor) -> None:
        """Move the target critics by tau, and lower the temperature if the entropy is above its target."""
        self.target.follow(taken * self.config.tau)
        excess = means["entropy"] - self.config.target_entropy * self.policy.action_size
        self.alpha_optimizer.apply(excess[None], wanted=taken)

    def actor_loss(self, rows: Transitions, normal: Tensor) -> tuple[Tensor, Named]:
        """Return alpha * log pi(a | s) - Q(s, a) for each row [n], where `normal` draws a, and metrics [n]."""
        policy = self.policy
        cache: Cache = {}
        with torch.no_grad():  # first, so that an encoder which both read is trained by the critics alone
            features = policy.critic_features(rows.obs, cache)
        action, log_prob = policy.sample(rows.obs, normal, cache)
        first, second = policy.twins.expected(policy.twins(features, action))
        value = torch.minimum(first, second) if self.config.critics == "min" else (first + second) / 2
        loss = self.log_alpha.detach().exp() * log_prob - value
        if self.anchor is not None:
            loss = loss + self.config.anchor * self.anchor(rows.obs, action, value)
        return loss, {"policy_loss": loss, "value_mean": value * policy.return_scale.unit}

    def _observe_rewards(self, batch: Batch, reward: Tensor, afresh: bool) -> None:
        if self._range is not None:
            self._range.observe(batch.steps, reward, batch.terminated, afresh)
            self._range.follow(self._rewards.largest_return, self.policy.return_scale.unit, self.log_alpha.exp()[0])


class FastSAC(SAC):
    """The same algorithm, with the defaults of `FastSACConfig`."""

    Config = FastSACConfig
