"""The `algo.*` settings that every algorithm has."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from hotlap.nn.config import Design
from hotlap.nn.policy import Policy
from hotlap.settings import Fraction, Idle, Settings


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The sizes that decide how much memory an algorithm needs. One that is still `auto` has its least value."""

    rollout_steps: int
    minibatches: int = 1  # of a rollout, if there is no batch_size
    batch_size: int = 0  # rows of an update that is drawn from replay
    replay_rows: int = 0
    anchored: bool = False  # whether it keeps a copy of the first weights
    offloads: bool = False  # whether a rollout's observations stay on the host
    divides_envs: bool = True  # whether each learner has only its share of the environments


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

    def knowing(self, changes: Collection[str]) -> Self:
        """For an algorithm that holds the user's own choices to more than a recipe's. changes: their keys."""
        return self

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        """Once resolved: its settings that have no effect. start: the run that `init` names."""
        return {}

    def updates(self, slots: int) -> tuple[float, int]:
        """Once resolved: optimiser steps for each step of all slots, and the rows in each."""
        raise NotImplementedError

    @property
    def footprint(self) -> Footprint:
        raise NotImplementedError
