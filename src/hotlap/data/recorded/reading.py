"""From the value of `data` to its files and its episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hotlap.data.recorded.dataset import Dataset
from hotlap.data.recorded.minari import PREFIX, minari_folder, opened_minari, read_minari
from hotlap.data.recorded.npz import opened_npz, read_npz
from hotlap.errors import ConfigError


@contextmanager
def naming_data(name: str) -> Iterator[None]:
    """Say which data a mistake is in."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"data={name}: {error}") from None
    except MemoryError as error:
        raise ConfigError(f"data={name}: It is too large for the memory that is free. {error}") from None


def files_of(name: str) -> list[Path]:
    """List the files that the data is read from."""
    if name.startswith(PREFIX):
        return sorted(path for path in minari_folder(name).rglob("*") if path.is_file())
    if not Path(name).is_file():
        raise ConfigError("There is no such file. Give FILE.npz, or minari:ID.")
    return [Path(name)]


def readable_files(name: str) -> list[Path]:
    """List those files, but first refuse what their headers rule out, as hashing a huge file takes minutes."""
    files = files_of(name)
    with opened_minari(name) if name.startswith(PREFIX) else opened_npz(*files):
        return files


def read_dataset(name: str) -> Dataset:
    return read_minari(name) if name.startswith(PREFIX) else read_npz(*files_of(name))
