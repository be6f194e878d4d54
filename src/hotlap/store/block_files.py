"""A replay buffer's blocks as files. Checkpoints share them through hard links, so each writes only what is new."""

import logging
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
from torch import Tensor

from hotlap.data.blocks import Reader

logger = logging.getLogger(__name__)


def write(folder: Path, blocks: Mapping[str, Reader], previous: Path, known: Mapping[str, int]) -> dict[str, int]:
    """Write the blocks, and return each file's checksum. Those that `known` lists are linked from `previous`."""
    checksums = {}
    for name, read in blocks.items():
        if name in known:
            with suppress(OSError):  # some file systems have no links
                os.link(previous / name, folder / name)
                checksums[name] = known[name]
                continue
        content = safetensors.torch.save(read())
        (folder / name).write_bytes(content)
        checksums[name] = zlib.crc32(content)
    return checksums


def readers(folder: Path, checksums: Mapping[str, int]) -> dict[str, Reader] | None:
    """Return a reader for each file, or None if any is damaged. Earlier checkpoints share it, so they can't help."""
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or zlib.crc32((folder / name).read_bytes()) != checksum:
            logger.warning(
                "%s is missing or damaged, so the replay buffer starts empty. All else is restored.", folder / name
            )
            return None
    return {name: partial(_read, folder / name) for name in checksums}


def taken(folder: Path, checksums: Mapping[str, int]) -> dict[str, Reader] | None:
    """Like `readers`, but read the files now, as another process may remove them. Each reader serves once."""
    held: dict[str, Reader] = {}
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or zlib.crc32(content := (folder / name).read_bytes()) != checksum:
            folder.stat()  # This raises if the whole checkpoint has gone.
            return None
        held[name] = _Held([content])
    return held


@dataclass(frozen=True)
class _Held:
    """A block in memory. It lets go of its bytes when it is read, so that a buffer is never held twice."""

    contents: list[bytes]

    def __call__(self) -> dict[str, Tensor]:
        return safetensors.torch.load(self.contents.pop())

    def __reduce__(self) -> tuple[type, tuple[list[bytes]]]:
        return _Held, ([],)  # Only the first learner reads blocks, and it then sends them one at a time.


def _read(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load(path.read_bytes())  # `load_file` refuses a path that is not UTF-8
