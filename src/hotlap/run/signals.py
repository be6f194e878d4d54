"""Ctrl-C and SIGTERM, held back until the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn


class StopRequest:
    """The first signal is noted, and a second one stops at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.deferring = False  # until there is something to lose, even the first stops at once

    @contextmanager
    def listening(self) -> Iterator[None]:
        wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in wanted}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def stop(self) -> NoReturn:
        raise SystemExit(128 + signal.SIGTERM) if self.signal == signal.SIGTERM else KeyboardInterrupt

    def _handle(self, number: int, _: FrameType | None) -> None:
        # Schedulers may send SIGTERM to both a process and its group, so only Ctrl-C counts as insisting.
        insisting = self.signal is not None and number == signal.SIGINT
        self.signal = number
        if insisting or not self.deferring:
            self.stop()
