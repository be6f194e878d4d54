"""Refuses a run that can't fit in memory, before it is killed while filling that.

The estimate is a lower bound, so that nothing that fits is refused. It is made again whenever more is known: from the
settings alone, from the first copies of the environment, from all of them, and from a user's own encoder.
"""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import torch

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.config import Needs
from hotlap.config.run_config import RunConfig
from hotlap.data.replay import row_bytes as replay_row_bytes
from hotlap.distributed.group import LearnerGroup
from hotlap.envs.copies import watching_copies
from hotlap.envs.protocol import Env
from hotlap.envs.spec import ContinuousAction, Spec
from hotlap.errors import ConfigError, RunError
from hotlap.nn.config import ModelConfig
from hotlap.nn.encoders.base import UserEncoder
from hotlap.nn.networks import Networks
from hotlap.nn.policy import Policy, resolve_model
from hotlap.nn.sizes import Layer, layers_of

FLOAT = 4  # bytes
ROLLOUT_ROW_BYTES = 16  # beside the observation: at least an action, a reward and flags
ROLLOUT_STEP_BYTES = 1000  # a rollout keeps views of each of its steps
INTERPRETER_BYTES = 100_000_000  # of a new process that has imported PyTorch
SUBPROCESS_BYTES = 1_000_000  # of a forked one, which shares most of its pages
MEASURED_BYTES = 128_000_000  # less growth than this may be a cache, and not the copies themselves
TRIAL_SIZES = (1, 64, 1024)

Opener = Callable[[int], AbstractContextManager[Env]]


class Need(NamedTuple):
    """One use of memory, with the words that a refusal says of it."""

    size: float  # bytes
    what: str  # the subject and the verb of the message
    keys: str  # the settings to lower


@contextmanager
def naming_what_to_lower(config: RunConfig) -> Iterator[None]:
    """Explain a GPU's running out of memory, which estimates can't rule out, as other programs may share it."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "Lower num_envs or algo.horizon, or raise algo.minibatches"
        if config.algo.needs.uses_replay:
            advice = "Lower algo.batch_size, algo.buffer_size or num_envs"
        said = ". ".join(str(error).split(". ")[:3])  # The rest is advice about PyTorch's allocator.
        raise RunError(f"The GPU ran out of memory. {advice}, or make the networks smaller.\n{said}") from error


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What decides a run's size, apart from its environment. It travels to collectors, so it holds no user's code."""

    model: ModelConfig
    networks: Networks
    needs: Needs
    device: str
    gpu_bytes: float  # The learner looks this up, as a collector would have to start CUDA to.
    activation_bytes: int
    max_inputs: int  # the most observed numbers that one backward pass takes
    max_activations: int  # the most numbers that its layers output
    learners: int
    neighbours: int  # the learners on this machine
    processes: tuple[Need, ...]
    has_data: bool

    @classmethod
    def of(cls, config: RunConfig, device: str, group: LearnerGroup, data_bytes: int = 0) -> Self:
        halved = config.precision == "bf16" or (config.precision == "auto" and hardware.has_fast_bf16(device))
        here = 0 if config.cluster not in (None, "local") else group.local_world_size / group.world_size
        forked = config.num_envs if config.subprocesses and config.num_envs != "auto" else 0
        return cls(
            model=config.model,
            networks=config.algo.networks,
            needs=config.algo.needs,
            device=device,
            gpu_bytes=0 if device == "cpu" else hardware.memory_bytes(device),
            activation_bytes=2 if halved else FLOAT,
            max_inputs=Accelerator(device).max_inputs,
            max_activations=Accelerator(device).max_activations,
            learners=group.world_size,
            neighbours=group.local_world_size,
            has_data=config.data is not None,
            processes=(
                Need(here * config.workers * INTERPRETER_BYTES, "The collector processes need", "workers"),
                Need(here * forked * SUBPROCESS_BYTES, "The environments' processes need", "num_envs"),
                Need(group.local_world_size * data_bytes, "The data needs", "the number of episodes in data"),
            ),
        )

    def require(self, spec: Spec | None, num_envs: int, copy_bytes: float = 0, own_weights: int = 0) -> float:
        """Refuse the run if it can't fit, going by what is known so far, and return the bytes that the host needs.

        `spec` may describe any number of copies, while `num_envs` counts those of the whole run. `copy_bytes` is the
        measured size of one copy, and `own_weights` counts the weights of a user's encoder.
        """
        model = self.model if spec is None else self._resolved(spec)
        layers = [*layers_of(spec, model, self.networks), Layer("the size of model.encoder", own_weights, 0)]
        share = 1 / self.learners if self.needs.divides_envs else 1
        slots = share * num_envs * (1 if spec is None else spec.agents)
        networks, rollout = self._networks(layers), self._rollout(spec, model, slots)
        kept = [networks, *self._replay(spec, model)]
        # These come one after another, so only the largest counts.
        passing = [max(self._passes(spec, model, layers, slots))]
        saving = [Need(2 * networks.size, "Saving the networks needs", networks.keys)]  # copies, and a file's bytes
        copies = min(1, share * self.neighbours) * num_envs * copy_bytes
        host = [*self.processes, Need(copies, f"{num_envs:,} copies of the environment need", "num_envs")]
        if self.device == "cpu":
            working = [need._replace(size=self.neighbours * need.size) for need in (*kept, rollout, *passing)]
            return _require("cpu", [*host, *working[:-1], max(working[-1], *saving)])
        _require(self.device, [*kept, *passing, *[rollout] * (not self.needs.offloads)], self.gpu_bytes)
        return _require("cpu", [*host, *saving, *[rollout] * self.needs.offloads])

    def _resolved(self, spec: Spec) -> ModelConfig:
        return resolve_model(self.model, spec, self.networks)

    def _networks(self, layers: Sequence[Layer]) -> Need:
        """Count each weight with Adam's two moments of it, and with its copies in an anchor and in a target network."""
        twins = self.networks.critic == "twin"
        targeted = [layer for layer in layers if self.needs.target_network and (layer.critic or not twins)]
        weights = (3 + self.needs.anchored) * sum(layer.weights for layer in layers)
        size = FLOAT * (weights + sum(layer.weights for layer in targeted))
        return Need(size, "The networks and their optimiser need", max(layers, key=lambda layer: layer.weights).key)

    def _rollout(self, spec: Spec | None, model: ModelConfig, slots: float) -> Need:
        row = ROLLOUT_ROW_BYTES + _observed(spec, model)[1]
        size = self.needs.rollout_steps * (ROLLOUT_STEP_BYTES + slots * row) + slots * row
        return Need(size, "A rollout needs", "num_envs or algo.horizon")

    def _replay(self, spec: Spec | None, model: ModelConfig) -> Iterator[Need]:
        if spec is not None and self.needs.replay_rows:
            parts = spec.action_parts.values()
            action = sum(FLOAT * len(part.low) if isinstance(part, ContinuousAction) else 8 for part in parts)
            size = self.needs.replay_rows * replay_row_bytes(spec, _groups(model), action)
            yield Need(size, "The replay buffer needs", "algo.buffer_size" + ", or the size of data" * self.has_data)

    def _passes(self, spec: Spec | None, model: ModelConfig, layers: Sequence[Layer], slots: float) -> Iterator[Need]:
        plan, (numbers, observed) = self.needs, _observed(spec, model)
        widest, rollout_rows = max(layers, key=lambda layer: layer.outputs), plan.rollout_steps * slots
        outputs = sum(layer.outputs for layer in layers if layer.weights)
        if plan.batch_size:
            # The critics' step keeps their activations, and SAC's actor step those of both. Rows have two observations.
            rows, keys, row = plan.batch_size / self.learners, "algo.batch_size", 2 * observed
        else:
            # An on-policy update takes a minibatch of many numbers in pieces of at least half the limit.
            rows = min(rollout_rows / plan.minibatches, self.max_inputs / numbers / 2)
            rows = min(rows, self.max_activations / max(1, outputs) / 2)
            keys, row = "num_envs or algo.horizon (or raise algo.minibatches)", observed
        row += self.activation_bytes * outputs
        gradients = FLOAT * sum(layer.weights for layer in layers if layer.critic or self.networks.critic != "twin")
        yield Need(rows * row + gradients, "An update needs", f"{keys}, or {widest.key}")
        yield Need(slots * self.activation_bytes * widest.outputs, "Acting needs", f"num_envs, or {widest.key}")
        dense = all(layer.inputs or not layer.weights for layer in layers) and not model.encoder
        if spec is not None and dense and not (plan.batch_size or plan.offloads):
            # With no encoder or memory, a whole rollout is valued in one pass.
            valuing = [layer for layer in layers if layer.inputs and (layer.critic or model.shared)]
            layer = max(valuing[:-1] or valuing, key=lambda layer: layer.inputs + layer.outputs)
            size = rollout_rows * self.activation_bytes * (layer.inputs + layer.outputs * (len(valuing) > 1))
            yield Need(size, "Valuing a rollout needs", f"num_envs or algo.horizon, or {layer.key}")

    @contextmanager
    def opened(self, open_some: Opener, count: int, num_envs: int) -> Iterator[Env]:
        """Open `count` of the run's `num_envs`, and stop as soon as the copies show that the run can't fit."""
        with ExitStack() as stack:
            with watching_copies(_Copies(self, num_envs)):
                env = stack.enter_context(open_some(count))
            yield env

    def try_out(self, open_some: Opener, num_envs: int) -> None:
        """Measure a few small batches of a simulator that makes all its copies in one call, and judge by those."""
        sizes = [resident_bytes()]
        with ExitStack() as stack:
            for count in TRIAL_SIZES:
                spec = stack.enter_context(open_some(count)).spec
                if spec.num_envs != count:  # it has a size of its own
                    return
                self.require(spec, num_envs)
                sizes.append(resident_bytes())
        # The first batch pays for imports. The other two each pay once for what all their copies share.
        growth = (sizes[3] - sizes[2]) - max(0, sizes[2] - sizes[1])
        if growth > MEASURED_BYTES / 16:
            self.require(spec, num_envs, growth / (TRIAL_SIZES[2] - TRIAL_SIZES[1]))


class _Copies:
    """Measures this process's memory while copies of an environment are made, each time that there are 50% more."""

    def __init__(self, budget: Budget, num_envs: int) -> None:
        self._budget, self._num_envs = budget, num_envs
        self._spec: Spec | None = None
        self._marks = [(0, resident_bytes())]  # copies, and bytes

    def described(self, spec: Spec) -> None:
        self._spec = spec
        self._budget.require(spec, self._num_envs)

    def made(self, copies: int) -> None:
        marks = self._marks
        if copies < 1.5 * marks[-1][0]:
            return
        marks.append((copies, resident_bytes()))
        if len(marks) > 2 and marks[-1][1] - marks[1][1] > MEASURED_BYTES:
            # The lower of the last two rates, as something that is loaded once can have raised only one of them.
            rates = [(size - before) / (count - fewer) for (fewer, before), (count, size) in pairwise(marks[-3:])]
            self._budget.require(self._spec, self._num_envs, max(0, min(rates)))


def own_weights(policy: Policy) -> int:
    """Count the trained weights of a user's encoder, which can't be known before it is built."""
    encoders = [each for each in policy.encoders if isinstance(each, UserEncoder)]
    return sum(weights.numel() for each in encoders for weights in each.parameters() if weights.requires_grad)


def resident_bytes() -> int:
    """Return the memory that this process uses. It is 0 outside Linux, where copies therefore count for nothing."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def _groups(model: ModelConfig) -> set[str]:
    return {*(model.actor_groups or ()), *(model.critic_groups or ())}


def _observed(spec: Spec | None, model: ModelConfig) -> tuple[int, int]:
    """Return how many numbers the policy reads of one row, and their bytes."""
    groups = [] if spec is None else [spec.observations[name] for name in _groups(model)]
    sizes = [math.prod(group.shape) for group in groups]
    return max(1, sum(sizes)), sum(size * group.torch_dtype.itemsize for size, group in zip(sizes, groups, strict=True))


def _require(device: str, needs: Sequence[Need], available: float = 0) -> float:
    if (total := sum(need.size for need in needs)) > (available := available or hardware.memory_bytes(device)):
        size, what, keys = max(needs)
        whole = f"the whole run at least {total / 1e9:,.1f} GB, " if total > 1.05 * size else ""
        raise ConfigError(
            f"{what} about {size / 1e9:,.1f} GB, {whole}and the {device} has {available / 1e9:,.1f} GB. Lower {keys}."
        )
    return total
