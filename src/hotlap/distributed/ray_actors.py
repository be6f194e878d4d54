"""A `WorkerGroup` on a Ray cluster. Each actor hosts one ordinary worker process, and passes its messages on.

So a crash or a hang is explained as it is on one machine, the actor answers pings whatever the environment does, and
a simulator that the worker started ends with it.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from hotlap.distributed.processes import (
    CLOSE_SECONDS,
    POLL_SECONDS,
    LocalWorkerGroup,
    ReplacementRequests,
    Request,
    require_running,
)
from hotlap.errors import ConfigError, HotlapError, Lost, RunError

logger = logging.getLogger(__name__)

PING_SECONDS = 1.0
LEAST_PING_TIMEOUT = 15.0
FETCH_SECONDS = 300.0  # for an answer that is ready, but on another node


class Host:
    """The Ray actor, which manages one worker process on its node."""

    def __init__(self, name: str, cores: int, timeout: float, variables: Mapping[str, str]) -> None:
        self._worker_group = LocalWorkerGroup([name], cores, timeout, variables)

    def ask(self, *requests: bytes) -> tuple[bytes, float] | Exception:
        """Pass on the requests in turn, and return the last one's answer and its seconds of compiling.

        An error is returned too, because Ray would wrap one that is raised.
        """
        try:
            for request in requests:
                self._worker_group.broadcast(request)
                (answer,) = self._worker_group.answers(lambda: False)
        except Exception as error:
            return error
        return answer, self._worker_group.compiling_seconds

    def ping(self) -> None:
        """Do nothing, which shows that the actor and its node are alive."""

    def close(self, seconds: float) -> None:
        self._worker_group.close(seconds)


@dataclass(frozen=True)
class Needs:
    """What each worker is given, and how long it may take."""

    cores: int  # the cores that it uses
    resources: Mapping[str, Any]  # what Ray reserves, as the options of an actor
    variables: Mapping[str, str]  # added to its environment variables
    timeout: float  # the seconds without progress after which it hangs
    placing_timeout: float  # the seconds in which Ray must find it a node
    max_restarts: int


@dataclass
class _Member:
    """One worker's actor, and the state of the exchange with it."""

    name: str
    actor: Any
    heard: float  # when it last gave a sign of life
    restarts: int = 0
    placed: bool = False
    request: Any = None  # the latest, which a replacement is sent again
    answer: Any = None  # Ray's reference to the result, as `ping` is
    ping: Any = None


class RayWorkerGroup:
    """Workers on a cluster. One that dies, hangs or loses its node is replaced, up to `max_restarts` times."""

    restarts: int | None

    def __init__(self, names: Sequence[str], needs: Needs) -> None:
        self._needs, self.restarts, self.compiling_seconds = needs, 0, 0.0
        self.replacement_requests: ReplacementRequests | None = None
        self._hosts: Any = ray.remote(Host).options(max_concurrency=3, **needs.resources)
        self._members = [self._start_member(name) for name in names]

    def _start_member(self, name: str, restarts: int = 0) -> _Member:
        needs = self._needs
        actor = self._hosts.remote(name, needs.cores, needs.timeout, needs.variables)
        return _Member(name, actor, time.monotonic(), restarts)

    def send(self, requests: Iterable[Request]) -> None:
        self._ask(map(bytes, requests))

    def broadcast(self, request: Request) -> None:
        self._ask([ray.put(bytes(request))] * len(self._members))  # each node fetches it once

    def _ask(self, requests: Iterable[Any]) -> None:
        for member, request in zip(self._members, requests, strict=True):
            member.request, member.answer = request, member.actor.ask.remote(request)

    def answers(self, stopping: Callable[[], bool]) -> list[bytes]:
        started, members = time.monotonic(), self._members
        found: dict[int, tuple[bytes, float]] = {}
        for member in members:
            member.heard = started
        while pending := {each.answer: number for number, each in enumerate(members) if number not in found}:
            ready = set(ray.wait(list(pending), num_returns=len(pending), timeout=POLL_SECONDS)[0])
            for answer, number in pending.items():
                try:
                    if answer in ready:
                        found[number] = self._read(members[number], answer)
                    else:
                        self._check(members[number])
                except Lost as cause:
                    self._replace(number, cause)
            require_running(stopping, started)
        self.compiling_seconds = min(time.monotonic() - started, max(seconds for _, seconds in found.values()))
        return [found[number][0] for number in range(len(members))]

    def _read(self, member: _Member, reference: Any) -> Any:
        try:
            result = ray.get(reference, timeout=FETCH_SECONDS)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RuntimeEnvSetupError | ray.exceptions.ActorUnschedulableError):
                raise ConfigError(f"{member.name} can't be placed on the cluster: {error}") from None
            raise Lost(f"{member.name} was lost with its actor or node: {_gist(error)}") from None
        member.placed, member.heard, member.ping = True, time.monotonic(), None
        if isinstance(result, Exception):
            raise result if isinstance(result, HotlapError) else RunError(f"{member.name} failed: {result!r}")
        return result

    def _check(self, member: _Member) -> None:
        """Ping a worker that has not answered yet, and raise if its actor is silent or finds no node."""
        silence, needs = time.monotonic() - member.heard, self._needs
        patience = max(min(needs.timeout, needs.placing_timeout), LEAST_PING_TIMEOUT)
        if member.ping is None:
            member.ping = member.actor.ping.remote() if silence > PING_SECONDS else None
        elif ray.wait([member.ping], timeout=0)[0]:
            self._read(member, member.ping)
        elif member.placed and silence > patience:
            raise Lost(f"{member.name} hangs: its actor has not answered for {patience:g} s.")
        elif not member.placed and silence > needs.placing_timeout:
            have, wanted = ray.cluster_resources(), needs.resources
            raise (RunError if member.restarts else ConfigError)(
                f"The cluster found no place for {member.name} in {needs.placing_timeout:g} s (cluster_timeout). "
                f"Each of {len(self._members)} needs {wanted['num_cpus']:g} CPU and {wanted['num_gpus']:g} GPU on one "
                f"node, and the cluster has {have.get('CPU', 0):g} CPU and {have.get('GPU', 0):g} GPU in all."
            )

    def _replace(self, number: int, cause: Lost) -> None:
        """Start a new worker in a lost one's place, set it up, and repeat the request that was left unanswered."""
        lost, limit = self._members[number], self._needs.max_restarts
        ray.kill(lost.actor)
        if self.replacement_requests is None:
            raise cause
        if lost.restarts >= limit:
            raise Lost(f"{cause}\nIt has been replaced {limit} times already, which is max_restarts.")
        logger.warning("%s\nA new one takes its place (restart %d of %d).", cause, lost.restarts + 1, limit)
        self._members[number] = member = self._start_member(lost.name, lost.restarts + 1)
        member.request, self.restarts = lost.request, sum(each.restarts for each in self._members)
        member.answer = member.actor.ask.remote(
            *map(bytes, self.replacement_requests(number, member.restarts)), lost.request
        )

    def close(self, seconds: float) -> None:
        members, self._members = self._members, []
        try:
            if closing := [member.actor.close.remote(seconds) for member in members if member.placed]:
                ray.wait(closing, num_returns=len(closing), timeout=seconds + 2 * CLOSE_SECONDS)
        finally:
            for member in members:
                ray.kill(member.actor)


def _gist(error: Exception) -> str:
    """Return the cause, which Ray's messages give last, after a list of identifiers."""
    return str(error).strip().splitlines()[-1].strip()[:300]
