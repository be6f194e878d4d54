"""The files that `env.maps` names. This module imports no reader, so the settings can use it."""

from pathlib import Path

from hotlap.errors import ConfigError

MAX_FILES = 5000
MAX_FILE_BYTES = 64_000_000
SUFFIXES = (".xodr", ".xml", ".json")


def map_files(path: Path) -> list[Path]:
    """Return the file itself, or the maps that lie directly in a folder, by name and without hidden ones."""
    try:
        if not path.exists():
            raise ConfigError(f"env.maps: there is no file or folder {path}.")
        found = sorted(each for each in path.iterdir() if not each.name.startswith(".")) if path.is_dir() else [path]
        named = [each for each in found if each.suffix.lower() in SUFFIXES]
        for link in (each for each in named if not each.exists()):
            raise ConfigError(f"env.maps: {link} is a link to a file that is not there.")
        files = [each for each in named if each.is_file()]
    except OSError as error:
        raise ConfigError(f"env.maps: can't read {path}: {error.strerror}.") from None
    if not files:
        raise ConfigError(f"env.maps: {path} has no maps. They are OpenDRIVE (.xodr, .xml) or GPUDrive (.json) files.")
    if len(files) > MAX_FILES:
        raise ConfigError(f"env.maps: {path} has {len(files):,} maps, and the limit is {MAX_FILES:,}.")
    return files


def is_scene(path: Path) -> bool:
    """Tell, without parsing it, whether a map brings its own trips. A JSON file may also hold roads alone."""
    if path.suffix.lower() != ".json":
        return False
    try:
        with path.open("rb") as file:
            return b'"goalPosition"' in file.read(MAX_FILE_BYTES)
    except OSError:  # Reading it as a map will say why.
        return False
