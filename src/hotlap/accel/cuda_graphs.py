"""Replaying a compiled step as one CUDA graph, so that its kernels cost a single launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotlap.errors import ConfigError

Code = Callable[[list[Tensor]], Sequence[Tensor]]

# Each mode that captures CUDA graphs maps to the mode that generates its kernels.
GRAPH_MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def refusal(error: Exception) -> ConfigError:
    """Return the error that tells the user why a step can't be captured."""
    return ConfigError(
        "This run can't be captured as CUDA graphs. A step must keep to fixed shapes on the GPU and read no value "
        f"back, so check your own encoder and loss, or use compile=default.\n{summary(error)}"
    )


def summary(error: Exception) -> str:
    """Return the error's type and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class Recorder:
    """Makes every call to CUDA. Each capture has its own memory pool, so no step overwrites another's buffers."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def warm_up(self, code: Code, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Run the code once, so that whatever is set up or tuned on first use stays out of the graph."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = code(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def capture(self, code: Code, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """Record the code without running it. Return a function that replays it, and the tensors of its results."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = code(inputs)
        return graph.replay, outputs


class Replayed:
    """Compiled code that runs normally at its first call, is captured at its second, and is replayed from then on.

    A graph reads fixed addresses. Weights and rates have those already, so changing them in place takes effect. An
    argument is read where it lies until it first arrives at another address. Then the step is captured again on a
    buffer, into which the argument is copied whenever it has changed. So a rollout that stays put is never copied.
    """

    def __init__(self, code: Code, arguments: int) -> None:
        """The first `arguments` inputs of `code` are the step's arguments, and the rest are its state."""
        self._code, self._recorder = code, Recorder()
        self._in_place = list(range(arguments))
        # For each argument that has a buffer, this is the tensor that was last copied in, and its version then.
        self._copied: dict[int, tuple[Tensor, int] | None] = {}
        self._inputs: list[Tensor] = []
        self._graph: tuple[Callable[[], None], Sequence[Tensor]] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if not self._inputs:
            if len({tensor.device for tensor in inputs}) > 1:  # A graph would freeze a value from the host.
                raise ValueError("The step uses a tensor in the host's memory, such as a list of indices.")
            self._inputs = list(inputs)  # Holding them keeps their addresses from being used again.
            return self._recorder.warm_up(self._code, inputs)
        for index in [index for index in self._in_place if inputs[index].data_ptr() != self._inputs[index].data_ptr()]:
            self._inputs[index], self._graph = inputs[index].new_empty_strided(*_layout(inputs[index])), None
            self._in_place.remove(index)
            self._copied[index] = None
        if stale := [index for index, copied in self._copied.items() if not _is_current(copied, inputs[index])]:
            torch._foreach_copy_([self._inputs[index] for index in stale], [inputs[index] for index in stale])
            self._copied |= {index: (inputs[index], inputs[index]._version) for index in stale}
        try:
            replay, outputs = self._graph = self._graph or self._recorder.capture(self._code, self._inputs)
        except RuntimeError as error:
            raise refusal(error) from error
        replay()
        copies = [torch.empty_like(output) for output in outputs]  # Callers keep these past the next replay.
        torch._foreach_copy_(copies, list(outputs))
        return copies


def _is_current(copied: tuple[Tensor, int] | None, tensor: Tensor) -> bool:
    return copied is not None and copied[0] is tensor and copied[1] == tensor._version


def _layout(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...]]:
    return tensor.shape, tensor.stride()
