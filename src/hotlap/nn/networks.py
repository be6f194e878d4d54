"""The networks that an algorithm asks for, as data."""

from typing import Literal, Self

from pydantic import model_validator

from hotlap.settings import Count, Fraction, Positive, Settings


class Networks(Settings):
    """Which head and which critic a policy has. An algorithm's config gives this as its `networks` property.

    The sizes come from the `model.*` settings. It is saved with the weights, so `load` and `export` rebuild the policy
    without the algorithm's code.
    """

    head: Literal["stochastic", "squashed", "deterministic", "action_values"] = "stochastic"
    """`stochastic` is a Gaussian or a categorical distribution, whichever the action space needs. `squashed` is a
    Gaussian whose spread depends on the observation, passed through tanh. `deterministic` is one action through tanh,
    with noise added while collecting. `action_values` is a value for each discrete action."""
    critic: Literal["value", "twin", "none"] = "value"
    """`value` estimates V(s). `twin` is two estimates of Q(s, a), for continuous actions."""
    atoms: Count = 1
    """With more than one, each of the `twin` critics outputs a distribution over this many returns."""
    value_range: float = 0.0
    """The returns of those atoms lie evenly from minus this to this."""
    action_bounds: tuple[Positive, ...] | None = None
    """How many raw units a `squashed` or `deterministic` action reaches to either side, if its space doesn't say."""
    dueling: bool = False
    """Whether `action_values` are a state's value plus centred advantages (Wang et al., 2016)."""
    temperature: Positive | None = None
    """With `action_values`, an exploring row draws from softmax(values / temperature), or uniformly if this is None."""
    top_p: Fraction = 1.0
    """An exploring row draws only among the likeliest actions that together have this probability."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.head == "action_values" and self.critic != "none":
            raise ValueError('action values are their own critic, so they need critic="none"')
        if self.atoms > 1 and not (self.critic == "twin" and self.value_range > 0):
            raise ValueError('atoms need critic="twin" and a positive value_range')
        return self

    @property
    def is_bounded(self) -> bool:
        """Whether raw actions pass through tanh, and so lie between -1 and 1."""
        return self.head in ("squashed", "deterministic")
