"""The `algo.*` settings of the algorithms that learn from replay."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from hotlap.algos.config import AlgoConfig, Footprint
from hotlap.data.replay import row_bytes
from hotlap.errors import ConfigError
from hotlap.nn.config import Design
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Fraction, Idle, Integer, Listed, NonNegative, Positive, Real, idle_unless

ROLLOUT_ROWS = 64  # with fewer, an iteration is mostly bookkeeping
AUTO_BUFFER_ROWS, AUTO_BUFFER_BYTES = 1_000_000, 2_000_000_000
UNSTRETCHED_RANGE = 20.0  # of atoms that follow the values


class OffPolicyConfig(AlgoConfig):
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Of the rate. `linear` and `cosine` fall to zero at `steps`."""
    horizon: Count | Literal["auto"] = "auto"
    """Steps of each slot between bursts of updates. `auto` makes that 64 rows, or one step."""
    batch_size: Annotated[Count, Field(le=2**20)] = 256
    """Rows in an update."""
    updates_per_step: Annotated[Positive, Field(le=1024)] = 1.0
    """Updates for each step of the whole batch of slots. Invalid rows earn none."""
    warmup_steps: Annotated[Integer, Field(ge=0)] = 1000
    """Steps with no updates, in which every row explores."""
    buffer_size: Count | Literal["auto"] = "auto"
    """Observations in replay. `auto` is 1M, or as many as fit in 2 GB."""
    n_step: Annotated[Count, Field(le=256)] = 1
    """Rewards in a target. They stop at an episode's end; a time limit bootstraps from the final observation."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """How far target networks move towards the trained ones."""
    max_grad_norm: Positive | None = None
    """Limit on the norm of each optimiser's gradient."""
    normalize_reward: bool = False
    """Scale rewards so that the largest discounted return so far is 10."""

    default_num_envs: ClassVar[int] = 1

    @property
    def rollout_steps(self) -> int:
        return int(self.horizon)

    @property
    def summed_steps(self) -> int | None:
        """Of a stored return; None for the rest of the episode."""
        return self.n_step

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        slots = policy.spec.slots
        horizon = max(1, ROLLOUT_ROWS // slots) if self.horizon == "auto" else self.horizon
        least, size = 2 * (horizon + self.n_step) * slots, self.buffer_size
        if size == "auto":
            size = max(least, min(AUTO_BUFFER_ROWS, AUTO_BUFFER_BYTES // _row_bytes(policy)))
        if size < least:
            raise ConfigError(f"algo.buffer_size={size} is too small for {slots} slots. It needs {least:,} at least.")
        return self.model_copy(update={"horizon": horizon, "buffer_size": size})

    def updates(self, slots: int) -> tuple[float, int]:
        return self.updates_per_step, self.batch_size

    @property
    def footprint(self) -> Footprint:
        return Footprint(
            rollout_steps=1 if self.horizon == "auto" else self.horizon,
            batch_size=self.batch_size,
            replay_rows=0 if self.buffer_size == "auto" else self.buffer_size,
            anchored=self.anchored,
            divides_envs=False,
        )


class SACConfig(OffPolicyConfig):
    """The `algo.*` settings of SAC."""

    name: Any = "sac"
    actor_every: Count = 1
    """Critic updates for each one of the actor."""
    critics: Literal["min", "mean"] = "min"
    """With `min`, targets and the actor use the lower twin. With `mean`, each twin follows its own target, and the
    actor their mean."""
    atoms: Annotated[Count, Field(le=1024)] = 1
    """With 1, the twin critics output values. With more, a distribution of returns."""
    value_range: Positive | None = None
    """The atoms span ± this, in the critics' units. By default they follow the returns and the entropy bonus."""
    initial_alpha: Positive = 1.0
    """The temperature, which is then learned."""
    target_entropy: Real = -1.0
    """Per action dimension, of actions scaled to ±1."""
    action_bounds: Annotated[tuple[Positive, ...], Listed, Field(min_length=1)] | None = None
    """One number, or one per dimension: how many raw units actions reach to either side."""
    beta2: Annotated[Fraction, Field(lt=1)] = 0.999
    """AdamW's."""
    weight_decay: NonNegative = 0.0
    """AdamW's."""

    run_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 100_000,
        "model": {"hidden": (256, 256), "activation": "relu"},
    }

    _range_is_chosen: bool = PrivateAttr(default=False)

    @property
    def range_is_chosen(self) -> bool:
        """Whether `value_range` is the user's own choice, which must hold or stop the run."""
        return self._range_is_chosen

    def knowing(self, changes: Collection[str]) -> Self:
        copy = self.model_copy()
        copy._range_is_chosen = "algo.value_range" in changes and self.value_range is not None
        return copy

    @property
    def design(self) -> Design:
        limit = self.value_range or UNSTRETCHED_RANGE
        return Design(kind="soft", atoms=self.atoms, value_range=limit, action_bounds=self.action_bounds)

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        same_bounds = start is None or start.design.action_bounds == self.action_bounds
        return idle_unless(self.atoms > 1, "value_range", "it needs algo.atoms above 1") | idle_unless(
            same_bounds, "action_bounds", "init keeps the bounds of that run"
        )


class FastSACConfig(SACConfig):
    """SAC with the choices of Seo et al. (2025) for many parallel environments, at sizes that suit a CPU."""

    name: Any = "fastsac"
    gamma: Fraction = 0.97
    batch_size: Annotated[Count, Field(le=2**20)] = 512
    updates_per_step: Annotated[Positive, Field(le=1024)] = 2.0
    tau: Annotated[Positive, Field(le=1)] = 0.125
    normalize_reward: bool = True
    actor_every: Count = 2
    critics: Literal["min", "mean"] = "mean"
    atoms: Annotated[Count, Field(le=1024)] = 101
    initial_alpha: Positive = 0.001
    target_entropy: Real = 0.0
    beta2: Annotated[Fraction, Field(lt=1)] = 0.95
    weight_decay: NonNegative = 0.001

    default_num_envs: ClassVar[int] = 16
    run_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 100_000,
        "model": {"hidden": (256, 128), "activation": "silu", "layer_norm": True},
    }


class DQNConfig(OffPolicyConfig):
    """The `algo.*` settings of DQN."""

    name: Any = "dqn"
    lr: Fraction = 1.5e-3
    # At a constant rate the greedy policy keeps swinging, and a run ends wherever it happens to be.
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    batch_size: Annotated[Count, Field(le=2**20)] = 64
    updates_per_step: Annotated[Positive, Field(le=1024)] = 0.5
    n_step: Annotated[Count, Field(le=256)] = 3
    tau: Annotated[Positive, Field(le=1)] = 1.0
    target_every: Count = 128
    """Updates between moves of the target network."""
    max_grad_norm: Positive | None = 10.0
    double: bool = True
    """The trained network chooses the target's action."""
    dueling: bool = True
    """Values are a state's value plus centred advantages."""
    epsilon_start: Fraction = 1.0
    """The first chance that a row explores."""
    epsilon_end: Fraction = 0.04
    """The last."""
    epsilon_steps: Count | Literal["auto"] = "auto"
    """Steps over which it falls, in a line. `auto` is 16% of `steps`."""
    temperature: Positive | None = None
    """A row that explores draws from softmax(values / temperature), and with none, uniformly."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Draw only among the likeliest actions that together have this probability."""
    monte_carlo: bool = False
    """Targets are returns to the episode's end, in place of `n_step`. Only a time limit bootstraps."""
    cql: NonNegative = 0.0
    """Weight of the conservative term: the log-sum-exp of legal values, less the taken action's."""
    anchor: NonNegative = 0.0
    """Weight of the KL divergence from the weights that `init` or `imitate` start from."""

    run_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 100_000,
        "model": {"hidden": (256, 256), "activation": "relu"},
    }

    @model_validator(mode="after")
    def _top_p_needs_a_ranking(self) -> Self:
        if self.top_p < 1 and self.temperature is None:
            raise ValueError("algo.top_p cuts a Boltzmann distribution, so it needs algo.temperature")
        return self

    @property
    def summed_steps(self) -> int | None:
        return None if self.monte_carlo else self.n_step

    @property
    def anchored(self) -> bool:
        return self.anchor > 0

    @property
    def design(self) -> Design:
        return Design(kind="q", dueling=self.dueling, temperature=self.temperature, top_p=self.top_p)

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        falling = max(1, round(0.16 * steps)) if self.epsilon_steps == "auto" else self.epsilon_steps
        return super().resolved_for(policy, steps).model_copy(update={"epsilon_steps": falling})

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        falls, explores = self.epsilon_start != self.epsilon_end, self.epsilon_start or self.epsilon_end
        bootstraps = not (self.monte_carlo and policy.spec.turn_based)
        return (
            idle_unless(not self.monte_carlo, "n_step", "algo.monte_carlo sums whole episodes")
            | idle_unless(bootstraps, "double tau target_every", "algo.monte_carlo needs no target network in a game")
            | idle_unless(falls, "epsilon_steps", "algo.epsilon_start equals algo.epsilon_end")
            | idle_unless(
                not falls or int(self.epsilon_steps) > self.warmup_steps,
                "epsilon_start",
                f"its fall over algo.epsilon_steps={self.epsilon_steps} ends within algo.warmup_steps",
            )
            | idle_unless(explores or self.warmup_steps, "top_p", "no row explores")
        )


def _row_bytes(policy: Policy) -> int:
    return row_bytes(policy.spec, policy.groups, policy.head.empty_actions(1).nbytes)
