"""The process manager: it sends requests to processes, waits with deadlines, names failures and leaves nothing behind.

Collectors, learners and environments in subprocesses all run under it. `launchers` starts the processes, and `serving`
is their side of the exchange. Ray's actors import this, and stay small because it imports no PyTorch.
"""

import pickle
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import NoReturn, Protocol

from hotlap.distributed.launchers import Interpreter, Launched, hang_up
from hotlap.errors import Lost, RunError

POLL_SECONDS = 0.1
CLOSE_SECONDS = 3.0  # the least time that processes get to close their environments
STOP_SECONDS = 2.0  # how long a wait goes on after Ctrl-C or SIGTERM
# The least timeout in these states, as neither importing nor compiling is a hang.
LEAST_TIMEOUT = {"starting": 300.0, "compiling": 3600.0}

Request = bytes | memoryview
# From a worker's number and its count of restarts, the requests that set up its replacement.
ReplacementRequests = Callable[[int, int], list[Request]]


class WorkerGroup(Protocol):
    """Processes that answer requests, on this machine or on a cluster. Whatever happens, call `close`."""

    restarts: int | None  # how many workers were replaced; None in a group that replaces none
    replacement_requests: ReplacementRequests | None  # until this is set, losing a worker is an error
    compiling_seconds: float  # the part of the last wait during which some worker was compiling

    def send(self, requests: Iterable[Request]) -> None:
        """Send each worker its own request."""

    def broadcast(self, request: Request) -> None:
        """Send every worker the same request."""

    def answers(self, stopping: Callable[[], bool]) -> list[bytes]:
        """Wait for every worker's encoded answer. Raise if one fails, or soon after `stopping()` turns true."""

    def close(self, seconds: float) -> None:
        """Give the workers that long, and a moment at least, to close their environments, and then kill them."""


class Process:
    """One process, whose `state` is "starting", "working", "compiling", "done", "failed" or "hung"."""

    def __init__(self, name: str, launched: Launched, timeout: float, advice: str = "") -> None:
        """It counts as hung after `timeout` seconds of silence, and `advice` then follows the message."""
        self.name, self.pid, self.pipe, self.state = name, launched.pid, launched.pipe, launched.first_state
        self._launched, self._timeout, self._advice = launched, timeout, advice
        self.answer, self._heard = b"", time.monotonic()

    def send(self, request: Request) -> None:
        self.state = "starting" if self.state == "starting" else "working"
        try:
            self.pipe.send_bytes(request)
        except BlockingIOError:
            self._raise_hung()
        except ConnectionError:
            self._raise_died()

    def read(self) -> None:
        """Read one message. A pickle is the answer, and any other is the name of a state."""
        try:
            message = self.pipe.recv_bytes()
            failure = self.pipe.recv_bytes() if message == b"failed" else None
        except BlockingIOError:
            self._raise_hung()
        except (EOFError, OSError):
            self._raise_died()
        self._heard = time.monotonic()
        if message.startswith(pickle.PROTO):
            self.state, self.answer = "done", message
        else:
            self.state = message.decode()
        if failure is not None:
            kind, text = pickle.loads(failure)
            raise kind(f"{self.name}: {text}") if kind else RunError(f"{self.name} failed. {text}")

    def require_alive(self, waiting_since: float) -> None:
        """Check a silent process. A simulator that it started may hold the pipe open after it has died."""
        if self._launched.exit_code(0) is not None and not self.pipe.poll():
            self._raise_died()
        if time.monotonic() - max(waiting_since, self._heard) > self._timeout_now:
            self._raise_hung()

    @property
    def _timeout_now(self) -> float:
        return max(self._timeout, LEAST_TIMEOUT.get(self.state, 0))

    def _raise_died(self) -> NoReturn:
        code, self.state = self._launched.exit_code(CLOSE_SECONDS), "failed"
        raise Lost(f"{self.name} died {describe_exit(code)}.\n{self._launched.last_stack(hung=False)}".rstrip())

    def _raise_hung(self) -> NoReturn:
        message = f"{self.name} hangs: it made no progress for {self._timeout_now:g} s. {self._advice}".rstrip()
        self.state = "hung"
        raise Lost(f"{message}\n{self._launched.last_stack(hung=True)}".rstrip())

    def end(self, deadline: float) -> None:
        """Wait until `deadline` for the process to exit, unless it has nothing to close or can't, and then kill it."""
        try:
            if self.state not in ("starting", "hung"):
                self._launched.exit_code(max(deadline - time.monotonic(), 0))
        finally:
            self._launched.kill()


class Processes:
    """A `WorkerGroup` on this machine, which replaces no worker."""

    restarts: int | None = None
    replacement_requests: ReplacementRequests | None = None

    def __init__(self, members: Iterable[Process]) -> None:
        """`members` starts each process as it yields it. If one can't start, those before it are ended."""
        self.members: list[Process] = []
        self.compiling_seconds = 0.0
        with ExitStack() as undo:
            undo.callback(self.close, 0)
            for member in members:
                self.members.append(member)
            undo.pop_all()

    @property
    def idle(self) -> bool:
        """Whether every process has answered its last request."""
        return all(process.state == "done" for process in self.members)

    def send(self, requests: Iterable[Request]) -> None:
        for process, request in zip(self.members, requests, strict=True):
            process.send(request)

    def broadcast(self, request: Request) -> None:
        self.send([request] * len(self.members))

    def answers(self, stopping: Callable[[], bool] = lambda: False) -> list[bytes]:
        started = checked = now = time.monotonic()
        self.compiling_seconds = 0.0
        while pending := [process for process in self.members if process.state != "done"]:
            ready = set(wait([process.pipe for process in pending], POLL_SECONDS))
            before, now = now, time.monotonic()
            self.compiling_seconds += (now - before) * any(process.state == "compiling" for process in pending)
            for process in pending:
                if process.pipe in ready:
                    process.read()
                elif now - checked >= POLL_SECONDS:
                    process.require_alive(started)
            if now - checked >= POLL_SECONDS:  # and no oftener, as a step of a quick environment would feel it
                checked = now
            require_running(stopping, started)
        return [process.answer for process in self.members]

    def close(self, seconds: float) -> None:
        members, self.members, deadline = self.members, [], time.monotonic() + max(seconds, CLOSE_SECONDS)
        with ExitStack() as each_of_them:
            for process in members:
                each_of_them.callback(process.end, deadline)
                hang_up(process.pipe)


class LocalWorkerGroup(Processes):
    """New interpreters on this machine, one for each name, with `cores` cores each."""

    def __init__(
        self, names: Sequence[str], cores: int, timeout: float, variables: Mapping[str, str] | None = None
    ) -> None:
        advice = "If the environment is only slow, raise worker_timeout."
        super().__init__(Process(name, Interpreter(cores, variables or {}), timeout, advice) for name in names)


def describe_exit(code: int | None) -> str:
    """Complete "it died ...", from an exit status or minus a signal's number."""
    if code is not None and code < 0:
        return f"from signal {-code} ({next((each.name for each in signal.Signals if each == -code), 'unnamed')})"
    return f"with exit status {code}"


def require_running(stopping: Callable[[], bool], waiting_since: float) -> None:
    """End a long wait once the run has been asked to stop."""
    if stopping() and time.monotonic() - waiting_since > STOP_SECONDS:
        raise RunError("The run was stopped while it waited for its collectors.")
