"""The `algo.*` settings of SAC and FastSAC."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr

from hotlap.algos.config import Needs
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.schedule import ScheduledNonNegative
from hotlap.nn.networks import Networks
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Fraction, Idle, Listed, NonNegative, Positive, Real, idle_unless

UNSTRETCHED_RANGE = 20.0  # of atoms that follow the values


class SACConfig(OffPolicyConfig):
    """The `algo.*` settings of SAC."""

    name: Any = "sac"
    actor_every: Count = 1
    """The critics' updates for each one of the actor."""
    critics: Literal["min", "mean"] = "min"
    """With `min`, targets and the actor use the lower twin. With `mean`, each twin follows its own target, and the
    actor their mean."""
    atoms: Annotated[Count, Field(le=1024)] = 1
    """With 1, the twin critics output values. With more, they output a distribution over that many returns."""
    value_range: Positive | None = None
    """The atoms span ± this, in the critics' units. By default they follow the returns and the entropy bonus."""
    initial_alpha: Positive = 1.0
    """The first temperature, which weighs entropy against reward and is then learned."""
    target_entropy: Real = -1.0
    """The entropy that the temperature steers to, for each dimension of actions scaled to ±1."""
    action_bounds: Annotated[tuple[Positive, ...], Listed, Field(min_length=1)] | None = None
    """One number, or one per dimension: how many raw units actions reach to either side."""
    beta2: Annotated[Fraction, Field(lt=1)] = 0.999
    """The decay of Adam's running mean of squared gradients."""
    weight_decay: NonNegative = 0.0
    """Each step shrinks the weights by this times the learning rate."""
    anchor: ScheduledNonNegative = 0.0
    """The weight of the distance from the actions of the policy that `init` or `imitate` starts from. It may be a
    schedule. After a start from a clone, it is by default 0.4, and halves every 2,000 updates."""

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
    def needs(self) -> Needs:
        return replace(super().needs, anchored=self.anchor != 0)

    @property
    def networks(self) -> Networks:
        limit = self.value_range or UNSTRETCHED_RANGE
        return Networks(
            head="squashed", critic="twin", atoms=self.atoms, value_range=limit, action_bounds=self.action_bounds
        )

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        same_bounds = start is None or start.networks.action_bounds == self.action_bounds
        return (
            super().idle(policy, start)
            | idle_unless(self.atoms > 1, "value_range", "it needs algo.atoms above 1")
            | idle_unless(same_bounds, "action_bounds", "branch or init keeps the bounds of that run")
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
