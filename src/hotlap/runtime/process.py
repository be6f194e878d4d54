"""The learner's end of collector processes: starting them, waiting with deadlines, and leaving nothing behind."""

import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from hotlap.accel.hardware import CORES_VARIABLE
from hotlap.errors import RunError
from hotlap.runtime.messages import decode

POLL_SECONDS = 0.1
CLOSE_SECONDS = 3.0
STOP_SECONDS = 2.0  # of waiting on after Ctrl-C or SIGTERM
# Neither importing nor compiling is a stall.
LEAST_PATIENCE = {"starting": 300.0, "compiling": 3600.0}


class Process:
    """A new interpreter, which doesn't import the user's script again, in a process group of its own."""

    def __init__(self, number: int, cores: int, timeout: float) -> None:
        self.name, self.state, self._timeout = f"Collector {number}", "starting", timeout
        self.answer: Any = None
        self.heard = time.monotonic()
        ours, theirs = socket.socketpair()
        with ExitStack() as undo, ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever default timeout the program has set
            self._stack = undo.enter_context(tempfile.TemporaryFile())
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # for a process that freezes in mid-message
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(LEAST_PATIENCE["starting"]), 0))
            descriptors = (theirs.fileno(), self._stack.fileno())
            environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            environment |= dict.fromkeys((CORES_VARIABLE, "OMP_NUM_THREADS"), str(cores))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotlap.runtime.worker", *map(str, descriptors)],
                env=os.environ | environment,
                stdin=subprocess.PIPE,  # never written to: its end tells of the learner's death
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the learner, which saves first
            )
            self.pipe = Connection(ours.detach())
            undo.pop_all()

    def send(self, request: memoryview) -> None:
        self.state = "starting" if self.state == "starting" else "working"
        try:
            self.pipe.send_bytes(request)
        except BlockingIOError:
            self._stalled()
        except ConnectionError:
            self._died()

    def read(self) -> None:
        try:
            self.state, self.answer = decode(self.pipe.recv_bytes())
        except BlockingIOError:
            self._stalled()
        except (EOFError, OSError):
            self._died()
        self.heard = time.monotonic()
        if self.state == "failed":
            kind, text = self.answer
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
        raise RunError(f"{self.name} died {how}.{self._last_words()}")

    def _stalled(self) -> NoReturn:
        message = f"{self.name} hangs: it made no progress for {self._patience:g} s."
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(5 * POLL_SECONDS)
        self._process.kill()
        self.state = "failed"
        raise RunError(f"{message} If the environment is only slow, raise worker_timeout.{self._last_words()}")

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


def await_answers(processes: Sequence[Process], stopping: Callable[[], bool]) -> float:
    """Until each has its `answer`. Returns the seconds of that in which one was compiling."""
    started = now = time.monotonic()
    compiling = 0.0
    while pending := [process for process in processes if process.state != "done"]:
        ready = wait([process.pipe for process in pending], POLL_SECONDS)
        before, now = now, time.monotonic()
        compiling += (now - before) * any(process.state == "compiling" for process in pending)
        for process in pending:
            if process.pipe in ready:
                process.read()
            else:
                process.check(started)
        if stopping() and now - started > STOP_SECONDS:
            raise RunError("The run was stopped while it waited for its collectors.")
    return compiling


def close_all(processes: Sequence[Process], seconds: float) -> None:
    """Gives them that long, and a moment at least, to close their environments."""
    deadline = time.monotonic() + max(seconds, CLOSE_SECONDS)
    with ExitStack() as each_of_them:
        for process in processes:
            each_of_them.callback(process.kill, 0 if process.state == "starting" else deadline)
            process.pipe.close()
