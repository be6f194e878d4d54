"""The base of the algorithms that learn from replay."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Set
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm
from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.extensions import AugmentationConfig, extension
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.parts.replay_sampler import ReplaySampler
from hotlap.algos.parts.reward_scale import RewardScale
from hotlap.algos.parts.symmetry import Symmetry
from hotlap.data.batch import Batch
from hotlap.data.hindsight import HindsightReplay, Reached
from hotlap.data.replay import Replay, Transitions
from hotlap.envs.protocol import Observations
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy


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
        self.replay = _replay_for(policy, config, accel)
        has_atoms = policy.networks.atoms > 1
        self._rewards = RewardScale(policy, config, has_atoms, accel.device)
        augments = extension(AugmentationConfig, config.symmetry).augment
        self._symmetry = Symmetry(config.symmetry, policy, accel.device) if augments else None
        self._draws = ReplaySampler(policy, config.batch_size, accel, seed, self._symmetry)
        self._has_normalizers = any(each.normalizer is not None for each in policy.input_of.values())
        # Only generated kernels are built quickly enough to repay so small a step.
        compiles = accel.compile.mode == "kernels"
        self._counting_step = (
            accel.compile(self._count_and_refresh, "counting") if compiles else self._count_and_refresh
        )
        self._goal_counting_step = (
            accel.compile(self._count_goals, "counting goals") if compiles and config.her else self._count_goals
        )
        self.minibatches_drawn = 0
        self._warmup_from = 0  # This is the step at which the warm-up began, which a branch may move.

    @abstractmethod
    def learn(self, rows: Transitions) -> None:
        """Learn from one minibatch, by calling one `Update` or several. This is plain Python, and is not compiled.

        Later minibatches overwrite its tensors and those of `normal`, so copy what must last longer.
        """

    def normal(self) -> Tensor:
        """Draw standard normal noise [n, action size] for the minibatch at hand, from a checkpointed stream."""
        return self._draws.normal()

    @property
    def warming_up(self) -> bool:
        """Whether the run is still within `warmup_steps`, in which every row should explore."""
        return self.steps_taken - self._warmup_from < self.config.warmup_steps

    @torch.no_grad()
    def observe(self, batch: Batch) -> None:
        self.replay.add(batch)
        reached: Reached | None = self.replay.reached if isinstance(self.replay, HindsightReplay) else None
        if reached is not None and self._has_normalizers:
            self._goal_counting_step(reached.goals, batch.valid)
        self._observe_rewards(batch, *self._rewards.observe(batch, reached))

    def update(self, progress: float) -> dict[str, Any]:
        """Make the updates that the steps since the warm-up have earned."""
        config = self.config
        self._draws.start()
        earned = self._earned(self.steps_taken - self._warmup_from)
        if len(self.replay) <= min(config.warmup_steps, config.buffer_size) // 4:
            # There is too little to learn from, as after losing the buffer, so these updates are given up.
            self.minibatches_drawn = max(earned, self.minibatches_drawn)
        for rows in self._draws.minibatches(self.replay, earned - self.minibatches_drawn, self._rewards.scale):
            self.minibatches_drawn += 1
            self.learn(rows)
        metrics: dict[str, Any] = self.update_metrics() | {"replay_rows": len(self.replay)}
        if self._all_updates:
            metrics["skipped_in_a_row"] = max(int(update.skipped_in_a_row) for update in self._all_updates.values())
        if (cap := self._rewards.outliers.cap()) < math.inf:
            metrics["reward_cap"] = cap
        return metrics

    def _earned(self, steps: int) -> int:
        """Return the minibatches that so many steps earn, counted from the start of the warm-up."""
        return int((steps - self.config.warmup_steps) * self.config.updates_per_step / self.policy.spec.slots + 1e-6)

    def _rebased(self, numbers: dict[str, Any], changed: Set[str]) -> dict[str, Any]:
        """The old steps owe no updates at the new rate, and a warm-up of another length is taken anew."""
        steps = numbers.get("steps_taken", 0)
        since = steps if "warmup_steps" in changed else numbers.get("_warmup_from", 0)
        counts = {"_warmup_from": since, "minibatches_drawn": max(self._earned(steps - since), 0)}
        return super()._rebased(numbers, changed) | counts

    def _set_exploration(self) -> Mapping[str, Any]:
        """Make a bounded head act uniformly at random during the warm-up."""
        if self.policy.networks.is_bounded:
            self.policy.set_exploration(warming_up=self.warming_up)
        return self.explore()

    def _observe_rewards(self, batch: Batch, reward: Tensor, afresh: bool) -> None:
        """Note the batch's capped rewards [T, slots]. `afresh` says that earlier ones should be forgotten."""

    def _count_observations(self, batch: Batch) -> None:
        """Every learner has the whole batch. Replay holds no probabilities, so the statistics can apply at once."""
        if self._has_normalizers:
            self._counting_step(batch.obs, batch.valid)

    def _count_groups(self, obs: Observations, valid: Tensor) -> None:
        if self._symmetry is None:
            super()._count_groups(obs, valid)
        else:
            self._symmetry.observe(obs, valid)

    @torch.no_grad()
    def _count_and_refresh(self, obs: Observations, valid: Tensor) -> tuple[()]:
        self._count_groups({name: values[:-1] for name, values in obs.items()}, valid)
        self.policy.refresh_normalizers()
        return ()

    @torch.no_grad()
    def _count_goals(self, goals: Observations, valid: Tensor) -> tuple[()]:
        """Achieved goals will be read as desired ones, whose normalisers would mute or clip what they had not met."""
        self._count_groups(goals, valid)
        self.policy.refresh_normalizers()
        return ()

    def _refresh_normalizers(self) -> None:
        """They were refreshed before the update."""


def _replay_for(policy: Policy, config: OffPolicyConfig, accel: Accelerator) -> Replay:
    common = (policy.spec, policy.groups, policy.head.empty_actions(1), int(config.buffer_size), config.gamma)
    if not config.her:
        return Replay(*common, config.summed_steps, accel.group)
    if config._goal_task is None:
        raise ConfigError("algo.her needs the environment's compute_reward, so `Config.needs` must have goals=True.")
    return HindsightReplay(*common, config.n_step, config._goal_task, config.her_fraction, accel.group)
