"""Lets a run watch the copies of an environment being made, so that it can stop before they fill the memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from hotlap.envs.spec import Spec


class CopyWatcher(Protocol):
    """Is told of the copies as they are made. Either method may raise, to refuse further ones."""

    def described(self, spec: Spec) -> None:
        """Take note of the spec of a single copy."""

    def made(self, copies: int) -> None:
        """Take note of how many copies there are by now."""


_watcher: ContextVar[CopyWatcher | None] = ContextVar("watcher of copies", default=None)


@contextmanager
def watching_copies(watcher: CopyWatcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def describe_copy(spec_of_one: Callable[[], Spec]) -> None:
    if (watcher := _watcher.get()) is not None:
        watcher.described(spec_of_one())


def further_copies(copies: int, spec_of_one: Callable[[], Spec]) -> Iterator[None]:
    """Yield once for each copy after the first, which the caller then makes, and keep any watcher informed."""
    if (watcher := _watcher.get()) is not None:
        watcher.made(1)
    for made in range(2, copies + 1):
        yield
        if made == 2:  # only now is it known that the factory makes copies, and doesn't return one batch again
            describe_copy(spec_of_one)
        if watcher is not None:
            watcher.made(made)
