"""Importing PyTorch and the rest of hotlap without the garbage collector, which would take a tenth of the time."""

import atexit
import gc
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def quick_imports(for_good: bool = False) -> Iterator[None]:
    """Pause the garbage collector, and afterwards count every object as old, so that it is seldom searched.

    With `for_good` they are never searched again, which also saves the longest search, at the interpreter's exit. That
    is for the command line, before any of the user's code has run, since such objects are never finalised.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
            atexit.unregister(_flush_open_files)
            atexit.register(_flush_open_files)
        elif not gc.get_freeze_count():  # What the program itself has frozen must stay so.
            gc.freeze()
            gc.unfreeze()  # This moves them to the oldest generation.
        if enabled:
            gc.enable()


def _flush_open_files() -> None:
    """A frozen object, such as Gymnasium's registry, may keep a user's module alive, and so its files from closing."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # It may be closed already.
                if each.writable():
                    each.flush()
