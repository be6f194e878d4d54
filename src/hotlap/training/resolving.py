"""Every `auto` of a run is resolved here, from hardware and shapes and never from a timing, so that runs repeat.

Some are needed to open the environments, and others depend on what those turn out to be. So there are three steps:
`place` comes before the environments, `fit_algorithm` before the policy, and `resolve` before anything that learns.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from hotlap.accel import hardware
from hotlap.accel.cuda_graphs import GRAPH_MODES
from hotlap.algos.registry import allows_several_learners
from hotlap.config.run_config import EVALUATIONS, RunConfig
from hotlap.config.targets import Target
from hotlap.distributed.cluster import Cluster
from hotlap.distributed.cores import divide_cores, usable_cores
from hotlap.distributed.group import LearnerGroup
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.nn.cost import is_mlp, largest_set, row_cost
from hotlap.nn.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a run's environments and networks go."""

    device: str
    sharded: bool  # Whether each learner has its own share of the environments. If not, the first has them all.
    num_envs: int  # This is asked of the target, over all learners. A target that is a batch may have another size.
    workers: int  # These are the collector processes of all learners.
    learner_cores: int
    worker_cores: int
    reserved_cores: int  # Ray sets this many aside for each worker.
    worker_gpus: float

    @property
    def acting_device(self) -> str | None:
        """Where the collector processes act, if there are any."""
        return None if not self.workers else "cuda" if self.worker_gpus else "cpu"


def place(config: RunConfig, algorithm: type, group: LearnerGroup, cluster: Cluster | None) -> Placement:
    """Choose the device, and divide the environments and the cores among learners and workers."""
    device, learners = hardware.choose_device(config.device), group.world_size
    if learners > 1 and not allows_several_learners(algorithm):
        raise ConfigError(
            "With several learners, your own algorithm must be a subclass of hotlap.PPO or hotlap.Algorithm."
        )
    if 0 < (rows := config.algo.needs.batch_size) < learners:
        raise ConfigError(f"algo.batch_size={rows} is a total, and leaves some of {learners} learners no row.")
    hardware.require_mode_fits(config.compile, device)

    sharded = learners > 1 and config.algo.needs.divides_envs
    collecting = learners if sharded else 1
    remote = cluster is not None and not (config.cluster_learners and learners > 1)
    workers = max(config.workers, collecting) if (config.workers or remote) and not config.offline else 0
    num_envs = max(config.algo.default_num_envs, workers, collecting) if config.num_envs == "auto" else config.num_envs
    for key, count in (("learners", collecting), ("workers", workers)):
        if count > num_envs:
            raise ConfigError(
                f"Each of {key}={count} needs an environment, and the run has num_envs={num_envs} in all."
            )

    nearby = 0 if cluster is not None and not cluster.private else workers * group.local_world_size // learners
    learner_cores, local_share = divide_cores(nearby if sharded or cluster else workers, group.local_world_size)
    if cluster is not None and config.cluster_learners and group.rank and not cluster.private:
        learner_cores = usable_cores()  # These are the cores that its actor has reserved.
    worker_cores, reserved_cores = cores_per_process(config, cluster, local_share)
    return Placement(
        device=device,
        sharded=sharded,
        num_envs=num_envs,
        workers=workers,
        learner_cores=learner_cores,
        worker_cores=worker_cores,
        reserved_cores=reserved_cores,
        worker_gpus=config.worker_gpus or float(config.worker_device == "cuda"),
    )


def cores_per_process(config: RunConfig, cluster: Cluster | None, local_share: int) -> tuple[int, int]:
    """Return the cores that a process of the run uses, and those that Ray reserves for it.

    A private Ray reserves none, so that it can hold as many processes as the machine itself would.
    """
    if config.worker_cores != "auto":
        return config.worker_cores, config.worker_cores
    return (local_share, 0) if cluster is None or cluster.private else (1, 1)


def fit_algorithm(config: RunConfig, placement: Placement, spec: Spec, time_limit: int | None) -> RunConfig:
    """Check that the opened environments suit the settings, and fill in the defaults that depend on them.

    `spec` has the slots of all learners, and `time_limit` is that of a multi-agent environment's episodes.
    """
    algo = config.algo
    inherited = config.branch and "num_envs" not in config.changes  # That gives way to the size of a batch.
    if config.num_envs not in ("auto", spec.num_envs) and not inherited:
        count, kind = (placement.workers, "workers") if placement.workers else (config.learners, "learners")
        over = f" over {count} {kind}" if count > 1 and (placement.workers or placement.sharded) else ""
        raise ConfigError(
            f"num_envs={config.num_envs}, but the environment is already a batch of {spec.num_envs}{over}."
        )
    if spec.recorded and algo.needs.own_actions and not config.offline:
        raise ConfigError(
            "This algorithm, like PPO, learns from its own moves, not from recorded games. Use algo=bc or "
            "algo=dqn, or give the games to the first stage alone, as imitate.env.KEY=VALUE."
        )
    if "gamma" not in algo.model_fields_set and time_limit:
        # A value that looks far past the time limit is mostly guesswork, which agents learn to exploit.
        algo = algo.model_copy(update={"gamma": min(algo.gamma, max(0.9, 1 - 2.5 / time_limit))})
    if config.num_envs == "auto":
        algo = algo.with_workers(placement.workers)
    return config.model_copy(update={"algo": algo.knowing(config.changes), "num_envs": spec.num_envs})


def resolve(
    config: RunConfig, placement: Placement, target: Target, policy: Policy, group: LearnerGroup, env: Env | None
) -> RunConfig:
    """Return the config that the run saves, which is the same on all learners.

    `policy` must be built for the slots of all learners, so that the result doesn't depend on their number. `env`
    is this learner's own environment, if it has one.
    """
    config = config.model_copy(update={"algo": config.algo.resolved_for(policy, config.steps)})
    work = _workload(config, policy, policy.spec.slots, group.world_size)
    cores = min(group.all_gather(placement.learner_cores))  # With the same threads, all learners round alike.
    device = "cpu" if _better_on_the_cpu(config, placement, env, work) else placement.device
    if config.precision == "tf32" and device == "cpu" and "precision" in config.changes:
        raise ConfigError("precision=tf32 has no effect, as this run is on the CPU.")
    resolved = {
        "target": target.name,
        "workers": placement.workers,
        "algo": config.algo,
        "model": policy.config,
        "env": target.resolved(config.env, policy.spec),
        "device": device,
        "precision": hardware.choose_precision(config.precision, device, work, placement.acting_device),
        "compile": hardware.choose_compile_mode(config.compile, device, work),
        "threads": hardware.choose_threads(config.threads, work, cores),
        "eval_every": config.eval_every or (max(1, config.steps // EVALUATIONS) if config.eval_env else None),
    }
    return config.model_copy(update=group.broadcast(lambda: resolved))


def _better_on_the_cpu(config: RunConfig, placement: Placement, env: Env | None, work: hardware.Workload) -> bool:
    """Tell whether `device=auto` should pass over a GPU, because the simulator is on the CPU and the network small."""
    asks_for_a_gpu = config.compile in GRAPH_MODES or config.precision in ("tf32", "bf16") or config.algo.needs.offloads
    on_the_cpu = placement.acting_device == "cpu" or (env is not None and env.simulates_on == "cpu")
    return config.device == "auto" and on_the_cpu and not asks_for_a_gpu and not hardware.repays_a_gpu(work)


def resolve_acting(config: RunConfig, placement: Placement, policy: Policy, rows: int) -> tuple[dict[str, Any], int]:
    """Return the arguments of each worker's `Accelerator`, and its threads. A worker acts on `rows` slots at once."""
    device = placement.acting_device or config.device
    mode = config.compile if device == "cuda" else GRAPH_MODES.get(config.compile, config.compile)
    work = replace(_workload(config, policy, int(config.num_envs) * policy.spec.agents, 1), rows=rows)
    if device == "cuda" and mode == "kernels":
        mode = hardware.choose_compile_mode("auto", device, work)
    # The probabilities that a collector records must be those that the learner would compute.
    precision = hardware.choose_precision(config.precision, device, work)
    threads = hardware.choose_threads("auto", work, placement.worker_cores)
    return {"device": device, "precision": precision, "compile_mode": mode}, threads


def _workload(config: RunConfig, policy: Policy, slots: int, learners: int) -> hardware.Workload:
    """Estimate what one learner computes in the whole run. `slots` counts those of all learners."""
    needs = config.algo.needs
    acts = needs.rollout_steps * math.ceil(config.steps / (needs.rollout_steps * slots))
    updates_per_act, rows = config.algo.updates(slots)
    multiplies, activations = row_cost(policy)
    return hardware.Workload(
        acts=acts,
        updates=round(acts * updates_per_act),
        rows=rows // learners,
        multiplies=multiplies,
        activations=activations,
        unrolled=needs.segment_length * len(policy.memories),
        mlp=is_mlp(policy),
        set_elements=largest_set(policy),
    )
