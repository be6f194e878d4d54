"""Trying a term once, so that a mistake in it is named at the start of a run and not deep in a compiled step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hotlap.errors import ConfigError


def tried(key: str, function: Callable[..., Any], arguments: Callable[[], tuple], given: Iterable[Tensor]) -> Any:
    """Return the result of the term `key`, which must be the same at each call, and must leave its inputs as they are.

    `arguments` makes new arguments, and `given` has the tensors that those are computed from.
    """
    versions = [(each, each._version) for each in given]  # PyTorch counts the changes to each tensor.
    result = function(*(first := arguments()))
    # The state keeps what it has computed, for the other terms to use.
    versions += [(each, 0) for each in vars(first[0]).values() if isinstance(each, Tensor)]
    if any(each._version != version for each, version in versions):
        raise ConfigError(f"{key} changes the state in place, as `-=` or `clamp_` does. Make a new tensor instead.")
    if isinstance(result, Tensor) and not _same(result, function(*arguments())):
        raise ConfigError(
            f"{key} gave two results for the same state. A term is compiled, so it can't keep values between steps or "
            "draw its own random numbers."
        )
    return result


def require_shape(key: str, result: Any, shape: tuple[int, ...] | None, slots: int, boolean: bool = False) -> None:
    """Refuse a result that is not [slots, *shape]. With no `shape`, any will do."""
    fits = isinstance(result, Tensor) and result.shape[:1] == (slots,) and shape in (None, result.shape[1:])
    if not (fits and result.numel() and (result.dtype == torch.bool or not boolean)):
        wanted = ", ".join(map(str, ["slots", *(["..."] if shape is None else shape)]))
        found = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise ConfigError(
            f"{key} must return a {'boolean ' * boolean}PyTorch tensor [{wanted}], with {slots} slots, not {found}."
        )


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.nan_to_num(), second.nan_to_num())
