"""The mirror images of observations, actions and masks, and the checks that a mirror fits its environment."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.mirror import Mirror, Reflection
from hotlap.envs.protocol import Observations
from hotlap.envs.spec import ContinuousAction, Group, Spec
from hotlap.errors import ConfigError, suggest

BOUNDS_TOLERANCE = 0.02  # A raw bound and its mirror image may differ by this, plus this share of their size.


class _Reflector:
    """Computes offsets + signs * x[order] on each flattened row, and leaves out the steps that change nothing."""

    def __init__(self, order: np.ndarray, signs: np.ndarray, device: torch.device, offsets: np.ndarray | int = 0):
        self._order = torch.tensor(order, device=device) if (order != np.arange(len(order))).any() else None
        self._signs = torch.tensor(signs, device=device) if (signs < 0).any() else None
        self._offsets = torch.tensor(offsets, device=device) if np.any(offsets) else None
        self.changes = self._order is not None or self._signs is not None
        self._size = len(order)

    def __call__(self, values: Tensor) -> Tensor:
        rows = values.reshape(-1, self._size)
        rows = rows if self._order is None else rows.index_select(1, self._order)
        rows = rows if self._signs is None else rows * self._signs.to(rows.dtype)
        return (rows if self._offsets is None else rows + self._offsets.to(rows.dtype)).view(values.shape)


class _Relabeler:
    """Replaces each class of a single `Discrete` observation by its mirror image."""

    def __init__(self, order: np.ndarray, start: int, device: torch.device) -> None:
        self._classes, self._start = torch.tensor(order + start, device=device), start
        self.changes = bool((order != np.arange(len(order))).any())

    def __call__(self, values: Tensor) -> Tensor:
        # An invalid row is zero, which need not be a class.
        index = (values.long().flatten() - self._start).clamp(0, len(self._classes) - 1)
        return self._classes.index_select(0, index).view(values.shape).to(values.dtype)


class MirrorImages:
    """Mirrors the tensors of a batch, which may have any leading dimensions. All of this can be compiled.

    Args:
        given: The reflections in the settings, each of which replaces the one in the spec.
        spec: The environment's.
        groups: The observation groups that must have a reflection.
        device: Where the tensors will be.
    """

    def __init__(self, given: Mirror, spec: Spec, groups: Iterable[str], device: torch.device) -> None:
        reflections, action = _completed(given, spec, groups)
        self._groups = {
            name: _for_group(each, spec.observations[name], f"The mirror of observation '{name}'", device)
            for name, each in reflections.items()
        }
        # An "entry" is a real number of the action, or a class of one of its choices. So entries lie as the
        # parameters of a stochastic head do, and a "column" of the raw action has one entry, or one for each class.
        widths, is_choice, bounds = _action_columns(spec)
        column, first = np.repeat(np.arange(len(widths)), widths), np.cumsum(widths) - widths
        order, signs = action.tables((len(column),), "The mirror of the action")
        source = column[order[first]]
        if (column[order] != source[column]).any() or (is_choice[source] != is_choice).any():
            raise ConfigError(
                "The mirror of the action must take all the classes of a choice from one choice, and a real number "
                f"from a real number. Its entries belong to the action's elements {column.tolist()}."
            )
        if (signs[is_choice[column]] < 0).any():
            raise ConfigError("The mirror of a discrete action permutes its classes, so give an order and no signs.")
        _require_symmetric_bounds(bounds, source, signs[first])

        self.parameters = _Reflector(order, signs, device)
        self._columns = _Reflector(source, signs[first], device)
        classes = np.flatnonzero(is_choice[column])
        self.mask = _Reflector(np.searchsorted(classes, order[classes]), signs[classes], device)
        tables = (is_choice, first[source], order - first[column[order]])
        self._choices = [torch.tensor(each, device=device) for each in tables] if is_choice.any() else None
        if not (self.parameters.changes or any(each.changes for each in self._groups.values())):
            raise ConfigError("algo.symmetry has no effect, as its mirror changes no observation and no action.")

    def observations(self, obs: Observations) -> Observations:
        """Return the mirror image of each group. One that has no reflection is left out."""
        return {name: self._groups[name](values) for name, values in obs.items() if name in self._groups}

    def action(self, action: Tensor) -> Tensor:
        """Return the mirror image of raw actions."""
        moved = self._columns(action)
        if self._choices is None:
            return moved
        is_choice, first, classes = self._choices
        moved = moved.view(-1, len(first))
        entries = torch.where(is_choice, moved, 0).long() + first
        chosen = classes.index_select(0, entries.flatten()).view(moved.shape).to(moved.dtype)
        return torch.where(is_choice, chosen, moved).view(action.shape)


def _completed(given: Mirror, spec: Spec, groups: Iterable[str]) -> tuple[dict[str, Reflection], Reflection]:
    """Return the reflections of the observations and of the action, or say which the user must give."""
    own = spec.mirror or Mirror()
    reflections, action = own.observations | given.observations, given.action or own.action
    for name in sorted(reflections.keys() - spec.observations.keys()):
        raise ConfigError(
            f"The mirror has the observation '{name}', which is no group. {suggest(name, spec.observations)}"
        )
    missing = [f"algo.symmetry.observations.{name}" for name in groups if name not in reflections]
    if missing or action is None:
        missing += ["algo.symmetry.action"] * (action is None)
        cause = f" {spec.no_mirror}" if spec.no_mirror else ""
        raise ConfigError(
            f"algo.symmetry needs a mirror, and the environment declares none for: {', '.join(missing)}.{cause} "
            f"Give the order and signs of each, as in {missing[0]}.order=[1,0,2] {missing[0]}.signs=[1,1,-1]. "
            "To turn a recipe's symmetry off, give algo.symmetry.augment=false or, for an earlier stage, "
            "earlier.NAME.algo.symmetry.augment=false."
        )
    return reflections, action


def _for_group(reflection: Reflection, group: Group, what: str, device: torch.device) -> _Reflector | _Relabeler:
    if not group.classes:
        order, signs = reflection.tables(group.shape, what)
        if group.dtype in ("uint8", "bool") and (signs < 0).any():
            raise ConfigError(f"{what} has a sign of -1, but {group.dtype} can't be negative.")
        return _Reflector(order, signs, device)
    first, last = (bound.ravel() for bound in group.class_range())
    if not group.shape:
        order, signs = reflection.tables((int(last[0] - first[0]) + 1,), what)
        if (signs < 0).any():
            raise ConfigError(f"{what} permutes its classes, so give an order and no signs.")
        return _Relabeler(order, int(first[0]), device)
    order, signs = reflection.tables(group.shape, what)
    if (first[order] != first).any() or (last[order] != last).any():
        raise ConfigError(f"{what} swaps elements that have different classes.")
    return _Reflector(order, signs, device, np.where(signs < 0, first + last, 0))  # -1 reverses an element's classes.


def _action_columns(spec: Spec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each column of a raw action, its number of entries, whether it is a choice, and its bounds [2]."""
    columns: list[tuple[int, bool, tuple[float, float]]] = []
    for part in spec.action_parts.values():
        if isinstance(part, ContinuousAction):
            for low, high, offset, scale in zip(part.low, part.high, part.offset, part.scale, strict=True):
                columns.append((1, False, ((low - offset) / (scale or 1), (high - offset) / (scale or 1))))
        else:
            columns += [(int(classes), True, (0, 0)) for classes in np.ravel(part.classes)]
    widths, is_choice, bounds = map(np.array, zip(*columns, strict=True))
    return widths, is_choice, np.sort(bounds)


def _require_symmetric_bounds(bounds: np.ndarray, source: np.ndarray, signs: np.ndarray) -> None:
    """Refuse a mirror under which an action is clipped and its image is not."""
    mirrored = np.sort(bounds[source] * signs[:, None])
    for i in np.flatnonzero(~np.isclose(mirrored, bounds, BOUNDS_TOLERANCE, BOUNDS_TOLERANCE).all(1)):
        raise ConfigError(
            f"The mirror of the action gives element {i} raw values from {mirrored[i, 0]:g} to {mirrored[i, 1]:g}, "
            f"but its bounds are {bounds[i, 0]:g} and {bounds[i, 1]:g}."
        )
