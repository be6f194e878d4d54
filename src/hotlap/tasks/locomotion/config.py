"""The `env.*` settings of a walking task."""

from typing import Annotated, Literal

from pydantic import Field

from hotlap.settings import File, Fraction, Listed, NonNegative, OneOrTwo, Ordered, Positive, Real, Settings

CONTROL_SECONDS = 0.02


Speed = Annotated[Real, Field(ge=-100, le=100)]
Range = Annotated[tuple[Speed, Speed], Listed, Ordered]
PositiveRange = Annotated[tuple[Positive, Positive], Listed, Ordered]
Delay = Annotated[Real, Field(ge=0, le=0.2)]


class Commands(Settings):
    """Velocities to follow, each uniform in its range."""

    forward: Range = (-1.0, 1.0)  # m/s
    sideways: Range = (-0.5, 0.5)  # m/s
    yaw: Range = (-1.0, 1.0)  # rad/s
    seconds: Positive | None = 4.0  # mean time between new commands; None keeps one for the episode
    standing: Fraction = 0.05  # the share of commands that are zero


class Randomization(Settings):
    """Each slot gets its own robot, uniform in these ranges, and is shoved now and then."""

    enabled: bool = True
    friction: PositiveRange = (0.5, 1.2)
    base_mass: PositiveRange = (0.8, 1.3)  # a factor, like the gains
    kp: PositiveRange = (0.85, 1.15)
    kd: PositiveRange = (0.5, 1.5)
    push_speed: Annotated[Speed, Field(ge=0)] = 0.5  # m/s, at most, along each horizontal axis
    push_seconds: Positive = 5.0  # mean time between pushes


class RewardWeights(Settings):
    """One weight for each function in rewards.py."""

    track_velocity: Real = 2.0
    track_yaw: Real = 1.0
    gait: Real = 3.0
    pose: Real = -0.3
    height: Real = -30.0
    tilt: Real = -5.0
    bounce: Real = -0.5
    wobble: Real = -0.05
    slip: Real = -0.1
    action_rate: Real = -0.01
    stride: Real = 0.0
    foot_tilt: Real = 0.0
    swerve: Real = 0.0
    alive: Real = 0.0


class WalkConfig(Settings):
    physics: Literal["fast", "reference"] = "fast"
    episode_seconds: Annotated[Real, Field(ge=0.02, le=1e6)] = 10.0
    stagger: bool = True  # cut each slot's first episode short at random, so that slots don't all end together
    action_scale: Positive = 0.4  # rad of joint target per unit of action
    gait_hz: Positive = 2.5
    step_height: Positive = 0.06  # m
    commands: Commands = Commands()
    randomize: Randomization = Randomization()
    rewards: RewardWeights = RewardWeights()
    observe_errors: bool = False
    # For real hardware.
    noise: Annotated[NonNegative, Field(le=100)] = 0.0  # a factor on observations.NOISE
    latency: Annotated[tuple[Delay, Delay], Listed, OneOrTwo, Ordered] = (0.0, 0.0)  # s
    observe_velocity: bool = True
    # For another robot.
    model: File | None = None
    home: Annotated[tuple[Real, ...], Listed] | None = None
    feet: Annotated[tuple[str, ...], Listed] | None = None
    kp: Positive | None = None
    kd: NonNegative | None = None
