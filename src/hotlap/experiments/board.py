"""One progress display for several runs."""

import time
from typing import TYPE_CHECKING

from hotlap.experiments.jobs import Advanced
from hotlap.training.display import Display, clock_time, short_number

if TYPE_CHECKING:
    from rich.console import RenderableType

MAX_ROWS = 16


class Board:
    """Shows a row for each run that is training, beneath a count of those that have ended."""

    def __init__(self, display: Display, noun: str, ended: int, total: int) -> None:
        self._display, self._noun, self._ended, self._total = display, noun, ended, total
        self._rows: dict[str, Advanced | None] = {}
        self._started = time.monotonic()

    def show(self, name: str, progress: Advanced | None = None) -> None:
        """Add a run's row, or bring it up to date."""
        self._rows = self._rows | {name: progress}  # It is replaced whole, since another thread draws it.
        if progress is not None and self._display.wants_line():
            rows = (
                f"{name} {_share(row):.0%} return {short_number(row.training_return)}" for name, row in self._shown()
            )
            self._display.say("  |  ".join([self._count(), *rows]))

    def remove(self, name: str, ended: bool) -> None:
        self._rows = {other: row for other, row in self._rows.items() if other != name}
        self._ended += ended

    def panel(self) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        table = Table.grid(padding=(0, 2))
        for justify in ("left", "left", "right", "right", "left"):
            table.add_column(justify=justify)
        for name, row in self._shown():
            bar, rate = ProgressBar(1, _share(row), width=20), f"{row.steps_per_second:,.0f} steps/s"
            table.add_row(name, bar, f"{_share(row):.0%}", rate, f"return {short_number(row.training_return)}")
        return Group(self._count(), table)

    def _shown(self) -> list[tuple[str, Advanced]]:
        return [(name, row or Advanced(0, 1, 0, None, None)) for name, row in self._rows.items()][:MAX_ROWS]

    def _count(self) -> str:
        return (
            f"{self._ended} of {self._total} {self._noun} ended  {clock_time(time.monotonic() - self._started)} elapsed"
        )


def _share(row: Advanced) -> float:
    return min(1.0, row.step / row.steps)
