"""A loop over time that stays a loop when compiled, so that compiling takes as long for 128 steps as for two."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotlap.accel.kernels.program import RECORDING, Unsupported


def scan(
    body: Callable[..., tuple[Tensor, ...]], carry: Tensor, rows: Sequence[Tensor], weight: Tensor
) -> tuple[Tensor, ...]:
    """Repeat `carry, *outputs = body(carry, *row, weight)` along the first dimension of `rows`.

    Returns the last carry and the stacked outputs. It has no gradient, and `body` reaches no tensor by itself.
    """
    if RECORDING.get():  # Generated kernels would unroll it.
        raise Unsupported("a recurrent layer")
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    if carry.is_cpu and tracing:  # On a GPU the loop is unrolled, which keeps the host out of it.
        from torch._higher_order_ops.scan import scan_op

        def unaliased(*arguments: Tensor) -> list[Tensor]:
            return [output.clone(memory_format=torch.contiguous_format) for output in body(*arguments)]

        return tuple(scan_op(unaliased, [carry.contiguous()], [row.detach() for row in rows], (weight.detach(),)))
    outputs = []
    for row in zip(*rows, strict=True):
        carry, *output = body(carry, *row, weight)
        outputs.append(output)
    return carry, *map(torch.stack, zip(*outputs, strict=True))
