"""A source of batches from collector processes, which collect the next one while the learner learns from this one.

Each request carries whole weights and is answered by one rollout. That bounds the lag at one batch, holds the
collectors back when the learner is slower, and makes a run repeat whatever the timing.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.collect.base import RESTARTING, first_league, position_only
from hotlap.collect.episodes import EpisodeTracker, Totals, joined_totals
from hotlap.collect.worker import Worker
from hotlap.data.batch import Batch, Memories
from hotlap.data.joining import side_by_side
from hotlap.distributed.messages import decode, encode, encode_user_code
from hotlap.distributed.outcomes import answers_in
from hotlap.distributed.processes import Request, WorkerGroup
from hotlap.distributed.requests import call_method, host_object, preparation
from hotlap.envs.calls import CallHistory, encode_call
from hotlap.envs.protocol import Env
from hotlap.envs.spec import side_by_side_spec
from hotlap.errors import ConfigError, HotlapError
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import derive_seed

logger = logging.getLogger(__name__)


class Pool:
    """Call `open` and `start` once each, and then `next` for every batch. Whatever happens, call `close`."""

    synchronized = True  # Only a `ShardedSource` can be out of step with other learners.

    def __init__(self, start_workers: Callable[[], WorkerGroup], timeout: float, stopping: Callable[[], bool]) -> None:
        """Workers get `timeout` seconds to close. `stopping` tells whether the run has been asked to stop."""
        self._start_workers, self._timeout, self._stopping = start_workers, timeout, stopping
        self.finished = Totals(0, 0, 0)  # of the last batch
        self._ready: list[tuple[Batch, Totals]] | None = None  # collected, and not handed over yet
        self._failure: BaseException | None = None
        self._batches = self._version = 0  # the batches handed over, and that count when weights were last sent
        self._history = CallHistory()
        self._resumed_envs: dict[int, Any] = {}  # the state that each worker's environment resumed from
        self._league: dict[str, Any] | None = None  # as it was last saved or loaded, for when a worker is lost
        self._in_flight = self._continues = False

    def open(self, openers: Sequence[Callable[[], AbstractContextManager[Env]]], seed: int) -> None:
        """Start a worker for each opener, which makes its environment. `spec` then describes all their slots."""
        self._openings = [encode_user_code("environment's factory", call_method("open", opened)) for opened in openers]
        self._seed, self.size, self._worker_group = seed, len(openers), self._start_workers()
        self._ask([encode(host_object(Worker))] * self.size)
        self._ask(preparation(derive_seed(seed, "globals", number) for number in range(self.size)))
        specs, limits = zip(*self._ask(self._openings), strict=True)
        self.spec, self.agent_time_limit = side_by_side_spec(specs), limits[0]
        self._shares = [spec.slots for spec in specs]

    def start(
        self, policy: Policy, horizon: int, segment: int, accel: Accelerator, acting: dict[str, str], threads: int
    ) -> None:
        """Give each worker a copy of the policy, and have it reset its environment.

        `accel` is the learner's accelerator, and `acting` has the arguments from which each worker makes its own.
        """
        self._policy, self._accel, self._horizon = policy, accel, horizon
        self._episodes = EpisodeTracker(self.spec.slots, accel.device)

        def starting(seed: int) -> Request:
            return encode_user_code("encoder", call_method("start", policy, horizon, segment, seed, acting, threads))

        def replacement_requests(number: int, restarts: int) -> list[Request]:
            seed = derive_seed(self._seed, f"collector {number} from batch {self._batches}", restarts)
            env_state = self._resumed_envs.get(number)
            catch_up = encode(call_method("catch_up", env_state, self._history.calls(), self._league))
            return [encode(host_object(Worker)), *preparation([seed]), self._openings[number], starting(seed), catch_up]

        masked = set(self._ask(starting(derive_seed(self._seed, "collector", number)) for number in range(self.size)))
        if len(masked) > 1:
            raise ConfigError("Some collectors' environments give an action_mask, and others don't.")
        policy.spec = policy.spec.model_copy(update={"masked": masked.pop()})
        self._worker_group.replacement_requests = replacement_requests

    def next(self) -> Batch:
        """Return the batch that the workers have collected, and set them to collect the next with the new weights."""
        if self._failure is not None:
            raise self._failure
        try:
            if self._ready is None and not self._in_flight:
                self._request_batches()
            (batches, finished), version, self._ready = zip(*self._collected(), strict=True), self._version, None
            self._request_batches()
        except BaseException as error:
            self._failure = error
            raise
        batch = side_by_side(batches, self._accel.device, self._accel.offload)
        batch.version, batch.continues = version, batch.continues and self._continues
        self.finished = joined_totals(finished)
        episodes = self._episodes.report(self.finished)
        batch.metrics = episodes | batch.metrics | episodes | {"policy_lag": self._batches - version}
        if self._worker_group.restarts is not None:
            batch.metrics["restarts"] = self._worker_group.restarts
        self._batches, self._continues = self._batches + 1, True
        return batch

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call a method of every environment and return the answers in order.

        The call waits for the batch that is under way, so it always takes effect in the one after that.
        """
        if self._failure is not None:
            raise self._failure
        call = encode_call(name, args, kwargs)
        try:
            if self._in_flight:
                self._collected()
            outcomes = self._ask([encode(call_method("call_envs", call))] * self.size)
        except BaseException as error:
            self._failure = error
            raise
        answers = answers_in(outcomes)
        if self._worker_group.restarts is not None:
            self._history.add(call)
        return answers

    @cached_property
    def _weights(self) -> list[Tensor]:
        """Look up the tensors that acting reads. It waits for the first batch, as an optimiser moves them."""
        return list(self._policy.acting_state().values())

    def _request_batches(self) -> None:
        self._worker_group.broadcast(encode(call_method("collect", self._weights)))
        self._version, self._in_flight = self._batches, True

    def _collected(self) -> list[tuple[Batch, Totals]]:
        """Wait for each worker's rollout and episode totals, unless they have come already."""
        if self._ready is None:
            self._ready, self._in_flight = list(map(decode, self._worker_group.answers(self._stopping))), False
            self._accel.compile.seconds += self._worker_group.compiling_seconds
        return self._ready

    def _ask(self, requests: Iterable[Request]) -> list[Any]:
        self._worker_group.send(requests)
        return list(map(decode, self._worker_group.answers(self._stopping)))

    def state_dict(self) -> dict[str, Any]:
        """Wait for the batch that is under way, and return it with the workers' states from after it.

        An inline collector can load this too, and then restarts the episodes.
        """
        workers = ahead = None
        if self._failure is None:
            try:
                if self._in_flight:
                    self._collected()
                workers = self._ask([encode(call_method("save"))] * self.size)
            except HotlapError as error:  # the learner is saved all the same, and `next` reports this
                self._failure = error
        if workers and self._ready and all(worker["env"] is not None for worker in workers):
            rollouts = [[asdict(batch), list(totals)] for batch, totals in self._ready]
            ahead = {"version": self._version, "rollouts": rollouts}
        position = {"env": None, "env_steps": self._batches * self._horizon, "noise": self._batches}
        own = {"workers": workers, "shares": self._shares, "ahead": ahead}
        self._league = first_league(own) or self._league
        own |= {"league": self._league} if self._league and not workers else {}
        return position | {"episodes": self._episodes.state_dict()} | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches, workers = state["noise"], state.get("workers")  # another kind of source has no workers
        self._league = first_league(state)
        if state["episodes"] is not None:
            self._episodes.load_state_dict(state["episodes"])
        self._episodes.restart()  # the workers keep the episodes in progress
        if workers is None or state["shares"] != self._shares:
            workers = [position_only(state)] * self.size
        elif (ahead := state["ahead"]) is not None:
            self._ready = [(_batch_from(fields), Totals(*totals)) for fields, totals in ahead["rollouts"]]
            self._version, self._continues = ahead["version"], True
        if self._batches and any(worker["env"] is None for worker in workers):
            logger.warning(RESTARTING.format(""))
        if self._worker_group.restarts is not None:
            self._resumed_envs = {number: worker["env"] for number, worker in enumerate(workers)}
        self._ask(encode(call_method("load", worker)) for worker in workers)

    def close(self) -> None:
        """End the workers. After a failure or a signal, they get only a moment to close their environments."""
        if hasattr(self, "_worker_group"):
            calm = self._failure is None and sys.exception() is None and not self._stopping()
            self._worker_group.close(self._timeout if calm else 0)


def _batch_from(fields: dict[str, Any]) -> Batch:
    """Undo `asdict`."""
    memories = fields["memories"] and Memories(**fields["memories"])
    return replace(Batch(**fields), memories=memories)
