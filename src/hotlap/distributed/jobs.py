"""Independent jobs, several at once, on this machine or on a cluster.

Each worker of a `WorkerGroup` hosts one job at a time, in a new child process. So a job that crashes harms no other,
and none sees the state that an earlier one left in the user's modules. On Linux the child is a fork, which has PyTorch
imported already.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

from hotlap.distributed.messages import decode, encode, encode_user_code
from hotlap.distributed.processes import Request, WorkerGroup, describe_exit
from hotlap.distributed.requests import call_method, host_object, preparation
from hotlap.distributed.serving import Server
from hotlap.errors import HotlapError, Lost, RunError

POLL_SECONDS = 0.05
ANSWER_BYTES = 32 << 20  # A host stops gathering messages for one answer once it has this much.

Send = Callable[[Any], None]
Work = Callable[[Send], Any]  # A job gets a function that sends a message to the pool's owner.
J = TypeVar("J", bound=Work)


class Ended(NamedTuple):
    """The last message of each job."""

    result: Any = None
    error: HotlapError | None = None


class Host:
    """Runs in a worker. It starts a child for each job, and passes the child's messages on."""

    def __init__(self, _: Server, modules: Sequence[str], variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        for name in modules:
            import_module(name)
        gc.freeze()  # Otherwise each child's collector would walk, and so copy, all of PyTorch's objects.
        # A scheduler may signal every process, and this one must outlive its child's saving.
        signal.signal(signal.SIGTERM, lambda *_: None)
        self._child: tuple[Any, Connection] | None = None

    def exchange(self, job: bytes | None, stop: bool) -> tuple[list[bytes], int | None] | None:
        """Start a job or ask it to stop. Return its new messages and its exit status, or None if there is no job."""
        if job is not None:
            context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            ours, theirs = context.Pipe(duplex=False)
            with theirs:
                self._child = context.Process(target=_work, args=(job, theirs)), ours
                self._child[0].start()
        if self._child is None:
            return None
        process, pipe = self._child
        if stop:
            process.terminate()
        status, messages, size = process.exitcode, [], 0  # The status is read first, so that no message comes after it.
        with suppress(EOFError, OSError):
            while pipe.poll():
                messages.append(pipe.recv_bytes())
                if (size := size + len(messages[-1])) > ANSWER_BYTES:
                    return messages, None
        if status is not None:
            self._child = None
            pipe.close()
        return messages, status


def _work(job: bytes, pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    lock = threading.Lock()  # A warning may be sent from any thread.

    def send(message: Any) -> None:
        with lock:
            pipe.send_bytes(encode(message))

    try:
        send(Ended(decode(job)(send)))
    except HotlapError as error:
        send(Ended(error=error))
    except BaseException:  # It goes as text, since not every exception survives pickling.
        send(Ended(error=RunError(traceback.format_exc().rstrip())))
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(0)  # A thread that the user's code left running would keep the worker busy.


@dataclass
class _Assigned(Generic[J]):
    job: J
    encoded: bytes
    sent: bool = False
    stopping: bool = False
    told_to_stop: bool = False
    ended: Ended | None = None


class JobPool(Generic[J]):
    """Gives jobs to a group's workers. Whoever made the group closes it."""

    def __init__(self, workers: WorkerGroup, variables: Sequence[Mapping[str, str]], modules: Sequence[str]) -> None:
        """`variables` has each worker's own environment variables, and `modules` are imported once for all its jobs."""
        self.size = len(variables)
        self._workers, self._assigned = workers, dict[int, _Assigned[J]]()
        (prepare,) = preparation([0])

        def set_up(number: int, _: int = 0) -> list[Request]:
            return [prepare, encode(host_object(Host, modules, variables[number]))]

        for requests in zip(*map(set_up, range(self.size)), strict=True):
            workers.send(requests)
            workers.answers(lambda: False)
        workers.replacement_requests = set_up

    @property
    def running(self) -> list[J]:
        return [each.job for each in self._assigned.values()]

    def start(self, job: J) -> None:
        """Give the job to a worker that has none."""
        encoded = bytes(encode_user_code("target, with its settings and callbacks,", job))
        self._assigned[min(set(range(self.size)) - self._assigned.keys())] = _Assigned(job, encoded)

    def stop(self, job: J) -> None:
        """Send the job SIGTERM, at which a run saves itself."""
        for each in self._assigned.values():
            each.stopping |= each.job is job

    def poll(self) -> Iterator[tuple[J, Any]]:
        """Wait a moment, and yield each new message after its job. A job's last message is an `Ended`."""
        if all(each.sent for each in self._assigned.values()):
            time.sleep(POLL_SECONDS)
        self._workers.send([self._request(self._assigned.get(number)) for number in range(self.size)])
        for number, answer in enumerate(map(decode, self._workers.answers(lambda: False))):
            if (assigned := self._assigned.get(number)) is None:
                continue
            if answer is None and not assigned.stopping:  # The cluster replaced a lost worker, so it starts again.
                assigned.sent = False
                continue
            messages, status = answer or ([], 0)
            for message in map(decode, messages):
                if isinstance(message, Ended):
                    assigned.ended = message
                else:
                    yield assigned.job, message
            if status is not None:
                del self._assigned[number]
                yield assigned.job, assigned.ended or Ended(error=Lost(f"Its process died {describe_exit(status)}."))

    @staticmethod
    def _request(assigned: _Assigned[J] | None) -> Request:
        if assigned is None:
            return encode(call_method("exchange", None, False))
        # A child that was only just forked still has its host's handler, so it is never stopped in the same request.
        job, stop = (
            (None, assigned.stopping and not assigned.told_to_stop) if assigned.sent else (assigned.encoded, False)
        )
        assigned.sent, assigned.told_to_stop = True, assigned.told_to_stop or stop
        return encode(call_method("exchange", job, stop))
