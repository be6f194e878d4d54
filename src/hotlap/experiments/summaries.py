"""What seeds and sweeps both tell the user."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hotlap.distributed.jobs import Ended
from hotlap.errors import HotlapError, RunError
from hotlap.evaluation.intervals import estimate_mean
from hotlap.training.display import Display, short_number


@contextmanager
def saying_how_to_continue(folder: Path, display: Display) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        display.say(f"Stopped. Continue with: {resume_command(folder)}")
        raise


def resume_command(folder: Path) -> str:
    return f"hotlap resume {shlex.quote(str(folder))}"


def failure_of(end: Ended) -> HotlapError:
    """Return why a run ended without a result."""
    return end.error or RunError("It was stopped by a signal.")


def gist(error: HotlapError) -> str:
    """Return the line of an error that names its cause. In a traceback, that is the first after the last frame."""
    text = str(error)
    lines = text.rpartition('\n  File "')[2].splitlines()[1:] if text.startswith("Traceback") else text.splitlines()
    return next((line for line in lines if line[:1].strip()), "")


def with_interval(values: Sequence[float]) -> str:
    mean, low, high = map(short_number, estimate_mean(values))
    return mean if len(values) == 1 else f"{mean} (95% interval {low} to {high})"


def written(settings: Mapping[str, Any]) -> str:
    """Return settings as they would be typed."""
    return " ".join(f"{key}={typed(value)}" for key, value in settings.items())


def typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
