"""State that is too large to write whole at every checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Reader = Callable[[], dict[str, Tensor]]


@dataclass(frozen=True)
class Blocks:
    """Named pieces of state, each read only when needed. A name always has one content, so checkpoints share them."""

    readers: dict[str, Reader]
