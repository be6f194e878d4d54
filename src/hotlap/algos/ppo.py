"""Proximal policy optimisation (Schulman et al., 2017)."""

import copy
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.follower import Follower
from hotlap.algos.muon import FlatMuon
from hotlap.algos.optimizer import FlatAdam
from hotlap.algos.ppo_config import PPOConfig
from hotlap.algos.ppo_feeds import make_feed
from hotlap.algos.spikes import SpikeLimit
from hotlap.algos.values import bootstrap_values, visit_offloaded
from hotlap.data.batch import Batch
from hotlap.data.minibatches import gather, segment_rows
from hotlap.data.offload import fetch
from hotlap.envs.protocol import Observations
from hotlap.errors import ConfigError
from hotlap.nn.imitation import divergence
from hotlap.nn.normalizer import pooled
from hotlap.nn.policy import Policy
from hotlap.ops.losses import clipped_policy_loss, clipped_value_loss, sampled_kl
from hotlap.ops.masked import explained_variance
from hotlap.ops.returns import episode_sums
from hotlap.ops.schedules import DECAYS, adapt_to_kl

MAX_LOG_RATIO = 20.0  # keeps one wild row from overflowing the gradient
ADAMW_DECAY = 0.01
# What PPO logs besides the metrics of `loss`. One of those that has such a name is logged as loss/NAME.
OWN_METRICS = (
    *("kl", "clip_fraction", "anchor_kl", "grad_norm", "explained_variance", "lr", "updates", "skipped_updates"),
    *("skipped_in_a_row", "filter_threshold", "kept_share", "priority_beta"),
)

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
        self.policy, self._accel = policy, accel
        self.config = config.resolved(sum(accel.group.all_gather(policy.spec.slots)), bool(policy.memories))
        self._anchor = Follower(copy.deepcopy(policy), policy.spec.slots, accel) if config.anchor else None
        self._optimizer = _optimizer(policy, config)
        self._feed = make_feed(self.config, policy.spec.slots, accel, seed)
        self._running_return = torch.zeros(policy.spec.slots, device=accel.device)
        self._spikes = SpikeLimit(accel.device)
        self._updates = torch.zeros((), dtype=torch.int64, device=accel.device)
        self._metric_names: tuple[str, ...] = ()
        self._estimate_step = accel.compile_alone(self._estimate)
        self._learn = accel.update(self._gradient_sums, self._apply)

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
            if self._accel.offload:
                with pooled(self.policy, self._accel.group):
                    limit = self._accel.max_inputs
                    known_values |= visit_offloaded(self.policy, batch, limit, "every" not in known_values)
        columns, self._explained_variance = self._estimate_step(
            {} if self._accel.offload else batch.obs,
            batch.reward, known_values, batch.terminated, batch.truncated, batch.valid, batch.valid_after,
        )  # fmt: skip
        columns |= {"action": batch.action, "log_prob": batch.extras["log_prob"]} | self._extra_columns(batch)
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
        pieces = self._pieces()
        reports = [self._optimize(index, pieces) for index in self._feed.minibatches(self._rows, progress)]
        # Only now, so that the epochs saw observations exactly as the acting policy did.
        self.policy.refresh_normalizers()

        totals = torch.stack(reports).sum(0)
        taken, skipped = totals[-2], totals[-1]
        self._updates += taken.long()
        return {
            **dict(zip((*self._metric_names, "grad_norm"), totals[:-2] / taken.clamp(min=1), strict=True)),
            "explained_variance": self._explained_variance,
            **self._feed.metrics,
            "lr": self._optimizer.lr,
            "updates": self._updates,
            "skipped_updates": skipped.long(),
        }

    def _extra_columns(self, batch: Batch) -> Named:
        """[T, slots, ...], for `_objective`."""
        return {} if self._anchor is None else {"anchor": self._anchor.parameters(batch)}

    def _objective(self, rows: Minibatch, columns: Named) -> tuple[Tensor, Named]:
        loss, metrics = self.loss(rows)
        if any(each.shape != rows.ratio.shape for each in (loss, *metrics.values())):
            raise ConfigError("`loss` must return a loss and metrics that each have one value per row: [n].")
        metrics = {f"loss/{name}" if name in OWN_METRICS else name: values for name, values in metrics.items()}
        if self._anchor is None:
            return loss, metrics
        kl = divergence(self.policy.head, rows.parameters, self._anchor.policy.head, columns["anchor"])
        return loss + self.config.anchor * kl, metrics | {"anchor_kl": kl}

    def _estimate(
        self, obs: Observations, reward: Tensor, known: Named, terminated: Tensor, truncated: Tensor, valid: Tensor,
        valid_after: Tensor,
    ) -> tuple[Named, Tensor]:  # fmt: skip
        """Values, targets, advantages and the rows to use, each [T, slots]; and the variance that values explain."""
        config, scale, group = self.config, self.policy.return_scale, self._accel.group
        reward = torch.where(valid, reward, 0.0)
        # An agent that vanishes in mid-episode leaves nothing to bootstrap from.
        terminated = terminated | ~(truncated | torch.cat([valid[1:], valid_after[None]]))
        if obs:
            with pooled(self.policy, group):
                self.policy.observe({name: values[:-1] for name, values in obs.items()}, valid)
        if config.normalize_reward:
            reward = self._spikes.limited(reward, torch.where(scale.moments.count > 0, scale.unit, 0.0), group)
            returns, carry = episode_sums(reward, terminated | truncated, self._running_return, config.gamma)
            self._running_return.copy_(carry)
            scale.update(returns, valid, group)
        if (value := known.get("every")) is None:
            with self._accel.autocast():
                value = self.policy.value({name: values.flatten(0, 1) for name, values in obs.items()})
            value = value.view(len(reward) + 1, -1)
        outcomes = {"reward": reward / scale.unit, "value": value, "final_value": known["final"]}
        columns = self._feed.columns(outcomes | {"terminated": terminated, "truncated": truncated, "valid": valid})
        explained = explained_variance(value[:-1], columns["target"], valid, group.all_reduce)
        return columns | {"value": value[:-1].clone()}, explained

    def _pieces(self) -> int:
        """How many passes a minibatch takes, so that images as floats never need much memory."""
        numbers = self.config.segment_length * sum(values[0].numel() for values in self._obs.values())
        return math.ceil(self._feed.size / max(1, self._accel.max_inputs // numbers))

    def _optimize(self, index: Tensor, pieces: int) -> Tensor:
        if pieces == 1:
            return self._learn(*self._arguments(index))[0]
        index = torch.nn.functional.pad(index, (0, -len(index) % pieces), value=self._feed.segments)
        return self._learn.in_pieces(map(self._arguments, index.view(pieces, -1)))[0]

    def _arguments(self, index: Tensor) -> tuple[Tensor, Observations, Named, Named]:
        obs = fetch(self._obs, self._rows_of(index)[1]) if self._accel.offload else self._obs
        return index, obs, self._rows, self._starts

    def _rows_of(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The segments with padding replaced, their rows, and which of those are not padding."""
        length, is_row = self.config.segment_length, index < self._feed.segments
        index = torch.where(is_row, index, 0)
        if length == 1:
            return index, index, is_row
        return index, segment_rows(index, length, self.policy.spec.slots).flatten(), is_row.repeat(length)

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
        """Over the used rows of the segments in `index`: the summed gradient, the summed metrics, and the count."""
        head, length = self.policy.head, self.config.segment_length
        segments, index, is_row = self._rows_of(index)
        context, old = gather(starts, segments), gather(rows, index)
        obs = obs if self._accel.offload else gather(obs, index)
        if context:
            context["first"] = old["first"].view(length, -1)
        used = old["used"] & is_row
        weight = used.float()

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
            loss, metrics = self._objective(minibatch, old)
            gradient = self._optimizer.gradient((loss * weight).sum())

        with torch.no_grad():
            self._feed.record(index, used, value.detach(), minibatch.ratio.detach())
            clipped = ((minibatch.ratio - 1).abs() > self.config.clip).float()
            metrics = metrics | {"kl": sampled_kl(log_ratio), "clip_fraction": clipped}
            self._metric_names = tuple(metrics)
            return gradient, (torch.stack(list(metrics.values())) * weight).sum(-1), weight.sum()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the policy, which is saved on its own."""
        return {
            "optimizer": self._optimizer.state_dict(),
            **self._feed.state_dict(),
            "running_return": self._accel.group.joined(self._running_return),
            "reward_peaks": self._spikes.peaks,
            "updates": self._updates,
            "anchor": self._anchor and self._anchor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._feed.load_state_dict(state)
        self._accel.group.restore(self._running_return, state["running_return"])
        self._spikes.peaks[:] = state.get("reward_peaks", 0.0)
        self._updates.copy_(state["updates"])
        if self._anchor is not None and state.get("anchor"):
            self._anchor.load_state_dict(state["anchor"])


def _optimizer(policy: Policy, config: PPOConfig) -> FlatAdam:
    decay = ADAMW_DECAY * (config.optimizer == "adamw") if config.weight_decay is None else config.weight_decay
    if config.optimizer == "muon":
        return FlatMuon(policy, (policy.head, policy.value_head), config.lr, config.max_grad_norm, decay)
    return FlatAdam(policy, config.lr, config.max_grad_norm, weight_decay=decay)
