"""Keeping the gradient of a maximum right in compiled code.

The backward pass of `amax` and its kin finds the winners by comparing each element with the result. A compiler may
work the elements out twice and round them differently: it keeps bfloat16 as float32 within a kernel, and fuses a
multiply with an add where it can. Then no element equals the maximum, and the gradient is divided by a count of zero.
"""

import torch
from torch import Tensor, fx
from torch._inductor.inductor_prims import force_stride_order

aten = torch.ops.aten

REDUCTIONS = {aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.median, aten.linalg_vector_norm}
COMPARISONS = {aten.eq, aten.ne, aten.ge, aten.le, aten.gt, aten.lt}


def settle_extremes(graph: fx.Graph) -> None:
    """Make each maximum or minimum and its comparisons read one stored copy. Nodes must have their traced values."""
    for node in list(graph.nodes):
        reductions = [user for user in node.users if _operator(user) in REDUCTIONS]
        comparisons = [user for user in node.users if _compares(user)]
        if reductions and comparisons and node.meta["val"].is_floating_point():
            with graph.inserting_before(min(reductions + comparisons)):
                stored = _stored(graph, node, node.meta["val"])
            for user in reductions + comparisons:
                user.replace_input_with(node, stored)


def _stored(graph: fx.Graph, node: fx.Node, value: Tensor) -> fx.Node:
    """Add nodes that force `node` to be written to memory, and return the last of them.

    A 16-bit float is stored as its bits, or a reader in the same kernel would get the number before rounding.
    """
    narrow = value.dtype.itemsize == 2
    if narrow:
        node = graph.call_function(aten.view.dtype, (node, torch.int16))
    node = graph.call_function(force_stride_order, (node, torch.empty_like(value, device="meta").stride()))
    return graph.call_function(aten.view.dtype, (node, value.dtype)) if narrow else node


def _compares(node: fx.Node) -> bool:
    """Tell whether the node compares two tensors. It may take `abs` first, as the infinity norm's gradient does."""
    if _operator(node) is aten.abs:
        return any(map(_compares, node.users))
    return _operator(node) in COMPARISONS and len(node.all_input_nodes) == 2


def _operator(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)
