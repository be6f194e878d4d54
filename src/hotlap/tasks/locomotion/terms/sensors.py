"""Joining observation terms into groups, with the actor's delay, noise and history."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hotlap.envs.mirror import Reflection
from hotlap.envs.tensor.noise import Noise
from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS, LeggedConfig
from hotlap.tasks.locomotion.mirroring import RobotMirror
from hotlap.tasks.locomotion.state import State
from hotlap.tasks.locomotion.terms.settings import Observation

ACTOR, STATE = "actor", "state"

Named = dict[str, Tensor]


def slots_together(slots: int, *shape: int) -> Tensor:
    """Return zeros [slots, *shape] whose slots lie side by side in memory, as a compiled step's vectors take them."""
    return torch.zeros(*shape, slots).movedim(-1, 0)


class Sensors:
    """Computes the observation groups. The frames of a term lie side by side within its group, oldest first.

    Attributes:
        terms: The terms, by name.
        widths: The size of one frame of each term.
        frames: For each group, how many frames it has of each of its terms.
        layout: For each group, where all the frames of each term lie.
    """

    def __init__(
        self,
        terms: Mapping[str, Observation],
        functions: Mapping[str, Callable[[State], Tensor]],
        widths: Mapping[str, int],
        config: LeggedConfig,
    ) -> None:
        self.terms, self.widths, self._functions, self._noise = terms, widths, functions, config.noise
        self.frames: dict[str, dict[str, int]] = {ACTOR: {}}
        for name, term in terms.items():
            group = term.group or ACTOR
            if (asked := config.observations.get(name)) and group != ACTOR and (asked.noise or asked.sensor):
                key = f"env.observations.{name}.{'noise' if asked.noise else 'sensor'}"
                raise ConfigError(f"{key} has no effect, as only the actor's terms are noisy and late.")
            self.frames.setdefault(group, {})[name] = term.history or (config.history if group == ACTOR else 1)
        if not self.frames[ACTOR]:
            raise ConfigError("env.observations leaves the actor no term.")
        if config.observe_state:
            self.frames[STATE] = dict.fromkeys(self.frames[ACTOR], 1)
        self.layout: dict[str, dict[str, slice]] = {group: {} for group in self.frames}
        self.sizes = dict.fromkeys(self.frames, 0)
        for group, counts in self.frames.items():
            for name, count in counts.items():
                self.layout[group][name] = slice(self.sizes[group], self.sizes[group] + count * widths[name])
                self.sizes[group] += count * widths[name]
        self._periods = math.ceil(config.sensor_delay[1] / CONTROL_SECONDS - 1e-6)  # The delay reaches this far back.

    def memory(self, slots: int) -> Named:
        """Return the past that observing needs: terms' true values and older frames, each [slots, steps, size]."""
        memory: Named = {}
        for name, term in self.terms.items():
            older = self.frames[term.group or ACTOR][name] - 1
            for kind, steps in (
                ("true", self._periods * bool(term.sensor and name in self.frames[ACTOR])),
                ("seen", older),
            ):
                memory |= {f"{kind}/{name}": slots_together(slots, steps, self.widths[name])} if steps else {}
        return memory

    def reflection(self, name: str, robot: RobotMirror, legs: list[int]) -> Reflection | None:
        """Return the mirror of one frame of a term, if it has one. `legs` has the numbers of the legs' joints."""
        match kind := self.terms[name].mirror:
            case None:
                return None
            case "joints" | "feet":
                reflection = getattr(robot, kind)
            case "legs":
                order, signs = robot.joints.tables((len(robot.joints.signs),), "The robot's mirror")
                reflection = Reflection(order=tuple(map(legs.index, order[legs])), signs=tuple(signs[legs].tolist()))
            case "clock":
                reflection = Reflection(signs=(robot.clock_sign,) * 2)
            case _:
                reflection = Reflection.model_validate({"signs": kind})
        if (size := len(reflection.order or reflection.signs)) != self.widths[name]:
            raise ConfigError(
                f"env.observations.{name}.mirror fits {size} numbers, and the term has {self.widths[name]}."
            )
        return reflection

    def observe(self, state: State, memory: Mapping[str, Tensor], noise: Noise) -> tuple[Named, Named]:
        """Return the groups, each [slots, size], and what `memory` should hold at the next step."""
        first, kept = memory["first"][:, None, None], {}

        def with_past(key: str, now: Tensor) -> Tensor:
            """Put a frame [slots, 1, size] after the older ones, which at an episode's start are copies of it."""
            if key not in memory:
                return now
            frames = torch.cat([torch.where(first, now, memory[key]), now], 1)
            kept[key] = frames[:, 1:]
            return frames

        # A delay between two control steps reads between their values. These weights are [slots, steps, 1].
        ages = torch.arange(self._periods, -1, -1)
        weights = (1 - (memory["sensor_delay"][:, None] / CONTROL_SECONDS - ages).abs()).relu()[..., None]
        groups: dict[str, list[Tensor]] = {group: [] for group in self.frames}
        for name, term in self.terms.items():
            seen = true = self._functions[name](state).float().reshape(-1, 1, self.widths[name])
            if f"true/{name}" in memory:
                seen = (with_past(f"true/{name}", true) * weights).sum(1, keepdim=True)
            if bound := self._noise * (term.noise or 0) * (term.group != "privileged"):
                seen = seen + noise.uniform(1, self.widths[name], low=-bound, high=bound)
            groups[term.group or ACTOR].append(with_past(f"seen/{name}", seen).flatten(1))
            if name in self.frames.get(STATE, ()):
                groups[STATE].append(true[:, 0])
        return {group: torch.cat(parts, 1) for group, parts in groups.items()}, kept
