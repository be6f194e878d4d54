"""The base of the algorithms that learn from replay."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm, Named
from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.parts.reward_scale import RewardScale
from hotlap.data.batch import Batch
from hotlap.data.replay import Replay, Transitions
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import RandomStream

SAMPLED_NUMBERS = 1 << 18  # observed in the minibatches that are drawn at once; more would leave the CPU's cache


class OffPolicy(Algorithm):
    """Fills a replay buffer, and draws the minibatches that the steps have earned. A subclass gives `learn`.

    All learners see the same batches and draw the same numbers, and each learns from its part of a minibatch.

    Attributes:
        replay: The replay buffer.
        minibatches_drawn: How many minibatches the run has drawn, including the one at hand.
    """

    Config: ClassVar[type[AlgorithmConfig]] = OffPolicyConfig
    late_metrics = frozenset(
        ("value_loss", "value_mean", "policy_loss", "cql_loss", "anchor_kl", "grad_norm", "entropy", "alpha")
    )

    def __init__(self, policy: Policy, config: Any, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        example, rows = policy.head.empty_actions(1), config.buffer_size
        self.replay = Replay(policy.spec, policy.groups, example, rows, config.gamma, config.summed_steps, accel.group)
        has_atoms = policy.networks.atoms > 1
        self._rewards = RewardScale(policy, config.gamma, config.normalize_reward, has_atoms, accel.device)
        self._draws, self._own_rows = (
            RandomStream(seed, "replay", accel.device),
            accel.group.shard_slice(config.batch_size),
        )
        self.minibatches_drawn = 0

    @abstractmethod
    def learn(self, rows: Transitions) -> None:
        """Learn from one minibatch, by calling one `Update` or several. This is plain Python, and is not compiled."""

    def normal(self) -> Tensor:
        """Draw standard normal noise [n, action size] for the minibatch at hand, from a checkpointed stream."""
        shape = (self.config.batch_size, self.policy.action_size)
        return torch.randn(shape, generator=self._generator, device=self.accel.device)[self._own_rows]

    @property
    def warming_up(self) -> bool:
        """Whether the run is still within `warmup_steps`, in which every row should explore."""
        return self.steps_taken < self.config.warmup_steps

    @torch.no_grad()
    def observe(self, batch: Batch) -> None:
        self.replay.add(batch)
        self._observe_rewards(batch, *self._rewards.observe(batch))

    def update(self, progress: float) -> Named:
        """Make the updates that the steps since the warm-up have earned."""
        config, self._generator = self.config, self._draws.next()
        earned = (self.steps_taken - config.warmup_steps) * config.updates_per_step / self.policy.spec.slots
        earned = int(earned + 1e-6)
        if len(self.replay) <= min(config.warmup_steps, config.buffer_size) // 4:
            # There is too little to learn from, as after losing the buffer, so these updates are given up.
            self.minibatches_drawn = max(earned, self.minibatches_drawn)
        for rows in self._draw(earned - self.minibatches_drawn):
            self.minibatches_drawn += 1
            self.learn(rows)
        metrics = self.update_metrics() | {"replay_rows": torch.tensor(len(self.replay), device="cpu")}
        if streaks := [update.skipped_in_a_row for update in self._all_updates.values()]:
            metrics["skipped_in_a_row"] = torch.stack(streaks).amax()
        if (cap := self._rewards.outliers.cap()) < math.inf:
            metrics["reward_cap"] = torch.tensor(cap, device="cpu")
        return metrics

    def _set_exploration(self) -> Mapping[str, Any]:
        """Make a bounded head act uniformly at random during the warm-up."""
        if self.policy.networks.is_bounded:
            self.policy.set_exploration(warming_up=self.warming_up)
        return self.explore()

    def _observe_rewards(self, batch: Batch, reward: Tensor, afresh: bool) -> None:
        """Note the batch's capped rewards [T, slots]. `afresh` says that earlier ones should be forgotten."""

    def _draw(self, count: int) -> Iterator[Transitions]:
        """Yield this learner's part of `count` minibatches. Several are read at once, which costs little more."""
        size, groups = self.config.batch_size, self.policy.spec.observations
        numbers = size * sum(math.prod(groups[name].shape) for name in self.policy.groups)
        together = max(1, SAMPLED_NUMBERS // numbers) if self.accel.device.type == "cpu" else 8
        for start in range(0, count, together):
            chosen = self.replay.choose(min(together, count - start) * size, self._generator).view(-1, size)
            chosen = chosen[:, self._own_rows]
            drawn = self.replay.read(chosen.flatten())
            drawn = drawn._replace(reward=self._rewards.scaled(drawn.reward, self.config.summed_steps))
            yield from map(Transitions, *(_split(field, chosen.shape[1]) for field in drawn))

    @torch.no_grad()
    def _count_observations(self, batch: Batch) -> None:
        """Every learner has the whole batch. Replay holds no probabilities, so the statistics can apply at once."""
        self.policy.observe({name: values[:-1] for name, values in batch.obs.items()}, batch.valid)
        self.policy.refresh_normalizers()

    def _refresh_normalizers(self) -> None:
        """They were refreshed before the update."""


def _split(field: Tensor | Named, size: int) -> Any:
    if isinstance(field, Tensor):
        return field.split(size)
    return [dict(zip(field, each, strict=True)) for each in zip(*(v.split(size) for v in field.values()), strict=True)]
