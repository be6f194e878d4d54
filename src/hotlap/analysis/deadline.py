"""A time limit on calls into a user's environment, which runs in this process and may never return."""

import faulthandler
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

GRACE_SECONDS = 5.0  # for closing, once a call has been interrupted
RENEWAL = 0.05  # the share of the limit after which the timers are set anew, as doing so for each call would be slow


class Overdue(BaseException):
    """Like KeyboardInterrupt, it is no Exception, so that an environment which retries on errors lets it through."""


class Deadline:
    """Interrupts a call that takes over `seconds`, with Overdue.

    Only a signal can do that, so it takes the main thread, a system with SIGALRM and code that returns to Python.
    Failing those, the process prints where it is stuck and exits with status 1.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self.call, self._renewed = seconds, "", -float("inf")
        self.missed: tuple[str, str] | None = None  # the first call that ran out of time, and where it was then
        self._signals = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        if self._signals:
            self._previous = signal.signal(signal.SIGALRM, self._interrupt), signal.getitimer(signal.ITIMER_REAL)
        return self

    def begin(self, call: str) -> None:
        """Start the clock for the call that is described."""
        self.call, now = call, time.monotonic()
        if self.missed is None and now - self._renewed > RENEWAL * self.seconds:
            self._renewed, limit = now, (1 + RENEWAL) * self.seconds
            if self._signals:
                signal.setitimer(signal.ITIMER_REAL, limit, GRACE_SECONDS)
            with suppress(OSError, AttributeError, RuntimeError):  # there may be no standard error to write to
                faulthandler.dump_traceback_later(limit + 3 * GRACE_SECONDS, exit=True, file=sys.__stderr__ or 2)

    def __exit__(self, *_: Any) -> None:
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, *self._previous[1])
            signal.signal(signal.SIGALRM, self._previous[0] or signal.SIG_DFL)
        faulthandler.cancel_dump_traceback_later()

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self.missed is None:
            self.missed = (
                self.call,
                f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "an unknown line",
            )
        raise Overdue
