"""The ways to feed PPO's loss: which steps make up each minibatch, and with what advantages."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.ppo_config import PPOConfig
from hotlap.data.minibatches import dealt, shuffled_minibatches
from hotlap.ops.masked import masked_mean, standardize
from hotlap.ops.priorities import importance_weights, priority_shares, sample_distinct
from hotlap.ops.randomness import RandomStream
from hotlap.ops.returns import generalized_advantages

FILTER_RATE = 0.25  # of the moving average, as in GIGAFLOW (Cusumano-Towner et al., 2025)

Named = dict[str, Tensor]


class Feed:
    """Every segment once per epoch. A transition is a segment of one step."""

    def __init__(self, config: PPOConfig, slots: int, accel: Accelerator, seed: int) -> None:
        self._config, self._group = config, accel.group
        self._shuffles = RandomStream(seed, "minibatches", accel.device)
        self.segments = config.horizon // config.segment_length * slots
        self.size = math.ceil(self.segments / config.minibatches)
        self._dealt_before = sum(accel.group.all_gather(self.segments)[: accel.group.rank])  # by learners of lower rank
        self.metrics: Named = {}

    def columns(self, outcomes: Named) -> Named:
        """Once per rollout, compiled. `outcomes` has the tensors that `generalized_advantages` takes."""
        advantage = generalized_advantages(**outcomes, gamma=self._config.gamma, gae_lambda=self._config.gae_lambda)
        used = self._used(advantage, outcomes["valid"])
        return {"used": used, "target": outcomes["value"][:-1] + advantage, "advantage": self._scaled(advantage, used)}

    def minibatches(self, rows: Named, progress: float) -> Iterator[Tensor]:
        """Each is `size` numbers of segments, padded with `segments`. It may replace columns of `rows` on the way."""
        generator = self._shuffles.next()
        for _ in range(self._config.epochs):
            minibatches = shuffled_minibatches(self.segments, self._config.minibatches, generator)
            yield from minibatches.roll(self._dealt_before, 0) if self._dealt_before else minibatches

    def record(self, index: Tensor, used: Tensor, value: Tensor, ratio: Tensor) -> None:
        """Within each update, compiled: what the policy now makes of the rows in `index`."""

    def state_dict(self) -> dict[str, Any]:
        return {"shuffles": self._shuffles.uses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shuffles.uses = state["shuffles"]

    def _used(self, advantage: Tensor, valid: Tensor) -> Tensor:
        return valid.clone()

    def _scaled(self, advantage: Tensor, used: Tensor) -> Tensor:
        return standardize(advantage, used, self._group.all_reduce) if self._config.normalize_advantage else advantage


class FilteredFeed(Feed):
    """Only the steps whose advantage is large enough to matter, in fewer minibatches of the same size."""

    def __init__(self, config: PPOConfig, slots: int, accel: Accelerator, seed: int) -> None:
        super().__init__(config, slots, accel, seed)
        self._average_maximum = torch.zeros((), device=accel.device)  # zero until there has been an advantage
        self.metrics = {name: torch.zeros((), device=accel.device) for name in ("filter_threshold", "kept_share")}

    def minibatches(self, rows: Named, progress: float) -> Iterator[Tensor]:
        generator, kept = self._shuffles.next(), rows["used"].nonzero().flatten()  # the rollout's only host read
        count = max(1, *self._group.all_gather(math.ceil(len(kept) / self.size)))
        for _ in range(self._config.epochs):
            order = kept[torch.randperm(len(kept), generator=generator, device=kept.device)]
            yield from dealt(order, count, self.size, self.segments)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"average_maximum": self._average_maximum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._average_maximum.fill_(state.get("average_maximum", 0.0))

    def _used(self, advantage: Tensor, valid: Tensor) -> Tensor:
        average, maximum = self._average_maximum, self._group.all_reduce_max(advantage.abs().amax())
        moved = torch.where(average > 0, average + FILTER_RATE * (maximum - average), maximum)
        average.copy_(torch.where((self._group.all_reduce(valid.sum()) > 0) & moved.isfinite(), moved, average))
        threshold = self.metrics["filter_threshold"].copy_(self._config.advantage_filter * average)
        used = valid & ~(advantage.abs() < threshold)  # so that NaN is kept, and reported as a skipped update
        self.metrics["kept_share"].copy_(masked_mean(used.float(), valid, self._group.all_reduce))
        return used


class RefreshedFeed(Feed):
    """Before each update, estimates advantages again from the newest values and ratios, and may sample by them."""

    def __init__(self, config: PPOConfig, slots: int, accel: Accelerator, seed: int) -> None:
        super().__init__(config, slots, accel, seed)
        numbers = torch.zeros(config.horizon, slots, device=accel.device)
        self._outcomes = {name: numbers.clone() for name in ("reward", "final_value")}
        self._outcomes |= {name: numbers.bool() for name in ("terminated", "truncated", "valid")}
        # Flat, with room after the rollout's rows. Padding writes to the very last.
        self._value, self._ratio = (numbers.new_zeros(numbers.numel() + slots + 1) for _ in range(2))
        self._beta = numbers.new_zeros(())
        self._refresh_step = (accel.compile_alone if config.normalize_advantage else accel.compile)(self._refresh)

    def columns(self, outcomes: Named) -> Named:
        for name, kept in self._outcomes.items():
            kept.copy_(outcomes[name])
        self._value[:-1] = outcomes["value"].flatten()
        self._ratio.fill_(1)
        return super().columns(outcomes)

    def minibatches(self, rows: Named, progress: float) -> Iterator[Tensor]:
        config = self._config
        if not config.priority:
            for index in super().minibatches(rows, progress):
                _, rows["advantage"], rows["target"] = self._refresh_step(index)
                yield index
            return
        self.metrics["priority_beta"] = self._beta.fill_(config.priority_beta + (1 - config.priority_beta) * progress)
        generator = self._shuffles.next()
        for _ in range(config.epochs * config.minibatches):
            noise = torch.rand(self.segments, generator=generator, device=generator.device)
            index, rows["advantage"], rows["target"] = self._refresh_step(noise)
            yield index

    def record(self, index: Tensor, used: Tensor, value: Tensor, ratio: Tensor) -> None:
        index = torch.where(used & value.isfinite() & ratio.isfinite(), index, len(self._value) - 1)
        self._value.index_copy_(0, index, value)
        self._ratio.index_copy_(0, index, ratio)

    def _refresh(self, draw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """draw: the minibatch or, with priorities, noise to choose it by. Returns it, advantages and targets."""
        config, valid = self._config, self._outcomes["valid"]
        value, ratio = self._value[:-1].view(len(valid) + 1, -1), self._ratio[: valid.numel()].view_as(valid)
        clipped = {"rho": ratio.clamp(max=config.vtrace_rho), "c": ratio.clamp(max=config.vtrace_c)}
        advantage = generalized_advantages(
            **self._outcomes, value=value, gamma=config.gamma, gae_lambda=config.gae_lambda,
            **clipped if config.vtrace else {},
        )  # fmt: skip
        index, scaled = draw.clone(), self._scaled(advantage, valid)
        if config.priority:
            by_segment = (-1, config.segment_length, valid.shape[1])
            present = valid.view(by_segment).any(1).flatten()
            shares = priority_shares(advantage.view(by_segment).abs().sum(1).flatten(), present, config.priority)
            weights = importance_weights(shares, present, self._beta).view(-1, 1, valid.shape[1])
            index, scaled = sample_distinct(shares, draw, self.size), scaled.view(by_segment) * weights
        return index, scaled.flatten(), (value[:-1] + advantage).flatten()


def make_feed(config: PPOConfig, slots: int, accel: Accelerator, seed: int) -> Feed:
    kind = FilteredFeed if config.advantage_filter else RefreshedFeed if config.priority or config.vtrace else Feed
    return kind(config, slots, accel, seed)
