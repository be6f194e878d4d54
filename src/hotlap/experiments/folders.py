"""Making the folder of several runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field

from hotlap.config.overrides import yaml_path
from hotlap.config.run_config import NO_TARGET
from hotlap.errors import ConfigError
from hotlap.experiments.calls import remember
from hotlap.store.creating import numbered_paths, require_unused
from hotlap.store.experiments import Record
from hotlap.store.folder import LOCK, RunFolder

Out = Annotated[str, Field(min_length=1)] | None


@contextmanager
def created(out: Out, record: Record) -> Iterator[Path]:
    """Make the folder with its record, and hold its lock. An error before any run has started leaves nothing."""
    target = "data" if record.call["target"] == NO_TARGET else str(record.call["target"])
    folder, is_new = _made(out, path.parent.name if (path := yaml_path(target)) else target.strip("<>"))
    try:
        with RunFolder(folder).locked():
            require_unused(folder)  # Another call may have come since the last look.
            remember(record)
            record.write(folder)
            try:
                yield folder
            except ConfigError:
                if {each.name for each in folder.iterdir()} == {LOCK, record.FILE}:
                    (folder / record.FILE).unlink()
                    (folder / LOCK).unlink()
                raise
    finally:
        with suppress(OSError):  # It is only removed if it is empty.
            if is_new:
                folder.rmdir()


def _made(out: Out, name: str) -> tuple[Path, bool]:
    """Return the folder, and whether this call made it. Without `out`, its own name begins with `name`."""
    for path in numbered_paths(name) if out is None else [Path(out).expanduser()]:
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(f"Can't create {path}: {error.strerror}.") from None
        return path, True
    require_unused(path)
    return path, False
