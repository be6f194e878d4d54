"""A source of batches from collector processes, which collect the next one while the learner learns from this one.

Each request carries whole weights and is answered by one rollout. That bounds the lag at one batch, holds the
collectors back when the learner is slower, and makes a run repeat whatever the timing.
"""

import logging
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

import gymnasium
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.data.batch import Batch
from hotlap.data.joining import side_by_side
from hotlap.data.randomness import derive_seed
from hotlap.envs.protocol import Env
from hotlap.errors import ConfigError, HotlapError
from hotlap.nn.policy import Policy
from hotlap.runtime.collector import RESTARTING
from hotlap.runtime.episodes import EpisodeTracker
from hotlap.runtime.messages import encode
from hotlap.runtime.process import Process, await_answers, close_all

logger = logging.getLogger(__name__)

UNPICKLABLE = (pickle.PicklingError, TypeError, ValueError, RuntimeError)


class Pool:
    """`open`, `start`, and then `next`. Whatever happens, `close`."""

    def __init__(self, cores: int, timeout: float, stopping: Callable[[], bool]) -> None:
        """cores: for each process."""
        self._cores, self._timeout, self._stopping = cores, timeout, stopping
        self._processes: list[Process] = []
        self._ready: list[tuple[Batch, list[float]]] | None = None  # collected, and not handed over yet
        self._failure: BaseException | None = None
        self._batches = self._version = 0  # handed over; and that count when the weights in use were sent
        self._in_flight = self._continues = False

    def open(self, openers: Sequence[Callable[[], AbstractContextManager[Env]]], seed: int) -> None:
        """Start a process for each. Afterwards `spec` describes all their slots."""
        registry = _registered_environments()
        requests = [
            _portable("environment's factory", ("open", (opened, registry, derive_seed(seed, "globals", number))))
            for number, opened in enumerate(openers)
        ]
        for number in range(len(openers)):
            self._processes.append(Process(number, self._cores, self._timeout))
        specs, limits = zip(*self._ask(requests), strict=True)
        self.spec = specs[0].model_copy(update={"slots": sum(spec.slots for spec in specs)})
        self.agent_time_limit = limits[0]
        if any(spec.model_copy(update={"slots": self.spec.slots}) != self.spec for spec in specs):
            raise ConfigError("The collectors made environments with different spaces.")

    def start(
        self,
        policy: Policy,
        horizon: int,
        segment: int,
        seed: int,
        accel: Accelerator,
        acting: dict[str, str],
        threads: int,
    ) -> None:
        """accel: the learner's. acting: the arguments of each collector's own."""
        self._policy, self._accel, self._horizon = policy, accel, horizon
        self._episodes = EpisodeTracker(self.spec.slots, accel.device)
        seeds = [derive_seed(seed, "collector", number) for number in range(len(self._processes))]
        requests = (
            _portable("encoder", ("start", (policy, horizon, segment, each, acting, threads))) for each in seeds
        )
        masked = set(self._ask(requests))
        if len(masked) > 1:
            raise ConfigError("Some collectors' environments give an action_mask, and others don't.")
        policy.spec = policy.spec.model_copy(update={"masked": masked.pop()})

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
        batch.version, batch.continues = version, self._continues
        episodes = self._episodes.report([sum(each) for each in zip(*finished, strict=True)])
        batch.metrics = episodes | batch.metrics | episodes | {"policy_lag": self._batches - version}
        self._batches, self._continues = self._batches + 1, True
        return batch

    @cached_property
    def _weights(self) -> list[Tensor]:
        """Not before the first batch, as an optimiser moves them into its own memory."""
        return list(self._policy.acting_state().values())

    def _request_batches(self) -> None:
        request = encode(("collect", (self._weights,)))
        for process in self._processes:
            process.send(request)
        self._version, self._in_flight = self._batches, True

    def _collected(self) -> list[tuple[Batch, list[float]]]:
        if self._ready is None:
            self._accel.compile.seconds += await_answers(self._processes, self._stopping)
            self._ready, self._in_flight = [process.answer for process in self._processes], False
        return self._ready

    def _ask(self, requests: Iterable[memoryview]) -> list[Any]:
        for process, request in zip(self._processes, requests, strict=True):
            process.send(request)
        await_answers(self._processes, self._stopping)
        return [process.answer for process in self._processes]

    def state_dict(self) -> dict[str, Any]:
        """An inline collector can load it too. The environments' states are from after the batch that is under way."""
        workers = None
        if self._failure is None:
            try:
                if self._in_flight:
                    self._collected()
                workers = self._ask([encode(("save", ()))] * len(self._processes))
            except HotlapError as error:  # the learner is saved all the same, and `next` reports this
                self._failure = error
        position = {"env_steps": self._batches * self._horizon, "noise": self._batches}
        return {"env": None, **position, "episodes": self._episodes.state_dict(), "workers": workers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches, workers = state["noise"], state.get("workers")
        self._episodes.load_state_dict(state["episodes"])
        self._episodes.restart()  # the collectors keep those
        if workers is None or len(workers) != len(self._processes):
            workers = [{"env": None, "env_steps": state["env_steps"], "noise": state["noise"]}] * len(self._processes)
        if self._batches and any(worker["env"] is None for worker in workers):
            logger.warning(RESTARTING)
        self._ask(encode(("load", (worker,))) for worker in workers)

    def close(self) -> None:
        processes, self._processes = self._processes, []
        calm = self._failure is None and sys.exception() is None and not self._stopping()
        close_all(processes, self._timeout if calm else 0)


def _portable(what: str, request: Any) -> memoryview:
    try:
        return encode(request)
    except UNPICKLABLE as error:
        raise ConfigError(
            f"With workers, the {what} is sent to other processes, but it holds something that can't be: {error}. "
            "Make that inside it instead."
        ) from None


def _registered_environments() -> dict[str, bytes]:
    """A script may have called `gymnasium.register`, and collectors don't run the script."""
    registry = {}
    for name, spec in gymnasium.registry.items():
        with suppress(*UNPICKLABLE):
            registry[name] = bytes(encode(spec))
    return registry
