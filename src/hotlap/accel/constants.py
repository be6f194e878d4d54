"""Noticing that a compiled step has gone stale, because an attribute that it read has been given another value."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hotlap.errors import ConfigError

BY_VALUE = bool | int | float | str


class Constants:
    """The attributes that a step read while it was compiled. The compiled code keeps the values of that moment."""

    def __init__(self) -> None:
        self._read: list[tuple[dict[str, Any], str, Any]] = []  # Each is an owner's attributes, a name and its value.

    @contextmanager
    def recorded(self, owners: Iterable[object]) -> Iterator[None]:
        """Note which attributes of the `owners` are read within this context."""
        with ExitStack() as stack:
            for owner in owners:
                stack.enter_context(self._recorded(owner))
            yield

    def complaint(self) -> ConfigError | None:
        """Return the error that names an attribute which has changed since, if any has."""
        for attributes, name, value in self._read:
            now = attributes.get(name)
            if now is not value and not (isinstance(now, BY_VALUE) and isinstance(value, BY_VALUE) and now == value):
                return ConfigError(
                    f"The algorithm's `{name}` has changed, but a compiled step reads it and would keep its first "
                    "value. Keep what varies in a tensor that you change in place, with `fill_` or `copy_`, or train "
                    "with compile=off."
                )
        return None

    @contextmanager
    def _recorded(self, owner: object) -> Iterator[None]:
        """Python looks `__getattribute__` up on the class. It is there only for now, as it slows every read."""
        kind: Any = type(owner)
        attributes, before, names = vars(owner), dict(vars(owner)), set()
        usual, inherited = kind.__getattribute__, "__getattribute__" not in vars(kind)

        def noting(reader: object, name: str) -> Any:
            if reader is owner and name in before and attributes.get(name) is before[name]:
                names.add(name)
            return usual(reader, name)

        kind.__getattribute__ = noting
        try:
            yield
        finally:
            kind.__getattribute__ = usual
            if inherited:
                del kind.__getattribute__
        # One that was None may be a cache, which the step has just filled for good.
        kept = {name: attributes.get(name) if before[name] is None else before[name] for name in sorted(names)}
        self._read += [(attributes, name, value) for name, value in kept.items()]
