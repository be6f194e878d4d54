"""Recurrent memory, whose state starts afresh wherever an episode does.

A cell maps (gates from the input, gates from the last output, state) to the next state, which begins with the output.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hotlap.accel.loops import scan

Cell = Callable[[Tensor, Tensor, Tensor], Tensor]


def lstm(from_input: Tensor, from_output: Tensor, state: Tensor) -> Tensor:
    """Return the next state [n, 2 * size], the output h and then the cell c (Hochreiter and Schmidhuber, 1997).

    With the gates [n, 4 * size] summed and split into i, f, g and o, c' = sigmoid(f) c + sigmoid(i) tanh(g), and h' =
    sigmoid(o) tanh(c').
    """
    write, forget, candidate, read = (from_input + from_output).chunk(4, -1)
    cell = forget.sigmoid() * state.chunk(2, -1)[1] + write.sigmoid() * candidate.tanh()
    return torch.cat([read.sigmoid() * cell.tanh(), cell], -1)


def gru(from_input: Tensor, from_output: Tensor, state: Tensor) -> Tensor:
    """Return the next state h' [n, size] (Cho et al., 2014). The reset gate follows the matmul, as in PyTorch.

    With the gates [n, 3 * size] from the input x and from the state u each split into r, z and n, the candidate is c =
    tanh(x_n + sigmoid(x_r + u_r) u_n), and h' = c + sigmoid(x_z + u_z) (h - c).
    """
    (reset, keep, candidate), recurrent = from_input.chunk(3, -1), from_output.chunk(3, -1)
    candidate = (candidate + (reset + recurrent[0]).sigmoid() * recurrent[2]).tanh()
    return candidate + (keep + recurrent[1]).sigmoid() * (state - candidate)


class Memory(nn.Module):
    """One LSTM or GRU layer with `size` outputs, whose state has `state_width` numbers."""

    def __init__(self, kind: Literal["lstm", "gru"], inputs: int, size: int) -> None:
        super().__init__()
        self.cell, gates, self.state_width = (lstm, 4, 2 * size) if kind == "lstm" else (gru, 3, size)
        self.size = size
        self.input = nn.Linear(inputs, gates * size)
        self.recurrent = nn.Parameter(torch.empty(size, gates * size))
        for block in (*self.input.weight.chunk(gates), *self.recurrent.chunk(gates, 1)):
            block.data.copy_(nn.init.orthogonal_(torch.empty(block.shape)))
        nn.init.zeros_(self.input.bias)
        # The gate that keeps the state starts open, so that gradients reach back from the first update.
        nn.init.ones_(self.input.bias[size : 2 * size])

    def forward(self, inputs: Tensor, state: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run one step of inputs [n, width] or, if `first` is [T, n], a sequence of inputs [T * n, width].

        It returns the outputs and the last state. The recurrence runs in float32, as rounding would add up over time.
        """
        from_input = self.input(inputs).float()
        with torch.autocast(inputs.device.type, enabled=False):
            if first is not None and first.ndim == 2:
                from_input = from_input.unflatten(0, first.shape)
                outputs, state = _Unrolled.apply(self.cell, from_input, self.recurrent, state, first.unsqueeze(-1))
                return outputs.flatten(0, 1), state
            if first is not None:
                state = torch.where(first.unsqueeze(-1), 0.0, state)
            state = self.cell(from_input, state[:, : self.size] @ self.recurrent, state)
            return state[:, : self.size], state


class _Unrolled(torch.autograd.Function):
    """Backpropagation through time as a second scan, with the weight's gradient as one matmul, not one per step."""

    @staticmethod
    def forward(ctx: Any, cell: Cell, from_input: Tensor, weight: Tensor, state: Tensor, first: Tensor) -> Any:
        def step(state: Tensor, from_input: Tensor, first: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
            before = torch.where(first, 0.0, state)
            from_output = before[:, : len(weight)] @ weight
            after = cell(from_input, from_output, before)
            return after, after[:, : len(weight)], from_output, before

        state, outputs, from_output, before = scan(step, state, (from_input, first), weight)
        ctx.cell = cell
        ctx.save_for_backward(from_input, from_output, before, first, weight)
        ctx.mark_non_differentiable(state)
        return outputs, state

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, _: Tensor) -> Any:
        from_input, from_output, before, first, weight = ctx.saved_tensors
        size = len(weight)

        def step(d_state: Tensor, d_output: Tensor, first: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
            def as_state(output: Tensor) -> Tensor:
                return nn.functional.pad(output, (0, d_state.shape[1] - size))

            *arguments, transposed = rest
            pull_back = torch.func.vjp(ctx.cell, *arguments)[1]
            d_from_input, d_from_output, d_before = pull_back(d_state + as_state(d_output))
            return torch.where(first, 0.0, d_before + as_state(d_from_output @ transposed)), d_from_input, d_from_output

        rows = [row.flip(0) for row in (d_outputs, first, from_input, from_output, before)]
        _, d_from_input, d_from_output = scan(step, torch.zeros_like(before[0]), rows, weight.T.contiguous())
        d_weight = rows[-1][..., :size].flatten(0, 1).T @ d_from_output.flatten(0, 1)
        return None, d_from_input.flip(0), d_weight, None, None
