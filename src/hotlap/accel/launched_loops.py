"""A GPU's loop over time: one operation in the traced graph, which launches a compiled body once for each step.

The body is compiled once, however long the loop is. Nothing is read back, so a CUDA graph can record the launches.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from hotlap.accel import inductor
from hotlap.accel.cuda_graphs import Code
from hotlap.accel.loops import stepped

# An operation's arguments can't be functions, so it names its body by the text of the body's graph.
_bodies: dict[str, fx.GraphModule] = {}
_results: dict[str, list[tuple[torch.Size, torch.dtype]]] = {}  # These are the shapes and types of one step's results.
_compiled: dict[str, Code] = {}


def launched_loop(
    body: Callable[..., Sequence[Tensor]], carry: Tensor, rows: Sequence[Tensor], weight: Tensor
) -> tuple[Tensor, ...]:
    """Add `loops.scan` of these arguments to the graph that is being traced."""
    layouts = [(carry.shape, carry.dtype), *((row.shape[1:], row.dtype) for row in rows), (weight.shape, weight.dtype)]
    device = carry.device
    with _disable_current_modes(), FakeTensorMode():
        graph = make_fx(lambda *given: body(*given))(*(torch.empty(s, dtype=d, device=device) for s, d in layouts))
    name, (results,) = f"{device} {layouts} {graph.code}", graph.graph.output_node().args
    _results[name] = [(each.meta["val"].shape, each.meta["val"].dtype) for each in cast(Any, results)]
    for node in graph.graph.nodes:
        node.meta.clear()  # The fake tensors of this trace must not leak into the compiler's.
    _bodies.setdefault(name, graph)
    return tuple(_loop(name, carry, list(rows), weight))


@torch.library.custom_op("hotlap::loop", mutates_args=())
def _loop(name: str, carry: Tensor, rows: list[Tensor], weight: Tensor) -> list[Tensor]:
    carry, weight, rows = carry.contiguous(), weight.contiguous(), [row.contiguous() for row in rows]
    if name not in _compiled:
        _compiled[name] = inductor.torch_compile(_bodies[name], [carry, *(row[0] for row in rows), weight], "default")
    # A graph's first call runs under other dispatch keys, for which the body would be compiled again, in mid-capture.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return list(stepped(lambda *given: _compiled[name](list(given)), carry, rows, weight))


@_loop.register_fake
def _shapes(name: str, carry: Tensor, rows: list[Tensor], weight: Tensor) -> list[Tensor]:
    stacked = (carry.new_empty((len(rows[0]), *shape), dtype=dtype) for shape, dtype in _results[name][1:])
    return [carry.new_empty(carry.shape), *stacked]
