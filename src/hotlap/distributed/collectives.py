"""Several learners, joined by torch.distributed: NCCL for tensors on GPUs, and Gloo for everything else."""

import itertools
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from hotlap.distributed.group import LearnerGroup, T
from hotlap.distributed.messages import decode, encode
from hotlap.errors import RunError

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.5
JOINING = timedelta(minutes=5)
LONGEST_WAIT = timedelta(hours=1)  # for a learner that is compiling, evaluating or saving
WAITING, BUSY = "waiting", "busy"


class LostContact(RunError):
    """Another learner has ended, and its own error is the one to show."""


def open_store(host: str) -> distributed.TCPStore:
    """Start the key-value store through which learners find each other. It listens on a free port of `host` alone."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        host, port, is_master=True, timeout=JOINING, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class DistributedGroup(LearnerGroup):
    """A group of several learners. It leaves torch.distributed's default process group to the user's program."""

    def __init__(self, store: distributed.Store, rank: int, world_size: int, host: str | None, timeout: float) -> None:
        """Join the group, and wait until all have.

        `host` is the address to listen on, or None to let Gloo choose. `timeout` is the `watchdog`'s, in seconds.
        """
        self.rank, self.world_size, self.timeout, self._store = rank, world_size, timeout, store
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interface.split(",")[0])]
        else:
            options._devices = [gloo.create_device(hostname=host) if host else gloo.create_default_device()]
        options._timeout, options._threads = JOINING, 1
        with _contact():
            self._gloo = gloo(distributed.PrefixStore("gloo", store), rank, world_size, options)
        self._nccl: Any = None
        self._pending: Any = None
        self._summing, self._sending = distributed.AllreduceOptions(), distributed.BroadcastOptions()
        self._summing.timeout = self._sending.timeout = LONGEST_WAIT
        self._under_watchdog = self._compiling = self._aborted = False
        self._closed = threading.Event()
        self._reporter = threading.Thread(target=self._report, args=(threading.get_ident(),), daemon=True)
        self._reporter.start()
        machines = self.all_gather(socket.gethostname())
        self.local_world_size = machines.count(machines[rank])

    def all_reduce(self, values: Tensor) -> Tensor:
        if values.is_cpu:
            self._finish(self._gloo.allreduce([values], self._summing))
        else:
            self._nccl.allreduce([values]).wait()  # the stream waits, and the host goes on
        return values

    def all_gather(self, value: T) -> list[T]:
        own, sizes = _as_tensor(value), torch.zeros(self.world_size, dtype=torch.int64)
        sizes[self.rank] = len(own)
        lengths = self.all_reduce(sizes).tolist()
        pieces = own.new_zeros(sum(lengths))
        pieces.split(lengths)[self.rank].copy_(own)
        return [decode(piece.numpy().data) for piece in self.all_reduce(pieces).split(lengths)]

    def broadcast(self, work: Callable[[], T]) -> T:
        if self.rank:
            return self.receive()
        content = _as_tensor(result := work())
        self._broadcast_tensor(torch.tensor([len(content)]))
        self._broadcast_tensor(content)
        return result

    def receive(self) -> Any:
        content = torch.empty(int(self._broadcast_tensor(torch.zeros(1, dtype=torch.int64))), dtype=torch.uint8)
        return decode(self._broadcast_tensor(content).numpy().data)

    @contextmanager
    def watchdog(self) -> Iterator[None]:
        before, self._under_watchdog = self._under_watchdog, True
        try:
            yield
        finally:
            self._under_watchdog = before
        if self._aborted:  # a sum may have been cut short, so nothing that came of it may be saved
            raise LostContact("The learners lost contact.")

    def announce(self, state: str) -> None:
        self._compiling = state == "compiling"

    def abort(self) -> None:
        """End any wait for a dead peer, from any thread. Gloo notices one by itself, but NCCL would go on waiting."""
        self._aborted = True
        if self._nccl is not None:
            self._nccl.abort()

    def close(self) -> None:
        self._closed.set()
        self._reporter.join(POLL_SECONDS)
        self.abort()
        # Gloo's destructor waits for an unfinished collective, so another thread is left to do that.
        last = threading.Thread(target=_outlive, args=([self._gloo, self._store], self._pending), daemon=True)
        del self._gloo, self._store, self._pending
        last.start()
        last.join(POLL_SECONDS)

    def connect(self, device: str) -> None:
        """Set NCCL up. That can't be interrupted, so it is done only when all learners are known to be there."""
        if device == "cuda" and self._nccl is None:
            first = torch.zeros(1, device=device)
            self.all_gather(None)
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=self.timeout)
            store = distributed.PrefixStore("nccl", self._store)
            self._nccl = distributed.ProcessGroupNCCL(store, self.rank, self.world_size, options)
            self.all_reduce(first).item()

    def _broadcast_tensor(self, values: Tensor) -> Tensor:
        """Overwrite `values` with rank 0's, and return them."""
        self._finish(self._gloo.broadcast([values], self._sending))
        return values

    def _finish(self, work: Any) -> None:
        """Wait in short spells, so that Ctrl-C is heard, and for as long as the learner at fault is only busy."""
        self._pending, since = work, time.monotonic()
        seen: list[str] = []
        while not _done_soon(work):
            before, seen = seen, self._reports()
            if any(now != then and now.endswith(f" {BUSY}") for then, now in zip(before, seen, strict=False)):
                since = time.monotonic()
            elif time.monotonic() - since > max(self.timeout, 4 * POLL_SECONDS):
                raise self._hang_error(seen)
        self._pending = None

    def _report(self, thread: int) -> None:
        """Keep writing to the store whether this learner waits or is busy, or else the stack of its `thread`."""
        with suppress(RuntimeError, AttributeError):  # the store has gone
            for count in itertools.count():
                if self._pending is not None:
                    doing = WAITING
                elif self._compiling or not self._under_watchdog:
                    doing = BUSY
                else:
                    doing = "".join(traceback.format_stack(sys._current_frames().get(thread), limit=6))
                self._store.set(f"doing/{self.rank}", f"{count} {doing}")
                if self._closed.wait(POLL_SECONDS / 2):
                    return

    def _reports(self) -> list[str]:
        with _contact():
            return [
                each.decode() for each in self._store.multi_get([f"doing/{rank}" for rank in range(self.world_size)])
            ]

    def _hang_error(self, before: list[str]) -> RunError:
        """Return the error that names the learner at fault: one whose reports have stopped, or show a stack."""
        time.sleep(2 * POLL_SECONDS)
        reports = [now.partition(" ")[2] * (now != then) for then, now in zip(before, self._reports(), strict=True)]
        rank = next((rank for rank, doing in enumerate(reports) if doing not in (WAITING, BUSY)), None)
        name, where = ("A learner", "") if rank is None else (f"Learner {rank}", reports[rank])
        return RunError(
            f"{name} hangs: the others waited {self.timeout:g} s for it. If it is only slow, raise learner_timeout."
            f"\n{where}".rstrip()
        )


def _as_tensor(value: Any) -> Tensor:
    return torch.frombuffer(encode(value), dtype=torch.uint8)


def _done_soon(work: Any) -> bool:
    """Wait a moment for a collective, and return whether it has finished."""
    with suppress(RuntimeError):
        return work.wait(timedelta(seconds=POLL_SECONDS))
    with _contact():
        return work.is_completed() and work.wait()  # raises again, unless only the spell had run out


def _outlive(held: list[Any], work: Any) -> None:
    """Keep the objects in `held` alive until the collective `work` has ended, and then drop them."""
    with suppress(RuntimeError):
        if work is not None:
            work.wait()
    held.clear()


@contextmanager
def _contact() -> Iterator[None]:
    """Turn torch.distributed's errors into `LostContact`."""
    try:
        yield
    except RuntimeError as error:
        raise LostContact(f"The learners lost contact: {str(error).splitlines()[0]}") from None
