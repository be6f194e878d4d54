"""The facts about a robot that terms read, as tensors."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hotlap.errors import ConfigError, suggest

if TYPE_CHECKING:
    import mujoco

    from hotlap.tasks.locomotion.simulation.walker import Walker


class Anatomy:
    """What never changes about a robot. Terms find it as `state.robot`. Joints are in the order of the actions.

    Attributes:
        joints: The names of the driven joints.
        bodies: The names of MuJoCo's bodies, of which the first is the world.
        home: The standing pose, [joints].
        joint_ranges: Each joint's lowest and highest angle [joints, 2], which are infinite where it has no limit.
        max_torques: The limit on each servo's torque [joints], which is infinite where it has none.
        pose_weights: Each joint's weight [joints] in the `pose` reward.
        mass: The robot's mass before randomisation.
        standing_height: The height at which the base should be.
        fallen_height: The height below which the base has fallen.
        gait_hz: The gait cycles in a second.
        step_height: The height of a step.
        base: The number of the base among the bodies.
        foot_bodies: The numbers [feet] of the feet among the bodies.
        foot_places: Each sole's place [feet, 3], measured from the base, when the robot stands.
        foot_phases: When each foot swings [feet], as a share of the gait cycle.
    """

    def __init__(self, walker: "Walker", model: "mujoco.MjModel") -> None:
        feet, joints = walker.feet, model.actuator_trnid[:, 0]
        self.joints = tuple(walker.joints)
        self.bodies = tuple(model.body(body).name for body in range(model.nbody))
        self.home = _floats(walker.home)
        self.joint_ranges = _floats(
            np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.inf, np.inf])
        )
        self.max_torques, self.pose_weights = _floats(walker.servos.max_torque), _floats(walker.pose_weights)
        self.mass = float(model.body_subtreemass[walker.base])
        self.standing_height, self.fallen_height = float(walker.standing_height), float(walker.fallen_height)
        self.gait_hz, self.step_height = float(walker.gait_hz), float(walker.step_height)
        self.base, self.foot_bodies = int(walker.base), _integers(feet.bodies)
        self.foot_places, self.foot_phases = _floats(feet.places), _floats(feet.phases)
        # The rest serve `State` and the built-in terms. `Walker` and `Feet` describe them.
        self.qpos_columns, self.qvel_columns = _integers(walker.angles), _integers(walker.speeds)
        self.sole_centers, self.sole_radii, self.sole_upward = map(_floats, (feet.centers, feet.radii, feet.upward))
        self.leg_joints, self.leg_movements = _integers(np.flatnonzero(walker.in_leg)), _floats(walker.leg_movements)
        self.down = _floats(walker.down)
        self._found: dict[tuple, Tensor] = {}

    def tensors(self) -> list[Tensor]:
        return [each for each in vars(self).values() if isinstance(each, Tensor)]

    def joint_ids(self, *patterns: str) -> Tensor:
        """Return the numbers of the joints whose names match any pattern, such as `*_calf_joint`, for indexing."""
        return self._matching("joint", self.joints, patterns)

    def body_ids(self, *patterns: str) -> Tensor:
        """Return the numbers of the bodies whose names match any pattern, such as `*_calf`, for indexing."""
        return self._matching("body", self.bodies, patterns)

    def _matching(self, kind: str, names: Sequence[str], patterns: tuple[str, ...]) -> Tensor:
        if (kind, patterns) not in self._found:  # A compiled step then reads the same tensor at every call.
            numbers: dict[int, None] = {}
            for pattern in patterns:
                if not (matches := [number for number, name in enumerate(names) if fnmatchcase(name, pattern)]):
                    raise ConfigError(f"No {kind} of the robot matches '{pattern}'. {suggest(pattern, names)}")
                numbers |= dict.fromkeys(matches)
            self._found[kind, patterns] = _integers(list(numbers))
        return self._found[kind, patterns]


def _floats(values: Any) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)


def _integers(values: Any) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.int64)
