"""Trying a sweep's settings before any trial, by building runs that never train."""

import logging
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hotlap.config.overrides import as_tree, leaves
from hotlap.config.run_config import RunConfig
from hotlap.distributed.jobs import Send
from hotlap.errors import ConfigError
from hotlap.experiments.calls import Call
from hotlap.experiments.space import Choices, Range, Space, is_number, read_space
from hotlap.experiments.summaries import written
from hotlap.training.running import rehearse_run

OTHER_MIXES = 12  # A value is refused once it has failed in so many random mixes of the other keys.


class Plan(NamedTuple):
    """The space to search, and the values that the call has without a search, if those all lie in it."""

    space: Space
    untuned: dict[str, Any] | None


@dataclass
class Rehearsal:
    """A job that returns a `Plan`. It refuses each value of `space` with which no run can be built.

    With no `space`, it takes the algorithm's, less the keys that the call gives and the values that don't suit it.
    """

    call: Call
    space: Space

    def __call__(self, _: Send) -> Plan:
        logging.disable(logging.WARNING)  # The trials give the same warnings, and those are shown once each.
        try:
            with self.call.at_home():
                return self._checked() if self.space else self._usual()
        finally:
            logging.disable(logging.NOTSET)

    def _checked(self) -> Plan:
        space, rng = dict(self.space), random.Random(0)
        untried = {key: list(each.values) for key, each in space.items()}
        while key := next((key for key, values in untried.items() if values), None):
            # Each run tries a value of every key, so a few runs cover them all.
            first = {other: (untried[other] or each.values)[0] for other, each in space.items()}
            mixes = ({other: rng.choice(each.values) for other, each in space.items()} for _ in range(OTHER_MIXES))
            alone = {key: first[key]}
            settings, config = self._first_built(first, alone, *(mix | alone for mix in mixes))
            for other, value in settings.items():
                untried[other] = [each for each in untried[other] if each != value]
                space[other] = _fitted(other, space[other], value, _value_in(config, other))
        try:
            return Plan(space, _within(space, self._built({})))
        except ConfigError:  # A searched key may have no default.
            return Plan(space, None)

    def _usual(self) -> Plan:
        config, space = self._built({}), {}
        given = self.call.given_keys()
        for key, each in read_space(config.algo.search_space).items():
            usual = _value_in(config, key)
            if not is_number(usual) or any(f"{other}.".startswith(f"{key}.") for other in given):
                continue
            values = sorted({usual, *(value for value in each.values if self._builds({key: value}))})
            if len(values) > 1:
                space[key] = Range(values[0], values[-1]) if isinstance(each, Range) else Choices(tuple(values))
        if not space:
            raise ConfigError("The call fixes every setting that a sweep would search. Give it a range or choices.")
        return Plan(space, _within(space, config))

    def _first_built(self, *candidates: dict[str, Any]) -> tuple[dict[str, Any], RunConfig]:
        """Return the first of these settings that a run can be built with. If none, raise the second one's error."""
        errors = []
        for settings in _distinct(candidates):
            try:
                return settings, self._built(settings)
            except ConfigError as error:
                errors.append(error)
        raise errors[min(1, len(errors) - 1)]

    def _builds(self, settings: dict[str, Any]) -> bool:
        try:
            self._built(settings)
        except ConfigError:
            return False
        return True

    def _built(self, settings: Mapping[str, Any]) -> RunConfig:
        try:
            return rehearse_run(*self.call.overridden(settings).evaluated().arguments({}))
        except Exception as error:
            if settings:  # This is shown beneath the traceback of an error in the user's code.
                error.add_note(f"Before any trial, the sweep was trying {written(settings)}")
            raise


def _distinct(candidates: tuple[dict[str, Any], ...]) -> Iterator[dict[str, Any]]:
    return (each for number, each in enumerate(candidates) if each not in candidates[:number])


def _value_in(config: RunConfig, key: str) -> Any:
    """Return a setting's checked value, or None if the config has no such key."""
    ((key, _), *_) = leaves(as_tree({key: ""}))  # `algo` stands for `algo.name`.
    return dict(leaves(config.model_dump(mode="json", warnings=False))).get(key)


def _fitted(key: str, searched: Range | Choices, value: Any, checked: Any) -> Range | Choices:
    """Suit what is searched to the kind of setting, which shows in what a `value` became when it was checked."""
    if isinstance(checked, list) and not isinstance(value, list):
        raise ConfigError(
            f"'{key}' takes a list, so in a sweep its brackets are needed: {key}=[64,64] for one value, or "
            f"{key}=[64,64],[256,256] for two choices."
        )
    if isinstance(searched, Range) and isinstance(checked, float):  # Such as `0..1` for a fraction.
        return Range(float(searched.low), float(searched.high))
    if isinstance(searched, Range) and isinstance(checked, int) and isinstance(value, float):  # Such as `2.0..8.0`.
        return (
            Range(int(searched.low), int(searched.high)) if all(each % 1 == 0 for each in searched.values) else searched
        )
    return searched


def _within(space: Space, config: RunConfig) -> dict[str, Any] | None:
    values = {key: _value_in(config, key) for key in space}
    return values if all(value in space[key] for key, value in values.items()) else None
