"""Writing a run's metrics, to metrics.jsonl and as TensorBoard events."""

import io
import json
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_json
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from hotlap.store.files import written_atomically
from hotlap.store.folder import METRICS

# TensorBoard's checksum is pure Python, and would take longer than a fast iteration.
EVENT_SECONDS = 0.25

Metrics = Mapping[str, float | None]
T = TypeVar("T")


def renamed(metrics: Mapping[str, T], taken: Collection[str], prefix: str) -> dict[str, T]:
    """Return a user's metrics, with `prefix` before each name that hotlap has taken, so that both are kept."""
    if metrics.keys().isdisjoint(taken):
        return {**metrics}
    kept = {}
    for name, value in metrics.items():
        if name in taken:
            while (name := prefix + name) in taken or name in metrics:
                pass
        kept[name] = value
    return kept


def mend_log(path: Path, step: int) -> None:
    """Keep only the whole lines up to `step`. A crash, a full disk or a broken copy may have cut one anywhere."""
    if not path.is_file():
        path.unlink(missing_ok=True)  # a link that leads nowhere
        return
    end, in_place = 0, not path.is_symlink()  # in someone else's run, a link could lead to any of the user's files
    for start, line in _whole_lines(path, step):
        in_place &= start == end and line.endswith(b"\n")
        end = start + len(line)
    if not in_place:
        with written_atomically(path) as draft, draft.open("wb") as file:
            file.writelines(line.rstrip() + b"\n" for _, line in _whole_lines(path, step))
    elif end < path.stat().st_size:
        os.truncate(path, end)


def _whole_lines(path: Path, step: int) -> Iterator[tuple[int, bytes]]:
    """Yield each undamaged line up to `step`, after its offset in the file."""
    start = 0
    with path.open("rb") as file:
        for line in file:
            try:
                wanted = json.loads(line)["step"] <= step
            except (ValueError, KeyError, TypeError, RecursionError):
                wanted = False
            if wanted:
                yield start, line
            start += len(line)


class _WholeWrites(io.FileIO):
    """An unbuffered file. A nearly full disk takes part of a write, and reports the error only at the next."""

    def write(self, content: Any) -> int:
        rest = content
        while rest:
            rest = rest[super().write(rest) :]
        return len(content)


class MetricsLog:
    """Writes a line for every iteration, and a few times a second an event with each metric's latest value."""

    def __init__(self, folder: Path, step: int) -> None:
        """Continue from a checkpoint taken at `step`, dropping what was logged after it."""
        mend_log(folder / METRICS, step)
        with ExitStack() as files:
            self._lines = files.enter_context(_WholeWrites(folder / METRICS, "ab"))
            name = f"events.out.tfevents.{time.time_ns()}.hotlap"
            self._events = RecordWriter(files.enter_context(_WholeWrites(folder / name, "xb")))
            self._write(Event(file_version="brain.Event:2"))
            # This hides the later, stale points of earlier files.
            self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))
            self._files = files.pop_all()
        self._pending: Metrics | None = None
        self._next_event = 0.0

    def append(self, metrics: Metrics) -> None:
        """A number that is not finite is written as null."""
        self._lines.write(to_json(metrics, inf_nan_mode="null", ensure_ascii=True) + b"\n")
        self._pending = metrics if self._pending is None else {**self._pending, **metrics}  # Some come only rarely.
        if time.monotonic() >= self._next_event:
            self.flush()

    def flush(self) -> None:
        if self._pending is not None:
            event = Event(step=self._pending["step"])
            for name, value in self._pending.items():
                if value is not None and math.isfinite(value) and name != "step":
                    event.summary.value.add(tag=name, simple_value=value)
            self._write(event)
            self._pending, self._next_event = None, time.monotonic() + EVENT_SECONDS

    def close(self) -> None:
        self._files.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._events.write(event.SerializeToString())
