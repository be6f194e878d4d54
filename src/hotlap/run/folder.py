"""The run folder."""

import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Self

import filelock

from hotlap.errors import ConfigError
from hotlap.run.checkpoints import Checkpoints
from hotlap.run.config import RunConfig
from hotlap.run.files import written_atomically
from hotlap.run.overrides import dump_yaml, read_yaml
from hotlap.settings import validate

# Every released format must keep opening. Each only adds fields, whose defaults describe a run of the one before.
FORMAT = 3
MARKER, CONFIG, METRICS, IMITATION = "run.json", "config.yaml", "metrics.jsonl", "imitation"

PathLike = str | os.PathLike[str]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def create(cls, path: Path, config: RunConfig) -> Self:
        require_unused(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            marker = (path / MARKER).open("x")  # of two runs started at once, only one gets here
        except OSError as error:
            raise ConfigError(f"Can't create a run in {path}: {error.strerror}.") from None
        with marker:
            marker.write(_marker_text())
        folder = cls(path)
        folder.write_config(config)
        return folder

    @classmethod
    def open(cls, run: PathLike) -> Self:
        path = Path(run).expanduser()
        if not path.is_dir():
            raise ConfigError(f"There is no run folder at {path}.")
        try:
            found = int(json.loads((path / MARKER).read_bytes())["format"])
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"{path} is not a hotlap run: it has no readable {MARKER}.") from None
        if found > FORMAT:
            raise ConfigError(f"{path} has format {found}, and this hotlap reads up to {FORMAT}. Upgrade hotlap.")
        return cls(path)

    @property
    def imitation(self) -> "RunFolder":
        return RunFolder(self.path / IMITATION)

    @property
    def whole_run(self) -> Path:
        """The run whose first stage this is, or else this one."""
        return self.path.parent if self.path.name == IMITATION and (self.path.parent / MARKER).exists() else self.path

    def read_config(self) -> RunConfig:
        return validate(RunConfig, read_yaml(self.path / CONFIG))

    def write_config(self, config: RunConfig) -> None:
        values = config.model_dump(mode="json")
        # These have no one value to resolve to: transitions need no segment, each image has its own layout, and
        # collectors' cores depend on where they run.
        for section, key in (
            (values["algo"], "segment"),
            (values["model"]["cnn"], "channels"),
            (values, "worker_cores"),
        ):
            if section.get(key) == "auto":
                del section[key]
        with written_atomically(self.path / CONFIG) as draft:
            draft.write_text(dump_yaml(values), encoding="utf-8")

    def upgrade(self) -> None:
        """Before writing to a run that may be older, so that older releases say why they can't open it."""
        with written_atomically(self.path / MARKER) as draft:
            draft.write_text(_marker_text())

    def owns(self, path: Path) -> bool:
        """Whether writing there would harm the run."""
        own = (self.path / name for name in (MARKER, CONFIG, METRICS, IMITATION, self.checkpoints.folder.name))
        return any(path.resolve().is_relative_to(each.resolve()) for each in own)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only process that trains here. The lock ends with the process, even after `kill -9`."""
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise ConfigError(f"Another process is training in {self.path}.") from None
        with lock:
            yield


def _marker_text() -> str:
    return json.dumps({"format": FORMAT, "hotlap": version("hotlap")})


def require_unused(path: Path) -> None:
    try:
        used = path.exists() and (not path.is_dir() or any(path.iterdir()))
    except OSError as error:
        raise ConfigError(f"Can't create a run in {path}: {error.strerror}.") from None
    if used:
        raise ConfigError(
            f"{path} already exists, and hotlap never overwrites. Choose another `out`, or continue a run with "
            "`hotlap resume`."
        )


def default_path(target: str | None) -> Path:
    name = re.sub(r"[^\w.-]+", "-", (target or "run").rpartition(":")[2]) + time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for path in (Path("runs", each) for each in names) if not path.exists())
