"""The tests that cost little enough to make on an environment's first steps, in training as in `hotlap check`."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from gymnasium import spaces

from hotlap.envs.adapters.base import Adapter
from hotlap.envs.adapters.mask_sources import MASK_NAMES, UNCLEAR_NAMES, fits_a_mask
from hotlap.envs.adapters.rsl_rl import RslRlEnv
from hotlap.envs.adapters.wrappers import flattened_spaces
from hotlap.envs.checks.findings import Finding
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spaces import FAIRLY_LONG_SIDE, MAX_ASPECT, channels_come_first, has_pixel_range, observation_parts
from hotlap.envs.spec import MASK, PRIVILEGED_NAME, RESIDUE
from hotlap.errors import ConfigError

logger = logging.getLogger(__name__)

WATCHED_STEPS = 128
# Before those are over, a range is trusted only once it covers the end of an episode and this many observations.
FEWEST_ROWS = 32
SLACK = 1e-6  # relative, for bounds that rounding has crossed

# An element is lost if rounding to float32 moves it by more than this share of its whole range.
MAX_ROUNDING = 1 / 32
# Simulators have quantities that are constant but for the last digits of float64, and small ones that barely move,
# such as the cosine of a small angle. Neither is a signal on an offset.
FLOAT64_NOISE, LARGE_OFFSET = 1e-13, 16
SMALLEST = 1e-30  # float32 ends at 1e-38, and the differences between such numbers must fit too
UNIT_RATIO = 100  # between neighbouring columns, in both size and range, which no picture has
SAMPLED_IMAGES = 4  # in each step

WIDE = (torch.float64, torch.int64, torch.int32)


class Ranges:
    """The lowest and highest value so far of each element of one group, in the type that it came in."""

    def __init__(self, first: np.ndarray) -> None:
        self.low, self.high = first.copy(), first.copy()
        self.rounding, self.total_size, self.rows = np.zeros(first.shape), np.zeros(first.shape), 0

    def add(self, rows: np.ndarray) -> None:
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        if rows.dtype == np.float64:
            self.rounding = np.maximum(self.rounding, np.abs(rows - rows.astype(np.float32)).max(0))
            self.total_size, self.rows = self.total_size + np.abs(rows).sum(0), self.rows + len(rows)

    @property
    def spread(self) -> np.ndarray:
        return self.high.astype(float) - self.low

    @property
    def size(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high)).astype(float)

    @property
    def rounded_away(self) -> np.ndarray:
        """Which elements lose a large share of their variation by being rounded to float32."""
        return (self.rounding > MAX_ROUNDING * self.spread) & (self.spread > FLOAT64_NOISE * self.size)

    @property
    def too_small(self) -> np.ndarray:
        """Which elements vary, but only among numbers that are too small for float32.

        The far tail of a Gaussian feature is as small, but it means zero. It is told apart by its many magnitudes.
        """
        return (self.spread > 0) & (self.size < SMALLEST) & (8 * self.total_size > self.rows * self.size)

    def unlike_units(self, axis: int, neighbours: bool) -> tuple[int, int] | None:
        """Return two places along an axis, perhaps only neighbouring ones, that differ as no two of a picture do."""
        others = tuple(each for each in range(self.low.ndim) if each != axis)
        size, spread = (np.log(each.max(others)) for each in (self.size, self.spread))
        for gap in range(1, 2 if neighbours else len(size)):
            jumps = np.minimum(*(np.abs(each[gap:] - each[:-gap]) for each in (size, spread)))
            if (apart := np.isfinite(jumps) & (jumps > np.log(UNIT_RATIO))).any():
                return int(apart.argmax()), int(apart.argmax()) + gap
        return None


class FirstSteps:
    """Gathers the ranges of the groups that a policy reads, and says what they show."""

    def __init__(self, env: Env, groups: Iterable[str], images: Iterable[str]) -> None:
        """`images` are the groups that a CNN reads. Only those that hotlap took for images are doubted."""
        self._env, self._groups = env, {name: env.spec.observations[name] for name in groups}
        self._spaces = observation_parts(env.observation_space)[1] if isinstance(env, Adapter) else {}
        guessed = env.spec.observations if isinstance(env, Adapter | RslRlEnv) else {}
        self._images = {name for name, each in guessed.items() if each.image and each.dtype == "float32"} & set(images)
        merged = flattened_spaces(env.wrapped[0]) if isinstance(env, Adapter) else []
        self._flattened = {name: part for space in merged for name, part in _keyed_parts(space).items()}
        self._ranges: dict[str, Ranges] = {}
        self._steps = self._rows = 0
        self._masked = self._saw_an_end = False
        self._unstorable: dict[str, float] = {}
        self._warned: set[str] = set()

    @property
    def over(self) -> bool:
        return self._steps > WATCHED_STEPS

    def see(self, step: Step) -> None:
        """Take in what `reset` or `step` returned."""
        self._steps, self._masked = self._steps + 1, self._masked or step.action_mask is not None
        # Other groups have nothing to be found in them, so a simulator on a GPU is spared the transfers.
        doubted = {
            name: given
            for name, group in self._groups.items()
            if (given := step.obs.get(name)) is not None
            and given.shape == (*step.valid.shape, *group.shape)  # the rollout refuses any other
            and (given.dtype != group.torch_dtype or name in self._spaces or name in self._images)
        }
        if not doubted or not len(slots := np.flatnonzero(step.valid.numpy(force=True))):
            return
        self._rows += len(slots)
        self._saw_an_end = self._saw_an_end or bool(step.terminated.any() or step.truncated.any())
        unrounded = self._env.unrounded if isinstance(self._env, Adapter) else {}
        for name, given in doubted.items():
            group = self._groups[name]
            chosen = slots[:SAMPLED_IMAGES] if group.image else slots
            if group.dtype == "float32":
                self._add(name, unrounded[name][chosen] if name in unrounded else _rows_of(given, chosen))
            elif given.dtype != group.torch_dtype and not group.classes:
                self._try_storing(name, _rows_of(given, chosen))

    def judge(self) -> None:
        """Refuse what would certainly give a wrong result, and warn once of each group that is merely odd."""
        for fault in self.faults():
            raise ConfigError(" ".join(fault))
        for name, ranges in self._ranges.items():
            self._warn_if_outside(name, ranges)

    def _add(self, name: str, rows: np.ndarray) -> None:
        if name not in self._ranges:
            self._ranges[name] = Ranges(np.asarray(rows[0]))
        with np.errstate(all="ignore"):  # the guard refuses what is not finite
            self._ranges[name].add(rows)

    def _try_storing(self, name: str, rows: np.ndarray) -> None:
        """Note a value that the group's integers can't hold. Pixels from 0 to 1, for example, would all be black."""
        dtype = self._groups[name].dtype
        if dtype != "int64":
            wrong = (rows < 0) | (rows > (255 if dtype == "uint8" else 1)) | ((rows % 1 > 0) & (rows.max() <= 1))
            if wrong.any():
                self._unstorable.setdefault(name, float(rows[wrong][0]))

    def faults(self) -> Iterator[Finding]:
        """Yield what would certainly give a wrong result."""
        yield from self._unapplied_masks()
        hidden = [name for name in self._flattened if PRIVILEGED_NAME.search(name)]
        if 0 < len(hidden) < len(self._flattened):
            yield Finding(
                f"FlattenObservation merges '{hidden[0]}' with the other keys, so the actor would depend on it.",
                "Leave the wrapper out, as hotlap takes a Dict; or rename the key, if the actor is meant to read it.",
            )
        for name, value in self._unstorable.items():
            yield Finding(
                f"Observation '{name}' holds {value:g}, which doesn't fit the spec's {self._groups[name].dtype}.",
                "Declare the group as float32, or convert the observation.",
            )
        if self.over or (self._saw_an_end and self._rows >= FEWEST_ROWS):
            with np.errstate(all="ignore"):
                found = [*self._lost_elements(), *self._tables_read_as_images()]
            yield from found

    def _warn_if_outside(self, name: str, ranges: Ranges) -> None:
        """Warn of values outside the space. They hint at a mistake, but are harmless, as the policy ignores bounds."""
        if name in self._warned or (bounds := bounds_of(self._spaces.get(name))) is None:
            return
        seen = np.where(ranges.low < bounds[0], ranges.low, ranges.high)
        if (outside := (seen < bounds[0]) | (seen > bounds[1])).any():
            index = np.argmax(outside)
            self._warned.add(name)
            logger.warning(
                f"Observation '{name}', element {index}, is outside its space: it is {seen.flat[index]:g}, not within "
                f"{bounds[0].flat[index]:.5g} to {bounds[1].flat[index]:.5g}. It is used as it is."
            )

    def _unapplied_masks(self) -> Iterator[Finding]:
        env, width = self._env, self._env.spec.mask_width
        if self._masked or not width:
            return
        if isinstance(env, Adapter):
            for name in UNCLEAR_NAMES:
                if name in self._groups and fits_a_mask(self._spaces[name], width):
                    yield Finding(
                        f"Observation '{name}' looks like an action mask, but its name doesn't say that 1 is legal.",
                        "Call it 'action_mask', with 1 for each legal action; if it is something else, rename it.",
                    )
            for name, space in (self._spaces | self._flattened).items():
                if name.rpartition("/")[2] in MASK_NAMES and fits_a_mask(space, width):
                    yield Finding(
                        f"Observation '{name}' looks like an action mask, but it is nested or flattened, so unused.",
                        "Make it a top-level key of a Dict observation, or give it as info['action_mask'] too.",
                    )
            return
        for name in (MASK, "action_masks"):
            if name in env.spec.observations or getattr(env, name, None) is not None:
                yield Finding(
                    f"The environment has `{name}`, but its steps have no mask, so none would be applied.",
                    "Give it as Step.action_mask, from both reset and step.",
                )

    def _lost_elements(self) -> Iterator[Finding]:
        # Where nothing else varies, the smallest offset hides all that the policy could learn from.
        varies = len(self._ranges) < len(self._groups) or any(
            ((each.spread > FLOAT64_NOISE * each.size) & ~each.rounded_away).any() for each in self._ranges.values()
        )
        for name, ranges in self._ranges.items():
            # Beside ordinary numbers these pass for what rounding has left of a zero, unless the space expects them.
            bounds, residue = bounds_of(self._spaces.get(name)), RESIDUE * min(ranges.size.max(), 1)
            expected = bounds is not None and np.abs(bounds).max(0) < 1e3 * RESIDUE
            too_small = ranges.too_small | (expected & (ranges.spread > 0) & (ranges.spread < 4 * residue))
            on_offset = ranges.rounded_away & (ranges.size >= (LARGE_OFFSET if varies else SMALLEST))
            if (lost := on_offset | too_small).any() and not self._groups[name].image:
                index = np.argmax(lost)
                low, high = float(ranges.low.flat[index]), float(ranges.high.flat[index])
                why, fix = (
                    ("rounds those changes away", f"Subtract an offset, such as {low:.7g},")
                    if on_offset.flat[index]
                    else ("is too coarse for such small numbers", "Change it to a smaller unit")
                )
                yield Finding(
                    f"Observation '{name}', element {index}, varies from {low!r} to {high!r}, and float32, which "
                    f"policies and exports take, {why}.",
                    f"{fix} in the environment or with gymnasium.wrappers.TransformObservation.",
                )

    def _tables_read_as_images(self) -> Iterator[Finding]:
        for name, ranges in self._ranges.items():
            shape, space = self._groups[name].shape, self._spaces.get(name)
            if name not in self._images or len(shape) < 3 or (space is not None and has_pixel_range(space)):
                continue
            columns = len(shape) - (1 if channels_come_first(shape) else 2)
            for kind, axis, other in (("columns", columns, columns - 1), ("rows", columns - 1, columns)):
                # A picture's rows may differ that much, as at a depth camera's horizon, but it is seldom so narrow.
                narrow = shape[axis] < FAIRLY_LONG_SIDE and MAX_ASPECT * shape[axis] < shape[other]
                if (narrow or kind == "columns") and (pair := ranges.unlike_units(axis, neighbours=not narrow)):
                    yield Finding(
                        f"Observation '{name}' has an image's shape, but its {kind} {pair[0]} and {pair[1]} differ in "
                        "scale as a table's do, so the larger would drown the smaller.",
                        f"Leave it out of model.cnn.groups, as with model.cnn.groups=[], or give its {kind} one scale.",
                    )


def _keyed_parts(space: spaces.Space, prefix: str = "") -> dict[str, spaces.Space]:
    """Name the parts of a Dict by their paths, even those of kinds that only a wrapper makes fit for hotlap."""
    if not isinstance(space, spaces.Dict):
        return {prefix[:-1]: space}
    return {name: part for key, inner in space.items() for name, part in _keyed_parts(inner, f"{prefix}{key}/").items()}


def bounds_of(space: spaces.Space | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the lowest and highest value that each element may have, if the space declares them."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape), np.ones(space.shape)
    if not isinstance(space, spaces.Box):
        return None
    low, high = space.low.astype(float), space.high.astype(float)
    with np.errstate(over="ignore"):
        return np.asarray(low - SLACK * np.abs(low)), np.asarray(high + SLACK * np.abs(high))


def _rows_of(values: torch.Tensor, slots: np.ndarray) -> np.ndarray:
    """Return those slots' rows, as float64 if float32 might round them, and else as float32."""
    if values.is_cpu and values.dtype == torch.float32:
        return values.numpy(force=True)[slots]
    return values[slots].to(torch.float64 if values.dtype in WIDE else torch.float32).numpy(force=True)
