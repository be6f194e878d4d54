"""The `env.*` settings of the driving task."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from hotlap.settings import Count, File, Integer, Listed, NonNegative, OneOrTwo, Ordered, Positive, Real, Settings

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
    progress: WeightRange = (1.0, 1.0)
    collision: WeightRange = (0.5, 2.0)
    offroad: WeightRange = (0.5, 2.0)
    comfort: WeightRange = (0.0, 0.05)
    wrong_way: WeightRange = (0.1, 0.3)
    centring: WeightRange = (0.0, 0.04)
    reversing: WeightRange = (0.0, 0.05)


class DriveConfig(Settings):
    maps: File | None = None
    towns: Annotated[Count, Field(le=4096)] = 64
    town_seed: Annotated[Integer, Field(ge=0)] = 0
    town_blocks: Annotated[Count, Field(ge=2, le=32)] = 2  # along each side
    lane_width: Annotated[tuple[LaneWidth, LaneWidth], Listed, OneOrTwo, Ordered] = (3.2, 4.0)

    cars: Annotated[tuple[Cars, Cars], Listed, OneOrTwo, Ordered] = (16, 24)
    lane_per_car: Annotated[Positive, Field(le=1e6)] = 60.0  # m: trips start in a district with this much
    goal_distance: Annotated[tuple[Metres, Metres], Listed, OneOrTwo, Ordered] = (30.0, 100.0)
    goal_radius: Metres = 2.0
    trip_seconds: Annotated[Seconds, Field(gt=0)] = 30.0
    world_seconds: Seconds = 300.0  # new trips start for this long; then the world empties and takes another map
    incidents: Literal["stop", "remove", "ignore"] = "stop"
    wreck_seconds: Seconds = 2.0

    dynamics: Literal["classic", "jerk"] = "classic"
    actions: Literal["continuous", "discrete"] = "continuous"
    step_seconds: Annotated[Real, Field(ge=0.01, le=1)] = 0.2

    partners: Rows = 6
    segments: Annotated[Rows, Field(ge=2)] = 24
    road_types: Annotated[tuple[RoadType, ...], Listed] = ("lane", "road_edge")
    rewards: RewardWeights = RewardWeights()
