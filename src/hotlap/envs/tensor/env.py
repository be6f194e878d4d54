"""`TensorEnv`, the class that users subclass."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import Action, Group, Spec
from hotlap.envs.tensor.attributes import move_attributes
from hotlap.envs.tensor.noise import Noise
from hotlap.envs.tensor.stepper import SINGLE_GROUP, State, Stepper
from hotlap.errors import ConfigError
from hotlap.settings import validate

# A subclass's own members of these names would be passed over. Each is listed with what was meant.
MISNAMED = {
    "reset": "`start`",
    "step": "`transition`",
    "action_mask": "`legal_actions`",
    "action_masks": "`legal_actions`",
    "spec": "`observations` and `action`",
}


class TensorEnv(Env):
    """An environment written as functions of tensors, which hotlap compiles with the policy into whole rollouts.

    A subclass sets `observations` and `action`, and implements `start`, `transition` and `observe`. Those work on a
    *state*: a dict of tensors [num_envs, ...] that holds everything that changes during an episode. hotlap keeps the
    state, restarts episodes, applies the time limit, draws the random numbers and saves all that in checkpoints.

    The functions must be pure. They may read the environment's attributes, but not change them. They take random
    numbers only from `noise`, and never turn a tensor into a Python value, so they choose with `torch.where`, not `if`.
    """

    observations: Group | dict[str, Group]
    """One environment's observation: a group, or several by name. A single one is called `obs`."""
    action: Action | dict[str, Action]
    """One environment's action. If it has named parts, `transition` receives a dict."""
    time_limit: int | None = None
    """The number of steps after which an episode is truncated."""
    device: torch.device = torch.device("cpu")
    """Where the state is, and where the functions make new tensors. A run sets this with `to`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, meant in MISNAMED.items():
            if name in vars(cls):
                raise ConfigError(f"{cls.__name__} is a TensorEnv, so it must define {meant} in place of `{name}`.")

    @abstractmethod
    def start(self, noise: Noise) -> State:
        """Return the first state of an episode for every environment. hotlap uses the rows that need one."""

    @abstractmethod
    def transition(self, state: State, action: Any, noise: Noise) -> tuple[Any, ...]:
        """Apply an action [num_envs, ...], which is finite, scaled and clipped.

        Returns:
            The next state, the reward [num_envs], and whether the episode has terminated, as [num_envs] booleans.
            A plain number or `False` stands for all environments. An optional fourth item is a dict of metrics, as in
            `Step.metrics`.
        """

    @abstractmethod
    def observe(self, state: State) -> Tensor | Mapping[str, Tensor]:
        """Return what each environment sees: a tensor [num_envs, ...], or a dict of them if `observations` is one."""

    def legal_actions(self, state: State) -> Tensor | None:
        """Return the action mask, as [num_envs, spec.mask_width] booleans. By default there is none."""
        return None

    @cached_property
    def num_envs(self) -> int:
        """The number of environments. A run sets it after `__init__`, unless the environment has set it itself."""
        raise ConfigError(
            f"{type(self).__name__} has no num_envs yet, as a run sets that after __init__. Keep whatever has a row "
            "for each environment in the state. Outside a run, set num_envs yourself."
        )

    @cached_property
    def spec(self) -> Spec:  # type: ignore[override]
        """The number of slots, and the shapes of observations and actions."""
        for name in ("observations", "action"):
            if not hasattr(self, name):
                raise ConfigError(f"{type(self).__name__} is a TensorEnv, so it must set the attribute `{name}`.")
        values: dict[str, Any] = {"slots": self.num_envs, "observations": self.observations, "action": self.action}
        if isinstance(self.observations, Group):
            values |= {"observations": {SINGLE_GROUP: self.observations}, "observation_layout": SINGLE_GROUP}
        return validate(Spec, values, f"{type(self).__name__}.")

    @property
    def state(self) -> State:
        """The present state, for `render` and for methods that a callback calls. It exists from the first `reset`."""
        if "_stepper" not in vars(self):
            raise ConfigError(
                f"{type(self).__name__}.state is only for after the first reset, and not for `start`, `transition`, "
                "`observe` or `legal_actions`. Those use their arguments."
            )
        return self._stepper.state

    def to(self, device: str | torch.device) -> None:
        """Move the tensors and modules among the attributes to the device. This must come before the first `reset`."""
        self.device = torch.device(device)
        move_attributes(self, self.device)

    @cached_property
    def _stepper(self) -> Stepper:
        return Stepper(self)

    def reset(self, seed: int) -> Step:
        """Start a new episode in every environment. The first call also checks the subclass's functions."""
        return self._stepper.reset(seed)

    def step(self, action: Any) -> Step:
        """Take one step eagerly, and restart the episodes that end."""
        return self._stepper.step(action)

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call the method `name` for a callback, and refuse a change that a compiled step would ignore."""
        answers = super().call_envs(name, args, kwargs)
        self._stepper.after_call()
        return answers

    def state_dict(self) -> dict[str, Any]:
        """Return the state, and the numbers and tensors among the attributes that changed after the first reset."""
        return self._stepper.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._stepper.load_state_dict(state)


def stepper_of(env: TensorEnv) -> Stepper:
    """Return what steps the environment. It is kept apart, so that its names can't clash with those of a subclass."""
    return env._stepper


def give_size(env: TensorEnv, num_envs: int) -> None:
    """Set the number of environments, unless it has a number of its own."""
    if "num_envs" not in vars(env) and isinstance(type(env).num_envs, cached_property):
        env.num_envs = num_envs
