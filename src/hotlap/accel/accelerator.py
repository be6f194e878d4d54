"""Where and how a run's steps execute."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hotlap.accel.compiler import Compiler, Step, StepFunction
from hotlap.accel.precision import bf16_scope
from hotlap.accel.update import FusedUpdate
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup


class Accelerator:
    """All that an algorithm knows about hardware: a device, a precision, a compiler and the group of learners.

    A run makes one from its settings and passes it to the algorithm as `accel`. `Accelerator()` runs eagerly, in
    float32, on the CPU, which suits a test.

    Args:
        device: `cpu` or `cuda`.
        precision: `fp32`, `tf32` or `bf16`.
        compile_mode: A value of the `compile` setting other than `auto`.
        offload: Whether a rollout's observations stay in the host's memory.
        group: The learners, which are the processes that train this policy together.

    Attributes:
        device: The `torch.device` that the algorithm's tensors belong on.
        compile: `accel.compile(step)` returns the function `step`, compiled at its first call if the run compiles. A
            step takes tensors or dicts of tensors, always of the same shapes, and returns a tuple of those.
        group: The learners. It has this one's `rank`, their `world_size`, and `all_reduce`, which sums a tensor over
            them.
        max_inputs: The most observed numbers in one backward pass. A larger minibatch is taken in pieces.
        max_activations: The most numbers that the layers may output in one backward pass, likewise.
    """

    def __init__(
        self,
        device: str = "cpu",
        precision: str = "fp32",
        compile_mode: str = "off",
        offload: bool = False,
        group: LearnerGroup = SINGLE_LEARNER,
    ) -> None:
        self.device, self.offload = torch.device(device), offload
        self.compile, self.group = Compiler(compile_mode), group
        self.compile.announce = group.announce
        self.bf16 = precision == "bf16"
        # On the CPU, this many floats stay under the size up to which glibc reuses freed memory.
        self.max_inputs = 8_000_000 if self.device.type == "cpu" else 256_000_000
        # The backward pass keeps about three float32 tensors for each layer's output, so this is about 3 GB.
        self.max_activations = 256_000_000

    def update(self, gradients: Step, apply: Step) -> FusedUpdate:
        """Join the two halves of an optimiser step. Algorithms use `hotlap.Update`, which is built on this."""
        return FusedUpdate(gradients, apply, self.compile, self.group)

    def compile_alone(self, step: StepFunction, name: str | None = None) -> StepFunction:
        """Compile a step if there is only one learner. With more, a step that calls the group must run eagerly."""
        return self.compile(step, name) if self.group.world_size == 1 else step

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context that gives forward passes the run's precision. Weights and optimisers stay in float32."""
        return bf16_scope(self.device, self.compile.mode == "off") if self.bf16 else nullcontext()
