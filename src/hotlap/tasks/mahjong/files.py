"""Finding the MJAI logs in a folder."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from hotlap.distributed.heartbeat import beat
from hotlap.errors import ConfigError

# Only files with these endings are read from a folder.
SUFFIXES = (".json", ".jsonl", ".ndjson", ".mjson", ".mjai", ".log", ".gz")
OTHER_COMPRESSION = (".bz2", ".xz", ".zst", ".zip")
FEW_BYTES = 1_000_000


def log_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, and otherwise the logs below it, sorted by name.

    Links are followed, and keep their own names. Hidden files and folders are left out, and a file or folder that
    can be reached in several ways counts once.
    """
    try:
        if not path.is_dir():
            path.stat()
            yield path
            return
        # A link to a folder that holds `path` is a cycle, and would also bring in whatever lies beside the logs.
        seen, waiting = {_identity(above.stat()) for above in path.resolve().parents}, [path]
        while waiting:
            status = (entry := waiting.pop()).stat()
            beat()
            if _identity(status) in seen:
                continue
            if stat.S_ISDIR(status.st_mode):
                seen.add(_identity(status))
                names = sorted((each.name for each in entry.iterdir()), reverse=True)
                waiting += [entry / name for name in names if not name.startswith(".")]
            elif stat.S_ISREG(status.st_mode) and _is_log(entry):
                seen.add(_identity(status))
                yield entry
    except OSError as error:
        broken = isinstance(error, FileNotFoundError) and Path(error.filename).is_symlink()
        cause = "it is a link that leads nowhere" if broken else error.strerror
        raise ConfigError(f"Can't read {error.filename}: {cause}.") from None


def few_log_files(path: Path) -> list[Path]:
    """Return the logs below `path` if reading them all takes only a second or two, and otherwise none."""
    files, size = [], 0
    for file in log_files(path):
        files.append(file)
        if (size := size + max(file.stat().st_size, 2000)) > FEW_BYTES:  # Each file counts as a hand at least.
            return []
    return files


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _is_log(file: Path) -> bool:
    if file.suffix.lower() in OTHER_COMPRESSION and Path(file.stem).suffix.lower() in SUFFIXES:
        raise ConfigError(f"{file} is not compressed with gzip. Unpack it, or move it out of the folder.")
    return file.suffix.lower() in SUFFIXES
