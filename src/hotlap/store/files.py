"""Writes that either happen whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hotlap.errors import ConfigError, RunError

SCRATCH_PREFIX = ".writing-"


class WriteError(RunError):
    """A file that could not be written, as on a full disk. Its `__cause__` is the system's error."""


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or flat folder, which takes the place of `path` once it is safely on disk."""
    try:
        scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=path.parent))
        try:
            draft = scratch / path.name
            yield draft
            for written in (*(draft.iterdir() if draft.is_dir() else ()), draft):
                flush(written)
            draft.replace(path)
            flush(path.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise WriteError(f"Can't write {path}: {reason(error)}.") from error


def reason(error: OSError) -> str:
    """Return the error's cause in one line. Some libraries give only a message, and no error number."""
    return error.strerror or str(error).strip().partition("\n")[0]


def flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link_or_copy(source: str, copy: str) -> None:
    """Give a file that never changes a second name. Some file systems have no links, and get a copy."""
    try:
        os.link(source, copy)
    except OSError:
        flush(Path(shutil.copyfile(source, copy)))


def prepare_output(path: Path) -> None:
    """Fail now, before any work, if a file can't be written there."""
    try:
        if path.is_dir():
            raise ConfigError(f"{path} is a folder. Give a file name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(f"Can't write {path}: {error.strerror}.") from None
