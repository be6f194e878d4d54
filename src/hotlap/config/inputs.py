"""The files that a run reads, such as a robot, maps, logs or another run's weights.

A run keeps the hashes of them all, and a copy of those that are small. Its config keeps the paths that the user gave.
Whichever process opens an environment uses the copy or else the original, after checking it against the hashes. So a
collector on a machine that can't see the run folder also gets the same files, or refuses.
"""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from hotlap.config.overrides import as_tree, merge
from hotlap.errors import ConfigError, HotlapError
from hotlap.settings import Settings
from hotlap.store.checkpoints import POLICY_FILES, Checkpoint, read_checkpoint
from hotlap.store.files import flush, written_atomically
from hotlap.store.folder import INPUT_COPIES, INPUTS, RunFolder

# For the files of one key. Beyond either, only their hashes are kept.
MAX_COPIED_BYTES, MAX_COPIED_FILES = 100_000_000, 2000

Tree = Mapping[str, Any]


class Input(Settings):
    """One setting that names files, and what they held when the run began."""

    key: str  # `env.` and a key below it, `data`, `opponent` or `algo.teacher`, in any stage
    value: str | list[str]
    files: dict[str, str]  # the SHA-256 of each, by its absolute path
    copied: bool = False

    @cached_property
    def name(self) -> str:
        """The name of the copy's folder. It is computed, so that a folder's list can't lead anywhere else."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]

    @cached_property
    def _root(self) -> str:
        paths = [*self.files, *([self.value] if isinstance(self.value, str) else self.value)]
        return os.path.commonpath([_absolute(path).parent for path in paths])

    def in_copy(self, copies: Path, path: str) -> Path:
        """The copy keeps the files' places relative to each other, as they may refer to one another that way."""
        return copies / self.name / _absolute(path).relative_to(self._root)

    def require_same(self, found: Iterable[Path]) -> None:
        """Files are compared by content, since the same ones may now be found under other names."""
        hashes = {str(path): _hash(path) for path in dict.fromkeys(map(_absolute, found))}
        expected, present = Counter(self.files.values()), Counter(hashes.values())
        if present != expected:
            new, gone = present - expected, expected - present
            for path, digest in hashes.items():
                if digest in new:
                    raise ConfigError(f"{path} has changed or is new.")
            raise ConfigError(f"{next(path for path, digest in self.files.items() if digest in gone)} is gone.")


@dataclass(frozen=True)
class Inputs:
    """All the inputs of a run."""

    entries: tuple[Input, ...] = ()
    copies: Path | None = None  # the folder that has the copies, once there is one

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        """Read a run's list of inputs. A run that has no list reads its files where its config says."""
        if not (path := folder.path / INPUTS).exists():
            return cls()
        try:
            entries = _entries().validate_json(path.read_bytes())
        except (OSError, ValueError):
            raise ConfigError(f"{path} is damaged. Remove it to read the files that config.yaml names.") from None
        return cls(entries, (folder.whole_run / INPUT_COPIES).absolute())

    def without(self, given: Tree) -> Self:
        """Leave out the keys that the call gives, as the caller means the files as they are today."""
        earlier = given.get("earlier")
        stages = (given, given.get("imitate"), *(earlier.values() if isinstance(earlier, Mapping) else ()))
        kept = (entry for entry in self.entries if all(value_at(stage, entry.key) is None for stage in stages))
        return replace(self, entries=tuple(kept))

    def only(self, key: str) -> Self:
        return replace(self, entries=tuple(entry for entry in self.entries if entry.key == key))

    def find(self, key: str, value: Any) -> Input | None:
        return next((entry for entry in self.entries if (entry.key, entry.value) == (key, value)), None)

    def adding(self, key: str, value: str | list[str], files: Sequence[Path], copied: bool | None = None) -> Self:
        """Note what the files hold now. By default, their size decides whether they will be copied."""
        hashes = {str(path): _hash(path) for path in dict.fromkeys(map(_absolute, files))}
        if copied is None:
            size = sum(Path(path).stat().st_size for path in hashes)
            copied = 0 < len(hashes) <= MAX_COPIED_FILES and size <= MAX_COPIED_BYTES
        return replace(self, entries=(*self.entries, Input(key=key, value=value, files=hashes, copied=copied)))

    def adding_run(self, key: str, run: str) -> Self:
        """Note a run's last checkpoint, which is always copied, since training that run on would soon remove it."""
        checkpoint = RunFolder.open(run).checkpoints.load().path
        return self.adding(key, run, [checkpoint / name for name in POLICY_FILES], copied=True)

    def moved(self, entry: Input, value: str | list[str]) -> Self:
        """Expect the files of `entry` under another value of its key."""
        moved = Input(key=entry.key, value=value, files=entry.files)
        return replace(self, entries=(*self.entries, moved))

    def write_list(self, folder: RunFolder) -> None:
        if self.entries:
            with written_atomically(folder.path / INPUTS) as draft:
                draft.write_bytes(_entries().dump_json(self.entries, indent=1))

    def write_copies(self, folder: RunFolder) -> None:
        """Copy from the originals or, when this run repeats another, from that one's copies."""
        for entry in self.entries:
            for path in entry.files if entry.copied else ():
                kept = entry.in_copy(self.copies, path) if self.copies else None
                source = kept if kept and kept.is_file() else Path(path)
                if not source.is_file() or _hash(source) != entry.files[path]:
                    raise ConfigError(f"{entry.key}: {source} changed while the run was starting. Start it again.")
                (copy := entry.in_copy(folder.path / INPUT_COPIES, path)).parent.mkdir(parents=True, exist_ok=True)
                flush(shutil.copyfile(source, copy))

    def locate(self, env: Tree, complete: Tree, files_of: Callable[[Tree], Mapping[str, list[Path]]]) -> Tree:
        """Return `env`, pointed at files that hold what the run began with. `complete` is `env` with its defaults."""
        entries = [entry for entry in self.entries if value_at({"env": complete}, entry.key) == entry.value]
        copies = {entry.key: copy for entry in entries if (copy := self._copy_of(entry)) is not None}
        problems = []
        for candidate in [merge(env, as_tree(copies)["env"]), env] if copies else [env] if entries else []:
            suspects = entries
            try:
                found = files_of(candidate)
                for entry in entries:
                    suspects = [entry]
                    files = found.get(entry.key.removeprefix("env."), ())
                    if files != []:  # A task lists none where it checks each file as it reads it.
                        entry.require_same(files)
                return candidate
            except (HotlapError, OSError) as error:
                problems.append(_not_the_same(suspects, error))
        if problems:
            raise problems[0]
        return env

    def require_unchanged(self, key: str, value: str, files: Iterable[Path]) -> None:
        """Refuse files that are never copied, unless they hold what they did when the run began."""
        if (entry := self.find(key, value)) is not None:
            try:
                entry.require_same(files)
            except ConfigError as error:
                raise ConfigError(
                    f"It is not what this run began with: {error} Put it back, or give its new place as {key}=PATH."
                ) from None

    def checkpoint(self, key: str, run: str) -> Checkpoint:
        """Return the checkpoint of an opponent or a teacher that this run began with, or else that run's last."""
        if (entry := self.find(key, run)) is None or not entry.files:
            return RunFolder.open(run).checkpoints.load()
        original = next(iter(entry.files))
        copy = entry.in_copy(self.copies, original) if self.copies else None
        folder = (copy if copy and copy.exists() else Path(original)).parent
        try:
            entry.require_same(folder / name for name in POLICY_FILES)
        except ConfigError as error:
            raise _not_the_same([entry], error) from None
        return read_checkpoint(folder)

    def _copy_of(self, entry: Input) -> str | list[str] | None:
        if not (entry.copied and self.copies and (self.copies / entry.name).is_dir()):
            return None
        if isinstance(entry.value, str):
            return str(entry.in_copy(self.copies, entry.value))
        return [str(entry.in_copy(self.copies, path)) for path in entry.value]


def value_at(tree: Any, key: str) -> Any:
    """Return the value of a dotted key, or None."""
    return reduce(lambda node, part: node.get(part) if isinstance(node, Mapping) else None, key.split("."), tree)


def _not_the_same(entries: Sequence[Input], cause: Exception) -> ConfigError:
    named = " and ".join(f"{entry.key}={entry.value}" for entry in entries)
    advice = "Put the files back" + f", or give their new place as {entries[0].key}=PATH" * (
        entries[0].key.startswith("env.")
    )
    return ConfigError(f"{named} is not what this run began with, and it has no whole copy here: {cause} {advice}.")


@lru_cache(1)
def _entries() -> TypeAdapter[tuple[Input, ...]]:
    return TypeAdapter(tuple[Input, ...])  # built on first use, so that a run without inputs doesn't wait for it


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100, because `resolve` would follow links and so change the layout


def _hash(path: Path) -> str:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise ConfigError(f"There is no file at {path}.")
        status = path.stat()
        return _hash_of_version(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None


@lru_cache(1 << 17)
def _hash_of_version(path: Path, *version: int) -> str:
    """Hash a file once for each `version` of it, since a run opens its environments many times."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
