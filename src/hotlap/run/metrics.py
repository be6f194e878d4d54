"""metrics.jsonl and TensorBoard events."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from hotlap.run.folder import METRICS

# TensorBoard's checksum is pure Python, and would take a tenth of a fast iteration.
EVENT_SECONDS = 0.25

Metrics = Mapping[str, float | None]


class MetricsLog:
    """Writes a line for every iteration, and an event for the latest one a few times a second."""

    def __init__(self, folder: Path, step: int, size: int) -> None:
        """Continue from a checkpoint taken at `step`, when the file had `size` bytes, dropping what came after it."""
        self._lines = (folder / METRICS).open("ab", buffering=0)
        self.size = self._lines.truncate(min(size, self._lines.tell()))
        self._events = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}.hotlap").open("wb", buffering=0))
        self._write(Event(file_version="brain.Event:2"))
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))  # hides later, stale points
        self._pending: Metrics | None = None
        self._next_event = 0.0

    def append(self, metrics: Metrics) -> None:
        finite = {
            name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()
        }
        line = json.dumps(finite).encode() + b"\n"
        self.size += len(line)
        while line:  # a nearly full disk takes part of a write, and reports the error at the next
            line = line[self._lines.write(line) :]
        self._pending = finite
        if time.monotonic() >= self._next_event:
            self.flush()

    def flush(self) -> None:
        if self._pending is not None:
            event = Event(step=self._pending["step"])
            for name, value in self._pending.items():
                if value is not None and name != "step":
                    event.summary.value.add(tag=name, simple_value=value)
            self._write(event)
            self._pending, self._next_event = None, time.monotonic() + EVENT_SECONDS

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._events.write(event.SerializeToString())
