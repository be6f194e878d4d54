"""The `algo.*` settings that every algorithm has."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from hotlap.nn.config import Design
from hotlap.nn.policy import Policy
from hotlap.settings import Fraction, Idle, Settings


class AlgoConfig(Settings):
    name: Any
    lr: Fraction = 1e-3
    """The learning rate at the start, for every network and for SAC's temperature."""
    gamma: Fraction = 0.99
    """The discount. Short PettingZoo episodes lower its default."""

    # What else changes when this algorithm is chosen, beneath a recipe's settings and the user's.
    run_defaults: ClassVar[Mapping[str, Any]] = {}
    default_num_envs: ClassVar[int] = 16

    def model_post_init(self, _: Any) -> None:
        self.model_fields_set.add("name")  # choosing the class chooses the algorithm

    @property
    def design(self) -> Design:
        return Design()

    @property
    def rollout_steps(self) -> int:
        """Once resolved."""
        raise NotImplementedError

    @property
    def segment_length(self) -> int:
        """Once resolved. A transition is a segment of one step."""
        return 1

    @property
    def anchored(self) -> bool:
        return False

    @property
    def offloads(self) -> bool:
        return False

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        raise NotImplementedError

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        """Once resolved: its settings that have no effect. start: the run that `init` names."""
        return {}

    def updates(self, slots: int) -> tuple[float, int]:
        """Once resolved: optimiser steps for each step of all slots, and the rows in each."""
        raise NotImplementedError

    def stored_bytes(self, policy: Policy) -> int:
        """Once resolved: the memory that it keeps besides a rollout."""
        return 0
