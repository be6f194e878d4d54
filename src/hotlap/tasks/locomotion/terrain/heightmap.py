"""Reading a user's height field from an image, a NumPy file or a grid of numbers in text."""

import io
import re
import warnings
from pathlib import Path

import numpy as np

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.terrain.config import NUMBER_SUFFIXES

MAX_SIDE = 1025
MAX_BYTES = 32 << 20
MAX_RELIEF = 100.0  # A larger range is a sign of other units than metres, or of a number that stands for a gap.


def read_heights(path: Path) -> np.ndarray:
    """Return the file's heights [rows, columns], in metres above the lowest. An image's are from 0 to 1."""
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a height field")
        heights = (_array if suffix == ".npy" else _text if suffix in NUMBER_SUFFIXES else _image)(path)
        if not np.isfinite(heights).all():
            row, column = np.argwhere(~np.isfinite(heights))[0] + 1
            raise ValueError(f"the height in row {row} and column {column} is not a finite number")
        if np.ptp(heights) > MAX_RELIEF:
            raise ValueError(f"its heights span {np.ptp(heights):g} m, and the limit is {MAX_RELIEF:g} m")
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"env.terrain.file: can't use {path}: {str(error).rstrip('.')}.") from None
    return heights - heights.min()


def _require_a_grid(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or min(shape) < 2 or max(shape) > MAX_SIDE:
        raise ValueError(f"it needs from 2 to {MAX_SIDE} rows and columns, and its shape is {shape}")


def _array(path: Path) -> np.ndarray:
    # A mapped file's shape can be checked before any of it is read, and it can hold no pickled objects.
    array = np.lib.format.open_memmap(path, mode="r")
    _require_a_grid(array.shape)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it must hold real numbers, and its type is {array.dtype}")
    return np.array(array, float)


def _image(path: Path) -> np.ndarray:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=("PNG", "JPEG", "TIFF", "BMP", "PPM"))
    except Image.UnidentifiedImageError:
        endings = ", ".join(NUMBER_SUFFIXES)
        raise ValueError(f"it is no PNG, JPEG, TIFF, BMP or PGM image, and doesn't end in one of {endings}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_SIDE} rows or columns") from None
    with image:
        _require_a_grid(image.size[::-1])
        if not image.mode.startswith(("I", "F")):
            return np.array(image.convert("L"), float) / 255
        pixels = np.array(image, float)
    if image.mode == "F" or pixels.min() < 0 or pixels.max() > 65535:
        raise ValueError("its pixels have neither 8 nor 16 bits, so it has no white. Save its heights as .npy")
    return pixels / 65535


def _text(path: Path) -> np.ndarray:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None
    # A comment's sign has a space after it, unlike that of a spreadsheet's error such as #N/A.
    text = re.sub(r"(?m)(^|(?<= ))#( .*)?$", "", text)
    # A semicolon or a tab comes first, as a file that has either may have commas in its numbers.
    separator = next((each for each in ";\t," if each in text), None)
    rows: list[list[float]] = []
    for number, line in enumerate(io.StringIO(text), 1):
        if not (line := line.rstrip(f" \n{separator or ''}")):
            continue
        fields = line.split(separator, MAX_SIDE)
        if len(rows) == MAX_SIDE or len(fields) > MAX_SIDE:
            raise ValueError(f"it has more than {MAX_SIDE} rows or columns")
        if rows and len(fields) != len(rows[0]):
            raise ValueError(f"line {number} has {len(fields)} heights, and the first row has {len(rows[0])}")
        rows.append([_number(field, number) for field in fields])
    _require_a_grid((heights := np.array(rows)).shape)
    return heights


def _number(field: str, line: int) -> float:
    try:
        return float(field.strip().strip('"'))
    except ValueError:
        raise ValueError(
            f"line {line} has {field[:40]!r} where a height should be. Write only numbers, with decimal points"
        ) from None
