"""Settings that change as a run goes on."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, ValidationInfo, model_validator

from hotlap.errors import ConfigError
from hotlap.ops.schedules import DECAYS
from hotlap.settings import Fraction, NonNegative, Positive, Real, Settings, validate


class Schedule(Settings):
    """A number that moves from `start` to `end` over a run. It is data, so a run's config holds it whole."""

    start: Real
    """The value at the first step."""
    end: Real
    """The value that it reaches, and then keeps."""
    shape: Literal["linear", "cosine", "exponential"] = "linear"
    """`cosine` is slow at both ends, and `exponential` changes by the same factor in equal times."""
    until: Annotated[Positive, Field(le=1)] = 1.0
    """The share of the run's steps after which it has reached `end`."""

    @model_validator(mode="after")
    def _has_a_factor(self) -> Self:
        if self.shape == "exponential" and not (self.start > 0 and self.end > 0):
            raise ValueError("an exponential schedule needs a start and an end above zero")
        return self

    def at(self, progress: float) -> float:
        """Return the value after that share of the run."""
        share = min(progress / self.until, 1)
        if self.shape == "exponential":
            return self.start * math.pow(self.end / self.start, share)
        return self.end + (self.start - self.end) * DECAYS[self.shape](share)


def scheduled(number: Any, section: str = "algo") -> Any:
    """Return the type of a setting in `section` that is such a number, or a schedule between two such numbers."""

    def check(value: Any, info: ValidationInfo) -> Any:
        key = f"{section}.{info.field_name}"
        if callable(value):
            raise ConfigError(f"{key} can't be a function, which a run couldn't save. Give hotlap.Schedule(...).")
        if isinstance(value, Mapping):
            value = validate(Schedule, value, f"{key}.")
        for end in ("start", "end") if isinstance(value, Schedule) else ():
            try:
                TypeAdapter(number).validate_python(given := getattr(value, end))
            except ValidationError as error:
                raise ConfigError(f"Bad value {given} for '{key}.{end}': {error.errors()[0]['msg'].lower()}.") from None
        return value

    return Annotated[number | Schedule, BeforeValidator(check)]


def schedules_in(settings: BaseModel) -> dict[str, Schedule]:
    """Return the settings that are schedules, by their dotted keys."""
    found = {}
    for name, value in settings:
        if isinstance(value, Schedule):
            found[name] = value
        elif isinstance(value, BaseModel):
            found |= {f"{name}.{key}": each for key, each in schedules_in(value).items()}
    return found


def with_values(settings: Any, values: Mapping[str, Any]) -> Any:
    """Return the settings with these values under their dotted keys, unchecked."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        settings = settings.model_copy(
            update={name: with_values(getattr(settings, name), {rest: value}) if rest else value}
        )
    return settings


if TYPE_CHECKING:  # An algorithm's `config` has a tensor in place of each schedule, so no one type would be true.
    ScheduledFraction: TypeAlias = Any
    ScheduledPositive: TypeAlias = Any
    ScheduledNonNegative: TypeAlias = Any
else:
    ScheduledFraction, ScheduledPositive, ScheduledNonNegative = map(scheduled, (Fraction, Positive, NonNegative))
