"""Sources of batches for several learners. Every learner must make the same calls of them, in the same order."""

import traceback
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hotlap.collect.base import BaseCollector, position_only
from hotlap.collect.episodes import EpisodeTracker, joined_totals
from hotlap.collect.pool import Pool
from hotlap.data.batch import Batch
from hotlap.data.joining import mean_metrics, side_by_side
from hotlap.distributed.group import LearnerGroup
from hotlap.distributed.outcomes import answers_in, outcome_of
from hotlap.errors import HotlapError, RunError

LocalSource = BaseCollector | Pool  # what collects for one learner


class ShardedSource:
    """For on-policy learning: each learner collects from its own environments, and all get the same metrics."""

    def __init__(self, own: LocalSource, group: LearnerGroup, slots: int) -> None:
        """`own` is this learner's source, and `slots` counts the slots of all learners together."""
        self._own, self._group = own, group
        self._episodes = EpisodeTracker(slots, torch.device("cpu"))
        self.synchronized = True  # whether all learners have left `next`, and so can save together

    def next(self) -> Batch:
        """Return this learner's batch. If any learner's collection failed, all raise that error."""
        self.synchronized = False
        try:
            batch = _next(self._own, self._group)
            own: Any = (batch.metrics, batch.steps, self._own.finished)
        except HotlapError as error:
            own = type(error)(f"Learner {self._group.rank}: {error}")
        except Exception:  # passed on too, so that the run is saved before it ends
            own = RunError(f"Learner {self._group.rank} failed. {traceback.format_exc().rstrip()}")
        reports, self.synchronized = self._group.all_gather(own), True
        for report in reports:
            if isinstance(report, HotlapError):
                raise report
        episodes = self._episodes.report(joined_totals(report[2] for report in reports))
        batch.metrics = episodes | mean_metrics([report[:2] for report in reports]) | episodes
        batch.steps_elsewhere = sum(report[1] for report in reports) - batch.steps
        return batch

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call a method of every learner's environments. All learners call this, and all get every answer or error."""
        return answers_in(self._group.all_gather(_call(self._own, self._group, name, args, kwargs)))

    def state_dict(self) -> dict[str, Any]:
        """Return every learner's state. The source of a single learner can load it too, and restarts the episodes."""
        learners = self._group.all_gather(self._own.state_dict())
        return position_only(learners[0]) | {"episodes": self._episodes.state_dict(), "learners": learners}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._episodes.load_state_dict(state["episodes"])
        self._episodes.restart()  # each learner keeps its own episodes in progress
        learners = state.get("learners", ())  # a single learner's source has none
        self._own.load_state_dict(
            learners[self._group.rank] if len(learners) == self._group.world_size else position_only(state)
        )


class ReplicatedSource:
    """For off-policy learning: rank 0 collects and all get its batches, so each has the same replay on its device."""

    synchronized = True  # The first learner has all of the state, so it can always save.

    def __init__(self, own: LocalSource | None, group: LearnerGroup, device: torch.device) -> None:
        """`own` is None on every rank but 0."""
        self._own, self._group, self._device = own, group, device

    def next(self) -> Batch:
        batch = self._group.broadcast(lambda: _next(self._own, self._group))
        return batch if self._own else side_by_side([batch], self._device)

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call a method of rank 0's environments. All learners call this, and all get every answer or error."""
        return answers_in([self._group.broadcast(lambda: _call(self._own, self._group, name, args, kwargs))])

    def state_dict(self) -> dict[str, Any]:
        return self._own.state_dict() if self._own else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._own:
            self._own.load_state_dict(state)


def _next(source: Any, group: LearnerGroup) -> Batch:
    with _deadline(source, group):
        return source.next()


def _call(source: Any, group: LearnerGroup, *call: Any) -> bytes:
    with _deadline(source, group):
        return outcome_of(lambda: source.call_envs(*call))


def _deadline(source: Any, group: LearnerGroup) -> AbstractContextManager[None]:
    """Apply `learner_timeout` to an inline collector. A pool has deadlines of its own."""
    return nullcontext() if isinstance(source, Pool) else group.watchdog()
