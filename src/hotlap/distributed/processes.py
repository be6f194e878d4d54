"""Processes that answer requests: starting them, waiting with deadlines, and leaving nothing behind.

Ray's actors use this too, and stay small because it imports no PyTorch.
"""

import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn, Protocol

from hotlap.distributed.cores import CORES_VARIABLE
from hotlap.errors import Lost, RunError

POLL_SECONDS = 0.1
CLOSE_SECONDS = 3.0
STOP_SECONDS = 2.0  # of waiting on after Ctrl-C or SIGTERM
# Neither importing nor compiling is a stall.
LEAST_PATIENCE = {"starting": 300.0, "compiling": 3600.0}

Request = bytes | memoryview


class WorkerGroup(Protocol):
    """Processes that run `worker.py`, on this machine or on a cluster. Whatever happens, `close`."""

    restarts: int | None  # None where lost members are not replaced
    replacement_requests: (
        Callable[[int, int], list[Request]] | None
    )  # for a replacement, from its number and its restarts
    compiling_seconds: float  # of the last wait

    def send(self, requests: Iterable[Request]) -> None:
        """One to each."""

    def broadcast(self, request: Request) -> None: ...
    def answers(self, stopping: Callable[[], bool]) -> list[bytes]: ...

    def close(self, seconds: float) -> None:
        """Gives them that long, and a moment at least, to close their environments."""


class Process:
    """A new interpreter, which doesn't import the user's script again, in a process group of its own."""

    def __init__(self, name: str, cores: int, timeout: float, variables: Mapping[str, str]) -> None:
        self.name, self.state, self._timeout, self.answer = name, "starting", timeout, b""
        self.heard = time.monotonic()
        ours, theirs = socket.socketpair()
        with ExitStack() as undo, ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever default timeout the program has set
            self._stack = undo.enter_context(tempfile.TemporaryFile())
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # for a process that freezes in mid-message
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(LEAST_PATIENCE["starting"]), 0))
            descriptors = (theirs.fileno(), self._stack.fileno())
            environment = {"PYTHONPATH": search_path(), **variables}
            environment |= dict.fromkeys((CORES_VARIABLE, "OMP_NUM_THREADS"), str(cores))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotlap.collect.worker", *map(str, descriptors)],
                env=os.environ | environment,
                stdin=subprocess.PIPE,  # never written to: its end tells of the learner's death
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the learner, which saves first
            )
            self.pipe = Connection(ours.detach())
            undo.pop_all()

    def send(self, request: Request) -> None:
        self.state = "starting" if self.state == "starting" else "working"
        try:
            self.pipe.send_bytes(request)
        except BlockingIOError:
            self._stalled()
        except ConnectionError:
            self._died()

    def read(self) -> None:
        try:
            self.state = self.pipe.recv_bytes().decode()
            if self.state in ("done", "failed"):
                self.answer = self.pipe.recv_bytes()
        except BlockingIOError:
            self._stalled()
        except (EOFError, OSError):
            self._died()
        self.heard = time.monotonic()
        if self.state == "failed":
            kind, text = pickle.loads(self.answer)
            raise kind(f"{self.name}: {text}") if kind else RunError(f"{self.name} failed. {text}")

    def check(self, since: float) -> None:
        """For one that is silent. A simulator that it started may hold the pipe open, so silence doesn't prove life."""
        if self._process.poll() is not None and not self.pipe.poll():
            self._died()
        if time.monotonic() - max(since, self.heard) > self._patience:
            self._stalled()

    @property
    def _patience(self) -> float:
        return max(self._timeout, LEAST_PATIENCE.get(self.state, 0))

    def _died(self) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSE_SECONDS)
        code, self.state = self._process.returncode, "failed"
        how = f"with exit status {code}"
        if code is not None and code < 0:
            how = f"from signal {-code} ({next((each.name for each in signal.Signals if each == -code), 'unnamed')})"
        raise Lost(f"{self.name} died {how}.{self._last_words()}")

    def _stalled(self) -> NoReturn:
        message = f"{self.name} hangs: it made no progress for {self._patience:g} s."
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(5 * POLL_SECONDS)
        self._process.kill()
        self.state = "failed"
        raise Lost(f"{message} If the environment is only slow, raise worker_timeout.{self._last_words()}")

    def _last_words(self) -> str:
        self._stack.seek(0)
        return f"\n{self._stack.read().decode(errors='replace').partition('Extension modules')[0]}".rstrip()

    def kill(self, deadline: float) -> None:
        """Along with whatever it started."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(deadline - time.monotonic(), 0))
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(CLOSE_SECONDS)
            self._stack.close()
            if self._process.stdin:
                self._process.stdin.close()


class LocalWorkerGroup:
    """A `WorkerGroup` on this machine."""

    restarts: int | None = None
    replacement_requests: Callable[[int, int], list[Request]] | None = None

    def __init__(
        self, names: Sequence[str], cores: int, timeout: float, variables: Mapping[str, str] | None = None
    ) -> None:
        self.members: list[Process] = []
        self.compiling_seconds = 0.0
        with ExitStack() as undo:
            undo.callback(self.close, 0)
            for name in names:
                self.members.append(Process(name, cores, timeout, variables or {}))
            undo.pop_all()

    def send(self, requests: Iterable[Request]) -> None:
        for process, request in zip(self.members, requests, strict=True):
            process.send(request)

    def broadcast(self, request: Request) -> None:
        self.send([request] * len(self.members))

    def answers(self, stopping: Callable[[], bool]) -> list[bytes]:
        started = now = time.monotonic()
        self.compiling_seconds = 0.0
        while pending := [process for process in self.members if process.state != "done"]:
            ready = wait([process.pipe for process in pending], POLL_SECONDS)
            before, now = now, time.monotonic()
            self.compiling_seconds += (now - before) * any(process.state == "compiling" for process in pending)
            for process in pending:
                if process.pipe in ready:
                    process.read()
                else:
                    process.check(started)
            require_running(stopping, started)
        return [process.answer for process in self.members]

    def close(self, seconds: float) -> None:
        members, self.members, deadline = self.members, [], time.monotonic() + max(seconds, CLOSE_SECONDS)
        with ExitStack() as each_of_them:
            for process in members:
                each_of_them.callback(process.kill, 0 if process.state == "starting" else deadline)
                process.pipe.close()


def require_running(stopping: Callable[[], bool], waiting_since: float) -> None:
    if stopping() and time.monotonic() - waiting_since > STOP_SECONDS:
        raise RunError("The run was stopped while it waited for its collectors.")


def search_path() -> str:
    """For a new interpreter to import what this one does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))
