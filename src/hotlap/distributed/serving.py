"""What a managed process runs: it answers requests one at a time, until its parent hangs up.

A request runs a given function, or makes an object for the process to host, or calls a method of that object. The
answer is a pickle. Before it may come the names of states, each of which renews the parent's deadline. After an error,
the process sends "failed" and the details, and ends.
"""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from hotlap.distributed import heartbeat
from hotlap.distributed.messages import Encoder, decode, encode, encode_by_reference
from hotlap.distributed.requests import Message, host_object
from hotlap.errors import HotlapError

HEARTBEAT_SECONDS = 0.2


class Server:
    """One end of the pipe. The hosted object is given it, to report progress and to register what must be closed."""

    def __init__(self, pipe: Connection, encode_answer: Encoder) -> None:
        self.resources = ExitStack()  # closed when the process ends
        self._pipe, self._encode = pipe, encode_answer
        self._hosted: Any = None
        self._state, self._next_beat = "starting", 0.0

    def serve(self, make_hosted: Callable[["Server"], Any] | None = None) -> None:
        """Answer requests. `make_hosted` stands for a first request that the parent didn't have to send."""
        with self.resources, heartbeat.listening(self.beat), suppress(EOFError, ConnectionError):
            alive = make_hosted is None or self._answer(lambda: host_object(make_hosted))
            while alive:
                alive = self._answer(partial(decode, self._pipe.recv_bytes()))

    def _answer(self, read_request: Callable[[], Message]) -> bool:
        """Send the answer or the error, and return whether the request succeeded."""
        try:
            kind, target, arguments = read_request()  # decoding imports modules, which may fail too
            if self._state == "starting":
                self.report("working")
            if kind == "host":
                self._hosted, result = target(self, *arguments), None
            else:
                result = (getattr(self._hosted, target) if kind == "method" else target)(*arguments)
            answer = self._encode(result)
        except BaseException as error:  # as text, since not every exception survives pickling
            known = isinstance(error, HotlapError)
            failure = (type(error), str(error)) if known else (None, traceback.format_exc().rstrip())
            self.report("failed")
            self._pipe.send_bytes(encode(failure))
            return False
        self._pipe.send_bytes(answer)
        return True

    def report(self, state: str) -> None:
        """Tell the parent what this process is doing, such as "compiling", which has a longer deadline."""
        self._state = state
        self._pipe.send_bytes(state.encode())

    def beat(self) -> None:
        """Renew the parent's deadline, after a step of the environment or a piece of its set-up."""
        # A beat would end the longer deadline of compiling, and another thread could write into an answer.
        due = (now := time.monotonic()) >= self._next_beat
        if due and self._state == "working" and threading.current_thread() is threading.main_thread():
            self._next_beat = now + HEARTBEAT_SECONDS
            self.report("working")


def serve_as_child(pipe: Connection, unwrap: Callable[[], Callable[[Server], Any]]) -> None:
    """Run in a child of `multiprocessing`, which stays in its parent's process group.

    `unwrap` returns the function that makes the hosted object.
    """
    # Signals often reach the whole process group. The run decides when to stop, and saves this process's state first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    multiprocessing.current_process().daemon = False  # so that it may start processes too
    torch.set_num_threads(1)  # a forked thread pool would hang
    Server(pipe, encode_by_reference).serve(unwrap())


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def serve_as_interpreter() -> None:
    """Run in a new interpreter, whose arguments are the descriptors of its pipe and of a file for its last stack."""
    pipe, stack_file = map(int, sys.argv[1:])
    # Standard input ends when the parent does, and the whole process group is then killed, with any simulator in it.
    # A process watches for that, as a hung environment could block a thread.
    _watcher = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (pipe, stack_file):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    Server(Connection(pipe), encode).serve()
    sys.stdout.flush()
    os._exit(0)  # unloading PyTorch would keep the parent waiting


if __name__ == "__main__":
    serve_as_interpreter()
