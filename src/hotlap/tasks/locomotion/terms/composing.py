"""Putting a task's built-in terms together with those that its settings add, change or remove."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotlap.envs.tensor.noise import CountingNoise, Noise
from hotlap.tasks.locomotion.config import CONTROL_SECONDS
from hotlap.tasks.locomotion.state import State
from hotlap.tasks.locomotion.terms import randomization
from hotlap.tasks.locomotion.terms.sensors import Sensors
from hotlap.tasks.locomotion.terms.settings import Observation, Term, Termination, with_changes
from hotlap.tasks.locomotion.terms.trial import require_shape, tried

if TYPE_CHECKING:
    from hotlap.tasks.locomotion.legged import LeggedEnv


class Terms:
    """All the terms of one environment, imported and tried once.

    Attributes:
        sensors: The observation terms.
        randomizers: The functions that change the robots' parameters, by their keys in the settings.
    """

    def __init__(
        self,
        env: "LeggedEnv",
        rewards: Mapping[str, Callable[[Any], Tensor]],
        observations: Mapping[str, Observation],
        terminations: Mapping[str, Termination],
    ) -> None:
        self._env, config = env, env.config
        weights = {name: each for name, each in config.rewards if name not in config.rewards.own}
        self._rewards: dict[str, tuple[float, Any]] = {name: (each, rewards[name]) for name, each in weights.items()}
        for name, term in config.rewards.own.items():
            weight = term.weight * term.enabled
            self._rewards[name] = weight, self._checked(f"env.rewards.{name}", term, ())[0] if weight else None

        self._terminations = [
            self._checked(f"env.terminations.{name}", term, (), boolean=True)[0]
            for name, term in with_changes(terminations, config.terminations, "env.terminations").items()
        ]

        seen = with_changes(observations, config.observations, "env.observations")
        checked = {name: self._checked(f"env.observations.{name}", term, None) for name, term in seen.items()}
        functions = {name: function for name, (function, _) in checked.items()}
        self.sensors = Sensors(seen, functions, {name: width for name, (_, width) in checked.items()}, config)

        self.randomizers: dict[str, Callable[..., Any]] = {}
        self._disturbances: list[tuple[float, Callable[..., Tensor]]] = []
        ranges = config.randomize
        in_proportion = bool(config.model) and ranges.friction is None
        built_in = randomization.built_in(ranges, env.walker.frictions, in_proportion)
        varying = with_changes(built_in, ranges.own, "env.randomize")
        for name, term in varying.items() if ranges.enabled else ():
            key = f"env.randomize.{name}"
            if term.seconds is None:
                self.randomizers[key] = term.bound(key, "model", "noise")
            else:
                self._disturbances.append((term.seconds, self._checked(key, term, (6,), noisy=True)[0]))

    def _checked(
        self, key: str, term: Term, shape: tuple[int, ...] | None, boolean: bool = False, noisy: bool = False
    ) -> tuple[Callable[..., Tensor], int]:
        """Return a term's function, and how many numbers it gives for each slot."""
        env, function = self._env, term.bound(key, "state", *["noise"] * noisy)

        def arguments() -> tuple:
            return env.state(), *[CountingNoise(env.slots, env.device)] * noisy

        if term.function.startswith("hotlap.") and not term.model_extra:  # Tests have tried these.
            result = function(*arguments())
        else:
            result = tried(
                key, function, arguments, [*env.simulator.readings.values(), *env.memory.values(), *env.robot.tensors()]
            )
        require_shape(key, result, shape, env.slots, boolean)
        return function, result[0].numel()

    def rewards(self, state: State) -> dict[str, Tensor]:
        """Return each term times its weight [slots], by name. One whose weight is zero is not computed."""
        unused = torch.zeros_like(state.position[:, 0])
        return {
            name: weight * function(state).float() if weight else unused
            for name, (weight, function) in self._rewards.items()
        }

    def fallen(self, state: State) -> Tensor:
        fallen = torch.zeros_like(state.age, dtype=torch.bool)
        for function in self._terminations:
            fallen = fallen | function(state)
        return fallen

    def kicks(self, state: State, noise: Noise) -> Tensor:
        """Return the sum [slots, 6] of the disturbances that happen at this step."""
        kicks = state.position.new_zeros(len(state.position), 6)
        for seconds, function in self._disturbances:
            happens = noise.uniform(1) < CONTROL_SECONDS / seconds
            kicks = kicks + torch.where(happens, function(state, noise).float(), 0)
        return kicks
