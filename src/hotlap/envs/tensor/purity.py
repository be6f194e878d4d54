"""Refuses what a `TensorEnv`'s function may not do, because compiled code would fail on it or do it only once.

The rules hold for eager runs too, so that an environment means the same however it is run.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotlap.envs.tensor.attributes import attributes_of, reassigned, tensors_in
from hotlap.errors import ConfigError
from hotlap.ops.global_generators import generator_states

RANDOM = "draws random numbers of its own", "Take them from `noise`, with noise.uniform or noise.normal."
HOST_READ = (
    "turns a tensor into a Python or NumPy value, as `if`, `float` and `item` do",
    "Keep to PyTorch's operations, and choose between values with torch.where.",
)
VARYING_SHAPE = (
    "makes a tensor whose shape depends on values, as `x[mask]` and `nonzero` do",
    "Compute every row, and choose between values with torch.where.",
)
KEEP_IN_STATE = "Keep whatever changes in the state that `transition` returns."


def call_purely(env: object, method: str, *arguments: Any) -> Any:
    """Call one of the environment's functions, and refuse it if it does anything but compute its result."""

    def refuse(fault: str, fix: str) -> NoReturn:
        raise ConfigError(f"{type(env).__name__}.{method} {fault}, which a TensorEnv may not. {fix}")

    attributes, generators = attributes_of(env), generator_states()
    fixed = {f"self.{name}": value for name, value in attributes.items()}
    fixed |= {} if method == "transition" else {"its argument": arguments}
    versions = {name: _versions(value) for name, value in fixed.items()}
    operations = _Operations(refuse)
    with _Functions(refuse, operations), operations:
        result = getattr(env, method)(*arguments)
    if not same_values(generators, generator_states()):
        refuse(*RANDOM)
    changed = [f"self.{name}" for name in reassigned(env, attributes)]
    for name in changed + [name for name, value in fixed.items() if _versions(value) != versions[name]]:
        refuse(f"changes {name}", KEEP_IN_STATE)
    return result


def same_values(first: Any, second: Any) -> bool:
    """Tell whether two nests of dicts, tensors and arrays hold the same values. NaN equals NaN here."""
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
    return all(np.all(np.asarray(_on_host((one == other) | ((one != one) & (other != other))))) for one, other in pairs)


def _on_host(value: Any) -> Any:
    return value.cpu().numpy() if isinstance(value, Tensor) else value


def _versions(value: Any) -> list[int]:
    """PyTorch counts the changes that are made to each tensor in place."""
    return [each._version for each in tensors_in("", value).values()]


class _Operations(TorchDispatchMode):
    """Sees PyTorch's elementary operations, whose tags say which are random and which need values on the host."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports Dynamo, which takes seconds.

    def __init__(self, refuse: Callable[[str, str], NoReturn]) -> None:
        super().__init__()
        self._refuse, self.may_read = refuse, False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._refuse(*RANDOM)
        if torch.Tag.data_dependent_output in op.tags and not self.may_read:
            self._refuse(*HOST_READ)
        if torch.Tag.dynamic_output_shape in op.tags and not _indexes_by_integers(op, args):
            self._refuse(*VARYING_SHAPE)
        return op(*args, **kwargs or {})


def _indexes_by_integers(op: Any, args: tuple) -> bool:
    return op is torch.ops.aten.index.Tensor and all(each is None or each.dtype != torch.bool for each in args[1])


class _Functions(TorchFunctionMode):
    """Sees the calls as the user wrote them, including those that read a tensor without any operation."""

    def __init__(self, refuse: Callable[[str, str], NoReturn], operations: _Operations) -> None:
        super().__init__()
        self._refuse, self._operations = refuse, operations

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            self._refuse(*HOST_READ)
        # Given its number of classes, `one_hot` reads the tensor only to check it, and not when it is compiled.
        self._operations.may_read = function is torch.nn.functional.one_hot and len(args) + len(kwargs) > 1
        return function(*args, **kwargs)
