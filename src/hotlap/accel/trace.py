"""Record a whole step, backward pass and optimiser included, as one graph of tensor operations."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hotlap.accel.extremes import settle_extremes

aten = torch.ops.aten


def trace(
    step: Callable[..., tuple[Tensor, ...]], arguments: Sequence[Tensor], rewrites: Mapping
) -> tuple[fx.GraphModule, list[Tensor]]:
    """Return the step's graph, and the state that the graph takes after `arguments`.

    The state is every tensor that the step reached by itself, such as weights, moments and schedules. Tracing runs on
    fake tensors, so it changes none of them, and it fails if the step reads a value back to the host. `rewrites` maps
    operators to functions that replace them.
    """
    undo = _Undo()

    def watched(*inputs: Tensor) -> tuple[Tensor, ...]:
        with undo:
            return step(*inputs)

    try:
        graph = make_fx(watched, dict(rewrites), tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
    finally:
        undo.restore()
    settle_extremes(graph.graph)
    state = _lift_state(graph)
    for part in graphs_of(graph):
        for node in part.graph.nodes:
            node.meta.clear()  # The fake tensors of this trace must not leak into the compiler's.
    return fx.GraphModule(dict(graph.named_children()), graph.graph), state


class _Undo(TorchDispatchMode):
    """PyTorch really runs arithmetic that has no fake operand, such as `count.add_(1)`. This takes it back."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        all_real = not any(isinstance(each, FakeTensor) for each in args)
        if all_real and isinstance(op, OpOverload) and op._schema.is_mutable and isinstance(args[0], Tensor):
            with _disable_current_modes():
                self._before.append((args[0].detach(), args[0].detach().clone()))
        return op(*args, **kwargs or {})

    def restore(self) -> None:
        for tensor, before in reversed(self._before):
            tensor.copy_(before)


def graphs_of(graph: fx.GraphModule) -> list[fx.GraphModule]:
    """List the graph and the bodies of its loops."""
    return [part for part in graph.modules() if isinstance(part, fx.GraphModule)]


def _lift_state(module: fx.GraphModule) -> list[Tensor]:
    """Make inputs of the captured tensors, which a compiler would otherwise freeze as constants.

    Tensors that share memory become views of one input, so that the compiler orders their reads and writes.
    """
    graph = module.graph
    by_storage: dict[int, list[tuple[fx.Node, Tensor]]] = defaultdict(list)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := getattr(module, node.target), Tensor):
            by_storage[tensor.untyped_storage().data_ptr()].append((node, tensor.detach()))

    state: list[Tensor] = []
    for uses in by_storage.values():
        base = uses[0][1]
        if any(not tensor.is_set_to(base) for _, tensor in uses):
            base = base.new_empty(0).set_(base.untyped_storage())
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            source = graph.placeholder(f"state_{len(state)}")
        state.append(base)
        for node, tensor in uses:
            with graph.inserting_before(node):
                layout = (list(tensor.shape), list(tensor.stride()), tensor.storage_offset())
                whole = tensor.is_set_to(base)
                view = source if whole else graph.call_function(aten.as_strided.default, (source, *layout))
            node.replace_all_uses_with(view)
            graph.erase_node(node)
    return state
