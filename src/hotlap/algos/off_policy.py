"""What SAC and DQN share: replay, running statistics, the update ratio, and counting skipped updates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.optimizer import FlatAdam
from hotlap.algos.outliers import Outliers
from hotlap.data.batch import Batch
from hotlap.data.replay import Replay, Transitions
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import RandomStream
from hotlap.ops.returns import episode_sums
from hotlap.ops.schedules import DECAYS

LARGEST_RETURN = 10.0  # with normalize_reward, in the critic's units
SAMPLED_NUMBERS = 1 << 18  # observed in the minibatches that are drawn at once; more would leave the CPU's cache

Named = dict[str, Tensor]


class OffPolicy(ABC):
    """Subclasses list in `optimizers` and `targets` what a checkpoint needs besides the policy.

    All learners see the same batches and draw the same numbers, and each learns from its part of a minibatch.
    """

    optimizers: dict[str, FlatAdam]
    targets: Tensor

    def __init__(self, policy: Policy, config: OffPolicyConfig, accel: Accelerator, seed: int) -> None:
        self.policy, self.config, self._accel = policy, config, accel
        example = policy.head.empty_actions(1)
        rows, steps = int(config.buffer_size), config.summed_steps
        self.replay = Replay(policy.spec, policy.groups, example, rows, config.gamma, steps)
        self._own_rows = accel.group.part(config.batch_size)
        self._outliers = Outliers()
        self._draws = RandomStream(seed, "replay", accel.device)
        self._running_return = torch.zeros(policy.spec.slots, device=accel.device)
        self._largest_return = torch.zeros((), device=accel.device)
        # Of each part's updates: taken, skipped in this iteration, and skipped in a row.
        self._counts = {part: torch.zeros(3, dtype=torch.int64, device=accel.device) for part in ("critic", "actor")}
        self._steps = self._attempts = 0

    @abstractmethod
    def _learn(self, rows: Transitions, generator: torch.Generator) -> Iterator[Named]:
        """Make one update. Yields the metrics of each of its parts, with `taken` among them."""

    @abstractmethod
    def _set_exploration(self) -> Named:
        """For the steps taken so far. Returns metrics."""

    @torch.no_grad()
    def observe(self, batch: Batch) -> None:
        self.replay.add(batch)
        self._steps += batch.steps
        self.policy.observe({name: values[:-1] for name, values in batch.obs.items()}, batch.valid)
        self.policy.refresh_normalizers()
        largest_before, cap_before = max(self._outliers.largest, default=0.0), self._outliers.cap()
        self._outliers.observe(batch.reward)
        cap = self._outliers.cap()
        # An outlier that came before there were rewards to compare it with has gone into the statistics whole.
        afresh = cap_before == math.inf and cap < largest_before
        self._measure_rewards(batch, batch.reward if cap == math.inf else batch.reward.clamp(-cap, cap), afresh)

    @property
    def _needs_returns(self) -> bool:
        return self.config.normalize_reward

    def _measure_rewards(self, batch: Batch, reward: Tensor, afresh: bool) -> None:
        """reward: the batch's, with outliers capped. afresh: whether to forget the earlier ones."""
        if not self._needs_returns:
            return
        if afresh:
            self._running_return.zero_()
            self._largest_return.zero_()
        # Sums run on through time limits, as the values that bootstrap there do.
        sums, carry = episode_sums(reward, batch.terminated, self._running_return, self.config.gamma)
        self._running_return.copy_(carry)
        largest = self._largest_return.clamp_(min=sums.abs().amax())
        if self.config.normalize_reward:
            self.policy.return_scale.unit.copy_(torch.where(largest > 1e-12, largest / LARGEST_RETURN, 1.0))

    @torch.no_grad()
    def update(self, progress: float) -> Named:
        """Make the updates that the steps since the warm-up have earned."""
        config, generator = self.config, self._draws.next()
        earned = int((self._steps - config.warmup_steps) * config.updates_per_step / self.policy.spec.slots + 1e-6)
        if len(self.replay) <= min(config.warmup_steps, int(config.buffer_size)) // 4:
            self._attempts = max(earned, self._attempts)  # too little to learn from, as after losing the buffer
        if config.schedule in DECAYS:
            for optimizer in self.optimizers.values():
                optimizer.lr.fill_(config.lr * DECAYS[config.schedule](progress))
        for counts in self._counts.values():
            counts[1].zero_()
        reports: dict[tuple[str, ...], list[Tensor]] = {}
        for rows in self._minibatches(earned - self._attempts, generator):
            self._attempts += 1
            for report in self._learn(rows, generator):
                reports.setdefault(tuple(report), []).extend(report.values())
        metrics: Named = {}
        for names, values in reports.items():
            totals = dict(zip(names, torch.stack(values).view(-1, len(names)).sum(0), strict=True))
            taken = totals.pop("taken").clamp(min=1)
            metrics |= {name: total / taken for name, total in totals.items()}
        taken, skipped, streaks = torch.stack(list(self._counts.values()), 1)
        metrics |= {"updates": taken[0], "skipped_updates": skipped.sum(), "skipped_in_a_row": streaks.amax()}
        if (cap := self._outliers.cap()) < math.inf:
            metrics["reward_cap"] = torch.tensor(cap, device="cpu")
        return metrics | self._set_exploration() | {"replay_rows": torch.tensor(len(self.replay), device="cpu")}

    def _minibatches(self, count: int, generator: torch.Generator) -> Iterator[Transitions]:
        size, groups = self.config.batch_size, self.policy.spec.observations
        numbers = size * sum(torch.Size(groups[name].shape).numel() for name in self.policy.groups)
        together = max(1, SAMPLED_NUMBERS // numbers) if self._accel.device.type == "cpu" else 8
        cap = self._outliers.cap(self.config.summed_steps or 1 / max(1 - self.config.gamma, 1e-9))
        for start in range(0, count, together):
            chosen = self.replay.choose(min(together, count - start) * size, generator).view(-1, size)[
                :, self._own_rows
            ]
            drawn = self.replay.read(chosen.flatten())
            if cap < math.inf:
                drawn.reward.clamp_(-cap, cap)
            yield from map(Transitions, *(_split(field, chosen.shape[1]) for field in drawn))

    def _mean(self, values: Tensor) -> Tensor:
        """This learner's part of the mean over a minibatch."""
        return values.sum() / self.config.batch_size

    def _report(self, part: str, taken: Tensor, **metrics: Tensor) -> tuple[Named]:
        """The end of a compiled step."""
        counts = self._counts[part]
        counts.copy_(torch.stack([counts[0] + taken, counts[1] + ~taken, (counts[2] + 1) * ~taken]))
        return ({"taken": taken.float()} | {name: torch.where(taken, value, 0.0) for name, value in metrics.items()},)

    def state_dict(self) -> dict[str, Any]:
        """Everything but the policy, which is saved on its own."""
        return {
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "tensors": self._tensors(),
            "replay": self.replay.state_dict(),
            "counters": [self._draws.uses, self._steps, self._attempts],
            "largest_rewards": self._outliers.largest,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, tensor in self._tensors().items():
            tensor.copy_(state["tensors"][name])
        self.replay.load_state_dict(state["replay"], self._accel.group)
        self._draws.uses, self._steps, self._attempts = state["counters"]
        self._outliers.largest = state.get("largest_rewards", [])

    def _tensors(self) -> Named:
        returns = {"running_return": self._running_return, "largest_return": self._largest_return}
        return {"targets": self.targets, **self._counts, **returns}


def _split(field: Tensor | Named, size: int) -> Any:
    if isinstance(field, Tensor):
        return field.split(size)
    return [dict(zip(field, each, strict=True)) for each in zip(*(v.split(size) for v in field.values()), strict=True)]
