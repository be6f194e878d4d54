"""The base class of every config, its field types, and validation with readable errors."""

import re
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from hotlap.errors import ConfigError, suggest


class Settings(BaseModel):
    """Immutable settings that refuse unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _number(value: Any) -> Any:
    """Refuse true and false, which pydantic would read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _sequence(value: Any) -> Any:
    """Read a list as people type it: `64,64`, or one item without brackets."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def counted(value: Any) -> Any:
    """Read text such as `1..3` as the whole numbers from the first to the last, and leave anything else as it is."""
    ends = re.fullmatch(r"(\d{1,19})\.\.(\d{1,19})", value.strip()) if isinstance(value, str) else None
    return range(int(ends[1]), int(ends[2]) + 1) if ends else value


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("a range is [low, high]")
    return bounds


Listed = BeforeValidator(_sequence)
Ordered = AfterValidator(_ordered)
OneOrTwo = BeforeValidator(lambda value: (value, value) if isinstance(value, int | float) else value)
# A path is made absolute, so that a run can be resumed and evaluated from any folder.
File = Annotated[str, Field(min_length=1), AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]
Integer = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]

# The settings that have no effect in a run, by key. Each has the reason, which completes "KEY has no effect, as ...".
Idle = dict[str, str]

S = TypeVar("S", bound=BaseModel)


def validate(cls: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Build `cls`, or raise one `ConfigError` that names each bad key as the user would type it."""
    try:
        return cls.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for details in error.errors():
            problems.setdefault(*_describe(cls, details, prefix))  # A union reports an error for each member.
        raise ConfigError("\n".join(problems.values())) from None


def idle_unless(used: object, keys: str, reason: str) -> Idle:
    """Unless `used` is true, give `reason` for why each of the space-separated `keys` has no effect."""
    return {} if used else dict.fromkeys(keys.split(), reason)


def _dotted_keys(cls: type[BaseModel], prefix: str) -> list[str]:
    """List every key that the class accepts, with those of nested sections written as `section.key`."""
    keys = []
    for name, field in cls.model_fields.items():
        keys.append(prefix + name)
        optional = get_args(field.annotation) if isinstance(field.annotation, UnionType) else ()
        for section in (field.annotation, *optional):
            if isinstance(section, type) and issubclass(section, BaseModel):
                keys += [key for kind in _family(section) for key in _dotted_keys(kind, f"{prefix}{name}.")]
    return keys


def _family(cls: type[BaseModel]) -> list[type[BaseModel]]:
    """List the class and all of its subclasses."""
    return [cls, *(kind for child in cls.__subclasses__() for kind in _family(child))]


def _describe(cls: type[BaseModel], details: ErrorDetails, prefix: str) -> tuple[str, str]:
    """Turn one of pydantic's errors into the key that it is about and a message for the user."""
    # Its message is already in the user's terms.
    if isinstance(inner := details.get("ctx", {}).get("error"), ConfigError):
        return str(inner), str(inner)
    keys = _dotted_keys(cls, prefix)
    path = [str(part) for part in details["loc"]]
    key = prefix + ".".join(path)
    if details["type"] == "extra_forbidden":
        misplaced = [other for other in keys if other.endswith(f".{path[-1]}")]
        siblings = [other for other in keys if other.rpartition(".")[0] == key.rpartition(".")[0]]
        hint = (
            f"Did you mean '{min(misplaced, key=lambda other: other.count('.'))}'?"
            if misplaced
            else suggest(key, siblings)
        )
        return key, f"Unknown key '{key}'. {hint}"
    reason = details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing" and key not in keys:  # It is a key of an entry that the user named.
        return key, f"{key} is missing."
    while key and key not in keys:
        key = key.rpartition(".")[0]
    if not key or isinstance(details["input"], Mapping):
        return reason, f"{key}: {reason}." if key else f"{reason}."
    if details["type"] == "model_type":
        reason = f"expected a group of settings, such as {key}.KEY=VALUE"
    return key, f"Bad value {details['input']!r} for '{key}': {reason[0].lower()}{reason[1:]}."
