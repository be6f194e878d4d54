"""Nested observations and actions as flat, named parts, and back.

A layout is a part's name, or a dict or list of layouts, where a list stands for a tuple.
"""

from collections.abc import Iterable, Mapping
from typing import Any

Layout = Any


def flat_layout(names: Iterable[str]) -> Layout:
    return {name: name for name in names}


def parts_of(layout: Layout, value: Any) -> dict[str, Any]:
    """Return the parts of a nested value by name. One that it lacks is left out, for the caller to judge."""
    if isinstance(layout, str):
        return {layout: value}
    parts = {}
    for key, inner in layout.items() if isinstance(layout, dict) else enumerate(layout):
        try:
            item = value[key]
        except (LookupError, TypeError):
            continue
        parts.update(parts_of(inner, item))
    return parts


def nested(layout: Layout, parts: Mapping[str, Any]) -> Any:
    """Put named parts back into the layout's nesting."""
    if isinstance(layout, str):
        return parts[layout]
    if isinstance(layout, dict):
        return {key: nested(inner, parts) for key, inner in layout.items()}
    return tuple(nested(inner, parts) for inner in layout)


def row_of(batch: Any, row: int | slice) -> Any:
    """Return one row of a nested batch, in the same nesting."""
    if isinstance(batch, Mapping):
        return {key: row_of(inner, row) for key, inner in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(inner, row) for inner in batch)
    return None if batch is None else batch[row]
