"""Progress for people: a live panel on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from hotlap.config.run_config import NO_TARGET, RunConfig
from hotlap.envs.spec import MASK
from hotlap.errors import escaped
from hotlap.evaluation.held_out import ERROR
from hotlap.nn.policy import Policy
from hotlap.store.metrics import Metrics

if TYPE_CHECKING:
    from rich.console import Console, Group, RenderableType

LINE_SECONDS = 5.0
NOT_IN_PANEL = (
    "step",
    "seconds",
    "steps_per_second",
    "compile_seconds",
    "episodes",
    "updates",
    "skipped_updates",
    "skipped_in_a_row",
)


class _ForgivingStream:
    """Escapes what the stream can't encode, and drops what it can't take.

    A reader that went away, a closed terminal or a full log file is no reason to stop training.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Display:
    """Writes a run's progress to a stream. With no stream, it shows nothing."""

    def __init__(self, stream: TextIO | None) -> None:
        self._console = None if stream is None else _console_on(stream)
        self._metrics: Metrics = {}
        self._total, self._offline = 0, False
        self._next_line = 0.0

    def say(self, message: str) -> None:
        if self._console is not None:
            self._console.print(escaped(message), soft_wrap=True)

    def announce(self, config: RunConfig, policy: Policy, folder: Path) -> None:
        """Say what is about to be trained, where and how."""
        self._offline = config.offline
        shown = ["device", "threads", "precision", "compile"]
        usual = {"learners": 1, "workers": 0, "cluster": None}
        shown += [key for key, value in usual.items() if getattr(config, key) != value]
        subject = "on data" if config.target == NO_TARGET else config.target or "your environment"
        self.say(
            f"Training {subject} with {config.algo.name} in {folder} "
            f"({' '.join(f'{key}={getattr(config, key)}' for key in shown)})"
        )
        if len(policy.spec.observations.keys() - {MASK}) > 1:
            self.say(_readers(policy))
        if config.compile != "off":
            self.say("The first iteration includes compiling, which is cached for next time and left out of the rates.")

    @contextmanager
    def showing(self, step: int, total: int) -> Iterator[None]:
        self._metrics, self._total = {"step": step}, total
        with self.live(self._panel):
            yield

    @contextmanager
    def live(self, panel: "Callable[[], RenderableType]") -> Iterator[None]:
        """On a terminal, keep drawing the panel below whatever is said."""
        if self._console is None or not self._console.is_interactive:
            yield
            return
        from rich.live import Live

        with Live(console=self._console, get_renderable=panel, refresh_per_second=2):
            yield

    def wants_line(self, urgent: bool = False) -> bool:
        """Tell whether it is time for a line of progress, which only a stream that is no terminal gets."""
        if self._console is None or self._console.is_interactive or not (urgent or time.monotonic() >= self._next_line):
            return False
        self._next_line = time.monotonic() + LINE_SECONDS
        return True

    def update(self, metrics: Metrics, last: bool) -> None:
        if self._console is None:
            return
        evaluated = metrics.get("eval_return_mean")
        self._metrics = {**metrics, **self._metrics, **metrics}  # Those that this iteration lacks stay, at the end.
        if self.wants_line(urgent=last or evaluated is not None):
            evaluation = "" if evaluated is None else f"  evaluation {short_number(evaluated)}"
            label, name = ("held-out error", ERROR) if self._offline else ("return", "return_mean")
            self.say(f"{self._pace()}  {label} {short_number(self._metrics.get(name))}{evaluation}")

    def _pace(self) -> str:
        step, seconds, rate = (self._metrics.get(name) or 0 for name in ("step", "seconds", "steps_per_second"))
        text = f"step {step:,}/{self._total:,}"
        if rate:
            left = max(self._total - step, 0) * seconds / step
            text += f"  {rate:,.0f} steps/s  {clock_time(seconds)} elapsed  {clock_time(left)} left"
        return text

    def _panel(self) -> "Group":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        metrics = self._metrics
        cells = [
            (name, short_number(value))
            for name, value in metrics.items()
            if name not in NOT_IN_PANEL and "/" not in name
        ]
        table = Table.grid(padding=(0, 2))
        for _ in range(2):
            table.add_column(style="dim")
            table.add_column(justify="right", min_width=10)
        half = (len(cells) + 1) // 2
        for left, right in zip(cells[:half], [*cells[half:], ("", "")], strict=False):
            table.add_row(*left, *right)
        bar = ProgressBar(total=self._total, completed=metrics["step"] or 0, width=64)
        return Group(Group(bar, ""), self._pace(), table)


def _console_on(stream: TextIO) -> "Console":
    from rich.console import Console  # A quiet run is spared the time that rich takes to import.

    file: Any = _ForgivingStream(stream)
    return Console(file=file, markup=False, highlight=False, emoji=False)


def _readers(policy: Policy) -> str:
    """Say who reads which observation groups, since the actor must do without the others once it is deployed."""
    unread = [name for name in policy.spec.observations if name not in (*policy.groups, MASK)]
    text = f"The actor reads {', '.join(policy.actor_groups)}. The critic reads {', '.join(policy.critic_groups)}."
    return text + f" Neither reads {', '.join(unread)}." * bool(unread)


def short_number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
