"""Soft actor-critic (Haarnoja et al., 2018), with the options that make it FastSAC (Seo et al., 2025)."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.off_policy import Named, OffPolicy
from hotlap.algos.off_policy_config import SACConfig
from hotlap.algos.optimizer import FlatAdam, flatten
from hotlap.algos.value_range import CHECK_EVERY, ValueRange
from hotlap.data.batch import Batch
from hotlap.data.replay import Transitions
from hotlap.nn.soft_policy import SoftPolicy
from hotlap.ops.projection import project


class SAC(OffPolicy):
    policy: SoftPolicy
    config: SACConfig

    def __init__(self, policy: SoftPolicy, config: SACConfig, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        self._range = ValueRange(policy.twins, config, policy.action_size) if config.atoms > 1 else None
        # The targets read the encoders' current features, as in DrQ-v2, and have the same atoms as the critics.
        self.target = copy.deepcopy(policy.twins, memo={id(policy.twins.stretch): policy.twins.stretch})
        self.targets = flatten(self.target.parameters())
        self.log_alpha = nn.Parameter(torch.full((1,), math.log(config.initial_alpha), device=accel.device))
        critic = policy.critic_parameters()
        actor = [parameter for parameter in policy.parameters() if parameter not in set(critic)]
        options = (config.lr, config.max_grad_norm, config.beta2, 1e-8)
        self.optimizers = {
            "critic": FlatAdam(critic, *options, config.weight_decay),
            "actor": FlatAdam(actor, *options, config.weight_decay),
            "alpha": FlatAdam([self.log_alpha], *options),
        }
        self._normal = torch.zeros(config.batch_size, policy.action_size, device=accel.device)
        self._critic_step = accel.update(self._critic_gradients, self._apply_to_critics)
        self._actor_step = accel.update(self._actor_gradients, self._apply_to_actor)
        self._set_exploration()

    def _learn(self, rows: Transitions, generator: torch.Generator) -> Iterator[Named]:
        yield from self._critic_step(*rows, self._normal.normal_(generator=generator)[self._own_rows])
        if self._attempts % self.config.actor_every == 0:
            yield from self._actor_step(rows.obs, self._normal.normal_(generator=generator)[self._own_rows])
        if self._range is not None and self._attempts % CHECK_EVERY == 0:
            self._range.check(self._accel.group)

    def _measure_rewards(self, batch: Batch, reward: Tensor, afresh: bool) -> None:
        super()._measure_rewards(batch, reward, afresh)
        if self._range is not None:
            if afresh:
                self._range.forget()
            self._range.observe(batch.steps, reward, batch.terminated)
            self._range.follow(self._largest_return, self.policy.return_scale.unit, self.log_alpha.exp()[0])

    @property
    def _needs_returns(self) -> bool:
        return self.config.normalize_reward or self._range is not None

    def _critic_gradients(
        self, obs: Named, action: Tensor, reward: Tensor, discount: Tensor, next_obs: Named, normal: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """With the loss and the entropy."""
        policy, config = self.policy, self.config
        target, log_prob = self.critic_targets(reward, discount, next_obs, normal)
        with torch.enable_grad():
            with self._accel.autocast():
                outputs = policy.twins(policy.critic_features(obs, {}), action)  # [2, n, atoms]
            errors = 0.5 * (outputs - target).square() if config.atoms == 1 else -target * outputs.log_softmax(-1)
            loss = self._mean(errors)
            return self.optimizers["critic"].gradient(loss), loss.detach(), -self._mean(log_prob)

    def _apply_to_critics(self, gradient: Tensor, loss: Tensor, entropy: Tensor) -> tuple[Named]:
        """With the temperature and the targets."""
        config, critic = self.config, self.optimizers["critic"]
        norm, taken = critic.apply(gradient, wanted=loss.isfinite())
        self.targets.add_(taken * config.tau * (critic.weights[: len(self.targets)] - self.targets))

        alpha, excess = self.log_alpha.exp()[0], entropy - config.target_entropy * self.policy.action_size
        self.optimizers["alpha"].apply(excess[None], wanted=taken)
        return self._report("critic", taken, value_loss=loss, grad_norm=norm, entropy=entropy, alpha=alpha)

    def critic_targets(self, reward: Tensor, discount: Tensor, next_obs: Named, normal: Tensor) -> tuple[Tensor, ...]:
        """What each twin should output [2 or 1, n, atoms], and the next actions' log-densities [n]."""
        policy, twins = self.policy, self.target
        known: dict[object, Tensor] = {}
        with self._accel.autocast():
            next_action, log_prob = policy.sample(next_obs, normal, known)
            outputs = twins(policy.critic_features(next_obs, known), next_action)
        if self.config.critics == "min":
            first, second = twins.expected(outputs)
            outputs = torch.where(((first < second) | first.isnan())[:, None], outputs[:1], outputs[1:])
        gain = (reward / policy.return_scale.unit - discount * self.log_alpha.exp() * log_prob)[:, None]
        if self._range is None:
            return gain + discount[:, None] * outputs, log_prob
        probabilities, positions = outputs.softmax(-1), gain / twins.stretch + discount[:, None] * twins.support
        self._range.record(probabilities, positions, discount)
        return project(probabilities, positions, twins.limit), log_prob

    def _actor_gradients(self, obs: Named, normal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With the loss and the mean value."""
        policy = self.policy
        known: dict[object, Tensor] = {}
        with self._accel.autocast():
            features = policy.critic_features(obs, known)  # first, so that shared encoders get no gradient
        with torch.enable_grad():
            with self._accel.autocast():
                action, log_prob = policy.sample(obs, normal, known)
                outputs = policy.twins(features, action)
            first, second = policy.twins.expected(outputs)
            value = torch.minimum(first, second) if self.config.critics == "min" else (first + second) / 2
            loss = self._mean(self.log_alpha.detach().exp() * log_prob - value)
            return self.optimizers["actor"].gradient(loss), loss.detach(), self._mean(value.detach())

    def _apply_to_actor(self, gradient: Tensor, loss: Tensor, value: Tensor) -> tuple[Named]:
        taken = self.optimizers["actor"].apply(gradient, wanted=loss.isfinite())[1]
        return self._report("actor", taken, policy_loss=loss, value_mean=value * self.policy.return_scale.unit)

    def _set_exploration(self) -> Named:
        for part in self.policy.parts:
            part.warming_up.fill_(self._steps < self.config.warmup_steps)
        return {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"range": self._range and self._range.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._range is not None and "range" in state:
            self._range.load_state_dict(state["range"])

    def _tensors(self) -> Named:
        return super()._tensors() | {"log_alpha": self.log_alpha}
