"""Inferring spaces from recorded episodes, and checking episodes against spaces."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.data.recorded.dataset import Columns, Dataset, Place, key_of, require_rows
from hotlap.envs.spaces import spec_from_spaces
from hotlap.envs.spec import CLIPS, INFERRED, MASK, Action, ContinuousAction, DiscreteAction, Group, Spec
from hotlap.errors import ConfigError

ROUNDING = 1e-6  # An action may lie this far outside its bounds, relative to their size, as rounding can put it there.


def inferred_spec(data: Dataset) -> Spec:
    """Return the smallest spaces that hold the data."""

    def nested(parts: dict[str, spaces.Space], single: str) -> spaces.Space:
        return parts[single] if list(parts) == [single] else spaces.Dict(parts)

    obs = {name: _observation_space(values, data.final_obs[name]) for name, values in data.obs.items()}
    action = {name: _action_space(values) for name, values in data.action.items()}
    spec = spec_from_spaces(nested(obs, "obs"), nested(action, "action"), 1)
    return spec.model_copy(update={"deployment": {INFERRED: True}})


def _observation_space(values: np.ndarray, final: np.ndarray) -> spaces.Space:
    shape, low, high = values.shape[1:], min(values.min(), final.min()), max(values.max(), final.max())
    if not shape and values.dtype.kind != "f" and low >= 0:
        return spaces.Discrete(int(high) + 1)
    if values.dtype in (np.uint8, np.bool_) and shape:
        return spaces.Box(0, 255, shape, np.uint8) if values.dtype == np.uint8 else spaces.MultiBinary(shape)
    # The range helps to tell an image from a table. With two dimensions or fewer, it is too weak a hint.
    return spaces.Box(float(low), float(high), shape) if len(shape) > 2 else spaces.Box(-np.inf, np.inf, shape or (1,))


def _action_space(values: np.ndarray) -> spaces.Space:
    single, low, high = values.size == len(values), values.min(0), values.max(0)
    # A column of choices is often saved as floats, by way of a table or a tensor.
    if values.dtype.kind == "f" and not (single and low >= 0 and high > 0 and (values % 1 == 0).all()):
        return spaces.Box(np.atleast_1d(low).astype(np.float32), np.atleast_1d(high).astype(np.float32))
    start = np.minimum(low.astype(np.int64), 0)
    classes = high.astype(np.int64) + 1 - start
    return spaces.Discrete(classes.item(), start=start.item()) if single else spaces.MultiDiscrete(classes, start=start)


def fitted(data: Dataset, spec: Spec, groups: Iterable[str]) -> Dataset:
    """Return the data with only those groups and any masks, in the spec's shapes and types. Refuse what lies outside.

    Each part of the action becomes [N, its size].
    """
    wanted, ends = {name: spec.observations[name] for name in groups}, data.starts + data.lengths - 1
    if has_masks(data, spec):
        wanted[MASK] = Group(shape=(spec.mask_width,), dtype="bool")

    def after(episode: int) -> str:
        return f"what follows {data.place(ends[episode])}"

    obs, final_obs = {}, {}
    for name, group in wanted.items():
        own = _name_in(data.obs, name, spec.observations, "observations")
        obs[name] = _observations(key_of("observations", own), data.obs[own], group, data.place)
        final_obs[name] = _observations(key_of("observations", own), data.final_obs[own], group, after)
    action, clips = {}, bool(spec.deployment.get(CLIPS))
    for name, part in spec.action_parts.items():
        own = _name_in(data.action, name, spec.action_parts, "actions")
        action[name] = _actions(key_of("actions", own), data.action[own], part, clips, data.place)
    if MASK in obs and isinstance(spec.action, DiscreteAction):
        chosen = action["action"] - spec.action.start
        if not (legal := np.take_along_axis(obs[MASK], chosen, 1)).all():
            raise ConfigError(f"The action in {data.place(int(legal.argmin()))} is not legal by that row's mask.")
    return replace(data, obs=obs, final_obs=final_obs, action=action, spec=spec)


def has_masks(data: Dataset, spec: Spec) -> bool:
    """Tell whether the observations have an `action_mask` for these actions."""
    return MASK in data.obs and math.prod(data.obs[MASK].shape[1:]) == spec.mask_width


def _name_in(columns: Columns, name: str, parts: Mapping[str, Any], kind: str) -> str:
    """Return what the data calls a part of a space. If there is only one, any name will do."""
    for own in (name, name.partition("/")[2] if name.startswith(("obs/", "action/")) else name):
        if own in columns:
            return own
    if len(columns) == len(parts) == 1:
        return next(iter(columns))
    given = ", ".join(key_of(kind, each) for each in columns)
    raise ConfigError(f"It lacks the key '{key_of(kind, name.removeprefix('action/'))}', and has only {given}.")


def _shaped(key: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Dimensions of size 1 may be missing or extra."""
    if [size for size in values.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise ConfigError(f"A row of '{key}' has the shape {values.shape[1:]}, but its space has {shape}.")
    return values.reshape(len(values), *shape)


def _require_whole(key: str, values: np.ndarray, low: Any, high: Any, place: Place) -> None:
    why = f"which is outside its space of whole numbers from {np.squeeze(low).tolist()} to {np.squeeze(high).tolist()}"
    require_rows(key, values, lambda piece: (piece >= low) & (piece <= high) & (piece % 1 == 0), place, why)


def _observations(key: str, values: np.ndarray, group: Group, place: Place) -> np.ndarray:
    values = _shaped(key, values, group.shape)
    if group.classes:
        _require_whole(key, values, *group.class_range(), place)
    elif group.dtype in ("uint8", "bool") and values.dtype != group.dtype:
        _require_whole(key, values, 0, 255 if group.dtype == "uint8" else 1, place)
    return np.ascontiguousarray(values, group.dtype)


def _actions(key: str, values: np.ndarray, part: Action, clips: bool, place: Place) -> np.ndarray:
    values = _shaped(key, values, getattr(part, "shape", ())).reshape(len(values), -1)
    if not isinstance(part, ContinuousAction):
        _require_whole(key, values, part.start, np.add(part.start, part.classes) - 1, place)
        return values.astype(np.int64)
    low, high = np.array([part.low, part.high])
    if not clips:  # An environment that clips its actions takes any.
        rounding = max(ROUNDING, float(np.finfo(values.dtype).eps)) if values.dtype.kind == "f" else 0
        below, above = rounding * np.maximum(np.abs([low, high]), np.minimum(high - low, 1))
        least, most = low - below, high + above
        why = f"which is outside the action space, from {_short(low)} to {_short(high)}"
        require_rows(key, values, lambda piece: (piece >= least) & (piece <= most), place, why)
    return values.astype(np.float32).clip(np.float32(low), np.float32(high))


def _short(bounds: Any) -> str:
    return f"{bounds[0]:g}" if len(set(bounds)) == 1 else f"[{', '.join(f'{each:g}' for each in bounds)}]"


def described(spec: Spec) -> str:
    """Say what the spaces are, in a few words."""
    groups = [
        f"'{name}' is one of {group.classes}" if group.classes else f"'{name}' is {group.dtype} {list(group.shape)}"
        for name, group in spec.observations.items()
    ]
    parts = [
        f"'{name}' is continuous, from {_short(part.low)} to {_short(part.high)}"
        if isinstance(part, ContinuousAction)
        else f"'{name}' is discrete, with {part.classes} choices"
        for name, part in spec.action_parts.items()
    ]
    return "; ".join(groups + parts)
