"""Opening a learner's environments, inline, in collector processes or on a cluster, and collecting from them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.gpus import own_gpu_first
from hotlap.collect.pool import Pool
from hotlap.collect.shared_sources import LocalSource, ReplicatedSource, ShardedSource
from hotlap.collect.turns import make_collector
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.distributed.cluster import Cluster
from hotlap.distributed.cores import CORES_VARIABLE, using_variables
from hotlap.distributed.group import LearnerGroup, shard_size_of
from hotlap.distributed.processes import LocalWorkerGroup, WorkerGroup
from hotlap.envs.goals.opening import opened_for_goals
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec, side_by_side_spec
from hotlap.envs.tables import Tables
from hotlap.evaluation.opponents import Opponent
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import derive_seed
from hotlap.training.loop import Source
from hotlap.training.memory import Budget, Opener
from hotlap.training.resolving import Placement, resolve_acting

TRIED_OUT_ABOVE = 32_768  # A simulator with more copies than this is first made in a few small sizes, to measure it.


@dataclass(frozen=True, kw_only=True)
class Environments:
    """A learner's opened environments. They are `inline` or in a `pool`, unless it gets the first learner's batches."""

    inline: Env | None
    pool: Pool | None
    spec: Spec  # This describes this learner's batches.
    whole: Spec  # This describes the slots of all learners.
    agent_time_limit: int | None
    seed: int  # Learners with environments of their own have seeds of their own.


@contextmanager
def opened_environments(
    config: RunConfig, placement: Placement, target: Target, opponent: Opponent, group: LearnerGroup,
    cluster: Cluster | None, budget: Budget, stopping: Callable[[], bool],
) -> Iterator[Environments]:  # fmt: skip
    """Open this learner's share of the environments. `stopping` tells whether a signal has ended the wait for them."""
    sharded, num_envs, workers = placement.sharded, placement.num_envs, placement.workers
    seed = derive_seed(config.seed, "learner", group.rank) if sharded else config.seed
    with ExitStack() as stack:
        if group.world_size > 1:  # Simulators with threads of their own read this variable.
            stack.enter_context(using_variables({CORES_VARIABLE: str(placement.learner_cores)}))
        open_some: Opener = partial(target.opened, config.env, subprocesses=config.subprocesses, opponent=opponent)
        if cluster is None or cluster.private:  # Otherwise, the copies are spread over machines of unknown sizes.
            if num_envs > TRIED_OUT_ABOVE and target.makes_copies_at_once:
                budget.try_out(open_some, num_envs)
            open_some = partial(budget.opened, open_some, num_envs=num_envs)
        if config.algo.needs.goals:
            open_some = partial(opened_for_goals, open_some)
        open_share = partial(_opened_share, open_some, config.held_out)
        inline, pool, collects = None, None, sharded or group.rank == 0
        if collects and workers:
            numbers = range(workers)[group.shard_slice(workers) if sharded else slice(None)]
            if cluster is not None:
                stack.enter_context(cluster.connected())
            start = partial(_start_workers, config, placement, cluster, [f"Collector {number}" for number in numbers])
            pool = stack.enter_context(closing(Pool(start, config.worker_timeout, stopping)))
            pool.open(
                [partial(open_share, shard_size_of(num_envs, each, workers), each, workers) for each in numbers], seed
            )
        elif collects:
            with group.watchdog():
                share = (group.shard_size(num_envs), group.rank, group.world_size) if sharded else (num_envs, 0, 1)
                inline = stack.enter_context(open_share(*share))
        own = inline if pool is None else pool
        described = None if own is None else (own.spec, own.agent_time_limit)
        found = [each for each in group.all_gather(described) if each]
        whole = side_by_side_spec([spec for spec, _ in found])
        spec = whole if own is None else own.spec
        yield Environments(inline=inline, pool=pool, spec=spec, whole=whole, agent_time_limit=found[0][1], seed=seed)


@contextmanager
def _opened_share(open_some: Opener, held_out: float, num_envs: int, reader: int, readers: int) -> Iterator[Env]:
    """Open the environments of one of several readers, which divide any recorded games among them."""
    with open_some(num_envs) as env:
        if isinstance(env, Tables):
            env.take_share(reader, readers, held_out)
        yield env


def start_source(
    config: RunConfig, placement: Placement, envs: Environments, policy: Policy, accel: Accelerator
) -> Source:
    """Reset the environments, and return the source of their batches. This also sets `policy.spec.masked`."""
    needs, group = config.algo.needs, accel.group
    own: LocalSource | None = envs.pool
    if envs.pool is not None:
        acting = resolve_acting(config, placement, policy, envs.spec.slots // envs.pool.size)
        envs.pool.start(policy, needs.rollout_steps, needs.segment_length, accel, *acting)
    elif envs.inline is not None:
        with group.watchdog():
            policy.to(accel.device)
            own = make_collector(envs.inline, policy, needs.rollout_steps, accel, envs.seed, needs.segment_length)
    if own is not None and (group.world_size == 1 or placement.sharded):
        return ShardedSource(own, group, envs.whole.slots) if placement.sharded else own
    policy.spec = group.broadcast(lambda: policy.spec)
    return ReplicatedSource(own, group, accel.device)


def _start_workers(config: RunConfig, placement: Placement, cluster: Cluster | None, names: list[str]) -> WorkerGroup:
    cores, timeout = placement.worker_cores, config.worker_timeout
    if cluster is None:
        hardware.choose_device(config.worker_device, "worker_device")
        return LocalWorkerGroup(names, cores, timeout, own_gpu_first() if placement.device == "cuda" else {})
    reserved, gpus = placement.reserved_cores, placement.worker_gpus
    return cluster.start_workers(names, cores, reserved, gpus, timeout, config.max_restarts)
