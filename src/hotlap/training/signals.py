"""Ctrl-C, SIGTERM and SIGHUP, held back until the run can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none


class StopRequest:
    """The first signal is noted, and a second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.deferring = False  # Until there is something to lose, even the first signal stops at once.

    def is_requested(self) -> bool:
        return self.signal is not None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals within this block, and then give them back to the handlers that had them."""
        wanted = [signal.SIGINT, signal.SIGTERM]
        if SIGHUP is not None and signal.getsignal(SIGHUP) != signal.SIG_IGN:  # nohup asks for it to be ignored
            wanted.append(SIGHUP)
        in_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._handle) for number in wanted if in_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def stop(self) -> NoReturn:
        raise (
            KeyboardInterrupt if self.signal is None or self.signal == signal.SIGINT else SystemExit(128 + self.signal)
        )

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == SIGHUP:
            _leave_closed_terminal()
        # Schedulers and shells may signal both a process and its group, so only Ctrl-C counts as insisting.
        insisting = self.signal is not None and number == signal.SIGINT
        self.signal = number
        if insisting or not self.deferring:
            self.stop()


def _leave_closed_terminal() -> None:
    """Send output nowhere if its terminal is gone, so that an environment's `print` can't cut the iteration short."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), descriptor)
