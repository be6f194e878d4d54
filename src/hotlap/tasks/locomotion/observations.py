"""The observation terms. Sizes and indices follow from this one table."""

import itertools
from collections.abc import Callable

import numpy as np

from hotlap.tasks.locomotion.motion import Motion
from hotlap.tasks.locomotion.rewards import stride_errors


def _gait_clock(motion: Motion) -> np.ndarray:
    angle = 2 * np.pi * motion.clock
    return np.stack([np.sin(angle), np.cos(angle)], axis=1) * motion.walking[:, None]


# Each group maps its terms' names to functions that return [slots, size]. Terms are unscaled, as the policy normalises
# them.
TERMS: dict[str, dict[str, Callable[[Motion], np.ndarray]]] = {
    "actor": {
        "velocity": lambda motion: motion.velocity,
        "angular_velocity": lambda motion: motion.angular_velocity,
        "gravity": lambda motion: motion.gravity,
        "joint_offsets": lambda motion: motion.joint_offsets,
        "joint_speeds": lambda motion: motion.joint_speeds,
        "last_action": lambda motion: motion.action,
        "command": lambda motion: motion.command,
        "gait_clock": _gait_clock,
    },
    "privileged": {
        "height": lambda motion: motion.height[:, None],
        "foot_heights": lambda motion: motion.foot_heights,
        "contacts": lambda motion: motion.contacts,
        "variation": lambda motion: motion.variation,
    },
}
# env.observe_errors adds these, as a small critic is slow to find such differences among a hundred inputs.
ERRORS: dict[str, Callable[[Motion], np.ndarray]] = {
    "velocity_error": lambda motion: motion.velocity[:, :2] - motion.command[:, :2],
    "yaw_error": lambda motion: motion.angular_velocity[:, 2:] - motion.command[:, 2:],
    "stride_errors": stride_errors,
}
# The actor's sensors err uniformly within these, times env.noise. The figures are legged_gym's.
NOISE = {"velocity": 0.1, "angular_velocity": 0.2, "gravity": 0.05, "joint_offsets": 0.01, "joint_speeds": 1.5}


class Sensors:
    """Joins the terms that the settings ask for into observation groups, and adds the actor's noise."""

    def __init__(self, example: Motion) -> None:
        self._terms = {group: dict(terms) for group, terms in TERMS.items()}
        if example.config.observe_errors:
            self._terms["privileged"] |= ERRORS
        if not example.config.observe_velocity:
            self._terms["privileged"]["velocity"] = self._terms["actor"].pop("velocity")
        self.layout: dict[str, dict[str, slice]] = {}  # This says where each term lies within its group.
        for group, terms in self._terms.items():
            edges = itertools.accumulate((term(example).shape[1] for term in terms.values()), initial=0)
            self.layout[group] = {
                name: slice(*span) for name, span in zip(terms, itertools.pairwise(edges), strict=True)
            }
        self.sizes = {group: max(span.stop for span in terms.values()) for group, terms in self.layout.items()}
        self._noise = np.zeros(self.sizes["actor"], np.float32)
        for name, span in self.layout["actor"].items():
            self._noise[span] = example.config.noise * NOISE.get(name, 0)

    def observe(self, motion: Motion, rng: np.random.Generator) -> dict[str, np.ndarray]:
        groups = {
            group: np.concatenate([term(motion) for term in terms.values()], axis=1, dtype=np.float32)
            for group, terms in self._terms.items()
        }
        if motion.config.noise:
            groups["actor"] += self._noise * (2 * rng.random(groups["actor"].shape, np.float32) - 1)
        return groups
