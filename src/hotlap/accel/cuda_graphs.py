"""Replaying a compiled step as one CUDA graph, so that its kernels cost a single launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotlap.errors import ConfigError

Code = Callable[[list[Tensor]], Sequence[Tensor]]

# For each mode that captures, the one that generates its kernels.
KERNEL_MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def refusal(error: Exception) -> ConfigError:
    return ConfigError(
        "This run can't be captured as CUDA graphs. A step must keep to fixed shapes on the GPU and read no value "
        f"back, so check your own encoder and loss, or use compile=default.\n{summary(error)}"
    )


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class Recorder:
    """All that touches CUDA. Each capture has a memory pool of its own, so no step overwrites another's buffers."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def warm_up(self, code: Code, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Really runs it, so that whatever is set up or tuned on first use stays out of the graph."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = code(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def capture(self, code: Code, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """Runs nothing. Returns a function that does, and the tensors that it writes its results to."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = code(inputs)
        return graph.replay, outputs


class Replayed:
    """A graph reads fixed addresses. The state has them already, so new weights and rates take effect in place.

    An argument is read where it lies until it first arrives somewhere else. Then the step is captured again on a
    buffer, into which the argument is copied whenever it has changed. So an inline rollout is not duplicated.
    """

    def __init__(self, code: Code, arguments: int) -> None:
        """arguments: how many of the inputs, which come first, are not state."""
        self._code, self._recorder = code, Recorder()
        self._in_place = list(range(arguments))
        self._copied: dict[int, tuple[Tensor, int] | None] = {}  # what each buffer holds, and its version
        self._inputs: list[Tensor] = []
        self._graph: tuple[Callable[[], None], Sequence[Tensor]] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if not self._inputs:
            if len({tensor.device for tensor in inputs}) > 1:  # a graph would keep today's values for ever
                raise ValueError("The step uses a tensor in the host's memory, such as a list of indices.")
            self._inputs = list(inputs)  # holding them keeps their addresses from being used again
            return self._recorder.warm_up(self._code, inputs)
        for index in [index for index in self._in_place if inputs[index].data_ptr() != self._inputs[index].data_ptr()]:
            self._inputs[index], self._graph = inputs[index].new_empty_strided(*_layout(inputs[index])), None
            self._in_place.remove(index)
            self._copied[index] = None
        if stale := [index for index, held in self._copied.items() if not _holds(held, inputs[index])]:
            torch._foreach_copy_([self._inputs[index] for index in stale], [inputs[index] for index in stale])
            self._copied |= {index: (inputs[index], inputs[index]._version) for index in stale}
        try:
            replay, outputs = self._graph = self._graph or self._recorder.capture(self._code, self._inputs)
        except RuntimeError as error:
            raise refusal(error) from error
        replay()
        copies = [torch.empty_like(output) for output in outputs]  # callers keep them past the next replay
        torch._foreach_copy_(copies, list(outputs))
        return copies


def _holds(held: tuple[Tensor, int] | None, tensor: Tensor) -> bool:
    return held is not None and held[0] is tensor and held[1] == tensor._version


def _layout(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...]]:
    return tensor.shape, tensor.stride()
