"""Action masks, from the forms that environments give them in to one row of booleans per slot."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.envs.layouts import Layout, flat_layout, parts_of, row_of
from hotlap.envs.spec import Spec, mask_width
from hotlap.errors import ConfigError

# The problem, and its fix.
LATE_MASK = (
    "The environment's step gave an action mask, but its reset doesn't, and training needs masks from the start.",
    "Return one from reset too: all ones, if every action is legal then.",
)


def flat_mask(spec: Spec, mask: Any) -> np.ndarray:
    """Return one slot's mask as [mask_width] booleans. It may come flat or nest like the action; None allows all."""
    if mask is None:
        return np.ones(spec.mask_width, bool)
    if isinstance(spec.action, dict) and (isinstance(mask, Mapping) or _has_parts(mask)):
        layout = spec.action_layout or flat_layout(spec.action)
        _require_known_parts(layout, mask)
        given, widths = parts_of(layout, mask), {name: mask_width(part) for name, part in spec.action.items()}
        return np.concatenate(
            [
                np.ones(width, bool) if given.get(name) is None else _booleans(_joined(given[name]), width, name)
                for name, width in widths.items()
                if width
            ]
        )
    return _booleans(_joined(mask), spec.mask_width)


def flat_masks(spec: Spec, masks: Any, rows: int) -> np.ndarray:
    """Return a batch of masks as [rows, mask_width] booleans."""
    if isinstance(masks, Mapping | tuple) or (isinstance(masks, np.ndarray) and masks.dtype == object):
        return np.array([flat_mask(spec, row_of(masks, row)) for row in range(rows)]).reshape(rows, spec.mask_width)
    masks = np.asarray(masks)
    if masks.ndim < 2 or len(masks) != rows:
        raise ConfigError(f"The action mask must have the shape {(rows, spec.mask_width)}, not {masks.shape}.")
    return _booleans(masks.reshape(rows, np.prod(masks.shape[1:])), spec.mask_width)


def _has_parts(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])


def _joined(mask: Any) -> np.ndarray:
    return np.concatenate([_joined(inner) for inner in mask]) if _has_parts(mask) else np.ravel(mask)


def _require_known_parts(layout: Layout, mask: Any) -> None:
    """Refuse a misspelt part, which would silently allow everything, as one that is left out does."""
    if isinstance(layout, str) or mask is None:
        return
    known = layout if isinstance(layout, dict) else dict(enumerate(layout))
    for key, inner in mask.items() if isinstance(mask, Mapping) else enumerate(mask):
        if key not in known:
            raise ConfigError(f"An action mask has the part {key!r}, where the action's parts are {list(known)}.")
        _require_known_parts(known[key], inner)


def _booleans(mask: np.ndarray, width: int, part: str | None = None) -> np.ndarray:
    if mask.shape[-1] != width:
        raise ConfigError(
            f"An action mask has {mask.shape[-1]} entries{f' for {part!r}' if part else ''}. It needs {width}: one for "
            "each class of each discrete choice, in order."
        )
    legal = mask.astype(bool)
    if mask.dtype != bool and np.count_nonzero(legal != mask):  # a mask to add to logits would mean the opposite
        raise ConfigError(
            f"An action mask holds {mask[legal != mask][0]}. Use 1 for a legal action and 0 for the rest."
        )
    return legal
