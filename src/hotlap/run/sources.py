"""A learner's environments: inline, in collector processes or on a cluster, and divided among the learners or not."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.cores import CORES_VARIABLE, divide_cores, usable_cores, using_variables
from hotlap.accel.cuda_graphs import KERNEL_MODES
from hotlap.accel.team import Team, share_of
from hotlap.algos.config import AlgoConfig
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.data.randomness import derive_seed
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec, side_by_side_spec
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.run.config import RunConfig
from hotlap.run.loop import Source
from hotlap.run.memory import Budget, Opener
from hotlap.run.opponents import Opponent
from hotlap.run.targets import EnvPoolTarget, RecipeTarget, Target
from hotlap.runtime.cluster import Cluster
from hotlap.runtime.pool import Pool
from hotlap.runtime.process import Crew, Processes
from hotlap.runtime.team_sources import Divided, Mirrored, Own
from hotlap.runtime.turns import make_collector

TRIED_OUT_ABOVE = 32_768  # num_envs; up to here, a simulator is made only once


@dataclass(frozen=True, kw_only=True)
class Environments:
    """Opened, and waiting for a policy."""

    own: Env | Pool | None  # None for a learner that is sent the first one's batches
    team: Team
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
        algo, team = config.algo, self.team
        own: Own | None = None
        if isinstance(self.own, Pool):
            own, device = self.own, "cuda" if _gpu_share(config) else "cpu"
            precision = config.precision if device == config.device else "fp32"
            mode = config.compile if device == "cuda" else KERNEL_MODES.get(config.compile, config.compile)
            acting = {"device": device, "precision": precision, "compile_mode": mode}
            threads = hardware.choose_threads("auto", replace(work, rows=own.spec.slots // own.size), self.worker_cores)
            own.start(policy, algo.rollout_steps, algo.segment_length, accel, acting, threads)
        elif self.own is not None:
            with team.watched():
                shape = (algo.rollout_steps, accel, self.seed, algo.segment_length)
                own = make_collector(self.own, policy.to(accel.device), *shape)
        if own is not None and (team.size == 1 or self.divided):
            return Divided(own, team, self.whole.slots) if self.divided else own
        policy.spec = team.lead(lambda: policy.spec)
        return Mirrored(own, team, accel.device)


@contextmanager
def opened_environments(
    config: RunConfig, algo: AlgoConfig, target: Target, opponent: Opponent, team: Team, cluster: Cluster | None,
    budget: Budget, stopping: Callable[[], bool],
) -> Iterator[Environments]:  # fmt: skip
    divided = team.size > 1 and not isinstance(algo, OffPolicyConfig)
    collecting = team.size if divided else 1  # learners
    remote = cluster is not None and not (config.cluster_learners and team.size > 1)
    workers = max(config.workers, collecting) if config.workers or remote else 0
    num_envs = max(algo.default_num_envs, workers, collecting) if config.num_envs == "auto" else config.num_envs
    for key, count in (("learners", collecting), ("workers", workers)):
        if count > num_envs:
            raise ConfigError(
                f"Each of {key}={count} needs an environment, and the run has num_envs={num_envs} in all."
            )
    nearby = 0 if cluster is not None and not cluster.private else workers * team.neighbours // team.size
    learner_cores, worker_cores = divide_cores(nearby if divided or cluster else workers, team.neighbours)
    worker_cores, reserved = worker_share(config, cluster, worker_cores)
    if cluster is not None and config.cluster_learners and team.rank and not cluster.private:
        learner_cores = usable_cores()  # what its actor has reserved
    seed = derive_seed(config.seed, "learner", team.rank) if divided else config.seed

    with ExitStack() as stack:
        if team.size > 1:
            stack.enter_context(using_variables({CORES_VARIABLE: str(learner_cores)}))  # simulators follow it
        open_some: Opener = partial(target.opened, config.env, subprocesses=config.subprocesses, opponent=opponent)
        if cluster is None or cluster.private:  # elsewhere, the copies are spread over machines of unknown sizes
            if num_envs > TRIED_OUT_ABOVE and isinstance(target, RecipeTarget | EnvPoolTarget):
                budget.try_out(open_some, num_envs)
            open_some = partial(budget.opened, open_some, num_envs=num_envs)
        own: Env | Pool | None = None
        if workers and team.rank < collecting:
            numbers = range(workers)[team.part(workers) if divided else slice(None)]
            if cluster is not None:
                stack.enter_context(cluster.connected())
            names = [f"Collector {number}" for number in numbers]
            hire = partial(_hire, config, cluster, names, worker_cores, reserved)
            own = pool = stack.enter_context(closing(Pool(hire, config.worker_timeout, stopping)))
            pool.open([partial(open_some, share_of(num_envs, each, workers)) for each in numbers], seed)
        elif team.rank < collecting:
            with team.watched():
                own = stack.enter_context(open_some(team.share(num_envs) if divided else num_envs))
        found = [each for each in team.gather(own and (own.spec, own.agent_time_limit)) if each]
        whole = side_by_side_spec([spec for spec, _ in found])
        yield Environments(
            own=own,
            team=team,
            divided=divided,
            spec=whole if own is None else own.spec,
            whole=whole,
            agent_time_limit=found[0][1],
            seed=seed,
            workers=workers,
            learner_cores=min(team.gather(learner_cores)),  # all take the same threads, and so round alike
            worker_cores=worker_cores,
        )


def worker_share(config: RunConfig, cluster: Cluster | None, local_share: int) -> tuple[int, int]:
    """The cores that a worker uses, and those that Ray reserves. A private Ray may be as crowded as processes may."""
    if config.worker_cores != "auto":
        return config.worker_cores, config.worker_cores
    return (local_share, 0) if cluster is None or cluster.private else (1, 1)


def _gpu_share(config: RunConfig) -> float:
    return config.worker_gpus or float(config.worker_device == "cuda")


def _hire(config: RunConfig, cluster: Cluster | None, names: list[str], cores: int, reserved: int) -> Crew:
    if cluster is None:
        hardware.choose_device(config.worker_device, "worker_device")
        return Processes(names, cores, config.worker_timeout)
    return cluster.hire(names, cores, reserved, _gpu_share(config), config.worker_timeout, config.max_restarts)
