"""The observation terms. Sizes and indices follow from this one table."""

import itertools
from collections.abc import Callable

import numpy as np

from hotlap.tasks.locomotion.motion import Motion


def _gait_clock(motion: Motion) -> np.ndarray:
    angle = 2 * np.pi * motion.clock
    return np.stack([np.sin(angle), np.cos(angle)], axis=1) * motion.walking[:, None]


# group -> term -> [slots, size]. Terms are unscaled, as the policy normalises them.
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


def observe(motion: Motion) -> dict[str, np.ndarray]:
    return {
        group: np.concatenate([term(motion) for term in terms.values()], axis=1, dtype=np.float32)
        for group, terms in TERMS.items()
    }


def layout(motion: Motion) -> dict[str, dict[str, slice]]:
    """Where each term lies within its group."""
    groups = {}
    for group, terms in TERMS.items():
        edges = itertools.accumulate((term(motion).shape[1] for term in terms.values()), initial=0)
        groups[group] = {name: slice(*span) for name, span in zip(terms, itertools.pairwise(edges), strict=True)}
    return groups
