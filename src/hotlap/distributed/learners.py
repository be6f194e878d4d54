"""Starting the other learners, or joining those that torchrun started. The caller's process is rank 0."""

import itertools
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from hotlap.distributed.collectives import JOINING, DistributedGroup, LostContact, open_store
from hotlap.distributed.messages import encode, encode_user_code
from hotlap.distributed.processes import CLOSE_SECONDS, WorkerGroup
from hotlap.distributed.requests import preparation, run_function
from hotlap.ops.randomness import derive_seed

GRACE_SECONDS = 1.0  # for rank 0 to notice a failure by itself
REACHING = timedelta(seconds=30)

_joins = itertools.count()


class _Interrupted(BaseException):
    """Raised in rank 0 when another has failed. An environment or the compiler might catch an `Exception`."""


def torchrun_world_size() -> int:
    """Return the number of processes that torchrun started, or 1 without torchrun."""
    return int(os.environ["WORLD_SIZE"]) if distributed.is_available() and distributed.is_torchelastic_launched() else 1


@contextmanager
def torchrun_group(timeout: float) -> Iterator[DistributedGroup]:
    """Join the processes that torchrun started, and yield their group."""
    store, rank, world_size = next(distributed.rendezvous("env://", timeout=JOINING))
    attempt = f"hotlap/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_joins)}"  # the store outlives runs
    with closing(DistributedGroup(distributed.PrefixStore(attempt, store), rank, world_size, None, timeout)) as group:
        yield group


@contextmanager
def spawned_group(
    start_workers: Callable[[], WorkerGroup],
    world_size: int,
    host: str,
    timeout: float,
    seed: int,
    job: Callable[[DistributedGroup], Any],
) -> Iterator[DistributedGroup]:
    """Start the learners of ranks 1 and up, which each run `job(group)`, and yield the group as rank 0.

    `host` is this machine's address. If one of them fails, its error replaces whatever error that causes here.
    """
    encode_user_code("environment's factory, encoder or algorithm", job)  # to fail before any process starts
    with ExitStack() as stack:
        worker_group, ranks = start_workers(), range(1, world_size)
        stack.callback(worker_group.close, 0)
        worker_group.send(preparation(derive_seed(seed, "learner's globals", rank) for rank in ranks))
        worker_group.answers(lambda: False)
        store = open_store(host)
        worker_group.broadcast(encode(run_function(_reach, host, store.port)))  # while an error can still be heard
        worker_group.answers(lambda: False)
        worker_group.send(
            encode(run_function(_run_rank, host, store.port, rank, world_size, timeout)) for rank in ranks
        )
        group = DistributedGroup(store, 0, world_size, host, timeout)
        del store
        with _watching(worker_group, group):
            group.broadcast(lambda: job)
            yield group


def _reach(host: str, port: int) -> None:
    """Try the way to rank 0's store, so that a firewall gives an error and not a long wait."""
    distributed.TCPStore(host, port, timeout=REACHING, wait_for_workers=False)


def _run_rank(host: str, port: int, rank: int, world_size: int, timeout: float) -> None:
    """Join the group from a worker process, and run the job that rank 0 sends."""
    logging.getLogger("hotlap").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    logging.getLogger("hotlap.distributed.ray_actors").setLevel(logging.WARNING)  # but not about its collectors
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, port))  # sends nothing, but chooses the address that reaches rank 0
        own_host = route.getsockname()[0]
    store = distributed.TCPStore(host, port, timeout=JOINING, wait_for_workers=False)
    with suppress(LostContact), closing(DistributedGroup(store, rank, world_size, own_host, timeout)) as group:
        job: Any = group.receive()
        job(group)


@contextmanager
def _watching(worker_group: WorkerGroup, group: DistributedGroup) -> Iterator[None]:
    """Watch the other ranks from a thread, so that their failure also ends a wait on a GPU or in an environment."""
    failures: list[Exception] = []
    leaving, left, main = threading.Event(), threading.Event(), threading.main_thread()
    in_main = threading.current_thread() is main

    def watch() -> None:
        try:
            worker_group.answers(left.is_set)
        except Exception as error:
            if not left.is_set():
                failures.append(error)
                group.abort()
                if not leaving.wait(GRACE_SECONDS) and in_main:
                    signal.pthread_kill(main.ident or 0, signal.SIGURG)

    def interrupt(*_: object) -> None:
        if failures and not leaving.is_set():
            raise _Interrupted

    previous = signal.signal(signal.SIGURG, interrupt) if in_main else None
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    patience = CLOSE_SECONDS
    try:
        yield
        patience = group.timeout  # they are closing their environments
    except (LostContact, _Interrupted):
        leaving.set()
        watcher.join(2 * CLOSE_SECONDS)
        if not failures:
            raise
    except RuntimeError as error:
        if not failures or "NCCL" not in str(error):
            raise
    finally:
        leaving.set()
        if in_main:
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
        group.close()
        watcher.join(patience)
        left.set()
        watcher.join()
    if failures:
        raise failures.pop()  # a cycle through its traceback would keep sockets open
