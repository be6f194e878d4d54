"""What a sweep searches: a range or a list of choices for each key."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError

from hotlap.config.overrides import as_tree, parse_overrides, parse_value, split_override
from hotlap.errors import ConfigError

MAX_KEYS, MAX_CHOICES = 64, 256
LOGARITHMIC_RATIO = 10  # A positive range whose ends are this many times apart is searched on a logarithmic scale.
DIGITS = 3

# Text that starts with a number and has two dots is meant as a range, and so is `..3`. A path such as `../a` is not.
LIKE_A_RANGE = re.compile(r"\s*(?:[-+]?\.?\d[\d_.eE+-]*\s*\.\.[^/]*|\.\.\s*[-+]?\.?\d[^/]*)")
WITH_THOUSANDS = re.compile(r"(?=.*,0)[-+]?\d{1,3}(,\d{3})+")  # Nobody writes a choice as the 000 of 10,000.


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. They are whole if both ends are."""

    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high / self.low >= LOGARITHMIC_RATIO * (1 - 1e-9)

    @property
    def values(self) -> tuple[float, float]:
        """The ends, which are what is checked before a sweep starts."""
        return self.low, self.high

    @property
    def written(self) -> str:
        return f"{self.low}..{self.high}"

    def rounded(self, value: float) -> float:
        """Return the number with few enough digits for people to read and to type."""
        scale = abs(value) if self.is_logarithmic else self.high - self.low
        return min(self.high, max(self.low, round(value, DIGITS - 1 - math.floor(math.log10(scale)))))

    def __contains__(self, value: object) -> bool:
        return is_number(value) and self.low <= value <= self.high  # type: ignore[operator]


@dataclass(frozen=True)
class Choices:
    """Values of any kind. Numbers are kept in order, so that the search can tell which are near each other."""

    values: tuple[Any, ...]

    @property
    def are_numbers(self) -> bool:
        return all(map(is_number, self.values))

    @property
    def written(self) -> list[Any]:
        return list(self.values)

    def __contains__(self, value: object) -> bool:
        return value in self.values


Space = dict[str, Range | Choices]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_like_a_range(value: object) -> bool:
    return isinstance(value, str) and bool(LIKE_A_RANGE.fullmatch(value))


def read_space(written: Mapping[str, Any]) -> Space:
    """Read a range, as its text, or a list of choices for each dotted key."""
    if len(written) > MAX_KEYS:
        raise ConfigError(f"A sweep searches {MAX_KEYS} keys at most, not {len(written)}.")
    return {key: _range(key, each) if isinstance(each, str) else _choices(key, each) for key, each in written.items()}


def split_arguments(arguments: Iterable[str], never_searched: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Divide KEY=VALUE arguments into lists of choices, and the settings with one value, of which ranges are some."""
    choices, others, fixed = dict[str, Any](), [], set(never_searched)
    for argument in arguments:
        (key, text), listed = split_override(argument), []
        if "," in text and key not in fixed:
            if WITH_THOUSANDS.fullmatch(text):
                raise ConfigError(
                    f"In a sweep, commas separate choices. For one number, give {key}={text.replace(',', '')}."
                )
            with suppress(ConfigError):  # Then it is one value, or is refused as one.
                listed = parse_value(key, f"[{text}]")
        if not (isinstance(listed, list) and len(listed) > 1):
            others.append(argument)
        elif choices.setdefault(key, listed) != listed:
            raise ConfigError(f"'{key}' is given twice, with different values. Keep one.")
    return choices, parse_overrides(others)


def _range(key: str, text: str) -> Range:
    ends = [parse_value(key, end) for end in text.split("..")] if "..." not in text else []
    if len(ends) != 2 or not all(is_number(end) and abs(end) < 2**53 for end in ends):
        raise ConfigError(f"Bad range '{text}' for '{key}': expected two numbers, such as 1e-4..1e-2.")
    if ends[0] >= ends[1]:
        raise ConfigError(f"Bad range '{text}' for '{key}': the first number must be the smaller.")
    return Range(*ends)


def _choices(key: str, listed: Any) -> Choices:
    if isinstance(listed, range):
        listed = list(listed[: MAX_CHOICES + 1])
    values = as_tree({"values": listed})["values"]
    try:
        TypeAdapter(list[JsonValue], config={"allow_inf_nan": False}).validate_python(values)
    except ValidationError:
        raise ConfigError(
            f"Bad value {listed!r} to search for '{key}': expected a range, such as '1e-4..1e-2', or a list of plain "
            "values. Give your own code by name, as package.module:Class."
        ) from None
    if not 1 < len(values) <= MAX_CHOICES:
        raise ConfigError(f"A sweep takes from 2 to {MAX_CHOICES} choices for '{key}', not {len(values)}.")
    for number, value in enumerate(values):
        if value in values[:number]:
            raise ConfigError(f"The choice {value!r} for '{key}' is given twice.")
        if is_like_a_range(value):
            raise ConfigError(f"'{key}' has the range {value} among its choices. Give one range, or only choices.")
    choices = Choices(tuple(values))
    return Choices(tuple(sorted(values))) if choices.are_numbers else choices
