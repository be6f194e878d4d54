"""Where and how a run's steps execute."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hotlap.accel.compiler import Compiler


class Accelerator:
    """A device, a precision and a compiler: all that algorithms and collectors know about hardware."""

    def __init__(
        self, device: str = "cpu", precision: str = "fp32", compile_mode: str = "off", offload: bool = False
    ) -> None:
        self.device, self.offload = torch.device(device), offload  # whether rollouts' observations stay on the host
        self.compile = Compiler(compile_mode)
        self._bf16 = precision == "bf16"
        # Observed numbers per backward pass. On the CPU, as floats, they stay under glibc's limit for reusing memory.
        self.max_inputs = 8_000_000 if self.device.type == "cpu" else 256_000_000

    def autocast(self) -> AbstractContextManager[Any]:
        """The scope for forward passes. Weights, losses and the optimiser stay in float32."""
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if self._bf16 else nullcontext()
