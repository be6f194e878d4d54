"""The settings of one term: which function it is, and how the task uses it. Checking them imports nothing."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from hotlap.config.imports import function_name, import_named
from hotlap.errors import ConfigError, suggest
from hotlap.settings import Count, Listed, NonNegative, Positive, Real, Settings

MAX_HISTORY = 100

TermName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,63}$")]
Function = Annotated[Any, BeforeValidator(lambda value: value if value is None else function_name(value))]
Frames = Annotated[Count, Field(le=MAX_HISTORY)]


class Term(Settings):
    """One function of a task. Any key besides the term's own is passed to the function as a keyword argument."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    function: Function = None
    """The function, or its name as `package.module:function`. A change to a built-in term may leave it out."""
    enabled: bool = True
    """False leaves out a term that a file, a recipe or a run has, and imports nothing for it."""

    # A function that replaces a built-in one keeps these of the term's settings, as they don't depend on what it is.
    kept_on_replacing: ClassVar[tuple[str, ...]] = ()

    def over(self, built_in: Self | None, key: str) -> Self:
        """Return the whole term, of which these settings may give only the changes to a built-in one."""
        given = {name: value for name, value in self if value is not None}
        if self.function is not None:
            kept = [name for name in self.kept_on_replacing if built_in and name not in given]
            return self.model_copy(update={name: getattr(built_in, name) for name in kept})
        if built_in is None:
            raise ConfigError(f"{key} needs a function, as no built-in term has that name. Give {key}.function.")
        return built_in.model_copy(update=given)

    def bound(self, key: str, *arguments: str) -> Callable[..., Any]:
        """Import the function, and give it its keyword arguments. It must take the `arguments` before those."""
        module, _, name = self.function.partition(":")
        if module == "__main__" and not hasattr(sys.modules[module], name):
            raise ConfigError(
                f"{key} is the function {name} of the script that trained this run, which this process can't import. "
                f"Move it to a module, and give {key}.function=MODULE:{name}."
            )
        try:
            function, keywords = import_named(self.function, "function"), self.model_extra or {}
            inspect.signature(function).bind(*arguments, **keywords)
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from None
        except TypeError as error:
            raise ConfigError(
                f"{key}: {self.function} can't be called with ({', '.join([*arguments, *keywords])}): {error}. "
                f"The term's own keys are {', '.join(type(self).model_fields)}."
            ) from None
        return partial(function, **keywords)


class Reward(Term):
    """A reward term, whose function takes the state and returns [slots]."""

    weight: Real
    """The factor on the function's value. With 0 it is not computed."""


class Observation(Term):
    """An observation term, whose function takes the state and returns [slots] or [slots, ...]."""

    group: str | None = None
    """`actor`, the default, or `privileged` for what only the critic should read."""
    noise: NonNegative | None = None
    """The bound of the uniform noise that the actor sees on it, before `env.noise` multiplies that."""
    sensor: bool | None = None
    """Whether the actor sees it late, by `env.sensor_delay`."""
    history: Frames | None = None
    """How many frames of it the actor sees. By default that is `env.history`."""
    mirror: Literal["joints", "legs", "feet", "clock"] | Annotated[tuple[Literal[-1, 1], ...], Listed] | None = None
    """How it looks in a mirror, for `algo.symmetry`: a sign for each of its numbers, `joints` or `feet`."""

    kept_on_replacing: ClassVar[tuple[str, ...]] = ("group", "noise", "sensor", "history")


class Termination(Term):
    """A termination term, whose function takes the state and returns booleans [slots]. Any of them counts as a fall."""


class Randomizer(Term):
    """A randomisation term, whose function takes `(model, noise)`, and returns the parameters that it changes.

    With `seconds`, it is a disturbance instead. That takes `(state, noise)`, and returns a kick [slots, 6] to add to
    the base's velocity: three linear in the world's frame, and three angular in the base's.
    """

    seconds: Positive | None = None
    """The mean time between two disturbances."""


class WithOwnTerms(Settings):
    """A section whose fields tune built-in terms, and whose other keys are the user's own terms."""

    model_config = ConfigDict(extra="allow")
    key: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _others_are_terms(cls, values: Any) -> Any:
        for name, value in values.items() if isinstance(values, Mapping) else ():
            given = dict(value) if isinstance(value, Mapping | Term) else {}
            if name in cls.model_fields and given:
                raise ConfigError(
                    f"{cls.key}.{name} is built in, and has no keys below it. Give it a value, as in "
                    f"{cls.key}.{name}=VALUE, or give a term of your own another name."
                )
            if name not in cls.model_fields and value is None:
                raise ConfigError(_no_removal(f"{cls.key}.{name}", cls.model_fields))
            if name not in cls.model_fields and given.get("function") is None:
                hint = suggest(str(name), cls.model_fields).replace("mean '", f"mean '{cls.key}.")
                raise ConfigError(
                    f"Unknown key '{cls.key}.{name}'. {hint} "
                    f"A term of your own has keys below that one, starting with {cls.key}.{name}.function."
                )
        return values

    @property
    def own(self) -> dict[str, Any]:
        """The user's own terms, by name."""
        return self.model_extra or {}


def with_changes(built_in: Mapping[str, Any], given: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return a task's terms, after the `given` settings have added to them, changed them, or removed them with None."""
    terms = dict(built_in)
    for name, term in given.items():
        if term is not None:
            terms[name] = term.over(built_in.get(name), f"{key}.{name}")
        elif terms.pop(name, None) is None:
            raise ConfigError(_no_removal(f"{key}.{name}", built_in))
    return {name: term for name, term in terms.items() if term.enabled}


def _no_removal(key: str, built_in: Iterable[str]) -> str:
    """Once settings are merged, a null that replaced a term of the user's can't be told from a misspelt name."""
    hint = suggest(key.rpartition(".")[2], built_in)
    return f"{key}=null removes no built-in term. {hint} To leave out a term of your own, give {key}.enabled=false."
