"""Dividing a machine's cores among the processes of a run. It imports no PyTorch, as Ray's actors don't."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

CORES_VARIABLE = "HOTLAP_WORKER_CORES"


def usable_cores() -> int:
    """Return how many cores this process may use, which is its share in a run of several processes."""
    if CORES_VARIABLE in os.environ:
        return int(os.environ[CORES_VARIABLE])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def divide_cores(workers: int, learners: int = 1) -> tuple[int, int]:
    """Return the cores of each learner and of each worker. Learners get what an even division leaves over."""
    each = max(1, usable_cores() // (workers + learners))
    return max(1, (usable_cores() - workers * each) // learners), each


@contextmanager
def using_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while, as for processes that are started meanwhile."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
