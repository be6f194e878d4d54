"""Running networks in bf16, with their gradients still summed in float32."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@contextmanager
def bf16_scope(device: torch.device, eager: bool) -> Iterator[None]:
    """Run matrix products in bf16. `eager` says that the code within is not being compiled."""
    differentiated_eagerly = eager and device.type == "cpu" and torch.is_grad_enabled()
    with (
        torch.autocast(device.type, torch.bfloat16, cache_enabled=False),
        _LayerNormInFloat32() if differentiated_eagerly else nullcontext(),
    ):
        yield


class CastWeights(TorchFunctionMode):
    """Within this context, linear layers read bf16 copies of these weights, which are made only at `refresh`.

    Autocast makes the same copies at every call, and for a few rows that takes longer than the layers themselves.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._pairs = {id(each): (each, torch.empty_like(each, dtype=torch.bfloat16)) for each in weights}

    @torch.no_grad()
    def refresh(self) -> None:
        for weight, copy in self._pairs.values():
            copy.copy_(weight)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1 and id(args[1]) in self._pairs:
            args = (args[0], self._pairs[id(args[1])][1], *args[2:])
        return func(*args, **kwargs or {})


class _LayerNormInFloat32(TorchFunctionMode):
    """PyTorch's CPU kernel sums the gradients of a LayerNorm's weight and bias over the rows in the input's own type.

    In bf16 such a sum stops growing after about 256 rows. Compiled code and GPUs sum in float32 anyway. This replaces
    the function and not the module, so that it reaches a user's own networks too.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.nn.functional.layer_norm, torch.layer_norm) and args and args[0].dtype == torch.bfloat16:
            others = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor)]
            if others and all(each.dtype == torch.float32 for each in others):
                return func(args[0].float(), *args[1:], **kwargs).bfloat16()
        return func(*args, **kwargs)
