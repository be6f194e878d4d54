"""The base of the algorithms that learn from each rollout for a few epochs, and then discard it."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm, Named
from hotlap.algos.config import AlgorithmConfig, Needs
from hotlap.algos.parts.estimator import Estimator, Outcomes
from hotlap.algos.parts.samplers import Sampler
from hotlap.data.batch import Batch
from hotlap.data.flat_rollout import FlatRollout, Layout, Selection
from hotlap.errors import ConfigError
from hotlap.nn.cost import row_cost
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Positive

RESERVED_COLUMNS = {"action", "log_prob", "mask", "first"}


class OnPolicyConfig(AlgorithmConfig):
    """The settings that every `OnPolicy` algorithm has."""

    epochs: Count = 5
    """The passes over each rollout."""
    minibatches: Count = 4
    """The optimiser steps in each pass."""
    max_grad_norm: Positive = 1.0
    """The limit on the norm of the whole gradient."""
    normalize_reward: bool = True
    """Divide rewards by the running root mean square of discounted returns."""

    search_space: ClassVar[Mapping[str, Any]] = {
        **AlgorithmConfig.search_space,
        "algo.horizon": (16, 32, 64, 128, 256),
        "algo.epochs": (2, 5, 10, 20),
    }

    _segment_length: int = 1

    @property
    def needs(self) -> Needs:
        return Needs(rollout_steps=self.horizon, segment_length=self._segment_length, minibatches=self.minibatches)

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        """A policy with memory learns from segments, as its gradient would otherwise reach back no step at all."""
        longest, resolved = self._longest_segment(policy.spec.slots), self.model_copy()
        resolved._segment_length = longest if policy.memories else 1
        return resolved

    def updates(self, slots: int) -> tuple[float, int]:
        return self.epochs * self.minibatches / self.horizon, self.horizon * slots // self.minibatches

    def _longest_segment(self, slots: int) -> int:
        """Return the most steps that divide the horizon and leave a segment for every minibatch."""
        if self.minibatches > (rows := self.horizon * slots):
            raise ConfigError(f"algo.minibatches={self.minibatches} is more than a rollout's {rows} rows.")
        lengths = (length for length in range(self.horizon, 0, -1) if self.horizon % length == 0)
        return next(length for length in lengths if self.horizon // length * slots >= self.minibatches)


class OnPolicy(Algorithm):
    """Turns each rollout into rows to learn from. A subclass gives `estimate`, and an `update` over `minibatches`."""

    Config: ClassVar[type[AlgorithmConfig]] = OnPolicyConfig
    _rollout_metrics: Mapping[str, Tensor] = {}  # What `__init__` sets is checkpointed, and these need not be.

    def __init__(self, policy: Policy, config: Any, accel: Accelerator, seed: int) -> None:
        super().__init__(policy, config, accel, seed)
        needs, slots = config.needs, policy.spec.slots
        segments = needs.rollout_steps // needs.segment_length * slots
        rows = max(1, accel.max_activations // max(1, row_cost(policy)[1]))
        self._layout = Layout(slots, segments, needs.segment_length, accel.offload, accel.max_inputs, rows)
        self._estimator = Estimator(self.estimate, policy, config.gamma, config.normalize_reward, accel, rows)
        self._sampler: Any = Sampler(self.config, self._layout, accel, seed)

    @abstractmethod
    def estimate(self, outcomes: Outcomes) -> Named:
        """Compute what the loss needs from a whole rollout, such as targets. This is compiled, like a loss.

        Each result [T, slots, ...] becomes a column of the minibatches, and each single number is logged. A column
        "used" narrows the rows to learn from, which are otherwise the valid ones.
        """

    def extra_columns(self, batch: Batch) -> Named:
        """Return more columns [T, slots, ...] for the minibatches. This is not compiled, and sees the whole batch."""
        return {}

    def minibatches(self) -> Iterator[Selection]:
        """Yield the minibatches of one epoch over the rollout, each to be passed to an `Update`."""
        return self._sampler.epoch(self.run_progress)

    @torch.no_grad()
    def observe(self, batch: Batch) -> None:
        results = self._estimator(batch)
        self._rollout_metrics = {name: results.pop(name) for name in list(results) if results[name].ndim == 0}
        columns = results | self.extra_columns(batch)
        if taken := sorted(columns.keys() & RESERVED_COLUMNS):
            raise ConfigError(f"A rollout has a column '{taken[0]}' of its own, so give yours another name.")
        self._sampler.start(FlatRollout(batch, columns, self._layout))

    def update_metrics(self) -> dict[str, Tensor]:
        return {**super().update_metrics(), **self._rollout_metrics, **self._sampler.metrics}

    def _count_observations(self, batch: Batch) -> None:
        """The estimator counts them, as its compiled step reads every observation anyway."""
