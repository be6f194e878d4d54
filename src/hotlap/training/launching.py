"""Starting a run's learners and its cluster. The first learner leads, and the others do as it says."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from hotlap.accel.hardware import choose_device
from hotlap.config.modules import Modules
from hotlap.config.run_config import PREVIOUS, RunConfig
from hotlap.config.targets import Target
from hotlap.distributed.cluster import Cluster, opened_cluster
from hotlap.distributed.collectives import LOOPBACK, DistributedGroup
from hotlap.distributed.cores import usable_cores
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.distributed.learners import spawned_group, torchrun_group, torchrun_world_size
from hotlap.distributed.processes import LocalWorkerGroup, WorkerGroup
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.training.assembly import assemble, initial_policy
from hotlap.training.loop import Loop, Order
from hotlap.training.resolving import cores_per_process
from hotlap.training.tracking import Tracker, require_tracker


class Learners:
    """A run's learners, which build each of its stages together."""

    def __init__(self, target: Target, modules: Modules, group: LearnerGroup, cluster: Cluster | None) -> None:
        self.target, self.modules, self._group, self._cluster = target, modules, group, cluster
        self._tracker = Tracker()

    @contextmanager
    def assembled(self, config: RunConfig, previous: Policy | None = None, resuming: bool = False) -> Iterator[Loop]:
        """Build a stage on the first learner. The others build the same, and follow the loop that this yields.

        `previous` is the policy of the stage before. When `resuming`, the first weights come from a checkpoint.
        """
        require_tracker(config)
        start = None if resuming else initial_policy(config, self.modules, previous)
        teacher = previous if config.teacher == PREVIOUS and not config.imitate else None
        # A lone learner's `auto` also depends on its simulator and its network, which are still to be made.
        device = config.device if self._group.world_size == 1 and _device(config) == "cuda" else _device(config)
        decided = {"learners": self._group.world_size, "device": device}
        config = self._group.broadcast(lambda: config.model_copy(update=decided))
        self._group.broadcast(lambda: (self.target.inputs, teacher))  # By now, the inputs may have been copied.
        with assemble(config, self.target, self.modules, start, teacher, self._group, self._cluster) as loop:
            loop.tracker = self._tracker
            yield loop
            loop.agree(Order.END)

    def dismiss(self, folder: Path) -> Path:
        """Tell the other learners that the run is over, and where it was saved."""
        return self._group.broadcast(lambda: folder)

    def follow(self) -> Path:
        """Build and follow each stage that the first learner builds, until it dismisses this one with a folder."""
        while isinstance(config := self._group.receive(), RunConfig):
            self.target.inputs, teacher = self._group.receive()
            with assemble(config, self.target, self.modules, None, teacher, self._group, self._cluster) as loop:
                loop.follow()
        return config


@contextmanager
def joined(learners: object, folder: object) -> Iterator[LearnerGroup]:
    """Join the group of processes that torchrun started, if it did. `learners` is the setting, if the call gave it."""
    if (size := torchrun_world_size()) == 1 or learners == 1:
        yield SINGLE_LEARNER
        return
    if learners not in (None, size):
        raise ConfigError(f"learners={learners}, but torchrun started {size} processes. Leave the setting out.")
    with torchrun_group(RunConfig.model_fields["learner_timeout"].default) as group:
        if learners is not None or len(set(group.all_gather(str(folder)))) == 1:
            yield group
            return
    yield SINGLE_LEARNER  # Each process has its own folder, as in a sweep over seeds.


@contextmanager
def launched(config: RunConfig, target: Target, modules: Modules, group: LearnerGroup) -> Iterator[Learners]:
    """Connect to the run's cluster, and start its other learners, unless the `group` from `joined` has them already."""
    spawning = group.world_size == 1 and config.learners > 1
    workers = [stage.workers for stage in (config, *config.earlier_stages().values())]
    if (spawning or any(workers) or config.cluster) and os.name != "posix":
        raise ConfigError("workers, learners and cluster need Linux or macOS. On Windows, leave them out or use WSL.")
    on_gpus = _device(config) == "cuda"
    on_cluster = spawning and config.cluster_learners and config.cluster is not None
    if (
        on_gpus
        and not on_cluster
        and (needed := group.local_world_size if group.world_size > 1 else config.learners) > 1
    ):
        _require_gpus(needed)
    target.complete(config.env)  # This finds mistakes before any process starts.
    with ExitStack() as stack:
        cluster = None
        if config.cluster:
            cluster = stack.enter_context(opened_cluster(config.cluster, config.cluster_timeout))
        if isinstance(group, DistributedGroup):
            group.timeout = config.learner_timeout
            if on_gpus:
                stack.enter_context(torch.cuda.device(int(os.environ["LOCAL_RANK"])))
        elif not spawning:
            if on_gpus and torchrun_world_size() > 1:  # Its processes train apart, and may outnumber the GPUs.
                stack.enter_context(torch.cuda.device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()))
        else:
            names, host = [f"Learner {rank}" for rank in range(1, config.learners)], LOOPBACK
            start_workers: Callable[[], WorkerGroup] = partial(LocalWorkerGroup, names, usable_cores(), math.inf)
            if on_cluster and cluster is not None:
                cores, cpus = cores_per_process(config, cluster, usable_cores())
                start_workers, host = (
                    partial(cluster.start_workers, names, cores, cpus, int(on_gpus), math.inf, 0),
                    cluster.node_address,
                )
            if on_gpus:
                index = stack.enter_context(cluster.reserved_gpu()) if on_cluster and cluster else 0
                stack.enter_context(torch.cuda.device(index))
            job = partial(_follow, target, modules, cluster, on_gpus and not on_cluster)
            group = stack.enter_context(
                spawned_group(start_workers, config.learners, host, config.learner_timeout, config.seed, job)
            )
        yield Learners(target, modules, group, cluster)


def _device(config: RunConfig) -> str:
    """Generated kernels are for the CPU, so asking for them settles `device=auto`."""
    return "cpu" if (config.device, config.compile) == ("auto", "kernels") else choose_device(config.device)


def _follow(target: Target, modules: Modules, cluster: Cluster | None, choose_gpu: bool, group: LearnerGroup) -> None:
    """Be one of the other learners. One that is a Ray actor sees only its own GPU, so it has none to choose."""
    if choose_gpu:
        torch.cuda.set_device(group.rank)
    Learners(target, modules, group, cluster).follow()


def _require_gpus(learners: int) -> None:
    if learners > (count := torch.cuda.device_count()):
        raise ConfigError(
            f"Each of {learners} learners needs a GPU, and this machine has {count}. Lower learners, or set device=cpu."
        )
