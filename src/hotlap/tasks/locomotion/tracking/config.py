"""The `env.*` settings of motion tracking."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from hotlap.settings import File, NonNegative, Real
from hotlap.tasks.locomotion.config import LeggedConfig, Rewards


class TrackRewards(Rewards):
    """The weights of the tracking task's reward terms. Each that starts with `track` is 1 at no error."""

    track_joints: Real = 1.0
    """The joints' angles are the clip's."""
    track_bodies: Real = 1.0
    """The bodies are at the clip's heights, and in its places around the base."""
    track_feet: Real = 1.5
    """The soles are at the clip's heights."""
    track_orientation: Real = 1.0
    """The base leans and faces as in the clip."""
    track_velocity: Real = 0.5
    """The base moves as fast as in the clip, and in its direction."""
    track_position: Real = 0.5
    """The base keeps up with the clip's, but for a slow drift."""
    track_balance: Real = 4.0
    """The capture point lies as in the clip, seen from each foot."""
    spin: Real = -0.05
    """The squared error in the base's angular velocity."""
    slip: Real = -0.2
    """The squared speed of the feet that are on the floor."""
    action_rate: Real = -0.04
    """The squared change of the action since the last step."""


class TrackConfig(LeggedConfig):
    """The `env.*` settings of `g1-track`."""

    motion: File | None = None
    """The [clip](tracking.md#the-clips-file) to follow, as a CSV file. It must be given."""
    fps: Annotated[Real, Field(ge=1, le=10_000)] = 30.0
    """The clip's frames in a second."""
    starts: Literal["failures", "uniform", "beginning"] = "failures"
    """Where in the clip episodes start: mostly where they have been failing, anywhere alike, or at its first frame."""
    start_noise: Annotated[NonNegative, Field(le=10)] = 1.0
    """A factor on how far an episode's first pose and velocities are from the clip's."""
    rewards: TrackRewards = Field(default_factory=TrackRewards)

    def input_files(self) -> dict[str, list[Path]]:
        return super().input_files() | ({"motion": [Path(self.motion)]} if self.motion else {})
