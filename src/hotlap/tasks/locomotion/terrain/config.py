"""The `env.terrain.*` and `env.scan.*` settings of a walking task."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from hotlap.errors import ConfigError, suggest
from hotlap.settings import File, Idle, Integer, Listed, OneOrTwo, Ordered, Real, Settings, idle_unless
from hotlap.tasks.locomotion.simulation.files import robot_files

# Each built-in kind of tile, with the setting that says how hard it is.
SIZE_KEYS = {
    "flat": None,
    "slopes_up": "slope",
    "slopes_down": "slope",
    "noise": "noise",
    "stairs_up": "height",
    "stairs_down": "height",
    "blocks": "height",
}
# These names each stand for several kinds.
FAMILIES = {
    "slopes": ("slopes_up", "slopes_down"),
    "stairs": ("stairs_up", "stairs_down"),
    "mix": ("slopes_up", "slopes_down", "noise", "stairs_up", "stairs_down", "stairs_up", "stairs_down", "blocks"),
}
NUMBER_SUFFIXES = (".npy", ".csv", ".tsv", ".txt")
MAX_KINDS, MAX_SCAN_POINTS = 32, 4096
# A recipe's `evaluation` has these, so that robots stay on their levels, on ground that training has not seen.
EVALUATION = {"curriculum": False, "seed": 1000}


@contextmanager
def about_the_scene() -> Iterator[None]:
    """Name the right setting in the errors of the code that a scene shares with a robot's file."""
    try:
        yield
    except ConfigError as error:
        message = str(error).replace("env.model's robot", "The robot").replace("env.model", "env.terrain.scene")
        raise ConfigError(message) from None


def _known_kind(name: str) -> str:
    if name not in SIZE_KEYS and name not in FAMILIES and ":" not in name:
        raise ValueError(f"there is no such kind. {suggest(name, [*SIZE_KEYS, *FAMILIES])}".rstrip("."))
    return name


Kind = Annotated[str, AfterValidator(_known_kind)]
Size = Annotated[Real, Field(ge=0, le=100)]
Sizes = Annotated[tuple[Size, Size], Listed, OneOrTwo, Ordered]
Offset = Annotated[Real, Field(ge=-10, le=10)]


class TerrainConfig(Settings):
    """The ground. A size is one number, or a range from the easiest level to the hardest."""

    kind: Annotated[tuple[Kind, ...], Listed, Field(min_length=1, max_length=MAX_KINDS)] = ("flat",)
    """`flat`, `slopes`, `noise`, `stairs`, `blocks`, `mix`, [another kind](terrain.md#kinds-of-ground), or a list."""
    height: Sizes = (0.02, 0.12)
    """The height of a stair's riser, of the tallest block, of an image's white or of your own tile's 1, in metres."""
    slope: Sizes = (0.05, 0.3)
    """The gradient of slopes, as rise over run."""
    noise: Sizes = (0.01, 0.06)
    """The distance from the lowest to the highest points of noise, in metres."""
    tread: Annotated[Real, Field(ge=0.15, le=2)] = 0.3
    """The depth of a stair, in metres. Blocks are twice as wide."""
    levels: Annotated[Integer, Field(ge=1, le=20)] = 6
    """How many levels of difficulty the ranges of sizes are divided into."""
    curriculum: bool = True
    """Move robots that walk well up a level, and those that don't down. If off, they are spread over all levels."""
    seed: Annotated[Integer, Field(ge=0)] = 0
    """The seed of the noise and the blocks. Evaluation has another."""
    file: File | None = None
    """Your own height field, in place of `kind`: an image, or metres in a .npy, .csv, .tsv or .txt file."""
    cell: Annotated[Real, Field(ge=0.02, le=100)] = 0.1
    """The distance between two neighbouring heights of `file`, in metres."""
    scene: File | None = None
    """Your own ground, in place of `kind`: an MJCF file of fixed shapes, with no robot."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.file and self.scene:
            raise ValueError("give a height field as `file` or an MJCF file as `scene`, and set the other to null")
        return self

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of ground among which the robots are divided. One that is listed twice gets twice as many."""
        if self.file or self.scene:
            return ("file" if self.file else "scene",)
        return tuple(kind for name in self.kind for kind in FAMILIES.get(name, (name,)))

    @property
    def is_flat(self) -> bool:
        """Whether the ground is the plain floor."""
        return set(self.kinds) == {"flat"}

    def size_key(self, kind: str) -> str | None:
        """Name the setting that scales a kind's heights, if one does."""
        if kind == "file":
            return None if Path(self.file or "").suffix.lower() in NUMBER_SUFFIXES else "height"
        return "height" if ":" in kind else SIZE_KEYS.get(kind)

    def sizes(self, kind: str) -> tuple[float, float]:
        """Return the factors on a kind's heights at the easiest and the hardest level."""
        return getattr(self, key) if (key := self.size_key(kind)) else (1.0, 1.0)

    def idle(self) -> Idle:
        """Map each key that has no effect to the reason, which completes "KEY has no effect, as ..."."""
        kinds, used = set(self.kinds), {self.size_key(kind) for kind in self.kinds}
        source = f"env.terrain.{self.kinds[0]}" if self.file or self.scene else None
        ground = f"the ground comes from {source}" if source else f"env.terrain.kind is {','.join(self.kind)}"
        if sized_by := " and ".join(f"env.terrain.{key}" for key in sorted(filter(None, used))):
            ground += f", whose size is {sized_by}"
        graded = any(low < high for low, high in map(self.sizes, kinds))
        return {
            **{key: ground for key in ("height", "slope", "noise") if key not in used},
            **idle_unless(not source, "kind", f"{source} replaces it"),
            **idle_unless(kinds & {"stairs_up", "stairs_down", "blocks"}, "tread", "there are no stairs or blocks"),
            **idle_unless(graded, "levels", "the ground has no range of sizes"),
            **idle_unless(self.file, "cell", "it needs env.terrain.file"),
        }

    def naming_code(self) -> dict[str, list[str]]:
        """Return `kind` if it names a function. Anyone may have written the settings of a stored run."""
        return {"kind": list(self.kind)} if any(":" in name for name in self.kind) else {}

    def input_files(self) -> dict[str, list[Path]]:
        """Map each key that names a file to all the files that are read through it, with the named one first."""
        if self.scene:
            with about_the_scene():
                return {"scene": robot_files(Path(self.scene))}
        return {"file": [Path(self.file)]} if self.file else {}


class ScanConfig(Settings):
    """The height scan: the ground's height on a grid of points that moves and turns with the base."""

    enabled: bool = False
    """Add the observation group `scan`."""
    forward: Annotated[tuple[Offset, Offset], Listed, Ordered] = (-0.8, 0.8)
    """From how far behind the base to how far ahead of it the grid reaches, in metres."""
    width: Annotated[Real, Field(ge=0, le=20)] = 1.0
    """The grid's width, in metres."""
    spacing: Annotated[Real, Field(ge=0.01, le=10)] = 0.1
    """The distance between two neighbouring points, in metres."""
    noise: Annotated[Real, Field(ge=0, le=1)] = 0.0
    """The largest uniform error in each height, in metres."""

    @model_validator(mode="after")
    def _small_enough(self) -> Self:
        rows, columns = self.shape
        if rows * columns > MAX_SCAN_POINTS:
            raise ValueError(f"the scan has {rows} x {columns} points, and the limit is {MAX_SCAN_POINTS:,}")
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of points from back to front, and from right to left."""
        length = self.forward[1] - self.forward[0]
        return 1 + int(length / self.spacing + 1e-6), 1 + int(self.width / self.spacing + 1e-6)

    def idle(self) -> Idle:
        """Map each key that has no effect to the reason, which completes "KEY has no effect, as ..."."""
        return idle_unless(self.enabled, "forward width spacing noise", "it needs env.scan.enabled=true")

    def input_files(self) -> dict[str, list[Path]]:
        """Return no files, since the scan reads none."""
        return {}
