"""The run folder."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

import filelock

from hotlap.errors import ConfigError
from hotlap.store.checkpoints import Checkpoints
from hotlap.store.files import WriteError, flush, link_or_copy, reason, written_atomically
from hotlap.store.migration import FORMAT

MARKER, CONFIG, METRICS, IMITATION, LOCK = "run.json", "config.yaml", "metrics.jsonl", "imitation", ".lock"
CHECKPOINTS, INPUTS, INPUT_COPIES, STAGES, START = "checkpoints", "inputs.json", "inputs", "stages", "start"
SCORES = "scores.json"
OWN_NAMES = (MARKER, CONFIG, METRICS, SCORES, IMITATION, CHECKPOINTS, INPUTS, INPUT_COPIES, STAGES, START)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Marker:
    """What run.json holds besides the format. A field is None where the file doesn't say."""

    id: str | None = None  # random, and shared by both stages. It ties the run to the user's record, wherever it moves.
    defaults: Mapping[str, str] | None = None  # from `Target.own_defaults`, to recognise the factory when it is given
    environment: str | None = None  # for a factory without a name, a label by which reports tell it from others

    def text(self) -> str:
        return json.dumps({"format": FORMAT, "hotlap": version("hotlap"), **asdict(self)})


class RunFolder:
    """The paths of one run. `open` checks that a folder is one, in a format that this release can read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / CHECKPOINTS)

    @classmethod
    def open(cls, run: PathLike) -> Self:
        path = Path(run).expanduser()
        if not path.is_dir():
            raise ConfigError(f"There is no run folder at {path}.")
        try:
            found = int(json.loads((path / MARKER).read_bytes())["format"])
        except (OSError, ValueError, KeyError, TypeError):
            inner = None if (path / MARKER).exists() else next(path.glob(f"*/{MARKER}"), None)
            hint = f" Name one of the runs inside it, such as {inner.parent}." if inner else ""
            raise ConfigError(f"{path} is not a hotlap run: it has no readable {MARKER}.{hint}") from None
        if found > FORMAT:
            raise ConfigError(f"{path} has format {found}, and this hotlap reads up to {FORMAT}. Upgrade hotlap.")
        return cls(path)

    def stage(self, name: str) -> "RunFolder":
        """Return the folder of a stage before the last, which is a run of its own."""
        return RunFolder(self.path / IMITATION if name == IMITATION else self.path / STAGES / name)

    @property
    def start(self) -> "RunFolder":
        """Where a branch keeps its first config and checkpoint, so that it can be repeated without the old run."""
        return RunFolder(self.path / START)

    def keep_start(self) -> None:
        """Fill `start`, in a run that has just been written."""
        shutil.copytree(self.checkpoints.folder, self.start.checkpoints.folder, copy_function=link_or_copy)
        flush(shutil.copyfile(self.path / CONFIG, self.start.path / CONFIG))

    @property
    def whole_run(self) -> Path:
        """The folder of the run of which this is an earlier stage, or else this folder itself."""
        for run in (self.path.parent, self.path.parent.parent):
            if RunFolder(run).stage(self.path.name).path == self.path and (run / MARKER).exists():
                return run
        return self.path

    def read_marker(self) -> Marker:
        try:
            values = json.loads((self.path / MARKER).read_bytes())
        except (OSError, ValueError):
            raise ConfigError(f"{self.path} is not a hotlap run: it has no readable {MARKER}.") from None
        kinds = {"id": str, "defaults": dict, "environment": str}
        return Marker(**{key: values[key] for key, kind in kinds.items() if isinstance(values.get(key), kind)})

    def upgrade(self, marker: Marker) -> None:
        """Mark the run as today's format before writing to it, so that older releases say why they can't open it."""
        with written_atomically(self.path / MARKER) as draft:
            draft.write_text(marker.text())

    def owns(self, path: Path) -> bool:
        """Return whether `path` is among the run's own files, so that writing there would harm it."""
        return any(path.resolve().is_relative_to((self.path / name).resolve()) for name in OWN_NAMES)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only process that trains here. The lock ends with the process, even after `kill -9`."""
        if (self.path / LOCK).is_symlink():  # some releases of filelock would empty the file that it leads to
            raise ConfigError(f"{self.path / LOCK} is a link, which hotlap never makes. Remove it.")
        with writing_to(self.path, ""):
            try:
                lock = filelock.FileLock(self.path / LOCK).acquire(timeout=0)
            except filelock.Timeout:
                raise ConfigError(f"Another process is training in {self.path}.") from None
        with lock:
            yield


@contextmanager
def writing_to(run: Path, remark: str = " Earlier checkpoints are intact.") -> Iterator[None]:
    """Turn a full disk or a read-only folder into one error that names the run."""
    try:
        yield
    except (OSError, WriteError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        assert isinstance(cause, OSError)
        raise WriteError(f"Can't write to {run}: {reason(cause)}.{remark}") from cause
