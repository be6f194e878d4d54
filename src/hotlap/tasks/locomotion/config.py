"""The `env.*` settings of the tasks of legged robots."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.settings import File, Fraction, Integer, Listed, NonNegative, OneOrTwo, Ordered, Positive, Real, Settings
from hotlap.tasks.locomotion.robots.robot import USUAL_FRICTIONS
from hotlap.tasks.locomotion.state import WALKING_SPEED
from hotlap.tasks.locomotion.terms.settings import (
    Frames,
    Observation,
    Randomizer,
    Reward,
    Termination,
    TermName,
    WithOwnTerms,
)
from hotlap.tasks.locomotion.terrain.config import ScanConfig, TerrainConfig

CONTROL_SECONDS = 0.02
SHORTEST_TIMESTEP = 0.001  # A short env.latency may cut the physics step down to this.


Speed = Annotated[Real, Field(ge=-100, le=100)]
Range = Annotated[tuple[Speed, Speed], Listed, Ordered]
PositiveRange = Annotated[tuple[Positive, Positive], Listed, Ordered]
Delay = Annotated[Real, Field(ge=0, le=0.2)]


class Commands(Settings):
    """The velocities that a robot is told to follow. Each is drawn uniformly from its range."""

    forward: Range = (-1.0, 1.0)
    """The range of the commanded forward speed, in m/s."""
    sideways: Range = (-0.5, 0.5)
    """The range of the commanded speed to the left, in m/s."""
    yaw: Range = (-1.0, 1.0)
    """The range of the commanded rate of turning left, in rad/s."""
    seconds: Positive | None = 4.0
    """The mean time between two commands. `null` keeps one for each episode."""
    standing: Fraction = 0.05
    """The share of commands that are zero."""


class Randomization(WithOwnTerms):
    """Domain randomisation: each slot's robot is drawn uniformly from these ranges, and is pushed now and then."""

    key: ClassVar[str] = "env.randomize"
    __pydantic_extra__: dict[TermName, Randomizer] = Field(init=False)

    enabled: bool = True
    """Give each robot its own values from these ranges, and push it."""
    friction: PositiveRange | None = None
    """The feet's sliding friction. By default 0.5 to 1.2 (Go2: from 0.3), and for a file those factors on its own."""
    base_mass: PositiveRange = (0.8, 1.3)
    """The range of a factor on the base's mass."""
    kp: PositiveRange = (0.85, 1.15)
    """The range of a factor on the servos' stiffness."""
    kd: PositiveRange = (0.5, 1.5)
    """The range of a factor on the servos' damping."""
    center_of_mass: Annotated[NonNegative, Field(le=1)] = 0.02
    """The largest shift of the base's centre of mass along each axis, in metres."""
    joint_zeros: Annotated[NonNegative, Field(le=1)] = 0.02
    """The largest error in the zero of each joint's encoder, in radians."""
    push_speed: Annotated[Speed, Field(ge=0)] = 0.5
    """The largest kick along each horizontal axis, in m/s."""
    push_seconds: Positive = 5.0
    """The mean time between two kicks."""


class Rewards(WithOwnTerms):
    """The weights of the reward terms that suit any task, each of which has a function of the same name."""

    key: ClassVar[str] = "env.rewards"
    __pydantic_extra__: dict[TermName, Reward] = Field(init=False)

    torque: Real = 0.0
    """The sum of the servos' squared torques."""
    power: Real = 0.0
    """The sum of the joints' absolute torque times speed, in watts."""
    joint_limits: Real = 0.0
    """The radians by which joints are in the outer twentieth of their ranges, summed."""


class RewardWeights(Rewards):
    """The weights of a walking task's reward terms."""

    track_velocity: Real = 2.0
    """The mean of exp(-e²/0.4) and exp(-e²/0.05), for the planar velocity's error e."""
    track_yaw: Real = 1.0
    """The mean of exp(-e²/0.4) and exp(-e²/0.05), for the yaw rate's error e."""
    gait: Real = 3.0
    """Swinging feet follow an arch, and the others touch the floor."""
    pose: Real = -0.3
    """The squared distance of the joints from the standing pose."""
    height: Real = -30.0
    """The squared distance of the base from its standing height."""
    tilt: Real = -5.0
    """The squared sine of the base's tilt."""
    bounce: Real = -0.5
    """The base's squared vertical speed."""
    wobble: Real = -0.05
    """The base's squared roll and pitch rates."""
    slip: Real = -0.1
    """The squared speed of the feet that are on the floor."""
    action_rate: Real = -0.01
    """The squared change of the action since the last step."""
    stride: Real = 0.0
    """The legs' joints follow steps that would make the commanded velocity. It gets the G1 stepping early."""
    foot_tilt: Real = 0.0
    """The squared sine of each foot's tilt."""
    swerve: Real = 0.0
    """The absolute error in the yaw rate."""
    alive: Real = 0.0
    """A constant 1 at every step."""


class LeggedConfig(Settings):
    """The `env.*` settings that all tasks of legged robots share."""

    physics: Literal["fast", "reference"] = "fast"
    """`fast` takes long steps with a cheap solver, for training. `reference` has the published model's settings."""
    backend: Literal["mujoco", "warp"] = "mujoco"
    """What simulates the robots: MuJoCo on the CPU's cores, or [MuJoCo Warp](gpu.md#robots-on-mujoco-warp) on a GPU."""
    max_contacts: Annotated[Integer, Field(ge=1, le=4096)] = 64
    """The contacts of one robot that Warp makes room for. With more, the run stops."""
    episode_seconds: Annotated[Real, Field(ge=0.02, le=1e6)] = 10.0
    """The time limit of an episode."""
    stagger: bool = True
    """Cut each robot's first episode short at random, so that they don't all end together."""
    action_scale: Positive = 0.4
    """Radians of joint target per unit of raw action."""
    randomize: Randomization = Field(default_factory=Randomization)
    rewards: Rewards = Field(default_factory=Rewards)
    observations: dict[TermName, Observation | None] = Field(default_factory=dict)
    """Observation [terms](terms.md) by name: your own, changes to built-in ones, or `null` to remove one."""
    terminations: dict[TermName, Termination | None] = Field(default_factory=dict)
    """Termination terms, likewise."""
    history: Frames = 3
    """How many frames of its sensors and its actions the actor sees."""
    noise: Annotated[NonNegative, Field(le=100)] = 1.0
    """A factor on the actor's uniform sensor noise."""
    latency: Annotated[tuple[Delay, Delay], Listed, OneOrTwo, Ordered] = (0.0, 0.02)
    """Seconds before an action takes effect. A range is drawn from in each episode, and rounded to physics steps."""
    sensor_delay: Annotated[tuple[Delay, Delay], Listed, OneOrTwo, Ordered] = (0.0, 0.01)
    """Seconds before the actor sees what its sensors measure. A range is drawn from in each episode."""
    observe_state: bool = True
    """Give the group `state`, which has the actor's terms as they are now, with no noise, delay or history."""
    # The rest describe another robot.
    model: File | None = None
    """Your own robot, as an MJCF file."""
    home: Annotated[tuple[Real, ...], Listed] | None = None
    """The standing pose, in radians and the actions' order. This and the next three also change a built-in robot."""
    feet: Annotated[tuple[str, ...], Listed] | None = None
    """The bodies that are feet."""
    kp: Positive | Annotated[tuple[Positive, ...], Listed] | dict[str, Positive] | None = None
    """The servos' stiffness: one number, a list in the actions' order, or numbers by joints' names or patterns."""
    kd: NonNegative | Annotated[tuple[NonNegative, ...], Listed] | dict[str, NonNegative] | None = None
    """Their damping, likewise. It also replaces a file's joint damping where that stands in for `kv`."""

    @field_validator("observations")
    @classmethod
    def _in_groups_that_are_read(cls, terms: dict[str, Observation | None]) -> dict[str, Observation | None]:
        for name, term in terms.items():
            if term and term.group not in (None, "actor", "privileged"):
                raise ConfigError(f"env.observations.{name}.group must be actor or privileged, not {term.group!r}.")
        return terms

    def idle(self) -> dict[str, str]:
        """Map each key that has no effect to the reason, which completes "KEY has no effect, as ...".

        A value that asks for nothing, such as no pushes where randomisation is off, is not among them.
        """
        randomize = self.randomize
        neutral = {"friction": None, "enabled": False} | dict.fromkeys(
            ("push_speed", "center_of_mass", "joint_zeros"), 0
        )
        varied = [f"randomize.{key}" for key, value in randomize if value != neutral.get(key, (1, 1))]
        return _reasons(
            (self.backend != "warp", ["max_contacts"], "it needs env.backend=warp"),
            (not randomize.push_speed, ["randomize.push_seconds"], "env.randomize.push_speed is 0"),
            (self.kd == 0 and randomize.kd != (1, 1), ["randomize.kd"], "env.kd is 0"),
            (not randomize.enabled, varied, "it needs env.randomize.enabled=true"),
            (0 < self.latency[1] <= SHORTEST_TIMESTEP / 2, ["latency"], "it is shorter than any physics step"),
            (
                all((term.weight if isinstance(term, Reward) else term) <= 0 for _, term in self.rewards),
                [f"rewards.{name}" for name, _ in self.rewards],
                "the reward is floored at zero, and no weight in env.rewards is positive",
            ),
        )

    def kept_in_evaluation(self) -> dict[str, Any]:
        """Return the settings that outrank the recipe's `evaluation`, which would otherwise test another task.

        That is randomisation that leaves out the robot as it is described.
        """
        randomize, friction = self.randomize, self.randomize.friction or USUAL_FRICTIONS
        covers = all(low <= 1 <= high for low, high in (randomize.base_mass, randomize.kp, randomize.kd))
        covers &= friction[0] <= USUAL_FRICTIONS[0] and friction[1] >= USUAL_FRICTIONS[1]
        return {"randomize": {} if covers else {"enabled": randomize.enabled}}

    def input_files(self) -> dict[str, list[Path]]:
        """Map each key that names a file to all the files that are read through it, with the named one first."""
        from hotlap.tasks.locomotion.simulation.files import robot_files

        return {"model": robot_files(Path(self.model))} if self.model else {}

    def naming_code(self) -> dict[str, Any]:
        """Return the terms that name a function, with its arguments. Anyone may have written those of a stored run."""
        sections = {"rewards": self.rewards.own, "randomize": self.randomize.own}
        sections |= {"observations": self.observations, "terminations": self.terminations}
        named = {
            key: {
                name: {"function": term.function, **(term.model_extra or {})}
                for name, term in terms.items()
                if term and term.function
            }
            for key, terms in sections.items()
        }
        return {key: terms for key, terms in named.items() if terms}


class WalkConfig(LeggedConfig):
    """The `env.*` settings of the walking recipes."""

    gait_hz: Positive | None = None
    """The gait cycles a second that the `gait` and `stride` rewards ask for: 2.5, 2 for the G1, or by a file's size."""
    step_height: Positive | None = None
    """The height of their steps, in metres: 0.06, or in proportion to the robot of a file."""
    commands: Commands = Commands()
    rewards: RewardWeights = Field(default_factory=RewardWeights)
    terrain: TerrainConfig = TerrainConfig()
    scan: ScanConfig = ScanConfig()
    observe_errors: bool = False
    """Add to `privileged` the errors in velocity (2), yaw rate (1) and `stride` (each leg joint)."""
    observe_velocity: bool = False
    """Whether the actor observes the base's velocity, which no real robot measures. If not, it ends `privileged`."""
    clock_stops: bool = False
    """Whether the gait clock reads zero while the command is to stand still."""

    def idle(self) -> dict[str, str]:
        commands, rewards = self.commands, self.rewards
        ranges = {f"commands.{axis}": getattr(commands, axis) for axis in ("forward", "sideways", "yaw")}
        moving = [key for key, bounds in ranges.items() if any(bounds)]
        one_command = commands.standing == 0 and all(low == high for low, high in ranges.values())
        stands = commands.standing == 1 or not moving
        slowest = math.hypot(*(max(low, -high, 0) for low, high in ranges.values()))
        own = _reasons(
            (
                self.clock_stops and not commands.standing and slowest > WALKING_SPEED,
                ["clock_stops"],
                "no command is 0",
            ),
            (commands.standing == 1, moving, "env.commands.standing=1 makes every command zero"),
            (not moving and 0 < commands.standing < 1, ["commands.standing"], "every command is zero anyway"),
            (commands.seconds and (stands or one_command), ["commands.seconds"], "there is only one command"),
            (stands, ["step_height", *["gait_hz"] * self.clock_stops], "every command is to stand still"),
            (
                not (rewards.gait or rewards.stride or self.observe_errors or self.naming_code()),
                ["step_height"],
                "env.rewards.gait and env.rewards.stride are 0",
            ),
        )
        for name in ("terrain", "scan"):
            own |= {f"{name}.{key}": reason for key, reason in getattr(self, name).idle().items()}
        return own | super().idle()

    def idle_given(self, groups: Collection[str]) -> dict[str, str]:
        """Return the keys that have no effect if nothing but these observation groups is read, as `idle` does."""
        unread = "no network reads the group '{}'. Add it to model.actor_groups or model.critic_groups"
        # A term of the user's may read the scan itself.
        scans = self.scan.enabled and not super().naming_code()
        return _reasons(
            (scans and "scan" not in groups, ["scan.enabled"], unread.format("scan")),
            (self.observe_errors and "privileged" not in groups, ["observe_errors"], unread.format("privileged")),
        )

    def input_files(self) -> dict[str, list[Path]]:
        return super().input_files() | {f"terrain.{key}": files for key, files in self.terrain.input_files().items()}

    def naming_code(self) -> dict[str, Any]:
        return super().naming_code() | ({"terrain": own} if (own := self.terrain.naming_code()) else {})

    def chosen(self, spec: Spec) -> dict[str, Any]:
        """Return the settings that the robot decides unless they are given, for the run to save."""
        return {key: spec.deployment[key] for key in ("gait_hz", "step_height") if key in spec.deployment}

    def kept_in_evaluation(self) -> dict[str, Any]:
        """Any change to how commands are drawn is kept too."""
        commands = self.commands.model_dump(include={"seconds", "standing"}, exclude_defaults=True)
        return {"commands": commands} | super().kept_in_evaluation()


def _reasons(*rules: tuple[object, list[str], str]) -> dict[str, str]:
    return {key: reason for applies, keys, reason in rules if applies for key in keys}
