"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Callable

import typer

from hotlap.cli import analysis, policies, training
from hotlap.errors import ConfigError, HotlapError, RunError, escaped

UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)

app = typer.Typer(
    help="Train reinforcement-learning policies, fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "list": training.list_recipes,
    "train": training.train,
    "sweep": training.sweep,
    "resume": training.resume,
    "eval": policies.evaluate,
    "play": policies.play,
    "export": policies.export,
    "mjai": policies.mjai,
    "profile": analysis.profile,
    "check": analysis.check,
    "report": analysis.report,
}
for name, function in COMMANDS.items():
    app.command(name)(function)


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(escaped(message), file=sys.stderr)  # which is looked up each time, as the live display replaces it


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(f"Warning: {record.getMessage()}")


def _run_command() -> None:
    """Run the command, and report a full disk or a read-only folder as one error, wherever it was met."""
    try:
        try:
            app(prog_name="hotlap")
        except SystemExit as end:
            if not end.code and sys.argv[1:2] not in (
                ["train"],
                ["sweep"],
                ["resume"],
            ):  # whose progress is not their result
                with contextlib.suppress(BrokenPipeError):
                    print(end="", flush=True)
            raise
    except OSError as error:
        # tempfile gives up with the second, after trying to write in each of its folders.
        if error.errno not in UNWRITABLE and "No usable temporary directory" not in str(error):
            raise
        raise RunError(f"{error.strerror}{f': {error.filename}' if error.filename else ''}.") from None


def _drop_unwritable_output() -> None:
    """Discard output that can't be written. Python would try again on its way out, and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream is not None:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> None:
    logger = logging.getLogger("hotlap")
    logger.addHandler(_WarningPrinter(logging.WARNING))
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for names that it can't encode
    try:
        _run_command()
    except HotlapError as error:
        _tell(f"Error: {error}")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    finally:
        _drop_unwritable_output()
