"""The `algo.*` settings of PPO."""

import logging
from typing import Any, Literal, Self

from pydantic import field_validator

from hotlap.algos.config import AlgoConfig
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Fraction, NonNegative, Positive

logger = logging.getLogger(__name__)

ONLY_FOR = {"advantage_filter": "transition", "priority": "trajectory", "vtrace": "trajectory"}


class PPOConfig(AlgoConfig):
    """The `algo.*` settings of PPO."""

    name: Any = "ppo"  # or an algorithm's class, or its name; only the name is saved
    schedule: Literal["constant", "linear", "cosine", "adaptive"] = "linear"
    target_kl: Positive = 0.01
    gae_lambda: Fraction = 0.95
    horizon: Count = 64
    epochs: Count = 5
    minibatches: Count = 4
    granularity: Literal["auto", "transition", "trajectory"] = "auto"
    segment: Count | Literal["auto"] = "auto"
    advantage_filter: Fraction = 0.0
    priority: Fraction = 0.0
    priority_beta: Fraction = 0.4
    vtrace: bool = False
    vtrace_rho: Positive = 1.0
    vtrace_c: Positive = 1.0
    cpu_offload: bool = False
    optimizer: Literal["adam", "adamw", "muon"] = "adam"
    weight_decay: Fraction | None = None
    clip: Positive = 0.2
    value_clip: Positive | None = None
    value_coef: NonNegative = 0.5
    entropy_coef: NonNegative = 0.0
    anchor: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    normalize_reward: bool = True
    # Off, because once a task is nearly solved it blows noise up to the size of the rare failures that matter.
    normalize_advantage: bool = False

    @field_validator("name")
    @classmethod
    def _known_or_own(cls, name: Any) -> Any:
        if not (isinstance(name, type) or (isinstance(name, str) and (name == "ppo" or ":" in name))):
            raise ValueError("expected ppo or package.module:Class")
        return name

    @property
    def rollout_steps(self) -> int:
        return self.horizon

    @property
    def anchored(self) -> bool:
        return self.anchor > 0

    @property
    def offloads(self) -> bool:
        return self.cpu_offload

    def updates(self, slots: int) -> tuple[float, int]:
        return self.epochs * self.minibatches / self.horizon, self.horizon * slots // self.minibatches

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        return self.resolved(policy.spec.slots, bool(policy.memories))

    def resolved(self, slots: int, has_memory: bool) -> Self:
        if self.weight_decay and self.optimizer == "adam":
            raise ConfigError("algo.weight_decay needs algo.optimizer=adamw or muon.")
        chosen = self._with_granularity(slots, has_memory)
        # No error, as a recipe may have set them.
        idle = [key for key, kind in ONLY_FOR.items() if getattr(self, key) and kind != chosen.granularity]
        for key in idle:
            logger.warning("algo.%s is turned off, as it needs algo.granularity=%s.", key, ONLY_FOR[key])
        return chosen.model_copy(update={key: PPOConfig.model_fields[key].default for key in idle})

    def _with_granularity(self, slots: int, has_memory: bool) -> Self:
        """Choose what a minibatch is made of: single rows, or the longest segments that fill every minibatch."""
        if has_memory and self.granularity == "transition":
            raise ConfigError("model.memory learns from segments, so it needs algo.granularity=trajectory or auto.")
        if self.minibatches > self.horizon * slots:
            raise ConfigError(
                f"algo.minibatches={self.minibatches} is more than a rollout's {self.horizon * slots} rows."
            )
        if self.granularity == "transition" or (self.granularity == "auto" and not has_memory):
            return self.model_copy(update={"granularity": "transition"})
        lengths = (length for length in range(self.horizon, 0, -1) if self.horizon % length == 0)
        longest = next(length for length in lengths if self.horizon // length * slots >= self.minibatches)
        segment = longest if self.segment == "auto" else self.segment
        if self.horizon % segment or segment > longest:
            raise ConfigError(
                f"algo.segment={segment} must divide algo.horizon={self.horizon}, and leave a segment for each of "
                f"the {self.minibatches} minibatches. The longest that does is {longest}."
            )
        return self.model_copy(update={"granularity": "trajectory", "segment": segment})

    @property
    def segment_length(self) -> int:
        return self.segment if self.granularity == "trajectory" and self.segment != "auto" else 1
