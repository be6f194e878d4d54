"""The `algo.*` settings of PPO."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator

from hotlap.algos.config import Needs
from hotlap.algos.extensions import RNDConfig, SymmetryConfig, extension
from hotlap.algos.on_policy import OnPolicyConfig
from hotlap.algos.schedule import Schedule, ScheduledNonNegative, ScheduledPositive
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Fraction, Idle, NonNegative, Positive, idle_unless

ONLY_FOR = {"advantage_filter": "transition", "priority": "trajectory", "vtrace": "trajectory"}


class PPOConfig(OnPolicyConfig):
    """The `algo.*` settings of PPO."""

    name: Any = "ppo"  # or an algorithm's class, or its name; only the name is saved
    schedule: Literal["constant", "linear", "cosine", "adaptive"] = "linear"  # type: ignore[assignment]
    """How the learning rate changes. `linear` and `cosine` fall to zero at `steps`, and `adaptive` follows the KL."""
    target_kl: Positive = 0.01
    """`adaptive` divides the rate by 1.5 above twice this KL, and multiplies it below half, within 1e-5 to 1e-2."""
    gae_lambda: Fraction = 0.95
    """How far advantages look ahead: 0 trusts the critic after one step, and 1 sums all the rewards."""
    granularity: Literal["auto", "transition", "trajectory"] = "auto"
    """Minibatches are made of single rows, or of segments, which memory needs."""
    segment: Count | Literal["auto"] = "auto"
    """The steps in a segment, which divide `horizon`. `auto` is the most that leave one for every minibatch."""
    advantage_filter: Fraction = 0.0
    """For `transition`: drop the steps whose advantage is under this share of the largest."""
    priority: Fraction = 0.0
    """For `trajectory`: draw segments in proportion to their summed advantages, raised to this power."""
    priority_beta: Fraction = 0.4
    """The exponent of the importance weights that correct for `priority`. It rises from this to 1."""
    vtrace: bool = False
    """For `trajectory`: correct advantages by V-trace."""
    vtrace_rho: Positive = 1.0
    """V-trace's limit on the probability ratio that weighs each step's error."""
    vtrace_c: Positive = 1.0
    """V-trace's limit on the probability ratio that carries errors back in time."""
    cpu_offload: bool = False
    """Keep a rollout's observations in pinned host memory, with the same results. It has never run on a GPU."""
    optimizer: Literal["adam", "adamw", "muon"] = "adam"
    """`muon` is for hidden matrices, with Adam for the rest. Rates suit all three alike."""
    weight_decay: Fraction | None = None
    """The weight decay of `muon`, and of `adamw`, where it defaults to 0.01."""
    clip: ScheduledPositive = 0.2
    """A change of an action's probability ratio beyond 1 ± this earns nothing more. It may be a schedule."""
    value_clip: Positive | None = None
    """A change of the value beyond this, in the critic's units, earns nothing more."""
    value_coef: NonNegative = 0.5
    """The weight of the squared value error."""
    entropy_coef: ScheduledNonNegative = 0.0
    """The weight of the entropy bonus, which keeps the policy exploring. It may be a schedule."""
    anchor: NonNegative = 0.0
    """The weight of the KL divergence from the policy that `init` or `imitate` starts from."""
    normalize_advantage: bool = False
    """Standardise advantages over each rollout. Once a task is nearly solved, that scales noise up to the size of
    the rare failures that still need learning from."""
    symmetry: SymmetryConfig = Field(default_factory=SymmetryConfig)
    rnd: RNDConfig = Field(default_factory=RNDConfig)

    search_space: ClassVar[Mapping[str, Any]] = {
        **OnPolicyConfig.search_space,
        "algo.gae_lambda": (0.8, 0.9, 0.95, 0.99),
        "algo.entropy_coef": (0.0, 0.003, 0.01, 0.03),
    }

    @field_validator("name")
    @classmethod
    def _known_or_own(cls, name: Any) -> Any:
        if not (isinstance(name, type) or (isinstance(name, str) and (name == "ppo" or ":" in name))):
            raise ValueError("expected ppo or package.module:Class")
        return name

    @property
    def needs(self) -> Needs:
        length = self.segment if self.granularity == "trajectory" and self.segment != "auto" else 1
        return replace(super().needs, segment_length=length, anchored=self.anchor > 0, offloads=self.cpu_offload)

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        """Also turn off what can't apply. A recipe may have set that, and a user's own change is refused by `idle`."""
        chosen = self._with_granularity(policy.spec.slots, bool(policy.memories))
        off = [key for key, kind in ONLY_FOR.items() if getattr(self, key) and kind != chosen.granularity]
        off += ["weight_decay"] if self.weight_decay and self.optimizer == "adam" else []
        off += ["schedule"] if self.schedule == "adaptive" and isinstance(self.lr, Schedule) else []
        rnd = self.rnd.resolved_for(policy) if extension(RNDConfig, self.rnd).is_on else self.rnd
        return chosen.model_copy(update={"rnd": rnd, **{key: PPOConfig.model_fields[key].default for key in off}})

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        idle = super().idle(policy, start) | idle_unless(
            self.optimizer != "adam" or self.weight_decay == 0, "weight_decay", "it needs algo.optimizer=adamw or muon"
        )
        idle |= extension(SymmetryConfig, self.symmetry).idle() | extension(RNDConfig, self.rnd).idle()
        for key, kind in ONLY_FOR.items():
            idle |= idle_unless(self.granularity == kind, key, f"it needs algo.granularity={kind}")
        if self.name not in ("ppo", "bc"):  # a user's own algorithm may read the others for purposes of its own
            return idle
        return (
            idle
            | idle_unless(self.granularity == "trajectory", "segment", "it needs algo.granularity=trajectory")
            | idle_unless(self.schedule == "adaptive", "target_kl", "it needs algo.schedule=adaptive")
            | idle_unless(self.priority, "priority_beta", "it needs algo.priority")
            | idle_unless(self.vtrace, "vtrace_rho vtrace_c", "it needs algo.vtrace=true")
            | idle_unless(self.value_coef, "value_clip", "algo.value_coef is 0")
        )

    def _with_granularity(self, slots: int, has_memory: bool) -> Self:
        """Choose what a minibatch is made of: single rows, or the longest segments that fill every minibatch."""
        longest = self._longest_segment(slots)
        if has_memory and self.granularity == "transition":
            raise ConfigError("model.memory learns from segments, so it needs algo.granularity=trajectory or auto.")
        if self.granularity == "transition" or (self.granularity == "auto" and not has_memory):
            return self.model_copy(update={"granularity": "transition"})
        segment = longest if self.segment == "auto" else self.segment
        if self.horizon % segment or segment > longest:
            raise ConfigError(
                f"algo.segment={segment} must divide algo.horizon={self.horizon}, and leave a segment for each of "
                f"the {self.minibatches} minibatches. The longest that does is {longest}."
            )
        return self.model_copy(update={"granularity": "trajectory", "segment": segment})
