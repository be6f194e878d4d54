"""What the terms of the tracking task get: the robots' state, and where the clip wants them to be."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotlap.tasks.locomotion.state import State, squared_norm

GRAVITY = 9.81


@dataclass(frozen=True)
class Reference:
    """States of the clip, as tensors whose first dimension is the clip's steps or the slots.

    The fields mean what those of `State` do.
    """

    position: Tensor
    quaternion: Tensor
    world_velocity: Tensor
    """The base's velocity [..., 3] in the world's frame."""
    velocity: Tensor
    angular_velocity: Tensor
    gravity: Tensor
    joint_angles: Tensor
    joint_speeds: Tensor
    joint_targets: Tensor
    """The servos' targets [..., joints] that lead to the next step, and that the action is added to."""
    body_offsets: Tensor
    """The bodies' origins [..., bodies, 3] in the world's axes, from the point on the floor below the base."""
    center_of_mass: Tensor
    foot_positions: Tensor
    foot_heights: Tensor
    foot_lifts: Tensor
    """Each sole's least height [..., feet] from 60 ms before this step to 60 ms after it."""

    def at(self, frames: Tensor) -> "Reference":
        """Return the rows for these steps. After its end, a clip holds its last one."""
        frames = frames.clamp(max=len(self.position) - 1)
        return Reference(**{field.name: getattr(self, field.name)[frames] for field in fields(self)})


@dataclass(frozen=True)
class Bodies:
    """The robot's own bodies, among those of MuJoCo's model."""

    ids: Tensor
    shares: Tensor
    """Each one's share [bodies] of the robot's mass, before randomisation."""
    centers: Tensor
    """Each one's centre of mass [bodies, 3], in its own frame."""


class TrackState(State):
    """The robots' state, with the clip's.

    Attributes:
        clip: The whole clip, with a row for each control step.
        bodies: The bodies that `body_offsets` and `body_errors` cover.
    """

    def __init__(self, clip: Reference, bodies: Bodies, *state: Any) -> None:
        super().__init__(*state)
        self.clip, self.bodies = clip, bodies

    @property
    def frame(self) -> Tensor:
        """The row [slots] of `clip` that each robot has reached."""
        return self._memory["frame"]

    @cached_property
    def reference(self) -> Reference:
        """The state that each robot should be in now."""
        return self.clip.at(self.frame)

    def ahead(self, steps: int) -> Reference:
        """Return the state that each robot should be in after this many control steps."""
        return self.clip.at(self.frame + steps)

    @cached_property
    def joint_errors(self) -> Tensor:
        """The joints' angles minus the clip's, [slots, joints]."""
        return self.joint_angles - self.reference.joint_angles

    @cached_property
    def turn(self) -> Tensor:
        """The rotation [slots, 4] from the clip's base to the robot's, about the world's axes, as wxyz with w >= 0."""
        (a, b, c, d), (w, x, y, z) = self.quaternion.unbind(1), self.reference.quaternion.unbind(1)
        real = a * w + b * x + c * y + d * z
        parts = real, b * w - a * x - c * z + d * y, c * w - a * y - d * x + b * z, d * w - a * z - b * y + c * x
        return torch.stack(parts, 1) * torch.where(real < 0, -1.0, 1.0)[:, None]

    @cached_property
    def orientation_error(self) -> Tensor:
        """The axis [slots, 3] of `turn` in the base's frame, with the length 2 sin(angle / 2), or nearly the angle."""
        return 2 * self.in_base_frame(self.turn[:, 1:])

    @cached_property
    def drift(self) -> Tensor:
        """How far [slots, 2] the base is from the clip's, along the floor."""
        return (self.position - self.reference.position)[:, :2]

    @cached_property
    def position_error(self) -> Tensor:
        """The base's position minus the clip's [slots, 3], without the drift that has been forgiven."""
        height = (self.position - self.reference.position)[:, 2:]
        return torch.cat([self.drift - self._memory["forgiven"], height], 1)

    @cached_property
    def velocity_error(self) -> Tensor:
        """The base's velocity minus the clip's [slots, 3], in the world's frame."""
        return self._readings["qvel"][:, :3] - self.reference.world_velocity

    @cached_property
    def center_error(self) -> Tensor:
        """The centre of mass minus the clip's [slots, 2], along the floor."""
        ids, shares, centers = self.bodies.ids, self.bodies.shares, self.bodies.centers
        places = self.body_positions[:, ids] + (self.body_axes[:, ids] * centers[:, None]).sum(-1)
        return ((places * shares[:, None]).sum(1) - self.reference.center_of_mass)[:, :2]

    @cached_property
    def balance_errors(self) -> Tensor:
        """Where the capture point lies from each sole, minus where it does in the clip: [slots, feet, 2].

        The capture point is the place on the floor over which the centre of mass would come to rest (Pratt et al.,
        2006). A robot keeps its balance by holding that near a planted foot, and by swinging the other after it.
        """
        seconds = (self.robot.standing_height / GRAVITY) ** 0.5
        capture = self.center_error + seconds * self._memory["center_error_rate"]
        return capture[:, None] - (self.foot_positions - self.reference.foot_positions)[..., :2]

    @cached_property
    def body_errors(self) -> Tensor:
        """The bodies' positions minus the clip's [slots, bodies, 3], once that has the robot's place and heading."""
        w, z = self.turn[:, :1], self.turn[:, 3:]
        size = (w * w + z * z).clamp(min=1e-9)
        cos, sin = (w * w - z * z) / size, 2 * w * z / size
        x, y, height = self.reference.body_offsets.unbind(-1)
        base = self.body_positions[:, self.robot.base]
        wanted = torch.stack([base[:, :1] + cos * x - sin * y, base[:, 1:2] + sin * x + cos * y, height], -1)
        return self.body_positions[:, self.bodies.ids] - wanted

    @cached_property
    def squared_body_errors(self) -> Tensor:
        """The squared lengths [slots, bodies] of `body_errors`."""
        return squared_norm(self.body_errors)
