"""Describing Gymnasium's spaces as a `Spec`, which includes guessing which observations are images."""

import re
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.envs.layouts import Layout
from hotlap.envs.spec import Action, ContinuousAction, DiscreteAction, Group, MultiDiscreteAction, Spec
from hotlap.errors import ConfigError

MAX_DEPTH = 16
MAX_PARTS = 256
MAX_CLASSES = 1 << 20  # in one part, over all its elements
MAX_CHOICES_IN_BOX = 32  # an integer Box with more is sampled as real numbers, and rounded
MIN_IMAGE_SIDE = 5
# Numbers in raw units are more likely a table than a picture, unless both sides are long, or fairly long and alike.
LONG_SIDE, FAIRLY_LONG_SIDE, MAX_ASPECT = 32, 16, 2
CAMERA_NAME = re.compile(r"camera|image|pixel|rgb|depth_?(map|$)", re.IGNORECASE)

ADVICE = {
    "Text": "Encode it as a fixed number of tokens, in a MultiDiscrete",
    "Sequence": "Pad it to a fixed length, as a Box",
    "Graph": "Pad its nodes and edges to fixed counts, as a Dict of Boxes",
    "OneOf": "Use a Tuple of a Discrete that says which, and of every alternative",
}


def spec_from_spaces(observation: spaces.Space, action: spaces.Space, slots: int, agents: int = 1) -> Spec:
    observation_layout, observed = observation_parts(observation)
    action_layout, chosen = _split(action, "action", "Action")
    actions = {name: _action(space) for name, space in chosen.items()}
    return Spec(
        slots=slots,
        agents=agents,
        observations={name: _group(name, space) for name, space in observed.items()},
        action=actions[action_layout] if isinstance(action_layout, str) else actions,
        observation_layout=observation_layout,
        action_layout=action_layout,
    )


def observation_parts(space: spaces.Space) -> tuple[Layout, dict[str, spaces.Space]]:
    """Return the layout, and the leaves by their paths, such as `arm/0`. Outside a Dict, paths start with `obs`."""
    return _split(space, "" if isinstance(space, spaces.Dict) else "obs", "Observation")


def channels_come_first(shape: tuple[int, ...]) -> bool:
    """Guess whether the last three dimensions are [channels, height, width].

    Two equal neighbours are taken for the sides. Failing that, the channels are the shorter of the two ends.
    """
    first, middle, last = shape[-3:]
    return first != middle and (middle == last or first < last)


def is_image(name: str, shape: tuple[int, ...], pixels: bool) -> bool:
    """Guess whether an array is an image with channels, or a stack of those. `pixels` says it has their range.

    A stack of tables has such a shape too. Its columns have units of their own, which an image's normaliser would mix.
    """
    if len(shape) not in (3, 4):
        return False
    channels, *sides = shape[-3:] if channels_come_first(shape) else reversed(shape[-3:])
    short, long = sorted(sides)
    if pixels or channels == 1 or CAMERA_NAME.search(name):
        return short >= MIN_IMAGE_SIDE
    return short >= LONG_SIDE or (short >= FAIRLY_LONG_SIDE and long <= MAX_ASPECT * short)


def _split(root: spaces.Space, root_name: str, kind: str) -> tuple[Layout, dict[str, spaces.Space]]:
    parts: dict[str, spaces.Space] = {}

    def visit(space: spaces.Space, name: str, depth: int) -> Layout:
        if depth > MAX_DEPTH or len(parts) >= MAX_PARTS:
            raise ConfigError(f"{kind} spaces may nest {MAX_DEPTH} deep and have {MAX_PARTS} parts at most.")
        prefix = f"{name}/" if name else ""
        if isinstance(space, spaces.Tuple):
            return [visit(inner, f"{prefix}{index}", depth + 1) for index, inner in enumerate(space.spaces)]
        if isinstance(space, spaces.Dict):
            if odd := [key for key in space.spaces if not isinstance(key, str) or not key]:
                raise ConfigError(f"{kind} space has the Dict key {odd[0]!r}. Name each key with a string.")
            return {key: visit(inner, prefix + key, depth + 1) for key, inner in space.spaces.items()}
        _require_supported(space, name, kind)
        if name in parts:
            raise ConfigError(f"Two parts of the {kind.lower()} space are both called '{name}'. Rename one.")
        parts[name] = space
        return name

    layout = visit(root, root_name, 0)
    if not parts:
        raise ConfigError(f"The {kind.lower()} space is empty.")
    return layout, parts


def _require_supported(space: spaces.Space, name: str, kind: str) -> None:
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        advice = ADVICE.get(type(space).__name__, "Convert it to one of those")
        raise ConfigError(
            f"{kind} '{name}' is a {type(space).__name__} space. hotlap takes Box, Discrete, MultiDiscrete, "
            f"MultiBinary, and any Dict or Tuple of them. {advice}, with gymnasium.wrappers.Transform{kind}."
        )
    if 0 in (space.shape or ()):
        raise ConfigError(f"{kind} '{name}' is empty: its shape is {space.shape}.")
    classes = space.n if isinstance(space, spaces.Discrete) else np.sum(getattr(space, "nvec", 0), dtype=float)
    if classes > MAX_CLASSES:
        raise ConfigError(f"{kind} '{name}' has {int(classes):,} classes, and the limit is {MAX_CLASSES:,}. Use a Box.")


def _group(name: str, space: spaces.Space) -> Group:
    shape = space.shape or ()
    if isinstance(space, spaces.Discrete):
        return Group(dtype="int64", classes=int(space.n), start=int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return Group(shape=shape, dtype="int64", classes=_flat(space.nvec), start=_flat(space.start))
    binary = not isinstance(space, spaces.Box) or space.dtype == bool
    if len(shape) == 2:  # a table has two dimensions too, so here only the usual range of pixels counts
        pixels = binary or space.dtype == np.uint8 or _bounds(space) in ({(0, 1)}, {(0, 255)})
        image = pixels and min(shape) >= MIN_IMAGE_SIDE
    else:
        pixels = has_pixel_range(space)
        image = is_image(name, shape, pixels) and (pixels or _bounded_by_channel(space))
    dtype = "uint8" if space.dtype == np.uint8 else "bool" if binary and image else "float32"
    return Group.model_validate({"shape": shape, "dtype": dtype, "image": image})


def has_pixel_range(space: spaces.Space) -> bool:
    """Return whether all elements share one scale, as bytes, numbers within ±1 and a board's small integers do."""
    if not isinstance(space, spaces.Box):
        return True
    largest = max(abs(float(space.low.min())), abs(float(space.high.max())))
    return largest <= 1 or (largest <= 255 and space.low.dtype.kind != "f") or (largest == 255 and space.low.min() == 0)


def _bounded_by_channel(space: Any) -> bool:
    """Return whether the bounds are the same all over each channel, as an image's are and a table's may not be."""
    sides = (-2, -1) if channels_come_first(space.shape) else (-3, -2)
    return all(np.array_equal(bound.min(sides), bound.max(sides)) for bound in (space.low, space.high))


def _bounds(space: spaces.Space) -> set[tuple[float, float]]:
    return set(zip(space.low.flat, space.high.flat, strict=True)) if isinstance(space, spaces.Box) else set()


def _action(space: spaces.Space) -> Action:
    common = {"shape": space.shape, "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Discrete):
        return DiscreteAction.model_validate({"classes": space.n, "start": space.start, "dtype": common["dtype"]})
    if isinstance(space, spaces.MultiDiscrete):
        start, classes = space.start, space.nvec
    elif not isinstance(space, spaces.Box):
        start, classes = np.zeros(space.shape or ()), np.full(space.shape or (), 2)
    else:
        start, classes = space.low, space.high.astype(float) - space.low + 1
        if space.low.dtype.kind == "f" or classes.max() > MAX_CHOICES_IN_BOX:
            return ContinuousAction.between(space.low, space.high, common["dtype"])
    return MultiDiscreteAction.model_validate({**common, "classes": _flat(classes), "start": _flat(start)})


def _flat(values: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(values)))
