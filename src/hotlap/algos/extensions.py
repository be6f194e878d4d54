"""The settings of the extensions that an algorithm may have: `algo.symmetry.*` and `algo.rnd.*`."""

from typing import TYPE_CHECKING, Any, TypeAlias

from hotlap.algos.schedule import scheduled
from hotlap.envs.mirror import Mirror
from hotlap.settings import Idle, NonNegative, idle_unless

if TYPE_CHECKING:  # An algorithm's `config` has a tensor in place of each schedule, so no one type would be true.
    SymmetryWeight: TypeAlias = Any
else:
    SymmetryWeight = scheduled(NonNegative, "algo.symmetry")


class SymmetryConfig(Mirror):
    """Learning from mirror images. A reflection that is given here replaces the one that the environment declares."""

    augment: bool = False
    """Learn from the mirror image of each row as well as from the row."""
    loss_coef: SymmetryWeight = 0.0
    """The weight of the mirror loss, which pulls the policy towards acting alike on both sides. It may be a
    schedule."""

    @property
    def is_on(self) -> bool:
        """Whether either use of the mirror is asked for."""
        return self.augment or _is_set(self.loss_coef)

    def idle(self) -> Idle:
        """Return the settings that have no effect, by their keys within `algo`."""
        keys = "symmetry.observations symmetry.action.order symmetry.action.signs symmetry.action.flip"
        return idle_unless(self.is_on, keys, "it needs algo.symmetry.augment=true or algo.symmetry.loss_coef")


def _is_set(weight: Any) -> bool:
    """Tell whether a weight is a number above zero or a schedule. This never reads the tensor of a schedule."""
    return not isinstance(weight, int | float) or weight > 0
