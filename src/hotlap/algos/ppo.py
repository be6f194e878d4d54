"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.optimizer import FlatAdam
from hotlap.algos.ppo_config import PPOConfig
from hotlap.algos.values import bootstrap_values
from hotlap.data.batch import Batch
from hotlap.data.minibatches import gather, segment_rows, shuffled_minibatches
from hotlap.data.randomness import RandomStream
from hotlap.envs.protocol import Observations
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.ops.losses import clipped_policy_loss, clipped_value_loss, sampled_kl
from hotlap.ops.masked import explained_variance, standardize
from hotlap.ops.returns import episode_sums, generalized_advantages
from hotlap.ops.schedules import DECAYS, adapt_to_kl

MAX_LOG_RATIO = 20.0  # keeps one wild row from overflowing the gradient

Named = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """What a loss is computed from. Every tensor is [n, ...], and the last five have gradients."""

    obs: Observations  # raw
    action: Tensor  # raw: before scaling and clipping, and counted from 0
    action_mask: Tensor | None
    advantage: Tensor
    target: Tensor  # of the value
    old_value: Tensor
    parameters: Tensor  # of the action distribution: means, or logits
    log_prob: Tensor
    ratio: Tensor  # the action's probability now, over that when it was taken
    entropy: Tensor
    value: Tensor


class PPO:
    """To change the loss, override `loss`. To add settings, set `Config` to a subclass of `PPOConfig`."""

    Config: ClassVar[type[PPOConfig]] = PPOConfig

    def __init__(self, policy: Policy, config: PPOConfig, accel: Accelerator, seed: int) -> None:
        self.policy, self.config, self._accel = policy, config.resolved(policy.spec.slots, bool(policy.memories)), accel
        self._optimizer = FlatAdam(policy, config.lr, config.max_grad_norm)
        self._shuffles = RandomStream(seed, "minibatches", accel.device)
        self._running_return = torch.zeros(policy.spec.slots, device=accel.device)
        self._updates = torch.zeros((), dtype=torch.int64, device=accel.device)
        self._segments = config.horizon // self.config.segment_length * policy.spec.slots
        self._metric_names: tuple[str, ...] = ()
        self._estimate_step, self._learn_step = accel.compile(self._estimate), accel.compile(self._learn)
        self._sums_step, self._apply_step = accel.compile(self._gradient_sums), accel.compile(self._apply)

    def loss(self, rows: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of each row [n], and metrics [n] to log. Invalid rows are left out afterwards."""
        config = self.config
        policy_loss = clipped_policy_loss(rows.ratio, rows.advantage, config.clip)
        value_loss = clipped_value_loss(rows.value, rows.old_value, rows.target, config.value_clip)
        loss = policy_loss + config.value_coef * value_loss
        if config.entropy_coef:
            loss = loss - config.entropy_coef * rows.entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": rows.entropy}

    @torch.no_grad()
    def observe(self, batch: Batch) -> None:
        """Turn a rollout into flat rows with advantages and value targets."""
        with self._accel.autocast():
            known_values = bootstrap_values(self.policy, batch)
        value, target, advantage, self._explained_variance = self._estimate_step(
            batch.obs, batch.reward, known_values, batch.terminated, batch.truncated, batch.valid
        )
        columns = {"valid": batch.valid, "action": batch.action, "log_prob": batch.extras["log_prob"]}
        columns |= {"value": value, "target": target, "advantage": advantage}
        if batch.action_mask is not None:
            columns["mask"] = batch.action_mask[:-1]
        self._starts = {}  # [segments, ...]
        if batch.memories is not None:
            columns["first"] = batch.memories.first[:-1]
            self._starts["state"] = batch.memories.starts[:-1].flatten(0, 1)
        self._rows = {name: column.flatten(0, 1) for name, column in columns.items()}  # [T * slots, ...]
        self._obs = {name: values[:-1].flatten(0, 1) for name, values in batch.obs.items()}

    def update(self, progress: float) -> dict[str, Tensor]:
        """Learn from the observed rollout. `progress` is the share of the run that came before it."""
        config = self.config
        if config.schedule in DECAYS:
            self._optimizer.lr.fill_(config.lr * DECAYS[config.schedule](progress))
        generator, pieces = self._shuffles.next(), self._pieces()
        reports = [
            self._optimize(index, pieces)
            for _ in range(config.epochs)
            for index in shuffled_minibatches(self._segments, config.minibatches, generator)
        ]
        # Only now, so that the epochs saw observations exactly as the acting policy did.
        self.policy.refresh_normalizers()

        totals = torch.stack(reports).sum(0)
        taken, skipped = totals[-2], totals[-1]
        self._updates += taken.long()
        return {
            **dict(zip((*self._metric_names, "grad_norm"), totals[:-2] / taken.clamp(min=1), strict=True)),
            "explained_variance": self._explained_variance,
            "lr": self._optimizer.lr,
            "updates": self._updates,
            "skipped_updates": skipped.long(),
        }

    def _estimate(
        self, obs: Observations, reward: Tensor, known: Named, terminated: Tensor, truncated: Tensor, valid: Tensor
    ) -> tuple[Tensor, ...]:
        """Values, value targets and advantages, each [T, slots], and the variance that the values explain."""
        config, scale = self.config, self.policy.return_scale
        self.policy.observe({name: values[:-1] for name, values in obs.items()}, valid)
        if config.normalize_reward:
            returns, carry = episode_sums(reward, terminated | truncated, self._running_return, config.gamma)
            self._running_return.copy_(carry)
            scale.update(returns, valid)
        if (value := known.get("every")) is None:
            with self._accel.autocast():
                value = self.policy.value({name: values.flatten(0, 1) for name, values in obs.items()})
            value = value.view(len(reward) + 1, -1)
        advantage = generalized_advantages(
            reward / scale.unit, value, known["final"], terminated, truncated, valid, config.gamma, config.gae_lambda
        )
        value = value[:-1].clone()
        target = value + advantage
        if config.normalize_advantage:
            advantage = standardize(advantage, valid)
        return value, target, advantage, explained_variance(value, target, valid)

    def _pieces(self) -> int:
        """How many passes a minibatch takes, so that images as floats never need much memory."""
        segments = math.ceil(self._segments / self.config.minibatches)
        numbers = self.config.segment_length * sum(values[0].numel() for values in self._obs.values())
        return math.ceil(segments / max(1, self._accel.max_inputs // numbers))

    def _optimize(self, index: Tensor, pieces: int) -> Tensor:
        data = (self._obs, self._rows, self._starts)
        if pieces == 1:
            return self._learn_step(index, *data)[0]
        index = torch.nn.functional.pad(index, (0, -len(index) % pieces), value=self._segments)
        first, *rest = index.view(pieces, -1)
        totals = self._sums_step(first, *data)
        for piece in rest:
            torch._foreach_add_(totals, self._sums_step(piece, *data))
        return self._apply_step(*totals)[0]

    def _learn(self, index: Tensor, obs: Observations, rows: Named, starts: Named) -> tuple[Tensor]:
        return self._apply(*self._gradient_sums(index, obs, rows, starts))

    def _apply(self, gradient: Tensor, sums: Tensor, count: Tensor) -> tuple[Tensor]:
        """One optimiser step. Returns the metrics and the gradient's norm, then whether it was taken or skipped."""
        gradient, means = gradient / count.clamp(min=1), sums / count.clamp(min=1)
        if self.config.schedule == "adaptive":
            lr = self._optimizer.lr
            lr.copy_(adapt_to_kl(lr, means[self._metric_names.index("kl")], self.config.target_kl))
        norm, taken = self._optimizer.apply(gradient, wanted=count > 0)
        report = torch.where(taken, torch.cat([means, norm[None]]), 0.0)
        return (torch.cat([report, torch.stack([taken, (count > 0) & ~taken]).float()]),)

    def _gradient_sums(self, index: Tensor, obs: Observations, rows: Named, starts: Named) -> tuple[Tensor, ...]:
        """Over the valid rows of the segments in `index`: the summed gradient, the summed metrics, and the count."""
        head, length = self.policy.head, self.config.segment_length
        is_row = index < self._segments
        index = torch.where(is_row, index, 0)
        context = gather(starts, index)
        if length > 1:
            index, is_row = segment_rows(index, length, self.policy.spec.slots).flatten(), is_row.repeat(length)
        old, obs = gather(rows, index), gather(obs, index)
        if context:
            context["first"] = old["first"].view(length, -1)
        weight = (old["valid"] & is_row).float()

        with torch.enable_grad():
            with self._accel.autocast():
                parameters, value, _ = self.policy.forward_with_value(obs, mask=old.get("mask"), **context)
            log_prob = head.log_prob(parameters, old["action"])
            log_ratio = (log_prob - old["log_prob"]).clamp(max=MAX_LOG_RATIO)
            minibatch = Minibatch(
                obs=obs,
                action=old["action"],
                action_mask=old.get("mask"),
                advantage=old["advantage"],
                target=old["target"],
                old_value=old["value"],
                parameters=parameters,
                log_prob=log_prob,
                ratio=log_ratio.exp(),
                entropy=head.entropy(parameters),
                value=value,
            )
            loss, metrics = self.loss(minibatch)
            if any(each.shape != weight.shape for each in (loss, *metrics.values())):
                raise ConfigError("`loss` must return a loss and metrics that each have one value per row: [n].")
            gradient = self._optimizer.gradient((loss * weight).sum())

        with torch.no_grad():
            clipped = ((minibatch.ratio - 1).abs() > self.config.clip).float()
            metrics = metrics | {"kl": sampled_kl(log_ratio), "clip_fraction": clipped}
            self._metric_names = tuple(metrics)
            return gradient, (torch.stack(list(metrics.values())) * weight).sum(-1), weight.sum()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the policy, which is saved on its own."""
        return {
            "optimizer": self._optimizer.state_dict(),
            "shuffles": self._shuffles.uses,
            "running_return": self._running_return,
            "updates": self._updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._shuffles.uses = state["shuffles"]
        self._running_return.copy_(state["running_return"])
        self._updates.copy_(state["updates"])
