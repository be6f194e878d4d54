"""Gathering the user's own code, which a cluster's nodes won't have installed."""

import shutil
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from hotlap.errors import ConfigError

MAX_BYTES = 200_000_000


def copy_user_code(destination: Path) -> None:
    """Copy the modules and packages, with their data files, that are importable from outside Python's installation."""
    size = 0
    for root, file in _files():
        if not (copy := destination / file.relative_to(root)).exists():
            if (size := size + file.stat().st_size) > MAX_BYTES:
                raise ConfigError(
                    f"Your modules and packages are sent to the cluster, but pass {MAX_BYTES // 10**6} MB at {file}. "
                    "Move large files out of them, or install them on every node."
                )
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


def _files() -> Iterator[tuple[Path, Path]]:
    """Yield each file to copy, with the entry of `sys.path` that it lies under."""
    installed = [Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages())]
    installed.append(Path(site.__file__).resolve().parent)  # the standard library
    for root in dict.fromkeys(Path(entry).resolve() for entry in sys.path):
        if root.is_dir() and not any(map(root.is_relative_to, installed)):
            yield from ((root, file) for file in root.glob("*.py") if file.is_file())
            for folder in root.glob("*/"):
                if (folder / "__init__.py").is_file() or _is_imported(folder):
                    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
                    yield from ((root, file) for file in files)


def _is_imported(folder: Path) -> bool:
    """Return whether the folder has been imported as a namespace package, which has no __init__.py."""
    return any(Path(each).resolve() == folder for each in getattr(sys.modules.get(folder.name), "__path__", ()))
