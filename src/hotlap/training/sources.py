"""A learner's environments: inline, in collector processes or on a cluster, and divided among the learners or not."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.cuda_graphs import KERNEL_MODES
from hotlap.algos.config import AlgorithmConfig
from hotlap.collect.pool import Pool
from hotlap.collect.shared_sources import LocalSource, ReplicatedSource, ShardedSource
from hotlap.collect.turns import make_collector
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import EnvPoolTarget, RecipeTarget, Target
from hotlap.distributed.cluster import Cluster
from hotlap.distributed.cores import CORES_VARIABLE, divide_cores, usable_cores, using_variables
from hotlap.distributed.group import LearnerGroup, shard_size_of
from hotlap.distributed.processes import LocalWorkerGroup, WorkerGroup
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec, side_by_side_spec
from hotlap.errors import ConfigError
from hotlap.evaluation.opponents import Opponent
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import derive_seed
from hotlap.training.loop import Source
from hotlap.training.memory import Budget, Opener

TRIED_OUT_ABOVE = 32_768  # num_envs; up to here, a simulator is made only once


@dataclass(frozen=True, kw_only=True)
class Environments:
    """Opened, and waiting for a policy."""

    own: Env | Pool | None  # None for a learner that is sent the first one's batches
    group: LearnerGroup
    divided: bool
    spec: Spec  # of this learner's batches
    whole: Spec  # of the run
    agent_time_limit: int | None
    seed: int  # this learner's
    workers: int  # of the run
    learner_cores: int
    worker_cores: int

    def source(self, config: RunConfig, policy: Policy, accel: Accelerator, work: hardware.Workload) -> Source:
        """Sets `policy.spec.masked`, which only a reset shows."""
        algo, group = config.algo, self.group
        own: LocalSource | None = None
        if isinstance(self.own, Pool):
            own, device = self.own, "cuda" if _gpu_share(config) else "cpu"
            precision = config.precision if device == config.device else "fp32"
            mode = config.compile if device == "cuda" else KERNEL_MODES.get(config.compile, config.compile)
            acting = {"device": device, "precision": precision, "compile_mode": mode}
            threads = hardware.choose_threads("auto", replace(work, rows=own.spec.slots // own.size), self.worker_cores)
            own.start(policy, algo.needs.rollout_steps, algo.needs.segment_length, accel, acting, threads)
        elif self.own is not None:
            with group.watchdog():
                shape = (algo.needs.rollout_steps, accel, self.seed, algo.needs.segment_length)
                own = make_collector(self.own, policy.to(accel.device), *shape)
        if own is not None and (group.world_size == 1 or self.divided):
            return ShardedSource(own, group, self.whole.slots) if self.divided else own
        policy.spec = group.broadcast(lambda: policy.spec)
        return ReplicatedSource(own, group, accel.device)


@contextmanager
def opened_environments(
    config: RunConfig, algo: AlgorithmConfig, target: Target, opponent: Opponent, group: LearnerGroup,
    cluster: Cluster | None, budget: Budget, stopping: Callable[[], bool],
) -> Iterator[Environments]:  # fmt: skip
    divided = group.world_size > 1 and algo.needs.divides_envs
    collecting = group.world_size if divided else 1  # learners
    remote = cluster is not None and not (config.cluster_learners and group.world_size > 1)
    workers = max(config.workers, collecting) if config.workers or remote else 0
    num_envs = max(algo.default_num_envs, workers, collecting) if config.num_envs == "auto" else config.num_envs
    for key, count in (("learners", collecting), ("workers", workers)):
        if count > num_envs:
            raise ConfigError(
                f"Each of {key}={count} needs an environment, and the run has num_envs={num_envs} in all."
            )
    nearby = 0 if cluster is not None and not cluster.private else workers * group.local_world_size // group.world_size
    learner_cores, worker_cores = divide_cores(nearby if divided or cluster else workers, group.local_world_size)
    worker_cores, reserved = worker_share(config, cluster, worker_cores)
    if cluster is not None and config.cluster_learners and group.rank and not cluster.private:
        learner_cores = usable_cores()  # what its actor has reserved
    seed = derive_seed(config.seed, "learner", group.rank) if divided else config.seed

    with ExitStack() as stack:
        if group.world_size > 1:
            stack.enter_context(using_variables({CORES_VARIABLE: str(learner_cores)}))  # simulators follow it
        open_some: Opener = partial(target.opened, config.env, subprocesses=config.subprocesses, opponent=opponent)
        if cluster is None or cluster.private:  # elsewhere, the copies are spread over machines of unknown sizes
            if num_envs > TRIED_OUT_ABOVE and isinstance(target, RecipeTarget | EnvPoolTarget):
                budget.try_out(open_some, num_envs)
            open_some = partial(budget.opened, open_some, num_envs=num_envs)
        own: Env | Pool | None = None
        if workers and group.rank < collecting:
            numbers = range(workers)[group.shard_slice(workers) if divided else slice(None)]
            if cluster is not None:
                stack.enter_context(cluster.connected())
            names = [f"Collector {number}" for number in numbers]
            start_workers = partial(_start_workers, config, cluster, names, worker_cores, reserved)
            own = pool = stack.enter_context(closing(Pool(start_workers, config.worker_timeout, stopping)))
            pool.open([partial(open_some, shard_size_of(num_envs, each, workers)) for each in numbers], seed)
        elif group.rank < collecting:
            with group.watchdog():
                own = stack.enter_context(open_some(group.shard_size(num_envs) if divided else num_envs))
        found = [each for each in group.all_gather(own and (own.spec, own.agent_time_limit)) if each]
        whole = side_by_side_spec([spec for spec, _ in found])
        yield Environments(
            own=own,
            group=group,
            divided=divided,
            spec=whole if own is None else own.spec,
            whole=whole,
            agent_time_limit=found[0][1],
            seed=seed,
            workers=workers,
            learner_cores=min(group.all_gather(learner_cores)),  # all take the same threads, and so round alike
            worker_cores=worker_cores,
        )


def worker_share(config: RunConfig, cluster: Cluster | None, local_share: int) -> tuple[int, int]:
    """The cores that a worker uses, and those that Ray reserves. A private Ray may be as crowded as processes may."""
    if config.worker_cores != "auto":
        return config.worker_cores, config.worker_cores
    return (local_share, 0) if cluster is None or cluster.private else (1, 1)


def _gpu_share(config: RunConfig) -> float:
    return config.worker_gpus or float(config.worker_device == "cuda")


def _start_workers(
    config: RunConfig, cluster: Cluster | None, names: list[str], cores: int, reserved: int
) -> WorkerGroup:
    if cluster is None:
        hardware.choose_device(config.worker_device, "worker_device")
        return LocalWorkerGroup(names, cores, config.worker_timeout)
    return cluster.start_workers(names, cores, reserved, _gpu_share(config), config.worker_timeout, config.max_restarts)
