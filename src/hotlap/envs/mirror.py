"""An environment's mirror symmetry, as data. So a stored run holds all of it, and none of it is code."""

import math
from collections.abc import Iterable
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from hotlap.errors import ConfigError
from hotlap.settings import Integer, Listed, Settings


def _sign(value: int) -> int:
    if abs(value) != 1:
        raise ValueError("a sign is 1 or -1")
    return value


Index = Annotated[Integer, Field(ge=0, lt=2**31)]
Sign = Annotated[Integer, AfterValidator(_sign)]
Plain = BeforeValidator(lambda value: value.tolist() if hasattr(value, "tolist") else value)


class Reflection(Settings):
    """A signed permutation that undoes itself: element i of the mirror image of x is `signs[i] * x[order[i]]`.

    `order` and `signs` have an entry for each element of the flattened array, or for each along its last axis.
    """

    order: Annotated[tuple[Index, ...], Listed, Plain] | None = None
    """Where each element of the mirror image comes from, counted from 0. By default, none moves."""
    signs: Annotated[tuple[Sign, ...], Listed, Plain] = (1,)
    """1 or -1 for each element, or one sign for all."""
    flip: Integer | None = None
    """An axis that is reversed besides, such as the width of an image."""

    @classmethod
    def joined(cls, parts: Iterable["Reflection"]) -> Self:
        """Return the reflection of vectors that lie end to end. Each is as long as its `order` or its `signs`."""
        order: list[int] = []
        signs: list[int] = []
        for part in parts:
            own_order, own_signs = part.tables((len(part.order or part.signs),), "A part of a joined reflection")
            order += (own_order + len(order)).tolist()
            signs += own_signs.tolist()
        return cls(order=tuple(order), signs=tuple(signs))

    def tables(self, shape: tuple[int, ...], what: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the order and the signs [size] for a flattened array of that shape. An error is about `what`."""
        size, last = math.prod(shape), shape[-1] if shape else 1
        fitting = " or ".join(map(str, dict.fromkeys((size, last))))
        order, signs = np.arange(size) if self.order is None else np.array(self.order), np.array(self.signs)
        if len(order) not in (size, last):
            raise ConfigError(f"{what} has an order of {len(order)} entries, and needs {fitting}.")
        if len(signs) not in (size, last, 1):
            raise ConfigError(f"{what} has {len(signs)} signs, and needs {fitting}, or one for all.")
        if sorted(order) != list(range(len(order))):
            raise ConfigError(f"{what} needs an order that has each number from 0 to {len(order) - 1} once.")
        order, signs = np.arange(size).reshape(-1, len(order))[:, order].ravel(), np.resize(signs, size)
        if self.flip is not None:
            if not -len(shape) <= self.flip < len(shape):
                raise ConfigError(f"{what} flips axis {self.flip}, which the shape {list(shape)} lacks.")
            order, signs = (np.flip(each.reshape(shape), self.flip).flatten() for each in (order, signs))
        for i in np.flatnonzero((order[order] != np.arange(size)) | (signs[order] != signs)):
            j = order[i]
            cause = f"{j} from {order[j]}" if order[j] != i else "their signs differ"
            raise ConfigError(
                f"{what} must undo itself when applied twice, but element {i} comes from {j}, and {cause}."
            )
        return order, signs


class Mirror(Settings):
    """Says that the mirrored action in the mirrored state earns the same reward, and leads to the mirrored state."""

    observations: dict[str, Reflection] = Field(default_factory=dict)
    """The `order`, `signs` and `flip` that reflect each observation group, by its name."""
    action: Reflection | None = None
    """The `order` and `signs` that reflect the raw action. It has an entry for each real number and each class."""
