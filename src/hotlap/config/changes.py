"""Which settings a user changed, as opposed to those that a default, a recipe or a saved run supplied."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo


def changed_keys(config: BaseModel, given: Mapping[str, Any], beneath: Mapping[str, Any]) -> Iterator[str]:
    """The dotted keys of `given` whose values in `config` are neither the default nor what `beneath` has.

    Going back to the default is no change, as that is how a user takes out what a recipe has put in.
    """
    for name, field in type(config).model_fields.items():
        if name not in given:
            continue
        value = getattr(config, name)
        if isinstance(value, BaseModel):
            below = beneath[name] if isinstance(beneath.get(name), Mapping) else {}
            yield from (f"{name}.{key}" for key in changed_keys(value, given[name], below))
        elif value != field.get_default(call_default_factory=True) and not (
            name in beneath and _means(beneath[name], value, field)
        ):
            yield name


def _means(written: Any, value: Any, field: FieldInfo) -> bool:
    """Whether `written` is a spelling of `value`, as "64,64" and [64, 64] are of (64, 64)."""
    if written == value or (isinstance(written, int | float) and isinstance(value, int | float)):
        return bool(written == value)
    try:
        return bool(TypeAdapter(field.rebuild_annotation()).validate_python(written) == value)
    except ValidationError:
        return False
