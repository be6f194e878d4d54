"""The modules that an algorithm adds and gives to no optimiser, and which update trains each."""

from collections.abc import Callable, Mapping

from torch import Tensor

from hotlap.algos.parts.adam import Adam
from hotlap.errors import ConfigError


class AddedModules:
    """Gives each such module to the one update whose loss depends on it.

    Args:
        optimizers: One for each module, by the name of its attribute.
        find_strays: Returns the trainable parameters that are not looked after, with the name of each one's attribute.
    """

    def __init__(
        self, optimizers: Mapping[str, Adam] | None = None, find_strays: Callable[[], dict[Tensor, str]] = dict
    ) -> None:
        self._optimizers, self._find_strays = optimizers or {}, find_strays
        self._strays: dict[Tensor, str] = {}
        self._trainers: dict[str, object] = {}

    def parameters(self) -> list[Tensor]:
        """Return the parameters whose gradients an update must ask for, besides those of its own optimiser."""
        self._strays |= self._find_strays()
        return [*(each for one in self._optimizers.values() for each in one.parameters.values()), *self._strays]

    def claim(self, update: object, reached: set[Tensor]) -> list[Adam]:
        """Return the optimisers that `update` steps, given the parameters that its loss depends on."""
        if strays := sorted(self._strays[each] for each in reached if each in self._strays):
            raise ConfigError(
                f"A loss depends on `{strays[0]}`, which would be neither trained nor checkpointed. Make it in "
                "`__init__`, as an attribute or within an nn.Module that is one, or freeze it with "
                "requires_grad_(False)."
            )
        names = [name for name, each in self._optimizers.items() if not reached.isdisjoint(each.parameters.values())]
        for name in names:
            # An actor's loss that trained a critic too would only teach it to flatter the actor.
            if self._trainers.setdefault(name, update) is not update:
                raise ConfigError(
                    f"The losses of two updates depend on `{name}`, so it is unclear which should train it. Give it to "
                    "the hotlap.Adam of the Update that should, or read it under torch.no_grad() in the other."
                )
        return [self._optimizers[name] for name in names]
