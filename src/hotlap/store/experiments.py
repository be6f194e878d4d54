"""Folders that hold several runs: the seeds of one config, or the trials of a sweep.

Each has one JSON file that describes it, which is replaced whole whenever it changes.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, field_validator

from hotlap.errors import ConfigError
from hotlap.store.files import written_atomically
from hotlap.store.folder import MARKER, PathLike, RunFolder

EXPERIMENT_FORMAT = 1
MAX_RECORD_BYTES = 64 << 20
MAX_SEEDS, MAX_TRIALS = 500, 10_000
BEST = "best.yaml"

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Record(BaseModel):
    """The file that describes a folder of runs."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)
    FILE: ClassVar[str]

    format: int = EXPERIMENT_FORMAT
    id: str
    """Random. Like a run's, it ties the folder to the user's record of what they have trained."""
    call: dict[str, JsonValue]
    """The target and the settings that every run starts from, as a YAML file for `train` would hold them."""
    working_folder: str = "."
    """Where the call was made, and so where its relative paths and modules are."""

    @field_validator("call")
    @classmethod
    def _has_a_target(cls, call: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if not isinstance(call.get("target"), str):
            raise ValueError("it names no target")
        return call

    @classmethod
    def is_in(cls, folder: PathLike) -> bool:
        return (Path(folder).expanduser() / cls.FILE).is_file()

    @classmethod
    def read(cls, folder: PathLike) -> Self:
        path = Path(folder).expanduser() / cls.FILE
        try:
            if path.stat().st_size > MAX_RECORD_BYTES:
                raise ConfigError(f"{path} is larger than {MAX_RECORD_BYTES >> 20} MiB, the limit for such a file.")
            record = cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
        except ValidationError as error:
            first = error.errors()[0]  # Its message and its place quote no value, which could be a secret.
            place = f" at '{'.'.join(map(str, first['loc'][:3]))}'" if first["loc"] else ""
            raise ConfigError(f"{path} is damaged{place}, or a later hotlap wrote it. {first['msg']}.") from None
        if record.format > EXPERIMENT_FORMAT:
            raise ConfigError(f"{path} has format {record.format}, which is later than this hotlap's. Upgrade hotlap.")
        return record

    def write(self, folder: Path) -> None:
        with written_atomically(folder / self.FILE) as draft:
            draft.write_text(self.model_dump_json(indent=1), encoding="utf-8")


class Seeds(Record):
    """One config, trained from several seeds."""

    FILE = "seeds.json"

    seeds: list[Seed] = Field(min_length=1, max_length=MAX_SEEDS)
    ended_at: dict[int, int] = Field(default_factory=dict)
    """The step at which each seed's run last ended by itself. This tells a callback's early stop from a crash."""


class Trial(BaseModel):
    """One run of a sweep. Its number is its place in `Sweep.trials`."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)

    settings: dict[str, JsonValue]
    """The value that it has for each searched key."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    scores: list[float] = Field(default_factory=list)
    """Its evaluation's mean return at each tenth of its steps. The last is the trial's score."""
    fresh_scores: list[float | None] = Field(default_factory=list)
    """For one of the best trials: its settings' score on each fresh seed, or None where that run failed."""


class Sweep(Record):
    """A search for good settings."""

    FILE = "sweep.json"

    space: dict[str, JsonValue]
    """What is searched, by dotted key: a list of choices, or a range as its text, such as `1e-4..1e-2`."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """The sweep's own settings, such as `trials`."""
    environment: str | None = None
    """For a target without a name, the label that tells it from other functions."""
    trials: list[Trial] = Field(default_factory=list, max_length=MAX_TRIALS)
    importance: dict[str, float] = Field(default_factory=dict)
    """Each searched key's share in what set the best trials apart. It is empty until enough trials have ended."""
    best: int | None = None
    """The number of the trial whose settings did best on fresh seeds, once those have been trained."""


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed-{seed}"


def trial_folder(sweep: Path, number: int) -> Path:
    return sweep / "trials" / f"trial-{number}"


def finalist_folder(sweep: Path, number: int) -> Path:
    """Return the folder of seeds in which a trial's settings are trained again."""
    return sweep / "finalists" / f"trial-{number}"


def runs_of_seeds(folder: PathLike) -> dict[int, Path]:
    """Return the runs in a folder of seeds, by seed. One that failed before its first checkpoint has none."""
    paths = {seed: seed_folder(Path(folder).expanduser(), seed) for seed in Seeds.read(folder).seeds}
    return {seed: path for seed, path in paths.items() if (path / MARKER).is_file()}


def require_outside_runs(path: Path, opened: Iterable[RunFolder] = ()) -> None:
    """Refuse to write an output over what a run, a folder of seeds or a sweep keeps.

    `opened` are runs that the command reads, whose own folders may be links to elsewhere.
    """
    whole = path.resolve()
    around = [RunFolder(folder) for folder in whole.parents if (folder / MARKER).is_file()]
    is_record = whole.name in (Seeds.FILE, Sweep.FILE) or (whole.name == BEST and Sweep.is_in(whole.parent))
    if is_record or any(run.owns(path) for run in (*opened, *around)):
        raise ConfigError(f"{path} is part of a run. Write to another file.")


def require_no_links(folder: Path) -> None:
    """Refuse links where runs go. In someone else's folder, one could lead to the user's own runs."""
    for pattern in ("seed-*", "trials", "trials/*", "finalists", "finalists/*", "finalists/*/*"):
        for path in folder.glob(pattern):
            if path.is_symlink():
                raise ConfigError(f"{path} is a link, and hotlap would write through it. Put the folder itself there.")
