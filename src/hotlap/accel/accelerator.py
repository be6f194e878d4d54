"""Where and how a run's steps execute."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hotlap.accel.compiler import Compiler, StepFunction
from hotlap.accel.update import Step, Update
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup


class Accelerator:
    """A device, a precision, a compiler and a group: all that algorithms and collectors know about hardware."""

    def __init__(
        self,
        device: str = "cpu",
        precision: str = "fp32",
        compile_mode: str = "off",
        offload: bool = False,
        group: LearnerGroup = SINGLE_LEARNER,
    ) -> None:
        self.device, self.offload = torch.device(device), offload  # whether rollouts' observations stay on the host
        self.compile, self.group = Compiler(compile_mode), group
        self.compile.announce = group.announce
        self._bf16 = precision == "bf16"
        # Observed numbers per backward pass. On the CPU, as floats, they stay under glibc's limit for reusing memory.
        self.max_inputs = 8_000_000 if self.device.type == "cpu" else 256_000_000

    def update(self, gradients: Step, apply: Step) -> Update:
        return Update(gradients, apply, self.compile, self.group)

    def compile_alone(self, step: StepFunction) -> StepFunction:
        """For a step that consults the group, and so can be compiled only for a group of one."""
        return self.compile(step) if self.group.world_size == 1 else step

    def autocast(self) -> AbstractContextManager[Any]:
        """The scope for forward passes. Weights, losses and the optimiser stay in float32."""
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if self._bf16 else nullcontext()
