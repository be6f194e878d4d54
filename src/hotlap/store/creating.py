"""Making a run folder, so that a kill at any moment leaves either a whole run or a place that `train` accepts."""

import itertools
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from os import fsencode
from pathlib import Path

from hotlap.errors import ConfigError, RunError
from hotlap.store.files import SCRATCH_PREFIX, flush
from hotlap.store.folder import LOCK, MARKER, OWN_NAMES, Marker, RunFolder, writing_to

# The marker's name until all else is written. It shows that the files beside it belong to a start that was cut short.
PENDING = f"{MARKER}.starting"

Fill = Callable[[RunFolder], None]


def create_run(path: Path, marker: Marker, fill: Fill) -> RunFolder:
    """Make a run at `path`, which is new or empty. `fill` writes its config and its first checkpoint."""
    require_unused(path)
    if path.exists():  # it may be a mount point, a link or the working folder, so it can't be replaced
        return _create_inside(path, marker, fill)
    folder = _create_beside([path], path, marker, fill)
    for draft in path.parent.glob(f"{_draft_prefix(path)}*"):  # of starts that were killed
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def create_numbered_run(target: str | None, marker: Marker, fill: Fill) -> RunFolder:
    """Make a run at runs/NAME-TIME or, if another run has taken that, at the first free runs/NAME-TIME-N."""
    first = next(paths := numbered_paths(target))
    return _create_beside(itertools.chain([first], paths), first, marker, fill)


def numbered_paths(target: str | None) -> Iterator[Path]:
    """Yield runs/NAME-TIME, and then runs/NAME-TIME-N without end."""
    name = re.sub(r"[^\w.-]+", "-", (target or "run").rpartition(":")[2]) + time.strftime("-%Y%m%d-%H%M%S")
    yield Path("runs", name)
    yield from (Path("runs", f"{name}-{number}") for number in itertools.count(2))


def require_unused(path: Path) -> None:
    """Refuse a path that holds anything but an empty folder, or the remains of a start that was cut short."""
    with _creating(path):
        used = path.exists() and (not path.is_dir() or not _is_vacant(path))
    if used:
        raise _taken(path)


def _is_vacant(folder: Path) -> bool:
    names = {each.name for each in folder.iterdir()} - {LOCK}
    if PENDING in names:
        return all(name in {PENDING, *OWN_NAMES} - {MARKER} or name.startswith(SCRATCH_PREFIX) for name in names)
    return not names


def _create_beside(paths: Iterable[Path], first: Path, marker: Marker, fill: Fill) -> RunFolder:
    """Write the run in a hidden folder, and rename that to the first of `paths` that is free."""
    draft = first.parent / f"{_draft_prefix(first)}{secrets.token_hex(4)}"
    try:
        with _creating(first):
            draft.mkdir(parents=True)
        _write(draft, first, marker, fill)
        for path in paths:
            if not path.exists():
                try:
                    draft.rename(path)  # of two runs that try at once, only one succeeds
                except OSError as error:
                    if not path.exists():
                        raise ConfigError(f"Can't create a run in {path}: {error.strerror}.") from None
                else:
                    with writing_to(path):
                        flush(path.parent)
                    return RunFolder(path)
        raise _taken(first)
    except RunError:
        if first.exists() and not draft.exists():  # the run that came first has cleared this draft away
            raise _taken(first) from None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _create_inside(path: Path, marker: Marker, fill: Fill) -> RunFolder:
    folder = RunFolder(path)
    with folder.locked():
        require_unused(path)  # another run may have come and gone since the last look
        try:
            with _creating(path):
                _clear(path)
            _write(path, path, marker, fill)
        except BaseException:
            with suppress(OSError):
                if not (path / MARKER).exists():
                    _clear(path)
                    (path / LOCK).unlink()
            raise
    return folder


def _write(place: Path, path: Path, marker: Marker, fill: Fill) -> None:
    """Write the run's files in `place`, with the marker last. Errors name `path`, which the user knows."""
    with writing_to(path, ""):
        (place / PENDING).write_text(marker.text())
        flush(place / PENDING)
        fill(RunFolder(place))
        (place / PENDING).replace(place / MARKER)
        flush(place)


def _clear(folder: Path) -> None:
    """Remove what an unfinished start wrote. The PENDING file goes last, as this too can be killed midway."""
    for path in folder.iterdir():
        if path.name in OWN_NAMES or path.name.startswith(SCRATCH_PREFIX):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    (folder / PENDING).unlink(missing_ok=True)


def _draft_prefix(path: Path) -> str:
    return f"{SCRATCH_PREFIX}{zlib.crc32(fsencode(path.name)):08x}-"  # the name itself could make it too long


def _taken(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} already exists, and hotlap never overwrites. Choose another `out`, or continue a run with "
        "`hotlap resume`."
    )


@contextmanager
def _creating(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Can't create a run in {path}: {error.strerror}.") from None
