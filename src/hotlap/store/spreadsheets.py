"""Writing tables as CSV files, in which text stays text when a spreadsheet opens them."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hotlap.store.files import written_atomically

Cell = str | int | float | bool | None

# A spreadsheet runs a cell that starts like this as a formula. Where lists are separated by semicolons, it starts a new
# cell at each of those and at each line break, whatever the quotes around them.
FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def write_csv(path: Path, rows: Sequence[Mapping[str, Cell]]) -> None:
    """Write a header, with every key of the rows in order, and then the rows. A missing number is an empty cell."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with (
        written_atomically(path) as draft,
        draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Cell) -> Cell:
    if isinstance(value, str):
        return FORMULA.sub(r"\1'", value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
