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
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None:  # Nothing is being traced.
        return stepped(body, carry, rows, weight)

    def unaliased(*arguments: Tensor) -> list[Tensor]:
        return [output.clone(memory_format=torch.contiguous_format) for output in body(*arguments)]

    carry, rows, weight = carry.detach().contiguous(), [row.detach() for row in rows], weight.detach()
    if _loops_natively(carry):
        from torch._higher_order_ops.scan import scan_op

        return tuple(scan_op(unaliased, [carry], rows, (weight,)))
    from hotlap.accel.launched_loops import launched_loop

    return launched_loop(unaliased, carry, rows, weight)


def _loops_natively(carry: Tensor) -> bool:
    """Inductor's own loop reads its condition back at every turn, which a GPU would have to wait for."""
    return carry.is_cpu


def stepped(
    body: Callable[..., Sequence[Tensor]], carry: Tensor, rows: Sequence[Tensor], weight: Tensor
) -> tuple[Tensor, ...]:
    """Do what `scan` describes, in Python."""
    outputs = []
    for row in zip(*rows, strict=True):
        carry, *output = body(carry, *row, weight)
        outputs.append(output)
    return carry, *map(torch.stack, zip(*outputs, strict=True))
