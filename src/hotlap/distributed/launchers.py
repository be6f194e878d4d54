"""The two ways to start a process that answers requests: as a new interpreter, or as a child of `multiprocessing`.

Ray's actors import this, and stay small because it imports no PyTorch.
"""

import multiprocessing
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol, cast

from hotlap.distributed.cores import CORES_VARIABLE

TRANSFER_SECONDS = 300  # for a process that freezes in the middle of a message
DUMP_SECONDS = 0.5  # for a hung process to write its stack
REAP_SECONDS = 3.0  # for a killed process to go


class Launched(Protocol):
    """A running process, and this end of the pipe to it."""

    pid: int
    pipe: Connection
    first_state: str  # what it is doing until its first message

    def exit_code(self, wait_seconds: float) -> int | None:
        """Return the exit status, or minus the signal that ended the process, or None if it still runs."""

    def last_stack(self, hung: bool) -> str:
        """Return the Python stack at which the process crashed or hangs, if that is known."""

    def kill(self) -> None:
        """End the process and release what was held for it. It is called once."""


class Interpreter:
    """A new Python interpreter, which doesn't import the user's script again, in a process group of its own."""

    first_state = "starting"

    def __init__(self, cores: int, variables: Mapping[str, str]) -> None:
        """The process uses `cores` cores, and `variables` are added to its environment variables."""
        ours, theirs = socket.socketpair()
        with ExitStack() as undo, ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever default timeout the program has set
            self._stack_file = undo.enter_context(tempfile.TemporaryFile())
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", TRANSFER_SECONDS, 0))
            descriptors = (theirs.fileno(), self._stack_file.fileno())
            environment = {"PYTHONPATH": search_path(), **variables}
            environment |= dict.fromkeys((CORES_VARIABLE, "OMP_NUM_THREADS"), str(cores))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotlap.distributed.serving", *map(str, descriptors)],
                env=os.environ | environment,
                stdin=subprocess.PIPE,  # never written to: its end tells of the parent's death
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent, which saves first
            )
            self.pid, self.pipe = self._process.pid, Connection(ours.detach())
            undo.pop_all()

    def exit_code(self, wait_seconds: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_seconds)
        return self._process.returncode

    def last_stack(self, hung: bool) -> str:
        if hung:
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(DUMP_SECONDS)
        self._stack_file.seek(0)
        return self._stack_file.read().decode(errors="replace").partition("Extension modules")[0]

    def kill(self) -> None:
        """Kill the whole process group, so that a simulator which the process started ends too."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.exit_code(REAP_SECONDS)
        self._stack_file.close()
        if self._process.stdin:
            self._process.stdin.close()


class Child:
    """A child of `multiprocessing`. Where that forks, it starts at once and shares this process's memory and code."""

    first_state = "working"

    def __init__(self, title: str, make_hosted: Callable[..., Any]) -> None:
        """The child hosts the object that `make_hosted(server)` returns, and answers once it has made it."""
        from gymnasium.vector.utils import CloudpickleWrapper

        from hotlap.distributed.serving import serve_as_child

        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            # A fork pickles nothing. For the other start methods, the wrapper lets lambdas pickle.
            arguments = (theirs, CloudpickleWrapper(cast(Any, lambda: make_hosted)))
            self._process = multiprocessing.Process(target=serve_as_child, args=arguments, name=title, daemon=True)
            self._process.start()
        self.pid = self._process.pid or 0

    def exit_code(self, wait_seconds: float) -> int | None:
        if self._process.exitcode is None and wait_seconds:
            self._process.join(wait_seconds)
        return self._process.exitcode

    def last_stack(self, hung: bool) -> str:
        """A file for it would be one more descriptor for each of perhaps hundreds of children."""
        return ""

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()


def hang_up(pipe: Connection) -> None:
    """Close the pipe, which tells the process to stop, even though forked children hold copies of this end."""
    if os.name == "posix":
        end = socket.socket(fileno=pipe.fileno())
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.detach()
    pipe.close()


def search_path() -> str:
    """Return the PYTHONPATH with which a new interpreter imports what this one does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))
