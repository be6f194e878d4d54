"""The numbers, choices and polynomials that OpenDRIVE's elements hold."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from lxml.etree import _Element as Element

from hotlap.tasks.driving.maps.roadmap import MapError


def number(element: Element, name: str) -> float:
    text = element.get(name)
    if text is None:
        raise MapError(f"<{element.tag}> has no {name}")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise MapError(f"<{element.tag}> has {name}={text[:40]!r}, which is not a finite number")
    return value


def choice(element: Element, name: str, options: Sequence[str]) -> str:
    """Return the option that an attribute names, in any case. The first is the default."""
    text = element.get(name, "").strip() or options[0]
    for option in options:
        if option.lower() == text.lower():
            return option
    raise MapError(f"<{element.tag}> has {name}={text[:40]!r}, which is not one of {', '.join(options)}")


def flag(element: Element, name: str) -> bool:
    return choice(element, name, ("false", "true", "0", "1")) in ("true", "1")


class Profile:
    """A quantity along a road, such as a lane's width. Each record is a cubic that holds until the next one starts."""

    def __init__(self, records: Iterable[Element], origin: float = 0.0) -> None:
        rows = [
            [origin + number(record, "sOffset" if "sOffset" in record.attrib else "s")]
            + [number(record, name) for name in "abcd"]
            for record in records
        ]
        table = np.array(sorted(rows, key=lambda row: row[0])).reshape(-1, 5)
        self.starts, self._coefficients = table[:, 0], table[:, 1:]

    def __len__(self) -> int:
        return len(self.starts)

    def at(self, s: np.ndarray, within: np.ndarray) -> np.ndarray:
        """Evaluate at each `s` the record that holds at `within`, which says from which side a jump is seen.

        The first record's starting value also holds before it, and with no record the quantity is zero.
        """
        if not len(self):
            return np.zeros_like(s)
        record = (np.searchsorted(self.starts, within, "right") - 1).clip(0)
        ds, (a, b, c, d) = (s - self.starts[record]).clip(0), self._coefficients[record].T
        return a + ds * (b + ds * (c + ds * d))
