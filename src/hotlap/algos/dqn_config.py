"""The `algo.*` settings of DQN."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hotlap.algos.config import Needs
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.schedule import ScheduledFraction
from hotlap.nn.networks import Networks
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Fraction, Idle, NonNegative, Positive, idle_unless


class DQNConfig(OffPolicyConfig):
    """The `algo.*` settings of DQN."""

    name: Any = "dqn"
    lr: ScheduledFraction = 1.5e-3
    # At a constant rate the greedy policy keeps swinging, and a run ends wherever it happens to be.
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    batch_size: Annotated[Count, Field(le=2**20)] = 64
    updates_per_step: Annotated[Positive, Field(le=1024)] = 0.5
    n_step: Annotated[Count, Field(le=256)] = 3
    tau: Annotated[Positive, Field(le=1)] = 1.0
    target_every: Count = 128
    """The updates between two moves of the target network."""
    max_grad_norm: Positive | None = 10.0
    double: bool = True
    """Let the trained network choose the action that the target network values."""
    dueling: bool = True
    """Compute action values as a state's value plus centred advantages."""
    epsilon_start: Fraction = 1.0
    """The chance that a row explores at the start."""
    epsilon_end: Fraction = 0.04
    """The chance that a row explores after `epsilon_steps`."""
    epsilon_steps: Count | Literal["auto"] = "auto"
    """The steps over which the chance of exploring falls, in a line. `auto` is 16% of `steps`."""
    temperature: Positive | None = None
    """A row that explores draws from softmax(values / temperature), and with none, uniformly."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """An exploring row draws only among the likeliest actions that together have this probability."""
    monte_carlo: bool = False
    """Targets are returns to the episode's end, in place of `n_step`. Only a time limit bootstraps."""
    cql: NonNegative = 0.0
    """The weight of the conservative term, which is the log-sum-exp of the legal values less the taken action's."""
    anchor: NonNegative = 0.0
    """The weight of the KL divergence from the policy that `init` or `imitate` starts from."""

    run_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 100_000,
        "model": {"hidden": (256, 256), "activation": "relu"},
    }
    search_space: ClassVar[Mapping[str, Any]] = {
        **OffPolicyConfig.search_space,
        "algo.target_every": (32, 128, 512),
        "algo.epsilon_end": (0.01, 0.04, 0.1),
    }

    @model_validator(mode="after")
    def _top_p_needs_a_ranking(self) -> Self:
        if self.top_p < 1 and self.temperature is None:
            raise ValueError("algo.top_p cuts a Boltzmann distribution, so it needs algo.temperature")
        return self

    @model_validator(mode="after")
    def _hindsight_needs_a_window(self) -> Self:
        if self.her and self.monte_carlo:
            raise ValueError("algo.her sums algo.n_step rewards anew for each goal, so it needs algo.monte_carlo=false")
        return self

    @property
    def summed_steps(self) -> int | None:
        return None if self.monte_carlo else self.n_step

    @property
    def needs(self) -> Needs:
        return replace(super().needs, anchored=self.anchor > 0)

    @property
    def networks(self) -> Networks:
        return Networks(
            head="action_values", critic="none", dueling=self.dueling, temperature=self.temperature, top_p=self.top_p
        )

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        falling = max(1, round(0.16 * steps)) if self.epsilon_steps == "auto" else self.epsilon_steps
        return super().resolved_for(policy, steps).model_copy(update={"epsilon_steps": falling})

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        falls, explores = self.epsilon_start != self.epsilon_end, self.epsilon_start or self.epsilon_end
        bootstraps = not (self.monte_carlo and policy.spec.turn_based)
        return (
            super().idle(policy, start)
            | idle_unless(not self.monte_carlo, "n_step", "algo.monte_carlo sums whole episodes")
            | idle_unless(bootstraps, "double tau target_every", "algo.monte_carlo needs no target network in a game")
            | idle_unless(falls, "epsilon_steps", "algo.epsilon_start equals algo.epsilon_end")
            | idle_unless(
                not falls or int(self.epsilon_steps) > self.warmup_steps,
                "epsilon_start",
                f"its fall over algo.epsilon_steps={self.epsilon_steps} ends within algo.warmup_steps",
            )
            | idle_unless(explores or self.warmup_steps, "top_p", "no row explores")
        )
