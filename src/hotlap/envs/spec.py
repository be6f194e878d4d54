"""The sizes of an environment: all that is needed to build a policy for it."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field, JsonValue, field_validator, model_validator

from hotlap.envs.mirror import Mirror
from hotlap.errors import ConfigError
from hotlap.settings import Count, Settings

# Spaces write "unbounded" as infinity or as some huge number.
UNBOUNDED = 1e12
RESIDUE = 1e-14  # what float64 arithmetic on numbers near 1 may leave where it should have given zero
MASK = "action_mask"
# This names a group of numbers that tell a policy how to behave. In a spec's `deployment`, it lists that group's
# columns, each with the `key` of its `env.*` setting, the `range` that it was trained in, its `usual` value, and the
# `centre` and `unit` that make a value into (value - centre) / unit.
CONDITIONING = "conditioning"
# In a spec's `deployment`, this says that the environment takes any action, and clips it to the spec's bounds itself.
CLIPS = "environment_clips_actions"
# There too, this says that the spaces are only the smallest that hold some recorded data.
INFERRED = "spaces_inferred_from_data"
# A part of a group's path that is `critic`, `critic_obs` or `privileged...`, in any letter case, but not `critical`.
PRIVILEGED_NAME = re.compile(r"(^|/)((?i:privileged)|[Cc]ritic(?![a-z])|CRITIC(?![A-Z]))")

IntegerType = Literal["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


class Group(Settings):
    """Describes one named part of the observation: an array or, with `classes`, integers that stand for categories.

    `classes` and `start` are one number for all elements, or flat tuples with one for each.
    """

    shape: tuple[Count, ...] = ()
    """The shape of one slot's observation."""
    dtype: Literal["float32", "uint8", "int64", "bool"] = "float32"
    """The type in which it is stored."""
    classes: Count | tuple[Count, ...] | None = None
    """How many values each element can take, if elements are categories. The networks then read them one-hot."""
    start: int | tuple[int, ...] = 0
    """The value of an element's first class."""
    image: bool = False
    """Whether it is a picture, which a CNN reads by default."""
    privileged: bool = False
    """Whether only the critic reads it by default. If this is not given, the group's name decides."""
    unordered: bool = False
    """Whether it is a set [elements, features], padded with rows of zeros."""
    types: Count | None = None
    """The number of types in a set whose last column is each element's type, from 0 to `types - 1`."""
    stacked: bool = False
    """Whether its first dimension holds the frames of the latest few steps. Replay then keeps each frame once."""

    @model_validator(mode="after")
    def _one_entry_per_element(self) -> Self:
        if any(isinstance(each, tuple) and len(each) != math.prod(self.shape) for each in (self.classes, self.start)):
            raise ValueError(f"classes and start each need one entry, or {math.prod(self.shape)}")
        return self

    @model_validator(mode="after")
    def _has_frames(self) -> Self:
        if self.stacked and not self.shape:
            raise ValueError("a stacked group needs a shape, which starts with the number of frames")
        return self

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def class_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each element's first and last class, as two arrays of the group's shape."""
        start, classes = (np.resize(each, self.shape) for each in (self.start, self.classes or 1))
        return start, np.asarray(start + classes - 1)


class DiscreteAction(Settings):
    """An action that is one integer, from `start` to `start + classes - 1`."""

    classes: Count
    start: int = 0
    dtype: IntegerType = "int64"


class MultiDiscreteAction(Settings):
    """An action that is an array of independent choices. `classes` and `start` have a flat entry for each element."""

    shape: tuple[Count, ...]
    classes: tuple[Count, ...]
    start: tuple[int, ...]
    dtype: IntegerType = "int64"

    @model_validator(mode="after")
    def _one_entry_per_element(self) -> Self:
        if {len(self.classes), len(self.start)} != {math.prod(self.shape)}:
            raise ValueError(f"classes and start each need {math.prod(self.shape)} entries")
        return self


class ContinuousAction(Settings):
    """An action of real numbers. For the raw action `a`, the environment gets `clip(offset + scale * a, low, high)`.

    The four tuples are flat, with one entry per element of `shape`. With an integer `dtype`, the result is rounded.
    """

    shape: tuple[Count, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    offset: tuple[float, ...]
    scale: tuple[float, ...]
    dtype: Literal["float16", "float32", "float64"] | IntegerType = "float32"

    @model_validator(mode="after")
    def _one_entry_per_element(self) -> Self:
        if {len(self.low), len(self.high), len(self.offset), len(self.scale)} != {math.prod(self.shape)}:
            raise ValueError(f"low, high, offset and scale each need {math.prod(self.shape)} entries")
        return self

    @classmethod
    def between(cls, low: ArrayLike, high: ArrayLike, dtype: Any = "float32") -> Self:
        """Map raw actions in [-1, 1] to the bounds. Dimensions that lack a bound are not scaled."""
        largest = float(np.finfo(np.float32).max)
        lower, upper = np.clip(np.array([low, high], np.float64).reshape(2, -1), -largest, largest)
        bounded = (lower > -UNBOUNDED) & (upper < UNBOUNDED)
        return cls(
            shape=np.shape(low),
            low=_round_to_float32(lower, towards=upper),
            high=_round_to_float32(upper, towards=lower),
            offset=np.where(bounded, (lower + upper) / 2, np.clip(0, lower, upper)).tolist(),
            scale=np.where(bounded, (upper - lower) / 2, 1).tolist(),
            dtype=dtype,
        )


def clipped_to(low: ArrayLike, high: ArrayLike, dtype: Any = "float32") -> ContinuousAction:
    """Describe an action that is clipped but not scaled, since such a limit may lie far beyond any useful action."""
    size = np.size(low)
    return ContinuousAction.between(low, high, dtype).model_copy(
        update={"offset": (0.0,) * size, "scale": (1.0,) * size}
    )


def _round_to_float32(bound: np.ndarray, towards: np.ndarray) -> tuple[float, ...]:
    """Round inwards, so that a clipped float32 action still belongs to a float64 space."""
    rounded = bound.astype(np.float32)
    outside = (rounded - bound) * (towards - bound) < 0
    return tuple(np.where(outside, np.nextafter(rounded, towards.astype(np.float32)), rounded).tolist())


Action = ContinuousAction | DiscreteAction | MultiDiscreteAction


class Spec(Settings):
    """The sizes of an environment, which are all that it takes to build a policy for it."""

    slots: Count
    """The number of agents that step together, which is the first dimension of every tensor."""
    observations: dict[str, Group] = Field(min_length=1)
    """The named parts of one slot's observation."""
    action: Action | dict[str, Action]
    """One slot's action. If it has named parts, `step` receives a dict."""
    agents: Count = 1
    """How many neighbouring slots share one environment."""
    independent_agents: bool = False
    """Whether evaluation counts each agent's episode as one, instead of each environment's."""
    deployment: dict[str, JsonValue] = Field(default_factory=dict)
    """Facts for exports to carry, such as `control_hz`."""
    mirror: Mirror | None = None
    """The environment's mirror symmetry, which `algo.symmetry` learns from."""
    no_mirror: str | None = None
    """A sentence that says why it has no mirror, for the error of a run that asks for one."""
    masked: bool = False
    """Whether steps have an `action_mask`. hotlap fills in this field and those below."""
    turn_based: bool = False
    """Whether each slot is a table of a turn-based game."""
    recorded: bool = False
    """Whether those tables replay recorded games."""
    observation_layout: JsonValue = None
    """How the original observation space nests the groups."""
    action_layout: JsonValue = None
    """How the original action space nests the action's parts."""

    @field_validator("observations")
    @classmethod
    def _privileged_by_name(cls, groups: dict[str, Group]) -> dict[str, Group]:
        named = [name for name in groups if "privileged" not in groups[name].model_fields_set]
        marked = filter(PRIVILEGED_NAME.search, named)
        return groups | {name: groups[name].model_copy(update={"privileged": True}) for name in marked}

    @model_validator(mode="after")
    def _whole_environments(self) -> Self:
        if self.slots % self.agents or self.action == {}:
            raise ValueError("slots must be a multiple of agents, and there must be an action")
        return self

    @property
    def num_envs(self) -> int:
        """The number of environments, each of which has `agents` slots."""
        return self.slots // self.agents

    @property
    def action_parts(self) -> dict[str, Action]:
        """The action's parts by name. An action that has no parts is called "action"."""
        return self.action if isinstance(self.action, dict) else {"action": self.action}

    @property
    def mask_width(self) -> int:
        """The length of an action mask, which has an entry for each class of each discrete choice, in order."""
        return sum(map(mask_width, self.action_parts.values()))


def mask_width(action: Action) -> int:
    if isinstance(action, ContinuousAction):
        return 0
    return action.classes if isinstance(action, DiscreteAction) else sum(action.classes)


def side_by_side_spec(specs: Sequence[Spec]) -> Spec:
    """Return the spec of one environment that has the slots of all these, which must otherwise be equal."""
    whole = specs[0].model_copy(update={"slots": sum(spec.slots for spec in specs)})
    if any(spec.model_copy(update={"slots": whole.slots}) != whole for spec in specs):
        raise ConfigError("The run's processes made environments with different spaces.")
    return whole


def require_same_spaces(trained: Spec, given: Spec, groups: Iterable[str]) -> None:
    """Refuse an environment that a policy, which reads `groups`, was not trained for."""

    def essence(group: Group | None) -> tuple | None:
        return None if group is None else (group.shape, group.classes, group.start, group.dtype == "uint8")

    for name in groups:
        if essence(given.observations.get(name)) != essence(trained.observations[name]):
            raise ConfigError(
                f"The policy reads observation '{name}' ({trained.observations[name]}), "
                f"but the environment has ({given.observations.get(name, 'none of that name')})."
            )
    # The policy carries its own offset and scale, so those may differ. So may bounds that it can't overstep.
    free = {"offset", "scale", "dtype"}
    if given.deployment.get(CLIPS) or (trained.deployment.get(CLIPS) and _within(trained.action, given.action)):
        free |= {"low", "high"}
    ours, theirs = (
        {name: part.model_dump(exclude=free) for name, part in spec.action_parts.items()} for spec in (trained, given)
    )
    if ours != theirs and not (_inferred_within(trained, given) or _inferred_within(given, trained)):
        raise ConfigError(f"The policy's actions are {ours}, but the environment takes {theirs}.")


def _inferred_within(inner: Spec, outer: Spec) -> bool:
    """Tell whether actions that were inferred from data are all among those of `outer`, but for rounding."""

    def holds(small: Any, large: Any) -> bool:
        if type(small) is not type(large) or getattr(small, "shape", ()) != getattr(large, "shape", ()):
            return False
        (low, high), (least, most) = (
            np.array([each.low, each.high] if hasattr(each, "low") else [each.start, np.add(each.start, each.classes)])
            for each in (small, large)
        )
        return bool(np.all((low >= least - 1e-6 * abs(least)) & (high <= most + 1e-6 * abs(most))))

    if not inner.deployment.get(INFERRED) or inner.action_parts.keys() != outer.action_parts.keys():
        return False
    return all(holds(part, outer.action_parts[name]) for name, part in inner.action_parts.items())


def _within(inner: Any, outer: Any) -> bool:
    if not (isinstance(inner, ContinuousAction) and isinstance(outer, ContinuousAction) and inner.shape == outer.shape):
        return False
    return bool(np.all(np.greater_equal(inner.low, outer.low) & np.less_equal(inner.high, outer.high)))
