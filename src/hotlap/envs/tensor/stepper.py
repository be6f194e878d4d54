"""Running a `TensorEnv`'s functions: keeping the state, restarting episodes and applying the time limit."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hotlap.envs.protocol import Control, Observations, Step
from hotlap.envs.spec import Action, ContinuousAction, Spec
from hotlap.envs.tensor.attributes import ChangedAttributes
from hotlap.envs.tensor.noise import CountingNoise, Noise, NoiseStream
from hotlap.envs.tensor.purity import KEEP_IN_STATE, call_purely, same_values
from hotlap.errors import ConfigError

SINGLE_GROUP = "obs"  # This is also the name of a Gymnasium observation that is not a Dict.

State = dict[str, Tensor]
Layout = tuple[tuple[int, ...], torch.dtype | None]  # This is a tensor's shape and its dtype, if only one will do.


class Stepper:
    """Holds all that changes in a `TensorEnv`, in tensors that stay in place so that a compiled step can reach them."""

    def __init__(self, env: Any) -> None:
        """Try the environment's functions, to refuse mistakes now and to learn what state and noise they have."""
        self._env, self._name, self._device = env, type(env).__name__, torch.device(env.device)
        self._spec: Spec = env.spec
        if not (env.time_limit is None or (isinstance(env.time_limit, Integral) and int(env.time_limit) > 0)):
            raise ConfigError(f"{self._name}.time_limit must be None or a positive integer, not {env.time_limit!r}.")
        slots = self._spec.slots
        self.valid = torch.ones(slots, dtype=torch.bool, device=self._device)
        self._age = torch.zeros(slots, dtype=torch.int64, device=self._device)
        self._idle = {name: _idle(part, slots, self._device) for name, part in self._spec.action_parts.items()}
        self._state_layout: dict[str, Layout] | None = None
        self._caller: Callable[..., Any] = partial(call_purely, env)
        self._idle_state = _copied(self._start(CountingNoise(slots, self._device)))
        self.state = _copied(self._idle_state)
        results, widths = self.try_step(self.state)
        self._caller = lambda method, *arguments: getattr(env, method)(*arguments)
        if not same_values(results, self.try_step(self.state)[0]):
            raise ConfigError(
                f"{self._name} gave two results for the same state, action and noise, which a TensorEnv may not. "
                f"Take random numbers only from `noise`. {KEEP_IN_STATE}"
            )
        self.after_call: Callable[[], None] = lambda: None  # This follows each `call_envs`.
        self.noise, self._attributes = NoiseStream(widths, slots, self._device), ChangedAttributes(env)

    def reset(self, seed: int) -> Step:
        self.noise.load_state_dict({"seed": seed, "steps": 0})
        self._keep(self._start(self._next_noise()), torch.zeros_like(self._age))
        state = _copied(self.state)
        return Step.first(self._observe(state), self.valid, self._legal_actions(state))

    def step(self, action: Control) -> Step:
        return self.advance(self._each_part(action, lambda part, idle: part.to(idle, copy=True)), self._next_noise())

    def advance(self, action: Control, noise: Noise, safe: Tensor | None = None) -> Step:
        """Take one step, with no host read, so that it can be compiled.

        If `safe` [] is false, the functions get an idle action and a first state in place of numbers that may not be
        finite, and on which they might fail before the guard can say where those came from.
        """
        state = self.state
        if safe is not None:
            action = self._each_part(action, lambda part, idle: torch.where(safe, part, idle))
            state = _chosen(safe, state, self._idle_state)
        state, age, step = self._outcome(state, action, noise)
        self._keep(state, age)
        return step

    def try_step(self, state: State) -> tuple[list[Tensor], dict[str, int]]:
        """Compute a step with made-up inputs, and keep nothing. Return all its results, and the widths of its noise."""
        idle, noise = _copied(self._idle), CountingNoise(self._spec.slots, self._device)
        state, age, step = self._outcome(state, idle if isinstance(self._spec.action, dict) else idle["action"], noise)
        results = tree_leaves([state, age, [getattr(step, field.name) for field in fields(step)]])
        return [each for each in results if each is not None], noise.widths

    def _outcome(self, state: State, action: Control, noise: Noise) -> tuple[State, Tensor, Step]:
        """Return the next state and the episodes' ages [slots], after any restarts, and the step that leads there."""
        # On a copy, the function may work in place, and none of its results shares memory with the state.
        reached, reward, terminated, metrics = self._transition(_copied(state), action, noise)
        age, limit = self._age + 1, self._env.time_limit
        truncated = torch.zeros_like(terminated) if limit is None else age >= limit
        ended = terminated | truncated
        state = _chosen(ended, self._start(noise), reached)
        step = Step(
            obs=self._observe(state),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            valid=self.valid,
            final_obs=None if limit is None else self._observe(reached),
            metrics=metrics,
            action_mask=self._legal_actions(state),
            final_action_mask=None if limit is None else self._legal_actions(reached),
        )
        return state, torch.where(ended, 0, age), step

    def _keep(self, state: State, age: Tensor) -> None:
        for name, values in self.state.items():
            values.copy_(state[name])
        self._age.copy_(age)

    def _next_noise(self) -> Noise:
        return Noise({kind: values[0] for kind, values in self.noise.take(1).items()})

    def _each_part(self, action: Any, function: Callable[[Tensor, Tensor], Tensor]) -> Control:
        """Apply a function to each part of the action, together with that part of the idle action."""
        if isinstance(self._spec.action, dict):
            return {name: function(action[name], idle) for name, idle in self._idle.items()}
        return function(action, self._idle["action"])

    # The methods below each call one of the environment's functions, and check what it returns.

    def _start(self, noise: Noise) -> State:
        state = self._call("start", noise)
        if self._state_layout is None:
            self._state_layout = {
                name: ((self._spec.slots, *getattr(values, "shape", ())[1:]), getattr(values, "dtype", None))
                for name, values in (state.items() if isinstance(state, Mapping) else ())
            }
        return self._checked_all("start", "state", state, self._state_layout)

    def _transition(self, state: State, action: Control, noise: Noise) -> tuple[State, Tensor, Tensor, State]:
        result = self._call("transition", state, action, noise)
        if not (isinstance(result, tuple) and len(result) in (3, 4)):
            raise ConfigError(
                f"{self._name}.transition must return (state, reward, terminated), optionally followed by metrics."
            )
        (reached, reward, terminated), metrics = result[:3], result[3] if len(result) == 4 else {}
        if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
            raise ConfigError(
                f"The fourth item that {self._name}.transition returns must be a dict of metrics, not "
                f"{_described(metrics)}. To truncate episodes, set time_limit."
            )
        return (
            self._checked_all("transition", "state", reached, self._state_layout or {}),
            self._per_slot("the reward", reward).float(),
            self._per_slot("terminated", terminated, torch.bool),
            {name: self._per_slot(f"the metric '{name}'", values).float() for name, values in metrics.items()},
        )

    def _observe(self, state: State) -> Observations:
        obs, spec = self._call("observe", dict(state)), self._spec
        if spec.observation_layout == SINGLE_GROUP:
            obs = {SINGLE_GROUP: obs}
        layouts = {name: ((spec.slots, *group.shape), group.torch_dtype) for name, group in spec.observations.items()}
        return self._checked_all("observe", "observation", obs, layouts)

    def _legal_actions(self, state: State) -> Tensor | None:
        mask, spec = self._call("legal_actions", dict(state)), self._spec
        layout = (spec.slots, spec.mask_width), torch.bool
        return None if mask is None else self._checked("legal_actions", "the mask", mask, layout)

    def _call(self, method: str, *arguments: Any) -> Any:
        with nullcontext() if self._device.type == "cpu" else self._device, torch.no_grad():
            return self._caller(method, *arguments)

    def _per_slot(self, what: str, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(values, bool | int | float):
            values = torch.full(self.valid.shape, values, device=self._device)
        return self._checked("transition", what, values, (tuple(self.valid.shape), dtype))

    def _checked_all(self, method: str, what: str, given: Any, layouts: Mapping[str, Layout]) -> dict[str, Tensor]:
        if not isinstance(given, Mapping) or given.keys() != layouts.keys():
            wanted = f"a dict of tensors with the keys {list(layouts)}" if layouts else "a dict of tensors"
            raise ConfigError(f"{self._name}.{method} must return the {what} as {wanted}, not {_described(given)}.")
        return {name: self._checked(method, f"the {what} '{name}'", given[name], layouts[name]) for name in layouts}

    def _checked(self, method: str, what: str, given: Any, layout: Layout) -> Tensor:
        shape, dtype = layout
        if not (isinstance(given, Tensor) and given.shape == shape and dtype in (None, given.dtype)):
            raise ConfigError(
                f"{self._name}.{method} must return {what} as {_tensor_of(shape, dtype)}, not {_described(given)}. "
                f"The first dimension is num_envs, which is {shape[0]}."
            )
        return given

    def state_dict(self) -> dict[str, Any]:
        episodes = {"state": _copied(self.state), "age": self._age.clone()}
        return episodes | {"noise": self.noise.state_dict(), "attributes": self._attributes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = (
            {name: tuple(values.shape) for name, values in each.items()}
            for each in (state.get("state", {}), self.state)
        )
        if saved != own:
            raise ConfigError(f"The checkpoint's environment has a state of {saved}, but {self._name} has {own}.")
        self._keep(state["state"], state["age"])
        self.noise.load_state_dict(state["noise"])
        self._attributes.load_state_dict(state["attributes"], self._device)


def _chosen(
    condition: Tensor, where_true: Mapping[str, Tensor], where_false: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Choose between the rows of two dicts of tensors [slots, ...], by a `condition` [slots], or [] for all rows."""
    return {
        name: torch.where(condition.reshape(-1, *(1,) * (values.ndim - 1)), values, where_false[name])
        for name, values in where_true.items()
    }


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: values.clone(memory_format=torch.contiguous_format) for name, values in tensors.items()}


def _idle(action: Action, slots: int, device: torch.device) -> Tensor:
    """Return the middle of a continuous action's range, or each choice's first class, as a policy would give it."""
    if isinstance(action, ContinuousAction):
        middle = torch.tensor(action.offset).clamp(torch.tensor(action.low), torch.tensor(action.high))
        one = middle if "float" in action.dtype else middle.round().long()
    else:
        one = torch.tensor(action.start)
    shape = getattr(action, "shape", ())
    return one.reshape(shape).expand(slots, *shape).contiguous().to(device)


def _tensor_of(shape: tuple[int, ...], dtype: object) -> str:
    kind = f"{str(dtype).removeprefix('torch.')} " if isinstance(dtype, torch.dtype) else ""
    return f"{'an' if kind.startswith('int') else 'a'} {kind}tensor of shape {shape}"


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return _tensor_of(tuple(value.shape), value.dtype)
    return f"a dict with the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
