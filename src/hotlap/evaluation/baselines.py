"""A user's own function as a player, which sees and acts in the environment's own terms."""

import copy
import inspect
import reprlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from hotlap.envs import guard
from hotlap.envs.adapters.base import Adapter
from hotlap.envs.layouts import flat_layout, nested, parts_of
from hotlap.envs.protocol import Control, Env, Step
from hotlap.envs.spaces import observation_parts
from hotlap.envs.spec import Action, ContinuousAction
from hotlap.errors import ConfigError, GuardError
from hotlap.evaluation.players import Player, legal_control, mask_of

Function = Callable[..., Any]
CALL = "A baseline takes one agent's observation, with no batch dimension, and returns its action."


class BaselinePlayer(Player):
    """Calls a function once for each decision of each agent.

    A class is made anew for each agent's episode. An object with a `reset` method has that called instead, and each
    further slot has a copy of its own.
    """

    one_copy_at_a_time = True

    def __init__(self, baseline: Function) -> None:
        self._baseline = baseline
        example: Any = baseline
        if inspect.isclass(baseline) and not (_accepts(baseline) and callable(example := baseline())):
            raise ConfigError(f"The class {baseline.__name__} must take no arguments, and define __call__(obs).")
        function = example.forward if isinstance(example, torch.nn.Module) else example
        self._takes_mask = _has_parameter(function, "mask")
        if not _accepts(function, "obs", **({"mask": None} if self._takes_mask else {})):
            raise ConfigError(f"The baseline can't be called with an observation. {CALL} It may also take `mask`.")

    def join(self, env: Env) -> None:
        self._env, spec = env, env.spec
        self._layout = spec.observation_layout or flat_layout(spec.observations)
        self._spaces = observation_parts(env.observation_space)[1] if isinstance(env, Adapter) else {}
        self._action_layout = spec.action_layout or (
            flat_layout(spec.action) if isinstance(spec.action, dict) else "action"
        )
        self._functions: dict[int, Function] = {}

    def act(self, step: Step, valid: Tensor, first: Tensor | None, count: int) -> Control:
        spec, mask, who = self._env.spec, mask_of(step), f"At step {count}, the baseline"
        groups = {name: values.numpy(force=True) for name, values in step.obs.items()}
        groups |= self._env.unrounded if isinstance(self._env, Adapter) else {}
        parts = {name: _idle(part, spec.slots) for name, part in spec.action_parts.items()}
        for slot in np.flatnonzero(valid).tolist():
            if first is None or first[slot]:
                self._begin(slot)
            obs = nested(self._layout, {name: self._native(name, values[slot]) for name, values in groups.items()})
            given = {"mask": None if mask is None else mask[slot].numpy().copy()} if self._takes_mask else {}
            try:
                action = self._functions[slot](obs, **given)
            except Exception as error:
                error.add_note(CALL)
                raise
            chosen = parts_of(self._action_layout, action)
            for name, part in spec.action_parts.items():
                try:
                    parts[name][slot] = _checked(part, chosen.get(name))
                except ValueError as error:
                    raise GuardError(f"{who} returned {reprlib.repr(action)}, but '{name}' {error}.") from None
        # An adapter casts to the space's own type, which may be float64. Any other environment takes float32.
        real = torch.float64 if isinstance(self._env, Adapter) else torch.float32
        tensors = {name: torch.from_numpy(part) for name, part in parts.items()}
        tensors = {name: part.to(real) if part.is_floating_point() else part for name, part in tensors.items()}
        return legal_control(spec, tensors, mask, valid, who)

    def _begin(self, slot: int) -> None:
        """Give the slot a function that remembers nothing of earlier episodes."""
        baseline = self._baseline
        if inspect.isclass(baseline):
            self._functions[slot] = self._baseline()
        elif slot not in self._functions:
            is_taken = bool(self._functions) and _reset_of(baseline) is not None
            self._functions[slot] = _copied(baseline) if is_taken else baseline
        if (reset := _reset_of(self._functions[slot])) is not None:
            reset()

    def _native(self, name: str, values: np.ndarray) -> Any:
        """Return a copy of one slot's group, in the type that the environment gave it."""
        space = self._spaces.get(name)
        if isinstance(space, gymnasium.spaces.Discrete):
            return int(values)
        # Integers are stored as floats for the networks. Floats keep the precision that they came in.
        is_whole = space is not None and np.dtype(space.dtype).kind != "f"
        return np.array(values, space.dtype if space is not None and is_whole else None)


def _reset_of(function: Function) -> Callable[[], Any] | None:
    """Return the `reset` of a callable object, or of the object whose method this is."""
    reset = getattr(getattr(function, "__self__", function), "reset", None)
    return reset if callable(reset) else None


def _copied(function: Function) -> Function:
    with suppress(TypeError):  # It may hold a lock or an open file.
        if (another := copy.deepcopy(function)) is not function:
            return another
    raise ConfigError(
        "Several agents play at once here, and each needs a baseline of its own, but this one has `reset` and can't be "
        "copied. Give a class instead."
    )


def _idle(part: Action, slots: int) -> np.ndarray:
    """Return an action [slots, ...] within the space, for the slots that hold no agent."""
    one = np.clip(part.offset, part.low, part.high) if isinstance(part, ContinuousAction) else np.array(part.start)
    shape = getattr(part, "shape", ())
    return np.full((slots, *shape), one.reshape(shape), np.float64 if "float" in part.dtype else np.int64)


def _checked(part: Action, given: Any) -> np.ndarray:
    """Return one part of an action as an array, with real numbers clipped to their bounds as a policy's are.

    A ValueError says what it should have been.
    """
    shape = getattr(part, "shape", ())
    try:
        values = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    except ValueError:  # Its rows have different lengths.
        values = np.asarray(None)
    one_number = values.size == np.prod(shape) == 1
    if values.dtype.kind not in "biuf" or not (values.shape == shape or one_number):
        raise ValueError(f"must be an array of numbers with the shape {shape}" if shape else "must be one number")
    flat = values.astype(float).ravel()
    if not guard.within_limit(flat):
        raise ValueError(f"must be finite, and within ±{guard.LIMIT:g}")
    if isinstance(part, ContinuousAction):
        flat = flat.clip(part.low, part.high)
        return (flat if "float" in part.dtype else flat.round()).reshape(shape)
    last = np.add(part.start, part.classes) - 1
    if ((flat != flat.round()) | (flat < part.start) | (flat > last)).any():
        raise ValueError(f"takes whole numbers from {np.array(part.start).tolist()} to {last.tolist()}")
    return flat.reshape(shape)


def _has_parameter(function: Function, name: str) -> bool:
    with suppress(ValueError):  # A compiled extension's function may have no signature.
        return name in inspect.signature(function).parameters
    return False


def _accepts(function: Function, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # It has no signature, so only a call can tell.
        pass
    return True
