"""Time by stage, measured from outside: it wraps the methods of live objects, so training itself has no timers."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from hotlap.accel.compiler import Compiler

MAX_EVENTS = 200_000


class Stopwatch:
    """Adds up the seconds of each stage. They leave out compiling, and any other stage that runs within it."""

    def __init__(self, device: str, compiler: Compiler) -> None:
        self._on_cuda, self._compiler = device == "cuda", compiler
        self.seconds: dict[str, float] = defaultdict(float)
        self._events: list[tuple[str, float, float]] = []
        self._inner = 0.0

    def now(self) -> float:
        if self._on_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - self._compiler.seconds

    def clear(self) -> None:
        self.seconds.clear()
        self._events.clear()

    def watch(self, stage: str, owner: object, *methods: str) -> None:
        """Count the time in these methods of `owner` towards `stage`. A method that it lacks is passed over."""
        for name in methods:
            if callable(method := getattr(owner, name, None)):
                setattr(owner, name, self.timed(stage, method))

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started, outer, self._inner = self.now(), self._inner, 0.0
            result = function(*arguments, **keywords)
            elapsed = self.now() - started
            self.seconds[stage] += elapsed - self._inner
            self._inner = outer + elapsed
            if len(self._events) < MAX_EVENTS:
                self._events.append((stage, started, elapsed))
            return result

        return call

    def chrome_trace(self) -> dict[str, Any]:
        origin = min((started for _, started, _ in self._events), default=0.0)
        events = [
            {"name": stage, "ph": "X", "pid": 0, "tid": 0, "ts": 1e6 * (started - origin), "dur": 1e6 * elapsed}
            for stage, started, elapsed in self._events
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}
