"""The `env.*` settings that `drive-city` adds to those of `drive`."""

from operator import attrgetter
from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from hotlap.settings import Count, Fraction, Idle, Listed, OneOrTwo, Ordered, Real, Settings, idle_unless
from hotlap.tasks.driving.config import DriveConfig, LaneWidth, Metres, RewardWeights, Seconds, WeightRange
from hotlap.tasks.driving.map_files import is_scene

MOST_GOALS = 3

Gain = Annotated[Real, Field(ge=0.25, le=1.5)]
Speed = Annotated[Real, Field(ge=0, le=30)]
StartSpeed = Annotated[Real, Field(ge=0, le=12)]  # A car could not stop from more within the path that it sees.
Offset = Annotated[Real, Field(ge=-2, le=2)]
Duration = Annotated[Real, Field(ge=0.1, le=300)]
PerCar = Annotated[Real, Field(ge=0, le=2)]
GainRange = Annotated[tuple[Gain, Gain], Listed, OneOrTwo, Ordered]
SpeedRange = Annotated[tuple[Speed, Speed], Listed, OneOrTwo, Ordered]
DurationRange = Annotated[tuple[Duration, Duration], Listed, OneOrTwo, Ordered]
MetresRange = Annotated[tuple[Metres, Metres], Listed, OneOrTwo, Ordered]


class CityRewards(RewardWeights):
    """The weights of the reward's terms. Each car draws its own from these ranges for each trip, and observes them."""

    collision: WeightRange = (0.0, 10.0)
    """The cost of a collision, to which each m/s of speed adds 0.05."""
    offroad: WeightRange = (1.0, 6.0)
    """The cost of touching the edge of the road."""
    comfort: WeightRange = (0.0, 0.02)
    """The cost per second of each acceleration, along or across, beyond 3 m/s²."""
    centring: WeightRange = (0.01, 0.06)
    """The cost per second of each metre from the lane's middle, or from `centre_bias` beside it."""
    stop_line: WeightRange = (1.0, 6.0)
    """The cost of running a red light or a stop sign, to which each m/s of speed adds 0.05."""
    speeding: WeightRange = (0.02, 0.1)
    """The cost per second of each m/s above `speed_limit`."""
    against_lane: WeightRange = (0.0, 0.02)
    """The cost of each metre driven against the lane's direction."""
    jerk: WeightRange = (0.0, 0.005)
    """The cost per second of each jerk, along or across, beyond 5 m/s³."""
    velocity: WeightRange = (0.0, 0.01)
    """The reward per second of following the lane at over 2.5 m/s."""
    time: WeightRange = (0.0, 0.005)
    """The cost of each second."""


class Gains(Settings):
    """The factors of a car's own dynamics, which it draws for each trip and observes."""

    throttle: GainRange = (0.8, 1.25)
    """The factor on its first action, which speeds it up or brakes."""
    steering: GainRange = (0.8, 1.25)
    """The factor on its second action, which steers."""
    acceleration: GainRange = (0.67, 1.5)
    """The factor on its greatest acceleration, which is 4 m/s², or 2.5 with `dynamics=jerk`."""
    top_speed: GainRange = (0.67, 1.5)
    """The factor on its top speed of 20 m/s."""


class Signals(Settings):
    """Traffic lights and stop signs. Each junction draws its own times, in seconds, for each world."""

    lights: Fraction = 0.6
    """The share of junctions that get lights, on a map that has no signals of its own."""
    stop_signs: Fraction = 0.2
    """The share that get a stop sign on every road."""
    green: DurationRange = (5.0, 12.0)
    """How long a light is green."""
    yellow: DurationRange = (2.0, 3.0)
    """How long it is yellow after that."""
    all_red: DurationRange = (1.0, 2.5)
    """How long all are red, before the crossing road gets green."""

    @model_validator(mode="after")
    def _require_shares(self) -> Self:
        if self.lights + self.stop_signs > 1 + 1e-9:
            raise ValueError(f"lights={self.lights:g} and stop_signs={self.stop_signs:g} add up to more than 1")
        return self


class Traffic(Settings):
    """The road users that a script moves. Each setting is their number for each car that the policy drives."""

    trucks: PerCar = 0.08
    """Trucks, which follow the lanes and obey signals."""
    cyclists: PerCar = 0.08
    """Cyclists, who do the same at the side of their lane."""
    pedestrians: PerCar = 0.3
    """Pedestrians, who wait at the kerb. About half of them then walk or run across."""
    parked: PerCar = 0.5
    """Parked cars. Only generated towns have places for them."""
    blind: PerCar = 0.05
    """Drivers who see no other road user."""
    braking: PerCar = 0.05
    """Drivers who brake hard for 3 s, about every 10 s and for no reason."""


class CityConfig(DriveConfig):
    """The `env.*` settings of `drive-city`: routes, signals, other road users, and more that a car is told."""

    lane_width: Annotated[tuple[LaneWidth, LaneWidth], Listed, OneOrTwo, Ordered] = (3.0, 4.0)
    """The range of lane widths in generated towns, in metres."""
    goals: Annotated[Count, Field(le=MOST_GOALS)] = MOST_GOALS
    """The goals of a trip, which are passed in order."""
    goal_distance: MetresRange = (20.0, 200.0)
    """The range of the distance along the road from each goal to the next, in metres."""
    goal_radius: MetresRange = (2.0, 12.0)  # type: ignore[assignment]
    """The range of the metres within which a car must pass a goal."""
    goal_speed: SpeedRange = (3.0, 20.0)
    """The range of the speed, in m/s, above which the last goal doesn't count."""
    trip_seconds: Annotated[Seconds, Field(gt=0)] = 180.0
    """A trip's time limit."""
    world_seconds: Seconds = 900.0
    """How long new trips start before a world empties and takes another map."""
    start_speed: Annotated[tuple[StartSpeed, StartSpeed], Listed, OneOrTwo, Ordered] = (0.0, 10.0)
    """The range of a car's first speed, in m/s. It starts slower before a bend, a stop line or another road user."""
    speed_limit: SpeedRange = (8.0, 14.0)
    """The range of the speed limit that a car is told, in m/s."""
    centre_bias: Annotated[tuple[Offset, Offset], Listed, OneOrTwo, Ordered] = (-0.4, 0.4)
    """The range of the metres to the left of the lane's middle at which a car is told to drive."""
    partners: Annotated[Count, Field(le=1024)] = 8
    """How many other road users a car observes, in the group `partners`: those nearest to a point just ahead."""
    segments: Annotated[Count, Field(ge=2, le=1024)] = 12
    """How many of the nearest pieces of road a car observes, in the group `road`."""
    rewards: CityRewards = CityRewards()
    gains: Gains = Gains()
    signals: Signals = Signals()
    traffic: Traffic = Traffic()

    fixed_in_evaluation: ClassVar[set[str]] = {
        *("rewards", "gains", "signals", "traffic", "goal_radius", "goal_speed", "speed_limit", "centre_bias")
    }

    def range_of(self, key: str) -> tuple[float, float]:
        return attrgetter(key)(self)

    def idle(self) -> Idle:
        files = self.input_files().get("maps", [])
        placed = not (files and all(map(is_scene, files)))
        scripted = " ".join(f"traffic.{kind}" for kind in Traffic.model_fields)
        signals = " ".join(f"signals.{name}" for name in Signals.model_fields)
        signalled = not files or any(path.suffix.lower() != ".json" for path in files)
        return (
            idle_unless(
                files or self.signals.lights, "signals.green signals.yellow signals.all_red", "there is no light"
            )
            | idle_unless(not files, "traffic.parked", "only generated towns have places to park")
            | idle_unless(signalled, signals, "JSON maps have no signals")
            | idle_unless(placed, f"goals start_speed {scripted}", "scenes have their own trips and traffic")
            | super().idle()
        )


class Condition(NamedTuple):
    """A number that each car draws for each trip, and observes as (value - centre) / unit."""

    centre: float
    unit: float
    usual: float
    """Its value in evaluation."""


# These are the columns of the group `conditioning`, by their keys below `env.`. They start with `drive`'s weights.
CONDITIONS = {
    "rewards.goal": Condition(1.0, 1.0, 1.0),
    "rewards.progress": Condition(1.0, 1.0, 1.0),
    "rewards.collision": Condition(5.0, 3.0, 10.0),
    "rewards.offroad": Condition(3.5, 2.5, 6.0),
    "rewards.comfort": Condition(0.01, 0.02, 0.01),
    "rewards.wrong_way": Condition(0.2, 0.2, 0.25),
    "rewards.centring": Condition(0.035, 0.04, 0.05),
    "rewards.reversing": Condition(0.025, 0.05, 0.025),
    "rewards.stop_line": Condition(3.5, 2.5, 6.0),
    "rewards.speeding": Condition(0.06, 0.08, 0.08),
    "rewards.against_lane": Condition(0.01, 0.02, 0.015),
    "rewards.jerk": Condition(0.0025, 0.005, 0.0025),
    "rewards.velocity": Condition(0.005, 0.01, 0.005),
    "rewards.time": Condition(0.0025, 0.005, 0.0025),
    "goal_radius": Condition(7.0, 5.0, 2.0),
    "goal_speed": Condition(11.5, 8.5, 20.0),
    "speed_limit": Condition(11.0, 3.0, 11.0),
    "centre_bias": Condition(0.0, 0.5, 0.0),
    **{f"gains.{name}": Condition(1.0, 0.5, 1.0) for name in Gains.model_fields},
}
