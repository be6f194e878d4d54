"""The `env.*` settings of the driving task."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from hotlap.config.overrides import as_tree, merge
from hotlap.errors import ConfigError
from hotlap.settings import (
    Count,
    File,
    Idle,
    Integer,
    Listed,
    NonNegative,
    OneOrTwo,
    Ordered,
    Positive,
    Real,
    Settings,
    idle_unless,
)
from hotlap.tasks.driving.map_files import is_scene, map_files
from hotlap.tasks.driving.presets import PRESETS

RoadType = Literal["lane", "road_line", "road_edge", "crosswalk", "speed_bump", "stop_sign", "driveway"]
ROAD_TYPES: tuple[str, ...] = get_args(RoadType)
UNSEEN_TOWNS = 1_000_000  # Evaluation uses this `town_seed`.

Weight = Annotated[Real, Field(ge=0, le=100)]
Cars = Annotated[Count, Field(le=256)]
Metres = Annotated[Positive, Field(le=1000)]
LaneWidth = Annotated[Real, Field(ge=2.8, le=5)]
Seconds = Annotated[NonNegative, Field(le=1e5)]
Rows = Annotated[Count, Field(le=1024)]
WeightRange = Annotated[tuple[Weight, Weight], Listed, OneOrTwo, Ordered]


class RewardWeights(Settings):
    """The weights of the reward's terms. Each car draws its own from these ranges for each trip, and observes them."""

    goal: WeightRange = (1.0, 1.0)
    """The reward for reaching the goal."""
    progress: WeightRange = (1.0, 1.0)
    """The reward for every 50 m that the goal comes nearer."""
    collision: WeightRange = (0.5, 2.0)
    """The cost of a collision, to which each m/s of speed adds 0.05."""
    offroad: WeightRange = (0.5, 2.0)
    """The cost of touching the edge of the road."""
    comfort: WeightRange = (0.0, 0.05)
    """The cost per second of each acceleration, along or across, beyond 3 m/s²."""
    wrong_way: WeightRange = (0.1, 0.3)
    """The cost per second of facing straight against the lane."""
    centring: WeightRange = (0.0, 0.04)
    """The cost per second of each metre from the lane's middle."""
    reversing: WeightRange = (0.0, 0.05)
    """The cost per second of going backwards."""


class DriveConfig(Settings):
    """The `env.*` settings of the driving recipes. A world is one map with its cars, and a trip is one episode."""

    maps: File | None = None
    """A map file or a folder of them, instead of generated towns."""
    preset: Literal["carla", "womd_multi", "womd_single"] | None = None
    """A published way to evaluate, on the files in `maps`. It fixes the cars, the trips and the time step."""
    towns: Annotated[Count, Field(le=4096)] = 64
    """How many towns to generate."""
    town_seed: Annotated[Integer, Field(ge=0)] = 0
    """The seed that towns are generated from."""
    town_blocks: Annotated[Count, Field(ge=2, le=32)] = 2
    """The number of blocks along each side of a generated town."""
    lane_width: Annotated[tuple[LaneWidth, LaneWidth], Listed, OneOrTwo, Ordered] = (3.2, 4.0)
    """The range of lane widths in generated towns, in metres."""

    cars: Annotated[tuple[Cars, Cars], Listed, OneOrTwo, Ordered] = (16, 24)
    """The range of the number of cars in a world. A small map holds fewer."""
    lane_per_car: Annotated[Positive, Field(le=1e6)] = 60.0
    """Trips start in a district with this many metres of lane for each car, so traffic is as dense on any map."""
    goal_distance: Annotated[tuple[Metres, Metres], Listed, OneOrTwo, Ordered] = (30.0, 100.0)
    """The range of the distance along the road to a goal, in metres."""
    goal_radius: Metres = 2.0
    """A car within this many metres of its goal has arrived."""
    after_trip: Literal["vanish", "continue"] = "vanish"
    """A car that has arrived vanishes, or starts its next trip from there."""
    trip_seconds: Annotated[Seconds, Field(gt=0)] = 30.0
    """A trip's time limit."""
    world_seconds: Seconds = 300.0
    """How long new trips start before a world empties and takes another map."""
    incidents: Literal["stop", "remove", "ignore"] = "stop"
    """After a collision or leaving the road, a car stops as an obstacle, vanishes, or drives on."""
    wreck_seconds: Seconds = 2.0
    """How long a stopped car stays."""

    dynamics: Literal["classic", "jerk"] = "classic"
    """The bicycle model: `classic` takes acceleration and steering, and `jerk` takes jerk along and across."""
    actions: Literal["continuous", "discrete"] = "continuous"
    """The kind of action. Discrete ones are a grid of 7 by 13 for `classic`, and of 4 by 3 for `jerk`."""
    step_seconds: Annotated[Real, Field(ge=0.01, le=1)] = 0.2
    """The time between two actions. Incidents are checked at least every 0.1 s."""

    partners: Rows = 6
    """How many of the nearest other cars a car observes, in the group `partners`."""
    segments: Annotated[Rows, Field(ge=2)] = 24
    """How many of the nearest pieces of road a car observes, in the group `road`."""
    road_types: Annotated[tuple[RoadType, ...], Listed] = ("lane", "road_edge")
    """The kinds of line that the group `road` shows. Only recorded scenes have more than lanes and edges."""
    rewards: RewardWeights = RewardWeights()

    # The recipe's `evaluation` fixes these, unless the user chose them for training.
    fixed_in_evaluation: ClassVar[set[str]] = {"lane_width", "rewards"}

    @model_validator(mode="after")
    def _require_maps_for_a_preset(self) -> Self:
        if self.preset and self.maps is None:
            files = "CARLA's OpenDRIVE towns" if self.preset == "carla" else "Waymo scenes, in GPUDrive's JSON format"
            raise ConfigError(f"env.preset={self.preset} needs env.maps=FOLDER, with your own copies of {files}.")
        return self

    def with_preset(self) -> Self:
        """Return the settings that the simulator follows, in which the preset's outrank the others."""
        for path in self.input_files()["maps"] if self.preset else ():
            if is_scene(path) == (self.preset == "carla"):
                wanted = "maps without recorded traffic" if self.preset == "carla" else "recorded scenes"
                raise ConfigError(f"env.preset={self.preset} is for {wanted}, unlike {path}.")
        return self.model_validate(merge(self.model_dump(), as_tree(self._of_preset())))

    def _of_preset(self) -> dict[str, Any]:
        """Return the preset's settings by dotted key, without those of `drive-city` if these are `drive`'s."""
        fixed = PRESETS[self.preset] if self.preset else {}
        return {key: value for key, value in fixed.items() if key.partition(".")[0] in type(self).model_fields}

    def idle(self) -> Idle:
        """Map each key that would have no effect beside the other settings to the reason."""
        files, usual = self.input_files().get("maps", []), DriveConfig()
        placed = not (files and all(map(is_scene, files)))  # This says whether hotlap places any car itself.
        json_maps = any(path.suffix.lower() == ".json" for path in files)
        return (
            idle_unless(not self.maps, "towns town_seed town_blocks lane_width", "env.maps replaces generated towns")
            | idle_unless(
                placed, "goal_distance lane_per_car world_seconds after_trip", "scenes have their own starts and goals"
            )
            | idle_unless(
                placed or self.cars[0] in (usual.cars[0], self.cars[1]),
                "cars",
                "scenes take no range: give one number, the most vehicles to drive",
            )
            | idle_unless(self.incidents == "stop", "wreck_seconds", "it needs env.incidents=stop")
            | idle_unless(self.road_types, "segments", "env.road_types is empty")
            | idle_unless(
                json_maps or not set(self.road_types) > set(usual.road_types),
                "road_types",
                "generated towns and OpenDRIVE maps have only lanes and road edges",
            )
            | dict.fromkeys(self._of_preset(), f"env.preset={self.preset} sets it")
        )

    def kept_in_evaluation(self) -> dict[str, Any]:
        """Return the settings that outrank the recipe's `evaluation`, so that it tests the task that was trained."""
        kept = self.model_dump(include=self.fixed_in_evaluation, exclude_defaults=True)
        return kept | ({"town_seed": UNSEEN_TOWNS + 1} if self.town_seed == UNSEEN_TOWNS else {})

    def input_files(self) -> dict[str, list[Path]]:
        """Map each key below `env.` that names a file or folder to every file that is read through it, in order."""
        return {} if self.maps is None else {"maps": map_files(Path(self.maps))}
