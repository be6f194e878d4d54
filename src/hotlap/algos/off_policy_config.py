"""The `algo.*` settings of the algorithms that learn from replay."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr

from hotlap.algos.config import AlgorithmConfig, Needs
from hotlap.algos.extensions import AugmentationConfig, extension
from hotlap.data.replay import row_bytes
from hotlap.envs.goals.groups import DESIRED, goal_groups
from hotlap.envs.goals.task import GoalTask
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Idle, Integer, Positive, idle_unless

ROLLOUT_ROWS = 64  # with fewer, an iteration is mostly bookkeeping
AUTO_BUFFER_ROWS, AUTO_BUFFER_BYTES = 1_000_000, 2_000_000_000


class OffPolicyConfig(AlgorithmConfig):
    """The settings that every `OffPolicy` algorithm has."""

    horizon: Count | Literal["auto"] = "auto"  # type: ignore[assignment]
    """The steps of each slot between two bursts of updates. `auto` makes that 64 rows in all, or one step."""
    batch_size: Annotated[Count, Field(le=2**20)] = 256
    """The rows in an update."""
    updates_per_step: Annotated[Positive, Field(le=1024)] = 1.0
    """The updates for each step of all slots together. Invalid rows earn none."""
    warmup_steps: Annotated[Integer, Field(ge=0)] = 1000
    """The first steps, in which nothing is learned and every row explores."""
    buffer_size: Count | Literal["auto"] = "auto"
    """The observations that replay keeps. `auto` is 1M, or as many as fit in 2 GB."""
    n_step: Annotated[Count, Field(le=256)] = 1
    """The rewards that a target sums before it bootstraps. They stop at an episode's end."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """The share of the way that target networks move towards the trained ones each time."""
    max_grad_norm: Positive | None = None
    """The limit on the norm of each optimiser's gradient."""
    normalize_reward: bool = False
    """Scale rewards so that the largest discounted return so far is 10."""
    her: bool = False
    """Hindsight experience replay, for a goal environment: learn as if steps had aimed at what came later."""
    her_fraction: Annotated[Positive, Field(le=1)] = 0.8
    """The share of each minibatch whose goals `her` replaces."""
    symmetry: AugmentationConfig = Field(default_factory=AugmentationConfig)

    default_num_envs: ClassVar[int] = 1
    search_space: ClassVar[Mapping[str, Any]] = {
        **AlgorithmConfig.search_space,
        "algo.batch_size": (64, 128, 256, 512),
        "algo.n_step": (1, 3, 5, 10),
    }

    _goal_task: GoalTask | None = PrivateAttr(default=None)

    def with_goals(self, task: GoalTask) -> Self:
        copy = self.model_copy()
        copy._goal_task = task
        return copy

    @property
    def summed_steps(self) -> int | None:
        """The rewards that a stored transition sums, or None for the rest of the episode."""
        return self.n_step

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        if self.her and goal_groups(policy.spec).keys().isdisjoint(policy.actor_groups):
            raise ConfigError(f"algo.her needs a policy that reads its goal. Add '{DESIRED}' to model.actor_groups.")
        slots = policy.spec.slots
        horizon = max(1, ROLLOUT_ROWS // slots) if self.horizon == "auto" else self.horizon
        least, size = 2 * (horizon + self.n_step) * slots, self.buffer_size
        if size == "auto":
            size = max(least, min(AUTO_BUFFER_ROWS, AUTO_BUFFER_BYTES // _row_bytes(policy)))
        if size < least:
            raise ConfigError(f"algo.buffer_size={size} is too small for {slots} slots. It needs {least:,} at least.")
        return self.model_copy(update={"horizon": horizon, "buffer_size": size})

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        idle = super().idle(policy, start) | extension(AugmentationConfig, self.symmetry).idle()
        return idle | idle_unless(self.her, "her_fraction", "it needs algo.her=true")

    def updates(self, slots: int) -> tuple[float, int]:
        return self.updates_per_step, self.batch_size

    @property
    def needs(self) -> Needs:
        return Needs(
            rollout_steps=1 if self.horizon == "auto" else self.horizon,
            own_actions=False,
            divides_envs=False,
            batch_size=self.batch_size,
            replay_rows=0 if self.buffer_size == "auto" else self.buffer_size,
            target_network=True,
            goals=self.her,
        )

    def with_workers(self, workers: int) -> Self:
        """More environments must not thin out the updates, unless the user has chosen their number."""
        if "updates_per_step" in self.model_fields_set:
            return self
        added = max(1, workers / self.default_num_envs)
        return self.model_copy(update={"updates_per_step": added * self.updates_per_step})

    def without_warmup(self) -> Self:
        return self.model_copy(update={"warmup_steps": 0})


def _row_bytes(policy: Policy) -> int:
    return row_bytes(policy.spec, policy.groups, policy.head.empty_actions(1).nbytes)
