"""Reading a motion clip's CSV file into numbers, with the columns in the usual order."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotlap.errors import ConfigError

MAX_BYTES = 32 << 20
MAX_COLUMNS = 1000
SEPARATORS = (",", ";", "\t", "|", " ")
ROOT_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
# The names that headers give to those columns, and to a column that counts frames or seconds, without punctuation.
_ROOT_NAME = re.compile(
    r"(?:root|base|pelvis)?(?:(q|quat|quaternion|rot|rotation|ori|orientation)|p|pos|position|t|trans)?([xyzw])"
)
_CLOCK_NAME = re.compile(r"t|time|times|timestamp|seconds|frame|index|unnamed0")
# A comment starts with #, but so do the errors that a spreadsheet puts in a cell, such as #REF!.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")

Row = tuple[int, list[str]]  # A row's number in the file, from 1, and its cells.


@dataclass(frozen=True)
class Table:
    """The frames of a clip, as its file has them."""

    path: Path
    frames: np.ndarray
    """The base's position, its quaternion as xyzw, and the joints' angles: [frames, 7 + joints]."""
    rows: np.ndarray
    """Each frame's row in the file, for messages: [frames]."""
    has_header: bool

    def error(self, frame: int | np.integer, problem: str) -> ConfigError:
        return _error(self.path, self.rows[frame], problem)


def read_table(path: Path, joints: Sequence[str], fps: float) -> Table:
    """Read a clip of a robot with these joints. A column of times or frame numbers is checked against `fps`."""
    rows = _split(path, _read_lines(path))
    first = next((index for index, (_, cells) in enumerate(rows) if _is_frame(cells)), len(rows))
    above, body = rows[:first], rows[first:]
    if len(body) < 2:
        raise ConfigError(
            f"env.motion: a clip needs at least two rows of {7 + len(joints)} numbers, and {path} has {len(body)}."
        )
    names = [*ROOT_COLUMNS, *joints]
    header = _header(above, names)
    columns, clock = _by_name(path, header, names) if header else _by_place(path, body[0], names)
    usual = header or body[0]
    for number, cells in body:
        # Under a header, a row may leave out the last cells, which are then refused if they are needed.
        if len(cells) > len(usual[1]) or (len(cells) < len(usual[1]) and not header):
            raise _error(path, number, f"it has {len(cells)} columns, but row {usual[0]} has {len(usual[1])}.")
    table = Table(
        path, _numbers(path, body, columns, names), np.array([number for number, _ in body]), has_header=bool(header)
    )
    if clock is not None:
        _check_clock(table, _numbers(path, body, [clock], ["the time"])[:, 0], clock, fps)
    return table


def _error(path: Path, row: int, problem: str) -> ConfigError:
    return ConfigError(f"env.motion: {path}, row {row}: {problem}")


def _read_lines(path: Path) -> list[str]:
    try:
        if not path.is_file():
            raise ConfigError(f"env.motion: there is no file at {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"env.motion: {path} is larger than {MAX_BYTES >> 20} MiB, the limit for a clip.")
        return path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ConfigError(f"env.motion: can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(
            f"env.motion: {path} is not UTF-8 text. If it is UTF-16, a workbook or .npz, save it as CSV in UTF-8."
        ) from None


def _split(path: Path, lines: list[str]) -> list[Row]:
    """Return the rows that aren't empty, cut at the separator that finds the most numbers in the last of them."""

    def cells(number: int, line: str, separator: str) -> list[str]:
        # Spaces may pad columns, and NumPy starts its header with #.
        line = line[bool(_COMMENT.match(line)) :].strip(" ")
        try:
            found = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise _error(path, number, f"it is not CSV ({error}).") from None
        while found and not found[-1].strip():
            found.pop()
        if len(found) > MAX_COLUMNS:
            raise _error(path, number, f"it has over {MAX_COLUMNS} columns. A clip has one row for each frame.")
        return found

    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip("".join(SEPARATORS) + '"')]
    separator = max(SEPARATORS, key=lambda each: sum(_count_numbers(cells(*row, each)) for row in filled[-5:]))
    rows = [(number, cells(number, line, separator), _COMMENT.match(line)) for number, line in filled]
    # Of the comments, only one in place of a header counts.
    first = next((number for number, found, comment in rows if not comment and _is_frame(found)), 0)
    return [
        (number, found)
        for number, found, comment in rows
        if found and not (comment and (number > first or _is_frame(found)))
    ]


def _number(cell: str) -> float | None:
    """Parse a number, which may have a decimal comma or a typeset minus. No value of a clip has thousands to mark."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _count_numbers(cells: list[str]) -> int:
    return sum(_number(cell) is not None for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_frame(cells: list[str]) -> bool:
    return _count_numbers(cells) > max(2, _filled(cells) / 2) and not _numbers_its_columns(cells)


def _numbers_its_columns(cells: list[str]) -> bool:
    """Tell whether this is the header 0, 1, 2... that pandas writes for columns that have no names."""
    labels = [cell.strip() for cell in cells if cell.strip()]
    return labels == [str(column) for column in range(len(labels))]


def _header(above: list[Row], names: list[str]) -> Row | None:
    """Find the header among the rows above the frames, which may also hold titles, remarks and units."""
    wanted = set(map(_plain, names))
    wide = [row for row in above if _filled(row[1]) > len(names) / 2 and not _numbers_its_columns(row[1])]
    return max(wide, key=lambda row: len(wanted.intersection(map(_plain, row[1]))), default=None)


def _by_place(path: Path, first: Row, names: list[str]) -> tuple[list[int], int | None]:
    """Return the column of each name, and that of the time if there is one, in a file without a header."""
    number, cells = first
    start = len(cells) - len(names)
    before = [column for column in range(start) if cells[column].strip()]
    if start < 0 or len(before) > 1:
        raise _error(
            path,
            number,
            f"it has {_filled(cells)} columns, but a frame has {len(names)}: the base's x, y and z, its quaternion as "
            f"xyzw, and {len(names) - 7} joint angles. To have other columns as well, name them all in a header.",
        )
    return list(range(start, len(cells))), before[0] if before else None


def _by_name(path: Path, header: Row, names: list[str]) -> tuple[list[int], int | None]:
    """Return the column of each name, and that of the time if there is one. Other columns are ignored."""
    number, cells = header
    given, wanted = [_plain(cell) for cell in cells], [_plain(name) for name in names]
    for name, plain in zip(names, wanted, strict=True):
        if given.count(plain) > 1:
            raise _error(path, number, f"the header has {given.count(plain)} columns for {name}.")
    if missing := [name for name, plain in zip(names, wanted, strict=True) if plain not in given]:
        known = [*wanted, "", *filter(_CLOCK_NAME.fullmatch, given)]
        unknown = [repr(cell[:40]) for cell, plain in zip(cells, given, strict=True) if plain not in known]
        raise _error(
            path,
            number,
            f"the header lacks {_some(missing)}"
            + (f", and has {_some(unknown)} instead" if unknown else "")
            + ". Rename those columns or, if all are in the usual order, remove the header.",
        )
    clocks = [column for column, plain in enumerate(given) if _CLOCK_NAME.fullmatch(plain)]
    # Seconds say more than frame numbers do.
    clocks.sort(key=lambda column: given[column] in ("frame", "index", "unnamed0"))
    return [given.index(plain) for plain in wanted], clocks[0] if clocks else None


def _plain(name: str) -> str:
    """Reduce a column's name to what identifies it: "Left Knee (rad)" and "left_knee_joint" are the same."""
    name = re.sub(r"[\W_]", "", re.sub(r"[(\[](m|s|rad)[)\]]", "", name.lower()))
    if root := _ROOT_NAME.fullmatch(name):
        return ("q" if root[1] or root[2] == "w" else "") + root[2]
    return name.removesuffix("dof").removesuffix("joint") or name


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _numbers(path: Path, body: list[Row], columns: list[int], names: list[str]) -> np.ndarray:
    values = np.empty((len(body), len(columns)))
    for frame, (number, cells) in enumerate(body):
        for index, (column, name) in enumerate(zip(columns, names, strict=True)):
            cell = cells[column] if column < len(cells) else ""
            if (value := _number(cell)) is None or not math.isfinite(value):
                raise _error(
                    path, number, f"{name}, in column {column + 1}, is {cell[:40]!r}, and not a finite number."
                )
            values[frame, index] = value
    return values


def _check_clock(table: Table, clock: np.ndarray, column: int, fps: float) -> None:
    """Refuse a column of frame numbers or seconds that has gaps, or that disagrees with `fps`."""
    steps, count = np.diff(clock), np.arange(len(clock))
    if (steps == 1).all() or (np.abs(clock - clock[0] - count / fps) < 0.5 / fps).all():
        return
    usual = np.median(steps)
    if len(uneven := np.flatnonzero(np.abs(steps - usual) >= 0.6 * usual)):
        raise table.error(
            uneven[0] + 1,
            f"column {column + 1} was taken for the time or frame number, but it goes from {clock[uneven[0]]:g} to "
            f"{clock[uneven[0] + 1]:g}. Frames must be evenly spaced, and have {table.frames.shape[1]} other columns.",
        )
    raise table.error(
        1,
        f"column {column + 1} rises by {steps.mean():.4g} with each frame, which doesn't fit env.fps={fps:g}. If it is "
        f"in seconds, give env.fps={1 / steps.mean():.5g}. Otherwise remove it.",
    )
