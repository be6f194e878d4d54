"""Action masks, from the forms that environments give them in to one row of booleans per slot."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.envs.layouts import flat_layout, parts_of, row_of
from hotlap.envs.spec import Spec, mask_width
from hotlap.errors import ConfigError


def flat_mask(spec: Spec, mask: Any) -> np.ndarray:
    """One slot's mask, which is flat already or nests like the action. Whatever is None allows everything."""
    if mask is None:
        return np.ones(spec.mask_width, bool)
    if isinstance(spec.action, dict) and isinstance(mask, Mapping | tuple):
        given = parts_of(spec.action_layout or flat_layout(spec.action), mask)
        widths = {name: mask_width(part) for name, part in spec.action.items() if mask_width(part)}
        mask = [np.ones(width) if given.get(name) is None else given[name] for name, width in widths.items()]
    return _require_width(spec, _joined(mask))


def flat_masks(spec: Spec, masks: Any, rows: int) -> np.ndarray:
    """A batch of masks: [rows, mask_width]."""
    if isinstance(masks, Mapping | tuple) or (isinstance(masks, np.ndarray) and masks.dtype == object):
        return np.array([flat_mask(spec, row_of(masks, row)) for row in range(rows)]).reshape(rows, spec.mask_width)
    masks = np.asarray(masks)
    if masks.ndim < 2 or len(masks) != rows:
        raise ConfigError(f"The action mask must have the shape {(rows, spec.mask_width)}, not {masks.shape}.")
    return _require_width(spec, masks.reshape(rows, np.prod(masks.shape[1:])))


def _joined(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_joined(inner) for inner in mask])
    return np.ravel(mask)


def _require_width(spec: Spec, mask: np.ndarray) -> np.ndarray:
    if mask.shape[-1] != spec.mask_width:
        raise ConfigError(
            f"An action mask has {mask.shape[-1]} entries. It needs {spec.mask_width}: one for each class of each "
            "discrete choice, in order."
        )
    return mask != 0
