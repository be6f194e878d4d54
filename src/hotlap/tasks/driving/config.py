"""The `env.*` settings of the driving task."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field

from hotlap.settings import Count, File, Integer, Listed, NonNegative, OneOrTwo, Ordered, Positive, Real, Settings
from hotlap.tasks.driving.map_files import map_files

RoadType = Literal["lane", "road_line", "road_edge", "crosswalk", "speed_bump", "stop_sign", "driveway"]
ROAD_TYPES: tuple[str, ...] = get_args(RoadType)

Weight = Annotated[Real, Field(ge=0, le=100)]
Cars = Annotated[Count, Field(le=256)]
Metres = Annotated[Positive, Field(le=1000)]
LaneWidth = Annotated[Real, Field(ge=2.8, le=5)]
Seconds = Annotated[NonNegative, Field(le=1e5)]
Rows = Annotated[Count, Field(le=1024)]
WeightRange = Annotated[tuple[Weight, Weight], Listed, OneOrTwo, Ordered]


class RewardWeights(Settings):
    """Each car draws its own from these ranges for each trip, and sees them."""

    goal: WeightRange = (1.0, 1.0)
    """Times +1 at the goal."""
    progress: WeightRange = (1.0, 1.0)
    """Times +1 for every 50 m that the goal comes nearer."""
    collision: WeightRange = (0.5, 2.0)
    """Times -1, and a collision costs 0.05 more for each m/s."""
    offroad: WeightRange = (0.5, 2.0)
    """Times -1."""
    comfort: WeightRange = (0.0, 0.05)
    """Times -1 per second for each acceleration beyond 3 m/s²."""
    wrong_way: WeightRange = (0.1, 0.3)
    """Times -1 per second when facing straight against the lane."""
    centring: WeightRange = (0.0, 0.04)
    """Times -1 per second and metre from the lane's middle."""
    reversing: WeightRange = (0.0, 0.05)
    """Times -1 per second."""


class DriveConfig(Settings):
    maps: File | None = None
    """A map file or a folder of them, instead of generated towns."""
    towns: Annotated[Count, Field(le=4096)] = 64
    """How many towns to generate."""
    town_seed: Annotated[Integer, Field(ge=0)] = 0
    """From which seed."""
    town_blocks: Annotated[Count, Field(ge=2, le=32)] = 2
    """The blocks along each side of one."""
    lane_width: Annotated[tuple[LaneWidth, LaneWidth], Listed, OneOrTwo, Ordered] = (3.2, 4.0)
    """Of generated towns, in metres."""

    cars: Annotated[tuple[Cars, Cars], Listed, OneOrTwo, Ordered] = (16, 24)
    """In a world. A small map holds fewer."""
    lane_per_car: Annotated[Positive, Field(le=1e6)] = 60.0
    """Trips start in a district with this many metres of lane for each car, so traffic is as dense on any map."""
    goal_distance: Annotated[tuple[Metres, Metres], Listed, OneOrTwo, Ordered] = (30.0, 100.0)
    """Metres along the road to the goal."""
    goal_radius: Metres = 2.0
    """How near counts, in metres."""
    trip_seconds: Annotated[Seconds, Field(gt=0)] = 30.0
    """A trip's time limit."""
    world_seconds: Seconds = 300.0
    """How long new trips start before a world empties and takes another map."""
    incidents: Literal["stop", "remove", "ignore"] = "stop"
    """After one, a car stops as an obstacle, vanishes, or drives on."""
    wreck_seconds: Seconds = 2.0
    """How long a stopped car stays."""

    dynamics: Literal["classic", "jerk"] = "classic"
    """A bicycle model driven by acceleration and steering, or by jerk along and across."""
    actions: Literal["continuous", "discrete"] = "continuous"
    """Discrete ones are 7 by 13 for `classic`, and 4 by 3 for `jerk`."""
    step_seconds: Annotated[Real, Field(ge=0.01, le=1)] = 0.2
    """Between actions. Incidents are checked at least every 0.1 s."""

    partners: Rows = 6
    """The rows of the group `partners`."""
    segments: Annotated[Rows, Field(ge=2)] = 24
    """The rows of the group `road`."""
    road_types: Annotated[tuple[RoadType, ...], Listed] = ("lane", "road_edge")
    """What `road` shows. Only scenes have more than lanes and edges."""
    rewards: RewardWeights = RewardWeights()

    def input_files(self) -> dict[str, list[Path]]:
        """Map each key below `env.` that names a file or folder to every file that is read through it, in order."""
        return {} if self.maps is None else {"maps": map_files(Path(self.maps))}
