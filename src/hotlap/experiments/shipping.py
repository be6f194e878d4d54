"""Bringing a run's folder from a cluster's node, so that the nodes need no shared file system."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hotlap.config.modules import SETTINGS, importable_names
from hotlap.config.saved import read_config
from hotlap.config.trust import record
from hotlap.store.files import SCRATCH_PREFIX
from hotlap.store.folder import MARKER, RunFolder, writing_to

PIECE_BYTES = 8 << 20


class Piece(NamedTuple):
    """Some bytes of a file, whose `name` is its path within the run's folder."""

    name: str
    content: bytes
    is_first: bool  # It is the first piece of the whole folder.


def pieces_of(folder: Path) -> Iterator[Piece]:
    """Yield a run's files. The marker is the last, so a folder that has it is whole."""
    files, is_first = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()], True
    for path in sorted(files, key=lambda each: each == folder / MARKER):
        with path.open("rb") as file:
            for _ in range(0, max(1, path.stat().st_size), PIECE_BYTES):
                yield Piece(path.relative_to(folder).as_posix(), file.read(PIECE_BYTES), is_first)
                is_first = False


def receive(folder: Path, piece: Piece) -> None:
    """Add a piece to a hidden folder, which takes the run's place once it is whole."""
    draft = folder.with_name(SCRATCH_PREFIX + folder.name)
    with writing_to(folder, ""):
        if piece.is_first:
            shutil.rmtree(draft, ignore_errors=True)
        (path := draft / piece.name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece.content)
        if piece.name == MARKER:
            shutil.rmtree(folder, ignore_errors=True)  # On a cluster, a run that was interrupted starts again.
            draft.rename(folder)
            _remember(RunFolder(folder))


def _remember(run: RunFolder) -> None:
    """Record the run as this user's here too, since the node has its own record."""
    saved = read_config(run)
    entries = [("target", saved.target, saved.env), ("eval_env", saved.eval_env)]
    record.remember(str(run.read_marker().id), [*entries, *importable_names(saved, SETTINGS).items()], needed=False)
