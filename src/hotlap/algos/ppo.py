"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any, Literal

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.optimizer import FlatAdam
from hotlap.data.batch import Batch
from hotlap.data.minibatches import gather, shuffled_minibatches
from hotlap.data.randomness import RandomStream
from hotlap.envs.protocol import Observations
from hotlap.nn.policy import Policy
from hotlap.ops.losses import clipped_policy_loss, clipped_value_loss, sampled_kl
from hotlap.ops.masked import explained_variance, standardize
from hotlap.ops.returns import episode_sums, generalized_advantages
from hotlap.ops.schedules import adapt_to_kl, cosine_decay, linear_decay
from hotlap.settings import Count, Fraction, NonNegative, Positive, Settings

DECAYS = {"linear": linear_decay, "cosine": cosine_decay}
ROW_METRICS = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")
MAX_LOG_RATIO = 20.0  # keeps one wild row from overflowing the gradient


class PPOConfig(Settings):
    """The `algo.*` settings of PPO."""

    name: Literal["ppo"] = "ppo"
    lr: Fraction = 1e-3
    schedule: Literal["constant", "linear", "cosine", "adaptive"] = "linear"
    target_kl: Positive = 0.01
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    horizon: Count = 64
    epochs: Count = 5
    minibatches: Count = 4
    granularity: Literal["auto", "transition"] = "auto"
    clip: Positive = 0.2
    value_clip: Positive | None = None
    value_coef: NonNegative = 0.5
    entropy_coef: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    normalize_reward: bool = True
    # Off, because once a task is nearly solved it blows noise up to the size of the rare failures that matter.
    normalize_advantage: bool = False


class PPO:
    def __init__(self, policy: Policy, config: PPOConfig, accel: Accelerator, seed: int) -> None:
        self.policy, self.config, self._accel = policy, config, accel
        self._optimizer = FlatAdam(policy, config.lr, config.max_grad_norm)
        self._shuffles = RandomStream(seed, "minibatches", accel.device)
        self._running_return = torch.zeros(policy.spec.slots, device=accel.device)
        self._updates = torch.zeros((), dtype=torch.int64, device=accel.device)
        self._estimate_step = accel.compile(self._estimate)
        self._learn_step = accel.compile(self._learn)

    @torch.no_grad()
    def observe(self, batch: Batch) -> None:
        """Turn a rollout into flat rows with advantages and value targets."""
        final_value = torch.zeros_like(batch.reward)
        if len(batch.final_rows):  # their number varies, so they stay outside the compiled step
            with self._accel.autocast():
                final_value.view(-1)[batch.final_rows] = self.policy.value(batch.final_obs)
        value, target, advantage, self._explained_variance = self._estimate_step(
            batch.obs, batch.reward, final_value, batch.terminated, batch.truncated, batch.valid
        )
        columns = {"valid": batch.valid, "action": batch.action, "log_prob": batch.extras["log_prob"]}
        columns |= {"value": value, "target": target, "advantage": advantage}
        self._rows = {name: column.flatten(0, 1) for name, column in columns.items()}  # [T * slots, ...]
        self._obs = {name: values[:-1].flatten(0, 1) for name, values in batch.obs.items()}

    def update(self, progress: float) -> dict[str, Tensor]:
        """Learn from the observed rollout. `progress` is the share of the run that came before it."""
        config, rows = self.config, self._rows
        if config.schedule in DECAYS:
            self._optimizer.lr.fill_(config.lr * DECAYS[config.schedule](progress))
        generator = self._shuffles.next()
        reports = [
            self._learn_step(index, self._obs, rows)[0]
            for _ in range(config.epochs)
            for index in shuffled_minibatches(len(rows["valid"]), config.minibatches, generator)
        ]
        # Only now, so that the epochs saw observations exactly as the acting policy did.
        self.policy.refresh_normalizers()

        totals = torch.stack(reports).sum(0)
        taken, skipped = totals[-2], totals[-1]
        self._updates += taken.long()
        return {
            "updates": self._updates,
            "skipped_updates": skipped.long(),
            **dict(zip((*ROW_METRICS, "grad_norm"), totals[:-2] / taken.clamp(min=1), strict=True)),
            "explained_variance": self._explained_variance,
            "lr": self._optimizer.lr,
        }

    def _estimate(
        self,
        obs: Observations,
        reward: Tensor,
        final_value: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        valid: Tensor,
    ) -> tuple[Tensor, ...]:
        """Values, value targets and advantages, each [T, slots], and the variance that the values explain."""
        config, scale = self.config, self.policy.return_scale
        self.policy.observe({name: values[:-1] for name, values in obs.items()}, valid)
        if config.normalize_reward:
            returns, carry = episode_sums(reward, terminated | truncated, self._running_return, config.gamma)
            self._running_return.copy_(carry)
            scale.update(returns, valid)
        with self._accel.autocast():
            value = self.policy.value({name: values.flatten(0, 1) for name, values in obs.items()})
        value = value.view(len(reward) + 1, -1)
        advantage = generalized_advantages(
            reward / scale.unit, value, final_value, terminated, truncated, valid, config.gamma, config.gae_lambda
        )
        value = value[:-1]
        target = value + advantage
        if config.normalize_advantage:
            advantage = standardize(advantage, valid)
        return value, target, advantage, explained_variance(value, target, valid)

    def _learn(self, index: Tensor, obs: Observations, rows: dict[str, Tensor]) -> tuple[Tensor]:
        """One optimiser step. Returns ROW_METRICS and the gradient's norm, then whether it was taken or skipped."""
        gradient, sums, count = self._gradient_sums(index, obs, rows)
        gradient, means = gradient / count.clamp(min=1), sums / count.clamp(min=1)
        if self.config.schedule == "adaptive":
            lr = self._optimizer.lr
            lr.copy_(adapt_to_kl(lr, means[ROW_METRICS.index("kl")], self.config.target_kl))
        norm, taken = self._optimizer.apply(gradient, wanted=count > 0)
        report = torch.where(taken, torch.cat([means, norm[None]]), 0.0)
        return (torch.cat([report, torch.stack([taken, (count > 0) & ~taken]).float()]),)

    def _gradient_sums(self, index: Tensor, obs: Observations, rows: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Over the valid rows of `index`: the summed gradient, the summed ROW_METRICS, and the count."""
        config, head = self.config, self.policy.head
        is_row = index < len(rows["valid"])
        index = torch.where(is_row, index, 0)
        old = gather(rows, index)
        weight = (old["valid"] & is_row).float()

        with torch.enable_grad():
            with self._accel.autocast():
                parameters, value = self.policy.forward_with_value(gather(obs, index))
            log_ratio = (head.log_prob(parameters, old["action"]) - old["log_prob"]).clamp(max=MAX_LOG_RATIO)
            ratio = log_ratio.exp()
            policy_loss = clipped_policy_loss(ratio, old["advantage"], config.clip)
            value_loss = clipped_value_loss(value, old["value"], old["target"], config.value_clip)
            entropy = head.entropy(parameters)
            loss = policy_loss + config.value_coef * value_loss
            if config.entropy_coef:
                loss = loss - config.entropy_coef * entropy
            gradient = self._optimizer.gradient((loss * weight).sum())

        with torch.no_grad():
            clipped = ((ratio - 1).abs() > config.clip).float()
            metrics = torch.stack([policy_loss, value_loss, entropy, sampled_kl(log_ratio), clipped])
            return gradient, (metrics * weight).sum(-1), weight.sum()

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
