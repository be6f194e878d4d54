"""Finding action masks, in the places and under the names that other libraries give them."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.envs.adapters.wrappers import layers
from hotlap.envs.spec import MASK
from hotlap.errors import ConfigError

MASK_NAMES = (
    *(MASK, "action_masks", "actions_mask", "legal_action_mask", "legal_actions_mask", "legal_mask"),
    *("valid_action_mask", "valid_actions_mask", "avail_actions", "available_actions"),
)
LIST_NAMES = ("legal_actions", "valid_actions", "legal_moves", "valid_moves")  # either a mask, or the actions
UNCLEAR_NAMES = ("mask", "masks", "invalid_action_mask", "illegal_action_mask")  # 1 may mean legal or illegal
INFO_NAMES = frozenset((*MASK_NAMES, *LIST_NAMES, *UNCLEAR_NAMES))
# MaskablePPO calls the first.
ATTRIBUTES = ("action_masks", *(prefix + name for prefix in ("", "get_") for name in MASK_NAMES if "mask" in name))
NO_INFO: Mapping[str, Any] = {}
ADVICE = f"Give the mask as info['{MASK}'], with 1 for each legal action and 0 for the rest"


def observed_mask(observations: spaces.Space, width: int) -> str | None:
    """Return the key of a Dict observation that holds the mask, if one does."""
    if not isinstance(observations, spaces.Dict):
        return None
    if MASK in observations.spaces:
        return MASK
    return next((key for key in (*MASK_NAMES, *LIST_NAMES) if fits_a_mask(observations.spaces.get(key), width)), None)


def fits_a_mask(space: spaces.Space | None, width: int) -> bool:
    binary = isinstance(space, spaces.Box) and np.all(space.low == 0) and np.all(space.high == 1)
    return bool(binary or isinstance(space, spaces.MultiBinary)) and np.prod(getattr(space, "shape", 0)) == width


class MaskFinder:
    """Finds the masks that an environment gives in `info`, or else through a method such as `action_masks`."""

    def __init__(self, env: Any, observations: spaces.Space, actions: spaces.Space, width: int) -> None:
        """`width` is a mask's length. A mask in the observation outranks all others, so then none is looked for."""
        self._env, self._actions, self._width = env, actions, 0 if observed_mask(observations, width) else width
        self._info_only: bool | None = None  # whether the first info had a mask, which then outranks all else

    def as_info(self, info: Mapping[str, Any] | None, agent: Any = None, ask: bool = True) -> Mapping[str, Any]:
        """Return an info with only the mask, if there is one. `ask` is false in a terminal state, which needs none."""
        if not self._width:
            return NO_INFO
        mask = self._find(info if info and not INFO_NAMES.isdisjoint(info) else NO_INFO, agent, ask)
        return NO_INFO if mask is None else {MASK: mask}

    def _find(self, named: Mapping[str, Any], agent: Any, ask: bool) -> Any:
        mask = next((named[name] for name in MASK_NAMES if name in named), None) if named else None
        if self._info_only is None:
            self._info_only = mask is not None
        if mask is not None or self._info_only or not ask:
            return mask
        if self.method is not None and (mask := self.method(agent)) is not None:
            return mask
        return self._from_other_names(named) if named else None

    @cached_property
    def method(self) -> Callable[[Any], Any] | None:
        """The function from an agent to its mask, if any. It is looked up after the first reset, which may set it."""
        for name in ATTRIBUTES if self._width else ():
            for layer in layers(self._env):
                if hasattr(layer, name) and (method := _asking(layer, name)) is not None:
                    return method
                if layer is getattr(self._env, "unwrapped", None):  # an environment that it holds has other actions
                    break
        return None

    def _from_other_names(self, info: Mapping[str, Any]) -> Any:
        for name in LIST_NAMES:
            if info.get(name) is not None and not np.isscalar(info[name]):
                if hasattr(self._env, "single_action_space"):  # a vector environment, which has a row for each copy
                    return np.array([self._from_list(name, row) for row in info[name]])
                return self._from_list(name, info[name])
        for name in UNCLEAR_NAMES:
            value = info.get(name)
            shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
            if shape[hasattr(self._env, "single_action_space") :] == (self._width,):
                raise ConfigError(
                    f"info['{name}'] looks like an action mask, but its name doesn't say that 1 is legal. {ADVICE}; "
                    "if it is something else, rename it."
                )
        return None

    def _from_list(self, name: str, given: Any) -> np.ndarray:
        """Return the mask for a mask or a list of actions. A list has no repeats, which nearly always tells which."""
        try:
            values = np.asarray(given if hasattr(given, "shape") else list(given))
        except (TypeError, ValueError):  # moves of the game's own kind
            values = np.asarray(None)
        if values.dtype.kind in "biuf" and values.ndim == 1:
            as_mask = len(values) == self._width and np.isin(values, (0, 1)).all()
            if as_mask and (values.dtype == bool or len(np.unique(values)) < len(values)):
                return values
            if isinstance(self._actions, spaces.Discrete):
                legal = np.isin(np.arange(self._width) + self._actions.start, values)
                # Python's [0, 1] is how a list of two legal actions is written, while masks come as arrays.
                if legal.sum() == len(values) and not (as_mask and hasattr(given, "shape")):
                    return legal
        raise ConfigError(f"info['{name}'] is not clearly a mask or a list of this environment's actions. {ADVICE}.")


def _asking(layer: Any, name: str) -> Callable[[Any], Any] | None:
    """Return a function from the agent, if there are several, to the mask. None if the attribute gives no mask."""
    parameters: list[inspect.Parameter] = []
    if callable(attribute := getattr(layer, name)):
        with suppress(ValueError):  # a compiled extension's method may have no signature
            every = inspect.signature(attribute).parameters.values()
            parameters = [each for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD]
    per_agent = hasattr(layer, "possible_agents") and len(parameters) > 0
    if np.isscalar(attribute) or any(each.default is each.empty for each in parameters[per_agent:]):
        return None  # a setting, or a helper that needs a state

    def ask(agent: Any) -> Any:
        mask = getattr(layer, name)
        if callable(mask):
            mask = mask(agent) if per_agent else mask()
        if agent is None or per_agent:
            return mask
        if isinstance(mask, Mapping):
            return mask.get(agent) if mask.keys() & set(layer.possible_agents) else mask
        one_each = isinstance(mask, np.ndarray) and mask.ndim == 2 and len(mask) == len(layer.possible_agents)
        return mask[list(layer.possible_agents).index(agent)] if one_each else mask

    return ask
