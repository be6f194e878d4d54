"""A source of batches from collector processes, which collect the next one while the learner learns from this one.

Each request carries whole weights and is answered by one rollout. That bounds the lag at one batch, holds the
collectors back when the learner is slower, and makes a run repeat whatever the timing.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.collect.base import RESTARTING
from hotlap.collect.episodes import EpisodeTracker
from hotlap.collect.worker import Worker
from hotlap.data.batch import Batch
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
    """`open`, `start`, and then `next`. Whatever happens, `close`."""

    def __init__(self, start_workers: Callable[[], WorkerGroup], timeout: float, stopping: Callable[[], bool]) -> None:
        self._start_workers, self._timeout, self._stopping = start_workers, timeout, stopping
        self.finished: list[float] = []  # as a collector's
        self._ready: list[tuple[Batch, list[float]]] | None = None  # collected, and not handed over yet
        self._failure: BaseException | None = None
        self._batches = self._version = 0  # handed over; and that count when the weights in use were sent
        self._history = CallHistory()
        self._resumed_envs: dict[int, Any] = {}  # the state that each worker's environment resumed from
        self._in_flight = self._continues = False

    def open(self, openers: Sequence[Callable[[], AbstractContextManager[Env]]], seed: int) -> None:
        """One for each of the worker_group. Afterwards `spec` describes all their slots."""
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
        """accel: the learner's. acting: the arguments of each collector's own."""
        self._policy, self._accel, self._horizon = policy, accel, horizon
        self._episodes = EpisodeTracker(self.spec.slots, accel.device)

        def starting(seed: int) -> Request:
            return encode_user_code("encoder", call_method("start", policy, horizon, segment, seed, acting, threads))

        def replacement_requests(number: int, restarts: int) -> list[Request]:
            seed = derive_seed(self._seed, f"collector {number} from batch {self._batches}", restarts)
            catch_up = encode(call_method("catch_up", self._resumed_envs.get(number), self._history.calls()))
            return [encode(host_object(Worker)), *preparation([seed]), self._openings[number], starting(seed), catch_up]

        masked = set(self._ask(starting(derive_seed(self._seed, "collector", number)) for number in range(self.size)))
        if len(masked) > 1:
            raise ConfigError("Some collectors' environments give an action_mask, and others don't.")
        policy.spec = policy.spec.model_copy(update={"masked": masked.pop()})
        self._worker_group.replacement_requests = replacement_requests

    def next(self) -> Batch:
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
        self.finished = [sum(each) for each in zip(*finished, strict=True)]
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
        """Not before the first batch, as an optimiser moves them into its own memory."""
        return list(self._policy.acting_state().values())

    def _request_batches(self) -> None:
        self._worker_group.broadcast(encode(call_method("collect", self._weights)))
        self._version, self._in_flight = self._batches, True

    def _collected(self) -> list[tuple[Batch, list[float]]]:
        if self._ready is None:
            self._ready, self._in_flight = list(map(decode, self._worker_group.answers(self._stopping))), False
            self._accel.compile.seconds += self._worker_group.compiling_seconds
        return self._ready

    def _ask(self, requests: Iterable[Request]) -> list[Any]:
        self._worker_group.send(requests)
        return list(map(decode, self._worker_group.answers(self._stopping)))

    def state_dict(self) -> dict[str, Any]:
        """An inline collector can load it too. The environments' states are from after the batch that is under way."""
        workers = None
        if self._failure is None:
            try:
                if self._in_flight:
                    self._collected()
                workers = self._ask([encode(call_method("save"))] * self.size)
            except HotlapError as error:  # the learner is saved all the same, and `next` reports this
                self._failure = error
        position = {"env_steps": self._batches * self._horizon, "noise": self._batches}
        each = {"workers": workers, "shares": self._shares}
        return {"env": None, **position, "episodes": self._episodes.state_dict(), **each}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches, workers = state["noise"], state.get("workers")
        if "episodes" in state:
            self._episodes.load_state_dict(state["episodes"])
        self._episodes.restart()  # the collectors keep those
        if workers is None or len(workers) != self.size or state.get("shares", self._shares) != self._shares:
            workers = [{"env": None, "env_steps": state["env_steps"], "noise": state["noise"]}] * self.size
        if self._batches and any(worker["env"] is None for worker in workers):
            logger.warning(RESTARTING)
        if self._worker_group.restarts is not None:
            self._resumed_envs = {number: worker["env"] for number, worker in enumerate(workers)}
        self._ask(encode(call_method("load", worker)) for worker in workers)

    def close(self) -> None:
        if hasattr(self, "_worker_group"):
            calm = self._failure is None and sys.exception() is None and not self._stopping()
            self._worker_group.close(self._timeout if calm else 0)
