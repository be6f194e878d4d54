"""Which settings a user changed, as opposed to those that a default, a recipe or a saved run supplied."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from hotlap.algos.registry import CONFIGS
from hotlap.algos.schedule import Schedule
from hotlap.config.overrides import merge


def changed_keys(config: BaseModel, given: Mapping[str, Any], beneath: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted keys of `given` whose values in `config` are neither the default nor what `beneath` has.

    Going back to the default is no change, as that is how a user takes out what a recipe has put in.
    """
    for name, field in type(config).model_fields.items():
        if name not in given:
            continue
        value = getattr(config, name)
        if isinstance(value, BaseModel) and not isinstance(value, Schedule):  # A schedule is one setting's value.
            below = beneath[name] if isinstance(beneath.get(name), Mapping) else {}
            yield from (f"{name}.{key}" for key in changed_keys(value, given[name], below))
        elif value != _default(type(config), name) and not (name in beneath and _means(beneath[name], value, field)):
            yield name
    for name in config.model_extra or ():
        if name in given and merge(beneath, given)[name] != beneath.get(name):
            yield name


def _default(kind: type[BaseModel], name: str) -> Any:
    """Where a user's `Config` replaces a built-in algorithm's default, that is a change like any other."""
    owner = next((base for base in kind.__mro__ if base in CONFIGS.values()), kind)
    return (kind.model_fields | owner.model_fields)[name].get_default(call_default_factory=True)  # type: ignore[attr-defined]


def _means(written: Any, value: Any, field: FieldInfo) -> bool:
    """Tell whether `written` is a spelling of `value`, as "64,64" and [64, 64] are of (64, 64)."""
    if written == value or (isinstance(written, int | float) and isinstance(value, int | float)):
        return bool(written == value)
    try:
        return bool(TypeAdapter(field.rebuild_annotation()).validate_python(written) == value)
    except ValidationError:
        return False
