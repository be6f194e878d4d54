"""From a config and a target to a loop that is ready to run, with every `auto` resolved."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.bc import BCConfig
from hotlap.algos.config import AlgoConfig
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.ppo_config import PPOConfig
from hotlap.algos.registry import CONFIGS
from hotlap.data.randomness import derive_seed
from hotlap.envs.protocol import Env
from hotlap.envs.spec import require_same_spaces
from hotlap.errors import ConfigError
from hotlap.nn.cost import row_cost
from hotlap.nn.policies import build_policy
from hotlap.nn.policy import Policy
from hotlap.nn.transfer import copy_weights
from hotlap.run.config import RunConfig
from hotlap.run.loop import Loop, Source
from hotlap.run.modules import Modules
from hotlap.run.opponents import Opponent
from hotlap.run.periodic import Evaluator
from hotlap.run.signals import StopRequest
from hotlap.run.targets import Target
from hotlap.run.teaching import find_teacher
from hotlap.runtime.pool import Pool
from hotlap.runtime.turns import make_collector
from hotlap.settings import validate


@contextmanager
def assemble(config: RunConfig, target: Target, modules: Modules, start: Policy | None = None) -> Iterator[Loop]:
    """Writes nothing, so that a mistake found here leaves no folder behind. `start` has the first weights."""
    device, algorithm_class = hardware.choose_device(config.device), modules.algorithm(config.algo)
    worker_device = hardware.choose_device(config.worker_device, "worker_device")
    given = config.algo.model_dump(exclude_unset=True, warnings=False)
    algo = validate(CONFIGS.get(config.algo.name) or getattr(algorithm_class, "Config", PPOConfig), given, "algo.")
    stop, (learner_cores, worker_cores) = StopRequest(), hardware.divide_cores(config.workers)
    with _environments(config, target, Opponent(config.opponent, modules.encoder), worker_cores, stop) as envs:
        if config.num_envs not in ("auto", envs.spec.num_envs):
            over = f" over {config.workers} workers" * (config.workers > 1)
            raise ConfigError(
                f"num_envs={config.num_envs}, but the environment is already a batch of {envs.spec.num_envs}{over}."
            )
        if envs.spec.recorded and isinstance(algo, PPOConfig) and not isinstance(algo, BCConfig):
            raise ConfigError(
                "PPO learns from its own moves, not from recorded games. Use algo=bc or algo=dqn, or give the games "
                "to the first stage alone, as imitate.env.KEY=VALUE."
            )
        if "gamma" not in given and envs.agent_time_limit:
            # A value that looks far past the time limit is mostly guesswork, which agents learn to exploit.
            algo = algo.model_copy(update={"gamma": min(algo.gamma, max(0.9, 1 - 2.5 / envs.agent_time_limit))})
        if isinstance(algo, OffPolicyConfig) and config.num_envs == "auto" and "updates_per_step" not in given:
            added = max(1, config.workers / algo.default_num_envs)  # workers must not thin out the updates
            algo = algo.model_copy(update={"updates_per_step": added * algo.updates_per_step})
        with hardware.using_threads(1):  # orthogonal initialisation rounds differently at each thread count
            seed = derive_seed(config.seed, "weights")
            policy = build_policy(envs.spec, config.model, algo.design, seed, modules.encoder)
        if start is not None:
            require_same_spaces(start.spec, envs.spec, start.actor_groups)
            copy_weights(start, policy)
        algo = algo.resolved_for(policy, config.steps)
        work = _workload(algo, policy, config.steps)
        _require_memory(algo, policy, device)
        threads = hardware.choose_threads(config.threads, work, learner_cores)
        resolved = {
            "target": target.name,
            "num_envs": envs.spec.num_envs,
            "algo": algo,
            "model": policy.config,
            "env": target.complete(config.env),
            "device": device,
            "precision": hardware.choose_precision(config.precision, device, work),
            "compile": hardware.choose_compile_mode(config.compile, work),
            "threads": threads,
        }
        config = config.model_copy(update=resolved)
        inline = envs if isinstance(envs, Env) else None
        evaluator = Evaluator(config, target, policy, inline) if config.eval_every else None

        hardware.keep_freed_memory()
        with hardware.using_threads(threads):
            accel, shape = (
                Accelerator(device, config.precision, config.compile, algo.offloads),
                (algo.rollout_steps, algo.segment_length),
            )
            source: Source
            if isinstance(envs, Pool):
                precision = config.precision if worker_device == device else "fp32"
                acting = {"device": worker_device, "precision": precision, "compile_mode": config.compile}
                share = replace(work, rows=envs.spec.slots // config.workers)
                envs.start(
                    policy, *shape, config.seed, accel, acting, hardware.choose_threads("auto", share, worker_cores)
                )
                source = envs
            else:
                source = make_collector(envs, policy.to(device), shape[0], accel, config.seed, shape[1])
            taught = [find_teacher(algo.teacher, target, modules, policy, accel)] if isinstance(algo, BCConfig) else []
            algorithm = algorithm_class(policy.to(device), algo, accel, config.seed, *taught)
            yield Loop(config, source, algorithm, accel.compile, stop, evaluator)


@contextmanager
def _environments(
    config: RunConfig, target: Target, opponent: Opponent, cores: int, stop: StopRequest
) -> Iterator[Env | Pool]:
    workers = config.workers
    num_envs = max(config.algo.default_num_envs, workers) if config.num_envs == "auto" else config.num_envs
    if not workers:
        with target.opened(config.env, num_envs, config.subprocesses, opponent) as env:
            yield env
        return
    if os.name != "posix":
        raise ConfigError("workers needs Linux or macOS. On Windows, set workers=0 or use WSL.")
    if workers > num_envs:
        raise ConfigError(
            f"Each of workers={workers} needs an environment, and the run has num_envs={num_envs} in all."
        )
    target.complete(config.env)  # finds mistakes before any process starts
    shares = [num_envs // workers + (number < num_envs % workers) for number in range(workers)]
    with closing(Pool(cores, config.worker_timeout, lambda: stop.signal is not None)) as pool:
        opened = [partial(target.opened, config.env, share, config.subprocesses, opponent) for share in shares]
        pool.open(opened, config.seed)
        yield pool


def _workload(algo: AlgoConfig, policy: Policy, steps: int) -> hardware.Workload:
    acts = algo.rollout_steps * math.ceil(steps / (algo.rollout_steps * policy.spec.slots))
    updates_per_act, rows = algo.updates(policy.spec.slots)
    multiplies, activations = row_cost(policy)
    return hardware.Workload(
        acts=acts,
        updates=round(acts * updates_per_act),
        rows=rows,
        multiplies=multiplies,
        activations=activations,
        unrolled=algo.segment_length * len(policy.memories),
    )


def _require_memory(algo: AlgoConfig, policy: Policy, device: str) -> None:
    """Refuse what can't fit, instead of being killed while filling it."""
    groups = [policy.spec.observations[name] for name in policy.groups]
    row_bytes = sum(math.prod(group.shape) * group.torch_dtype.itemsize for group in groups)
    row_bytes += 4 * (2 * policy.head.width + sum(policy.config.hidden))
    rollout, replay = algo.rollout_steps * policy.spec.slots * row_bytes, algo.stored_bytes(policy)
    device = "cpu" if algo.offloads else device
    if rollout + replay > (available := hardware.memory_bytes(device)):
        what, keys = (
            ("The replay buffer", "algo.buffer_size") if replay > rollout else ("A rollout", "num_envs or algo.horizon")
        )
        raise ConfigError(
            f"{what} needs about {max(rollout, replay) / 1e9:,.1f} GB, and the {device} has {available / 1e9:,.1f} GB. "
            f"Lower {keys}."
        )
