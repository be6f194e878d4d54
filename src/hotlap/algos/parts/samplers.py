"""Samplers, which choose the rows of each minibatch of a rollout. So every variant of PPO has one loss."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.estimator import Outcomes
from hotlap.data.flat_rollout import Epoch, FlatRollout, Layout, Selection
from hotlap.data.minibatches import dealt, shuffled_minibatches
from hotlap.ops.masked import masked_mean, standardize
from hotlap.ops.priorities import importance_weights, priority_shares, sample_distinct
from hotlap.ops.randomness import RandomStream
from hotlap.ops.returns import generalized_advantages

FILTER_RATE = 0.25  # of the moving average, as in GIGAFLOW (Cusumano-Towner et al., 2025)

Named = dict[str, Tensor]


class Sampler:
    """Deals every segment once per epoch, into `config.minibatches` minibatches of one size."""

    def __init__(self, config: Any, layout: Layout, accel: Accelerator, seed: int) -> None:
        self._config, self._group = config, accel.group
        self._shuffles = RandomStream(seed, "minibatches", accel.device)
        self.segments, self.size = layout.segments, math.ceil(layout.segments / config.minibatches)
        # Each learner deals on from where those of lower rank stopped, so that all share the padding evenly.
        self._dealt_before = sum(accel.group.all_gather(self.segments)[: accel.group.rank])
        self.metrics: Named = {}

    def select(self, advantage: Tensor, outcomes: Outcomes) -> Tensor:
        """Within the compiled estimate: return the rows [T, slots] to learn from."""
        return outcomes.valid

    def start(self, rollout: FlatRollout) -> None:
        """Begin on a new rollout."""
        self.rollout, self._generator = rollout, self._shuffles.next()

    def epoch(self, progress: float) -> Iterator[Selection]:
        """Return the minibatches of one pass, after that share of the run."""
        return Epoch(self.rollout, self._indices())

    def record(self, index: Tensor, used: Tensor, value: Tensor, ratio: Tensor) -> None:
        """Within each compiled update: note what the policy now makes of the rows in `index`."""

    def state_dict(self) -> dict[str, Any]:
        return {"shuffles": self._shuffles.uses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shuffles.uses = state["shuffles"]

    def _indices(self) -> Tensor:
        """Return the numbers [minibatches, size] of the segments, padded with `segments`."""
        minibatches = shuffled_minibatches(self.segments, self._config.minibatches, self._generator)
        return minibatches.roll(self._dealt_before, 0) if self._dealt_before else minibatches


class FilteredSampler(Sampler):
    """Deals only the steps whose advantage is large enough to matter, into fewer minibatches of the same size."""

    def __init__(self, config: Any, layout: Layout, accel: Accelerator, seed: int) -> None:
        super().__init__(config, layout, accel, seed)
        self._average_maximum = torch.zeros((), device=accel.device)  # zero until there has been an advantage
        self.metrics = {name: torch.zeros((), device=accel.device) for name in ("filter_threshold", "kept_share")}

    def select(self, advantage: Tensor, outcomes: Outcomes) -> Tensor:
        valid, group = outcomes.valid, self._group
        average, maximum = self._average_maximum, group.all_reduce_max(advantage.abs().amax())
        moved = torch.where(average > 0, average + FILTER_RATE * (maximum - average), maximum)
        average.copy_(torch.where((group.all_reduce(valid.sum()) > 0) & moved.isfinite(), moved, average))
        threshold = self.metrics["filter_threshold"].copy_(self._config.advantage_filter * average)
        used = valid & ~(advantage.abs() < threshold)  # so that NaN is kept, and reported as a skipped update
        self.metrics["kept_share"].copy_(masked_mean(used.float(), valid, group.all_reduce))
        return used

    def start(self, rollout: FlatRollout) -> None:
        super().start(rollout)
        self._kept = rollout.columns["used"].nonzero().flatten()  # the rollout's only host read
        self._count = max(1, *self._group.all_gather(math.ceil(len(self._kept) / self.size)))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"average_maximum": self._average_maximum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._average_maximum.fill_(state.get("average_maximum", 0.0))  # config.yaml may have gained the filter

    def _indices(self) -> Tensor:
        order = self._kept[torch.randperm(len(self._kept), generator=self._generator, device=self._kept.device)]
        return dealt(order, self._count, self.size, self.segments)


class RefreshingSampler(Sampler):
    """Before each update, estimates advantages again from the newest values and ratios, and may sample by them."""

    def __init__(self, config: Any, layout: Layout, accel: Accelerator, seed: int) -> None:
        super().__init__(config, layout, accel, seed)
        numbers = torch.zeros(config.horizon, layout.slots, device=accel.device)
        self._outcomes = {name: numbers.clone() for name in ("reward", "final_value")}
        self._outcomes |= {name: numbers.bool() for name in ("terminated", "truncated", "valid")}
        # These are flat, with room after the rollout's rows. Padding writes to the very last element.
        self._value, self._ratio = (numbers.new_zeros(numbers.numel() + layout.slots + 1) for _ in range(2))
        self._beta, self._segment_length = numbers.new_zeros(()), layout.segment_length
        compiled = accel.compile_alone if config.normalize_advantage else accel.compile
        self._refresh_step = compiled(self._refresh, "estimating again")

    def select(self, advantage: Tensor, outcomes: Outcomes) -> Tensor:
        for name, kept in self._outcomes.items():
            kept.copy_(getattr(outcomes, name))
        self._value[:-1] = outcomes.value.flatten()
        self._ratio.fill_(1)
        return outcomes.valid

    def epoch(self, progress: float) -> Iterator[Selection]:
        if self._config.priority:
            first = self._config.priority_beta
            self.metrics["priority_beta"] = self._beta.fill_(first + (1 - first) * progress)
        return (Selection(self.rollout, index) for index in self._refreshed())

    def record(self, index: Tensor, used: Tensor, value: Tensor, ratio: Tensor) -> None:
        index = torch.where(used & value.isfinite() & ratio.isfinite(), index, len(self._value) - 1)
        self._value.index_copy_(0, index, value)
        self._ratio.index_copy_(0, index, ratio)

    def _refreshed(self) -> Iterator[Tensor]:
        """Yield each minibatch's segments [size], once the rollout's columns are up to date for it."""
        columns, generator = self.rollout.columns, self._generator
        if not self._config.priority:
            for index in self._indices():
                _, columns["advantage"], columns["target"] = self._refresh_step(index)
                yield index
            return
        for _ in range(self._config.minibatches):
            noise = torch.rand(self.segments, generator=generator, device=generator.device)
            index, columns["advantage"], columns["target"] = self._refresh_step(noise)
            yield index

    def _refresh(self, draw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the minibatch, advantages and targets. `draw` is the minibatch or, with priorities, noise for one."""
        config, valid = self._config, self._outcomes["valid"]
        value, ratio = self._value[:-1].view(len(valid) + 1, -1), self._ratio[: valid.numel()].view_as(valid)
        clipped = {"rho": ratio.clamp(max=config.vtrace_rho), "c": ratio.clamp(max=config.vtrace_c)}
        advantage = generalized_advantages(
            **self._outcomes, value=value, gamma=config.gamma, gae_lambda=config.gae_lambda,
            **clipped if config.vtrace else {},
        )  # fmt: skip
        index = draw.clone()
        scaled = standardize(advantage, valid, self._group.all_reduce) if config.normalize_advantage else advantage
        if config.priority:
            by_segment = (-1, self._segment_length, valid.shape[1])
            present = valid.view(by_segment).any(1).flatten()
            shares = priority_shares(advantage.view(by_segment).abs().sum(1).flatten(), present, config.priority)
            weights = importance_weights(shares, present, self._beta).view(-1, 1, valid.shape[1])
            index, scaled = sample_distinct(shares, draw, self.size), scaled.view(by_segment) * weights
        return index, scaled.flatten(), (value[:-1] + advantage).flatten()
