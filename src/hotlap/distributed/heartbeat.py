"""How slow work, such as reading a data set, tells the process that waits for it that it has not hung."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[], None]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)  # a child must not write to its parent's connections


def beat() -> None:
    """Report that one more piece of the work is finished, which renews `worker_timeout` and `learner_timeout`.

    Call it from the thread that makes the environment, and never from a loop that only waits.
    """
    for listener in _listeners:
        listener()


@contextmanager
def listening(listener: Callable[[], None]) -> Iterator[None]:
    """Within this, every `beat` calls `listener`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
