"""Proximal policy optimisation (Schulman et al., 2017). Each iteration estimates advantages, and then runs epochs."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Named
from hotlap.algos.extensions import RNDConfig, SymmetryConfig, extension
from hotlap.algos.on_policy import OnPolicy
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.estimator import Outcomes
from hotlap.algos.parts.frozen import FrozenPolicy
from hotlap.algos.parts.muon import Muon
from hotlap.algos.parts.rnd import RND
from hotlap.algos.parts.samplers import FilteredSampler, RefreshingSampler
from hotlap.algos.parts.symmetry import Symmetry
from hotlap.algos.parts.update import Update
from hotlap.algos.ppo_config import PPOConfig
from hotlap.data.batch import Batch
from hotlap.data.flat_rollout import Rows
from hotlap.envs.protocol import Observations
from hotlap.nn.imitation import divergence
from hotlap.nn.policy import Policy
from hotlap.ops.losses import clipped_policy_loss, clipped_value_loss, sampled_kl
from hotlap.ops.masked import explained_variance, standardize
from hotlap.ops.returns import generalized_advantages
from hotlap.ops.schedules import adapt_to_kl

MAX_LOG_RATIO = 20.0  # keeps one wild row from overflowing the gradient
ADAM_EPSILON, ADAMW_DECAY = 1e-5, 0.01
# What PPO logs besides the metrics of `loss`. One of those that has such a name is logged as loss/NAME.
OWN_METRICS = [
    "kl",
    "clip_fraction",
    "anchor_kl",
    "explained_variance",
    "filter_threshold",
    "kept_share",
    "priority_beta",
]


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """What PPO's loss gets. Every tensor is [n, ...], and those from `parameters` to `value` have gradients."""

    obs: Observations
    """The raw observations, by group."""
    action: Tensor
    """The raw action: before scaling and clipping, and with classes counted from 0."""
    action_mask: Tensor | None
    """The legal actions, if the environment gives masks."""
    advantage: Tensor
    """How much better the action turned out than the critic expected, in the critic's units."""
    target: Tensor
    """What the value should be."""
    old_value: Tensor
    """The value before this rollout's updates."""
    parameters: Tensor
    """The means or logits of the action distribution."""
    log_prob: Tensor
    """The action's log-probability now."""
    ratio: Tensor
    """The action's probability now, over that when it was taken."""
    entropy: Tensor
    """The entropy of the action distribution."""
    value: Tensor
    """The critic's value now."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """All that `estimate` and `extra_columns` returned for these rows, by name."""


class PPO(OnPolicy):
    """To change the loss, override `loss`. To add settings, set `Config` to a subclass of `PPOConfig`."""

    Config: ClassVar[type[PPOConfig]] = PPOConfig
    config: PPOConfig
    _action_columns: ClassVar[tuple[str, ...]] = ("anchor",)  # A mirror changes these, as it does the head's outputs.

    def __init__(self, policy: Policy, config: PPOConfig, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        if config.advantage_filter:
            self._sampler = FilteredSampler(config, self._layout, accel, seed)
        elif config.priority or config.vtrace:
            self._sampler = RefreshingSampler(config, self._layout, accel, seed)
        self._anchor = FrozenPolicy.copy_of(policy, accel) if config.anchor else None
        self._rnd = RND(policy, self.config, accel, seed) if extension(RNDConfig, config.rnd).is_on else None
        self._symmetry = None
        if extension(SymmetryConfig, config.symmetry).is_on:
            self._symmetry = Symmetry(config.symmetry, policy, accel.device, self._action_columns)
            self._estimator.observe = self._symmetry.observe
            # Each row is run twice.
            self._layout = self._layout._replace(max_inputs=accel.max_inputs // 2, max_rows=self._layout.max_rows // 2)
        adapt_rate = self._adapt_rate if self.config.schedule == "adaptive" else None
        self._gradient_step = Update(self._row_losses, _optimizer(policy, self.config), accel, before=adapt_rate)

    def observe(self, batch: Batch) -> None:
        super().observe(batch if self._rnd is None else self._rnd.rewarded(batch))

    def estimate(self, outcomes: Outcomes) -> Named:
        """Estimate advantages by GAE: A[t] = sum of (gamma * lambda)^k * (r + gamma * V' - V)[t + k].

        The critic's target is V + A. Everything is [T, slots].
        """
        config, value, over_learners = self.config, outcomes.value[:-1], self.accel.group.all_reduce
        advantage = generalized_advantages(*outcomes, config.gamma, config.gae_lambda)
        target, used = value + advantage, self._sampler.select(advantage, outcomes)
        if config.normalize_advantage:
            advantage = standardize(advantage, used, over_learners)
        explained = explained_variance(value, target, outcomes.valid, over_learners)
        return {"advantage": advantage, "target": target, "value": value, "used": used, "explained_variance": explained}

    def update(self, progress: float) -> Named:
        """Pass over the rollout `epochs` times, with one optimiser step for each minibatch."""
        self._follow_schedules(progress)  # here too, as a subclass or a wrapper may pass a progress of its own
        for _ in range(self.config.epochs):
            self._gradient_step.for_each(self.minibatches())
        return self.update_metrics() | {"lr": self._gradient_step.optimizer.lr}

    def loss(self, rows: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of each row [n], and metrics [n] to log. Invalid rows are left out afterwards.

        With the ratio r, it is -min(r A, clip(r, 1 - clip, 1 + clip) A) + value_coef (V - target)^2 - entropy_coef H,
        which is equation 9 of the paper.
        """
        config = self.config
        policy_loss = clipped_policy_loss(rows.ratio, rows.advantage, config.clip)
        value_loss = clipped_value_loss(rows.value, rows.old_value, rows.target, config.value_clip)
        loss = policy_loss + config.value_coef * value_loss
        if isinstance(config.entropy_coef, Tensor) or config.entropy_coef:
            loss = loss - config.entropy_coef * rows.entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": rows.entropy}

    def update_metrics(self) -> Named:
        return super().update_metrics() | ({} if self._rnd is None else self._rnd.metrics)

    def extra_columns(self, batch: Batch) -> Named:
        return {} if self._anchor is None else {"anchor": self._anchor.parameters(batch)}

    def _row_losses(self, rows: Rows) -> tuple[Tensor, Named]:
        """Run the policy on a minibatch, hand the result to the objective, and measure how far the policy has moved."""
        minibatch, log_ratio = self._evaluate(rows)
        loss, metrics = self._objective(minibatch)
        if self._symmetry is not None:
            mirrored, _ = self._evaluate(self._symmetry.mirrored(rows))
            if self.config.symmetry.augment:
                loss = (loss + self._objective(mirrored)[0]) / 2
            mirror_loss = self._symmetry.mirror_loss(minibatch.parameters, mirrored.parameters)
            loss, metrics = (
                loss + self.config.symmetry.loss_coef * mirror_loss,
                metrics | {"symmetry/loss": mirror_loss},
            )
        with torch.no_grad():
            self._sampler.record(rows.index, rows.used, minibatch.value.detach(), minibatch.ratio.detach())
            clipped = ((minibatch.ratio - 1).abs() > self.config.clip).float()
            return loss, metrics | {"kl": sampled_kl(log_ratio), "clip_fraction": clipped}

    def _evaluate(self, rows: Rows) -> tuple[Minibatch, Tensor]:
        """Return what the policy now makes of the rows, and the log [n] of their probability ratios."""
        head, old = self.policy.head, rows.columns
        parameters, value, _ = self.policy.forward_with_value(rows.obs, mask=rows.mask, **rows.memory)
        log_prob = head.log_prob(parameters, rows.action)
        log_ratio = (log_prob - old["log_prob"]).clamp(max=MAX_LOG_RATIO)
        minibatch = Minibatch(
            obs=rows.obs, action=rows.action, action_mask=rows.mask,
            advantage=old["advantage"], target=old["target"], old_value=old["value"],
            parameters=parameters, log_prob=log_prob, ratio=log_ratio.exp(), entropy=head.entropy(parameters),
            value=value, columns=old,
        )  # fmt: skip
        return minibatch, log_ratio

    def _objective(self, rows: Minibatch) -> tuple[Tensor, Named]:
        """Return `loss`, plus the pull towards the policy that the run started from if it has an anchor."""
        loss, metrics = self.loss(rows)
        metrics = {f"loss/{name}" if name in OWN_METRICS else name: values for name, values in metrics.items()}
        if self._anchor is None:
            return loss, metrics
        kl = divergence(self.policy.head, rows.parameters, self._anchor.policy.head, rows.columns["anchor"])
        return loss + self.config.anchor * kl, metrics | {"anchor_kl": kl}

    def _adapt_rate(self, means: Named) -> None:
        lr = self._gradient_step.optimizer.lr
        lr.copy_(adapt_to_kl(lr, means["kl"], self.config.target_kl))


def _optimizer(policy: Policy, config: PPOConfig) -> Adam:
    decay = ADAMW_DECAY * (config.optimizer == "adamw") if config.weight_decay is None else config.weight_decay
    if config.optimizer == "muon":
        return Muon(policy, (policy.head, policy.value_head), config.lr, config.max_grad_norm, ADAM_EPSILON, decay)
    return Adam(policy, config.lr, config.max_grad_norm, epsilon=ADAM_EPSILON, weight_decay=decay)
