"""Imitation. The student acts and the teacher says what it would have done there (DAgger: Ross et al., 2011).

With recorded games there is no teacher, and the labels are the moves that were made.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Protocol, Self

from pydantic import Field, field_validator
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Named
from hotlap.algos.config import Needs
from hotlap.algos.extensions import RND_KEYS, RNDConfig
from hotlap.algos.ppo import PPO, Minibatch
from hotlap.algos.ppo_config import PPOConfig
from hotlap.data.batch import Batch
from hotlap.nn.imitation import agreement, imitation_loss, label_of
from hotlap.nn.policy import Policy
from hotlap.settings import Count, Idle, Real, idle_unless


class Teacher(Protocol):
    def labels(self, batch: Batch) -> Tensor:
        """Return what the teacher would do at each step, in the form of `label_of`: [T, slots, width]."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class BCConfig(PPOConfig):
    """The `algo.*` settings of imitation. The critic learns as in PPO, so that PPO can go on from the result."""

    name: Any = "bc"
    teacher: Any = None
    """Whom to imitate: a run folder, a function, `package.module:function` or a recipe's bot. Only a name is saved."""
    anchor: Annotated[Real, Field(ge=0, le=0)] = 0.0
    epochs: Count = 4
    minibatches: Count = 8

    run_defaults: ClassVar[Mapping[str, Any]] = {"steps": 100_000}
    search_space: ClassVar[Mapping[str, Any]] = {"algo.lr": "1e-4..1e-2", "algo.epochs": (1, 2, 4, 8)}

    @field_validator("name")
    @classmethod
    def _known_or_own(cls, name: Any) -> Any:
        return name

    @field_validator("teacher")
    @classmethod
    def _named(cls, teacher: Any) -> Any:
        if not isinstance(teacher, str | None):
            raise ValueError("expected a run folder, a function, or package.module:function")
        return teacher

    @property
    def needs(self) -> Needs:
        return replace(super().needs, own_actions=False, teacher=True)

    def resolved_for(self, policy: Policy, steps: int) -> Self:
        """Turn RND off, as a bonus would change no label. A user's own change is refused by `idle`."""
        return super().resolved_for(policy, steps).model_copy(update={"rnd": RNDConfig()})

    def idle(self, policy: Policy, start: Policy | None) -> Idle:
        of_ppos_loss = "clip value_clip entropy_coef normalize_advantage priority_beta"
        idle = super().idle(policy, start) | idle_unless(False, of_ppos_loss, "imitation doesn't use PPO's loss")
        return idle | idle_unless(False, f"rnd.weight {RND_KEYS}", "imitation follows the teacher, whatever the reward")


class BC(PPO):
    """Fits the policy to the labels, with PPO's epochs, minibatches and critic."""

    Config = BCConfig
    _action_columns = ("label",)

    def __init__(
        self, policy: Policy, config: BCConfig, accel: Accelerator, seed: int, teacher: Teacher | None = None
    ) -> None:
        super().__init__(policy, config, accel, seed)
        self._teacher = teacher

    def extra_columns(self, batch: Batch) -> Named:
        if self._teacher is not None:
            return {"label": self._teacher.labels(batch)}
        head, action = self.policy.head, batch.action.flatten(0, 1)
        control = head.control(batch.reward.new_zeros(len(action), head.width), action)[0]
        label = label_of(head, control.values() if isinstance(control, dict) else [control])
        return {"label": label.unflatten(0, batch.valid.shape)}

    def _objective(self, rows: Minibatch) -> tuple[Tensor, Named]:
        imitation = imitation_loss(self.policy.head, rows.parameters, rows.columns["label"])
        value_loss = (rows.value - rows.target).square()
        metrics = {"imitation_loss": imitation, "value_loss": value_loss, "entropy": rows.entropy}
        if (agreed := agreement(self.policy.head, rows.parameters.detach(), rows.columns["label"])) is not None:
            metrics["agreement"] = agreed
        return imitation + self.config.value_coef * value_loss, metrics
