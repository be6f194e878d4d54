"""The settings of the extensions that an algorithm may have: `algo.symmetry.*` and `algo.rnd.*`."""

from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import Field

from hotlap.algos.schedule import scheduled
from hotlap.envs.mirror import Mirror
from hotlap.errors import ConfigError, suggest
from hotlap.nn.config import GroupNames, Width
from hotlap.nn.policy import Policy
from hotlap.settings import Idle, Listed, NonNegative, Positive, Settings, idle_unless

if TYPE_CHECKING:  # An algorithm's `config` has a tensor in place of each schedule, so no one type would be true.
    SymmetryWeight: TypeAlias = Any
    BonusWeight: TypeAlias = Any
else:
    SymmetryWeight, BonusWeight = scheduled(NonNegative, "algo.symmetry"), scheduled(NonNegative, "algo.rnd")

MIRROR_KEYS = "symmetry.observations symmetry.action.order symmetry.action.signs symmetry.action.flip"
RND_KEYS = "rnd.groups rnd.hidden rnd.features rnd.lr rnd.normalize_bonus"
RND_GROUP = "rnd_state"  # This is rsl_rl's name for the group that RND reads.

S = TypeVar("S", bound=Settings)


class AugmentationConfig(Mirror):
    """The `algo.symmetry.*` settings with replay. A reflection that is given here replaces the environment's."""

    augment: bool = False
    """Replace each row that is drawn from replay by its mirror image, with a probability of one half."""

    def idle(self) -> Idle:
        """Return the settings that have no effect, by their keys within `algo`."""
        return idle_unless(self.augment, MIRROR_KEYS, "it needs algo.symmetry.augment=true")


class SymmetryConfig(Mirror):
    """PPO's `algo.symmetry.*` settings. A reflection that is given here replaces the environment's."""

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
        return idle_unless(self.is_on, MIRROR_KEYS, "it needs algo.symmetry.augment=true or algo.symmetry.loss_coef")


class RNDConfig(Settings):
    """The `algo.rnd.*` settings. Random network distillation pays a bonus for reaching unfamiliar states."""

    weight: BonusWeight = 0.0
    """The weight of the bonus, in the units of the reward. 0 turns RND off. It may be a schedule."""
    groups: GroupNames | None = None
    """The observation groups whose novelty counts. By default, it is `rnd_state` or else all that the critic reads."""
    hidden: Annotated[tuple[Width, ...], Listed, Field(max_length=32)] = (64, 64)
    """The widths of the hidden layers of the target and of the predictor."""
    features: Width = 32
    """The number of their outputs."""
    lr: Annotated[Positive, Field(le=1)] = 1e-3
    """The predictor's learning rate, which stays constant."""
    normalize_bonus: bool = True
    """Divide the bonus by the running root mean square of its discounted sums, so that those are about `weight`."""

    @property
    def is_on(self) -> bool:
        """Whether there is a bonus."""
        return _is_set(self.weight)

    def resolved_for(self, policy: Policy) -> Self:
        """Name the groups. They must be among the policy's, as a rollout keeps no others."""
        groups = self.groups or ((RND_GROUP,) if RND_GROUP in policy.spec.observations else policy.critic_groups)
        for name in groups:
            if name not in policy.spec.observations:
                raise ConfigError(f"algo.rnd.groups: no observation group '{name}'. {suggest(name, policy.groups)}")
            if name not in policy.groups:
                raise ConfigError(
                    f"algo.rnd.groups has '{name}', which no network reads. Add it to model.critic_groups."
                )
        return self.model_copy(update={"groups": groups})

    def idle(self) -> Idle:
        """Return the settings that have no effect, by their keys within `algo`."""
        return idle_unless(self.is_on, RND_KEYS, "it needs algo.rnd.weight")


def extension(kind: type[S], value: object) -> S:
    """Return an extension's settings. It is off if a user's `Config` gives its name to a setting of its own."""
    return value if isinstance(value, kind) else kind()


def _is_set(weight: Any) -> bool:
    """Tell whether a weight is a number above zero or a schedule. This never reads the tensor of a schedule."""
    return not isinstance(weight, int | float) or weight > 0
