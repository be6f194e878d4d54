"""The `algo.*` settings that every algorithm has, and what an algorithm tells the run about itself."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from hotlap.algos.schedule import Schedule, ScheduledFraction
from hotlap.envs.goals.task import GoalTask
from hotlap.nn.networks import Networks
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Fraction, Idle, Settings, idle_unless

OF_SOME_ALGORITHMS = {
    "her": "relabels goals in a replay buffer, so it needs algo=sac, fastsac, td3 or dqn",
    "rnd": "adds a bonus to PPO's rollouts, so it needs algo=ppo",
    "symmetry": "needs algo=ppo, bc, or an algorithm that learns from replay",
}


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What an algorithm needs from the run. The rest of hotlap asks this, and never which algorithm it is.

    A size that is still `auto` has its least value here.
    """

    rollout_steps: int
    """The steps of each slot in a batch."""
    segment_length: int = 1
    """The consecutive steps that are learned from together, and so between two stored recurrent states."""
    own_actions: bool = True
    """Whether the actions in a batch must be the policy's own, which rules out recorded games."""
    offline: bool = False
    """Whether it learns only from `data`, and never acts in training. A run without `data` is then refused."""
    teacher: bool = False
    """Whether its constructor takes the teacher that `algo.teacher` names, as a fifth argument."""
    divides_envs: bool = True
    """Whether each of several learners gets its share of the environments. If not, all get every batch whole."""
    offloads: bool = False
    """Whether a batch's observations stay in the host's memory."""
    minibatches: int = 1
    """The parts that a batch is learned in, if there is no `batch_size`. This and the rest size its memory."""
    batch_size: int = 0
    """The rows of an update that is drawn from replay, over all learners."""
    replay_rows: int = 0
    """The capacity of its replay buffer."""
    target_network: bool = False
    """Whether it keeps a slowly moving copy of its critic."""
    anchored: bool = False
    """Whether it keeps a copy of its first weights."""
    goals: bool = False
    """Whether it relabels goals, and so needs `with_goals`, and the last observation of every episode."""

    @property
    def uses_replay(self) -> bool:
        """Whether it learns from a replay buffer, which a run's `data` then fills."""
        return bool(self.batch_size or self.replay_rows)


class AlgorithmConfig(Settings):
    """The settings of an algorithm. Each field of a subclass is an `algo.*` setting, which is checked and saved."""

    name: Any = None
    lr: ScheduledFraction = 1e-3
    """The learning rate at the start, for everything that is trained. It may be a schedule."""
    gamma: Fraction = 0.99
    """The discount of future rewards. Short PettingZoo episodes lower its default."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate changes. `linear` and `cosine` fall to zero at `steps`."""
    horizon: Count = 64
    """The steps of each slot in a rollout."""

    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults for the run's other settings, such as `steps` and `model`, beneath a recipe's and the user's."""
    default_num_envs: ClassVar[int] = 16
    """What `num_envs=auto` means for this algorithm."""
    search_space: ClassVar[Mapping[str, Any]] = {"algo.lr": "1e-4..1e-2", "algo.gamma": (0.9, 0.95, 0.98, 0.99, 0.997)}
    """What a sweep searches if it is given no ranges: a range or a list of choices for each key."""

    def model_post_init(self, _: Any) -> None:
        self.model_fields_set.add("name")  # choosing the class chooses the algorithm

    @field_validator("*", mode="before")
    @classmethod
    def _flags_are_no_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in (int, float):
            raise ValueError("expected a number")
        return value

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys_of_others(cls, values: Any) -> Any:
        for key, reason in OF_SOME_ALGORITHMS.items() if isinstance(values, Mapping) else ():
            if key in values and key not in cls.model_fields:
                raise ValueError(f"algo.{key} {reason}")
        return values

    @property
    def networks(self) -> Networks:
        """The head and the critic that the policy is built with."""
        return Networks()

    @property
    def needs(self) -> Needs:
        """What the algorithm needs from the run."""
        return Needs(rollout_steps=self.horizon)

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        """Return these settings with every `auto` replaced, for a run of `steps` on the slots of all learners."""
        return self

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        """Return the resolved settings that have no effect, each with the reason. A run refuses a change to those.

        `start` is the policy of the run that `init` names.
        """
        return idle_unless(not isinstance(self.lr, Schedule), "schedule", "algo.lr is a schedule itself")

    def updates(self, slots: int) -> tuple[float, int]:
        """Return the optimiser steps for each step of all slots, and the rows in each. `compile=auto` goes by these."""
        return 1 / self.horizon, self.horizon * slots

    def knowing(self, changes: Collection[str]) -> Self:
        """Return these settings, told which keys the user chose. An algorithm may hold those to more than defaults."""
        return self

    def with_workers(self, workers: int) -> Self:
        """Return these settings for a run in which `num_envs=auto` has grown to give each worker an environment."""
        return self

    def with_goals(self, task: GoalTask) -> Self:
        """Return these settings with the environment's `compute_reward` in them, if `needs.goals` asks for it."""
        return self

    def without_warmup(self) -> Self:
        """Return these settings such that the first iteration works as hard as any, which a profile needs."""
        return self
