"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016)."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.off_policy import Named, OffPolicy
from hotlap.algos.off_policy_config import DQNConfig
from hotlap.algos.optimizer import FlatAdam, flatten
from hotlap.data.replay import MASK_COLUMN, Transitions
from hotlap.nn.q_policy import QPolicy
from hotlap.nn.transfer import temperature_of
from hotlap.ops.losses import categorical_kl


class DQN(OffPolicy):
    policy: QPolicy
    config: DQNConfig

    def __init__(self, policy: QPolicy, config: DQNConfig, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        self.anchor = copy.deepcopy(policy).requires_grad_(False) if config.anchor else None
        self.target = copy.deepcopy(policy, memo={id(reader): reader for reader in policy.inputs})  # one normaliser
        self.targets = flatten(self.target.parameters())
        self.optimizers = {"critic": FlatAdam(policy, config.lr, config.max_grad_norm, epsilon=1e-8)}
        self._step = accel.update(self._gradients, self._apply)
        self._set_exploration()

    def _learn(self, rows: Transitions, generator: torch.Generator) -> Iterator[Named]:
        yield from self._step(*rows)
        if self._attempts % self.config.target_every == 0:
            self.targets.lerp_(self.optimizers["critic"].weights, self.config.tau)

    def _gradients(
        self, obs: Named, action: Tensor, reward: Tensor, discount: Tensor, next_obs: Named
    ) -> tuple[Tensor, Tensor, Named]:
        """With the loss and the metrics."""
        config = self.config
        target, temperature = self.critic_targets(reward, discount, next_obs), temperature_of(self.policy)
        with torch.enable_grad():
            values = self._values(self.policy, obs)
            value = _chosen(values, action)
            loss = self._mean(torch.nn.functional.huber_loss(value, target, reduction="none"))
            terms = {"value_loss": loss}
            if config.cql:  # Kumar et al., 2020: hold down the values of actions that were not taken
                terms["cql_loss"] = self._mean(values.logsumexp(-1) - value)
                loss = loss + config.cql * terms["cql_loss"]
            if self.anchor is not None:
                anchored = self._values(self.anchor, obs)
                terms["anchor_kl"] = self._mean(categorical_kl(values / temperature, anchored / temperature))
                loss = loss + config.anchor * terms["anchor_kl"]
            gradient = self.optimizers["critic"].gradient(loss)
        terms["value_mean"] = self._mean(value) * self.policy.return_scale.unit
        return gradient, loss.detach(), {name: term.detach() for name, term in terms.items()}

    def _apply(self, gradient: Tensor, loss: Tensor, metrics: Named) -> tuple[Named]:
        norm, taken = self.optimizers["critic"].apply(gradient, wanted=loss.isfinite())
        return self._report("critic", taken, **metrics, grad_norm=norm)

    def critic_targets(self, reward: Tensor, discount: Tensor, next_obs: Named) -> Tensor:
        if self.config.monte_carlo and self.policy.spec.turn_based:  # those games are never truncated
            return reward / self.policy.return_scale.unit
        values = self._values(self.target, next_obs)
        best = (self._values(self.policy, next_obs) if self.config.double else values).argmax(-1)
        if MASK_COLUMN in next_obs:  # the newest mask may be empty, as the guard has not met it yet
            discount = discount * next_obs[MASK_COLUMN].any(-1)
        return reward / self.policy.return_scale.unit + discount * _chosen(values, best)

    def _values(self, network: QPolicy, obs: Named) -> Tensor:
        with self._accel.autocast():
            return network(obs, mask=obs.get(MASK_COLUMN))[0]

    def _set_exploration(self) -> Named:
        config = self.config
        share = min(self._steps / int(config.epsilon_steps), 1)
        epsilon = config.epsilon_start + share * (config.epsilon_end - config.epsilon_start)
        return {"epsilon": self.policy.head.epsilon.fill_(1.0 if self._steps < config.warmup_steps else epsilon)}

    def _tensors(self) -> Named:
        anchor = {} if self.anchor is None else self.anchor.state_dict(prefix="anchor.")
        return super()._tensors() | anchor


def _chosen(values: Tensor, action: Tensor) -> Tensor:
    """Selecting by comparison fuses when compiled; the backward pass of a gather doesn't."""
    return torch.where(action[:, None] == torch.arange(values.shape[1], device=action.device), values, 0.0).sum(-1)
