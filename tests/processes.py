"""Finding out what a run has left behind. It reads /proc."""

import gc
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

from hotlap.distributed.collectives import LOOPBACK, open_store


def children(pid):
    found = set()
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found |= set(map(int, path.read_text().split()))
    return found


def descendants(pid):
    return set().union(*({child} | descendants(child) for child in children(pid)))


def gone(pids, seconds=10):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + seconds
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, pids))


def held():
    return children(os.getpid()), len(list(Path("/proc/self/fd").iterdir())), set(Path("/dev/shm").iterdir())


@pytest.fixture(autouse=True)
def nothing_leaks():
    open_store(LOOPBACK)  # the first one opens a pipe for good
    before = held()
    yield
    deadline = time.monotonic() + 60
    while not held()[2] <= before[2] and time.monotonic() < deadline:  # a test beside this one may be using some
        time.sleep(0.1)
    if held()[1] > before[1]:
        gc.collect()  # an exception may still hold sockets
    processes, descriptors, shared = held()
    assert processes <= before[0] and descriptors <= before[1] and shared <= before[2]
