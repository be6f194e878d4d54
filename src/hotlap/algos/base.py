"""The base of every algorithm."""

import itertools
from abc import ABCMeta, abstractmethod
from collections.abc import Iterable, Mapping, Set
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.added import AddedModules
from hotlap.algos.parts.state import Parts
from hotlap.algos.parts.update import Update
from hotlap.algos.schedule import schedules_in, with_values
from hotlap.data.batch import Batch
from hotlap.data.replay import Replay
from hotlap.distributed.group import SINGLE_LEARNER
from hotlap.envs.protocol import Observations
from hotlap.errors import ConfigError
from hotlap.nn.normalizer import pooled
from hotlap.nn.policy import Policy
from hotlap.ops.schedules import DECAYS

Named = dict[str, Tensor]


class _FinishedAfterInit(ABCMeta):
    """Only when the outermost `__init__` has returned is it known what a subclass adds."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        algorithm = super().__call__(*arguments, **keywords)
        algorithm._finish_init()
        return algorithm


class Algorithm(metaclass=_FinishedAfterInit):
    """Learns a policy from batches of experience. A subclass gives `observe` and `update`, and a nested `Config`.

    The attributes that `__init__` sets are looked after. A module is moved to the device, starts alike on all learners,
    and is trained by the `Update` whose loss depends on it. Modules, tensors, plain data and anything with a
    `state_dict` are checkpointed. Each `Adam` follows the rate's schedule. The policy's normalisers are kept up too.

    Attributes:
        policy: The networks that `Config.networks` asks for. Change their weights in place.
        config: The resolved settings. One that was given a schedule is a tensor here, which holds its current value.
            The exception is `lr`, which is the schedule's peak, as the optimisers scale it themselves.
        accel: The device, the precision, the compiler and the group of learners.
        steps_taken: The run's valid steps so far, including the batch at hand. A branch counts on from the old run's.
        run_progress: The share of the run that came before the batch at hand, from 0 to 1.
    """

    Config: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    late_metrics: ClassVar[frozenset[str]] = frozenset()
    """The metrics that `update` leaves out at first. No curve of the environment's takes one of these names."""
    several_learners: ClassVar[bool] = True
    """Whether it may run with `learners` above 1. It may if an `Update` makes every change to the weights."""

    def __init__(self, policy: Policy, config: Any, accel: Accelerator, seed: int) -> None:
        self.policy, self.accel, self._policy_keys = policy, accel, set(policy.state_dict())
        self.steps_taken, self.run_progress = 0, 0.0
        self._only_preloaded = config.needs.offline and config.needs.replay_rows > 0
        self._schedules = schedules_in(config)
        current: dict[str, Any] = {
            name: torch.tensor(schedule.start, device=accel.device) for name, schedule in self._schedules.items()
        }
        if rate := self._schedules.get("lr"):
            current["lr"] = max(rate.start, rate.end)
        self.config = with_values(config, current)

    @abstractmethod
    def observe(self, batch: Batch) -> None:
        """Take in a batch. Its tensors are overwritten by the next one, so copy what must last longer."""

    @abstractmethod
    def update(self, progress: float) -> Mapping[str, Any]:
        """Improve the policy, and return numbers to log. The metrics of each `Update` are added to them.

        `progress` is the share of the run that came before this batch, from 0 to 1.
        """

    def explore(self) -> Mapping[str, Any]:
        """Set how the next batch explores, through `policy.set_exploration`, and return numbers to log."""
        return {}

    def preload(self, batches: Iterable[Batch]) -> bool:
        """Observe all of a run's `data` before the first update, and return whether it did. They count as no steps.

        The run calls this if `Config.needs` has `replay_rows`. A replay buffer that a checkpoint has restored is left
        as it is. An offline algorithm observes no batch after these, as its replay has every row already.
        """
        if any(map(len, self._parts.of_type(Replay).values())):
            return False
        for batch in batches:
            Algorithm._count_observations(self, batch)  # A subclass may have compiled its own for a rollout's shape.
            self.observe(batch)
        self.policy.refresh_normalizers()
        return True

    def run_iteration(self, batch: Batch, progress: float) -> dict[str, Any]:
        """Do all that the loop asks for one batch, and return its metrics."""
        self.steps_taken += batch.steps + batch.steps_elsewhere
        scheduled = self._follow_schedules(progress)
        if not self._only_preloaded:
            self._count_observations(batch)
            self.observe(batch)
        metrics = self.update(progress)
        if not isinstance(metrics, Mapping):
            raise ConfigError(f"An algorithm's `update` must return a dict of single numbers, not {metrics!r}.")
        self._require_weights_in_place()
        self._refresh_normalizers()
        if next(self._iterations).bit_count() == 1:  # ever more rarely, as the search takes time
            self._require_parts_used()
        left = self.update_metrics() if "skipped_updates" not in metrics else {}
        return {**left, **scheduled, **self._set_exploration(), **metrics}

    def update_metrics(self) -> Named:
        """Return the mean metrics of every `Update` since the last call, with the counts of steps taken and skipped.

        `updates` and `grad_norm` are those of the first `Update` that was made.
        """
        metrics: Named = {}
        skipped = []
        for number, (attribute, update) in enumerate(self._all_updates.items()):
            means, skips = update.drain()
            skipped.append(skips)
            if number:
                means.pop("grad_norm", None)
            metrics |= {f"{attribute.strip('_')}/{name}" if name in metrics else name: means[name] for name in means}
        if not skipped:
            return {}
        first = next(iter(self._all_updates.values()))
        return metrics | {"updates": first.taken, "skipped_updates": sum(skipped[1:], skipped[0])}

    def state_dict(self) -> dict[str, Any]:
        """Return everything that resuming needs but the policy, which is saved on its own."""
        return self._parts.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._parts.load_state_dict(state)

    def _rebased(self, numbers: dict[str, Any], changed: Set[str]) -> dict[str, Any]:
        """Return the counters that a branch starts with, from the old run's. `changed` has the keys that differ."""
        return numbers | {"run_progress": 0.0}

    def _finish_init(self) -> None:
        if not hasattr(self, "_schedules"):
            raise ConfigError(
                f"{type(self).__name__}.__init__ must call super().__init__(policy, config, accel, seed)."
            )
        if added := sorted(self.policy.state_dict().keys() - self._policy_keys):
            raise ConfigError(
                f"The algorithm added '{added[0]}' to the policy, which `load` couldn't rebuild. Make it an attribute "
                "of the algorithm instead, or give it as model.encoder."
            )
        parts = Parts(self, self.policy, self.accel)
        parts.place()
        # One optimiser each, so that an update moves only the modules that its own loss depends on.
        self._added = {name: Adam(each, self.config.lr) for name, each in parts.unoptimized().items()}
        self._parts = Parts(self, self.policy, self.accel)
        self._all_updates, self._all_optimizers = self._parts.of_type(Update), self._parts.of_type(Adam)
        if self.accel.group.world_size > 1:
            self._require_joined_learners()
        modules = AddedModules(self._added, self._parts.strays)
        for attribute, update in self._all_updates.items():
            update.added, update.has_users_loss = modules, not type(self).__module__.startswith("hotlap.")
            self._all_optimizers[f"{attribute}.optimizer"] = update.optimizer
        for optimizer in self._all_optimizers.values():
            if optimizer.max_grad_norm is None:
                optimizer.max_grad_norm = getattr(self.config, "max_grad_norm", None)
        self._iterations = itertools.count(1)
        self.accel.compile.watched.append(self)
        # Each of the policy's weights comes with its name, and with a view that stays on its present memory.
        self._all_weights = [(name, each, each.detach()) for name, each in self.policy.named_parameters()]
        self._set_exploration()

    def _require_joined_learners(self) -> None:
        """Refuse what would let the learners drift apart, or lose all but the first learner's state on resuming."""
        if not self._all_updates:
            raise ConfigError("With several learners, an algorithm must learn through hotlap.Update, which joins them.")
        for name in self._parts.of_type(torch.optim.Optimizer):
            raise ConfigError(
                f"With several learners, the PyTorch optimiser `{name}` would train other weights on each. Use "
                "hotlap.Adam and hotlap.Update, which joins them."
            )
        for name, replay in self._parts.of_type(Replay).items():
            if self.config.needs.divides_envs:
                raise ConfigError(
                    f"With several learners, only the first one's `{name}` is checkpointed, so all must store the same "
                    "batches. Subclass hotlap.OffPolicy, or give `Config.needs` the field divides_envs=False."
                )
            replay.group = self.accel.group

    def _require_weights_in_place(self) -> None:
        """Compiled acting reads the weights where they first lay, so it would never see those that have moved."""
        for name, weight, first in (
            self._all_weights if self.accel.compile.graphs and not self.accel.compile.stale else ()
        ):
            if weight.data_ptr() != first.data_ptr():
                raise ConfigError(
                    f"The algorithm gave the policy's `{name}` new memory, as assigning to `.data` and "
                    "`vector_to_parameters` do, but compiled steps would keep reading the old. Change weights in "
                    "place, with `copy_`, or train with compile=off."
                )

    def _require_parts_used(self) -> None:
        self._parts.require_updates_found()
        if self._all_updates and all(update.optimizer.in_use for update in self._all_updates.values()):
            for name, optimizer in self._all_optimizers.items():
                if not optimizer.in_use and optimizer not in self._added.values():
                    raise ConfigError(
                        f"Nothing steps the optimiser `{name}`, so its parameters would never change. Give it to an "
                        "Update, or leave it out, and the update whose loss depends on them trains them."
                    )

    def _set_exploration(self) -> Mapping[str, Any]:
        """Call `explore`. A base adds to this what must happen even if a subclass overrides that."""
        return self.explore()

    def _follow_schedules(self, progress: float) -> dict[str, float]:
        """Set the rates and the scheduled settings for that share of the run, and return the latter."""
        self.run_progress = progress
        values = {name: schedule.at(progress) for name, schedule in self._schedules.items()}
        for name in values.keys() - {"lr"}:
            attrgetter(name)(self.config).fill_(values[name])
        if "lr" in values or self.config.schedule in DECAYS:
            share = values["lr"] / (self.config.lr or 1) if "lr" in values else DECAYS[self.config.schedule](progress)
            for optimizer in set(self._all_optimizers.values()):
                optimizer.lr.fill_(optimizer.peak_lr * share)
        return values

    @torch.no_grad()
    def _count_observations(self, batch: Batch) -> None:
        with pooled(self.policy, self.accel.group if self.config.needs.divides_envs else SINGLE_LEARNER):
            self._count_groups({name: values[:-1] for name, values in batch.obs.items()}, batch.valid)

    def _count_groups(self, obs: Observations, valid: Tensor) -> None:
        """Count observations [T, slots, ...] in the normalisers of those of their groups that the policy reads."""
        for name, values in obs.items():
            if name in self.policy.input_of:
                self.policy.input_of[name].observe(values, valid)

    def _refresh_normalizers(self) -> None:
        """This comes after the update, which so sees observations exactly as the acting policy did."""
        self.policy.refresh_normalizers()
