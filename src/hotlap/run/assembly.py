"""From a config and a target to a loop that is ready to run, with every `auto` resolved."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.ppo_config import PPOConfig
from hotlap.data.randomness import derive_seed
from hotlap.envs.pettingzoo import ParallelEnvs
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.nn.cost import row_cost
from hotlap.nn.policy import Policy
from hotlap.run.config import RunConfig
from hotlap.run.loop import Loop
from hotlap.run.modules import Modules
from hotlap.run.periodic import Evaluator
from hotlap.run.targets import Target
from hotlap.runtime.collector import Collector
from hotlap.settings import validate

DEFAULT_NUM_ENVS = 16


@contextmanager
def assemble(config: RunConfig, target: Target, modules: Modules) -> Iterator[Loop]:
    """Writes nothing, so that a mistake found here leaves no folder behind."""
    device, algorithm_class = hardware.choose_device(config.device), modules.algorithm(config.algo)
    given = config.algo.model_dump(exclude_unset=True, warnings=False)
    algo = validate(getattr(algorithm_class, "Config", PPOConfig), given, "algo.")
    with opened(config, target) as env:
        if "gamma" not in given and isinstance(env, ParallelEnvs) and env.max_cycles:
            # A value that looks far past the time limit is mostly guesswork, which agents learn to exploit.
            algo = algo.model_copy(update={"gamma": min(algo.gamma, max(0.9, 1 - 2.5 / env.max_cycles))})
        with hardware.using_threads(1):  # orthogonal initialisation rounds differently at each thread count
            policy = Policy.seeded(env.spec, config.model, derive_seed(config.seed, "weights"), modules.encoder)
        config = config.model_copy(update={"algo": algo.resolved(env.spec.slots, bool(policy.memories))})
        work = _workload(config, policy)
        _require_memory(config, env.spec, policy, device)
        threads = hardware.choose_threads(config.threads, work)
        resolved = {
            "target": target.name,
            "num_envs": env.spec.num_envs,
            "model": policy.config,
            "env": target.complete(config.env),
            "device": device,
            "precision": hardware.choose_precision(config.precision, device, work),
            "compile": hardware.choose_compile_mode(config.compile, work),
            "threads": threads,
        }
        config = config.model_copy(update=resolved)
        evaluator = Evaluator(config, target, policy, env) if config.eval_every else None

        hardware.keep_freed_memory()
        with hardware.using_threads(threads):
            accel = Accelerator(device, config.precision, config.compile)
            source = Collector(
                env, policy.to(device), config.algo.horizon, accel, config.seed, config.algo.segment_length
            )
            algorithm = algorithm_class(policy, config.algo, accel, config.seed)
            yield Loop(config, source, algorithm, accel.compile, evaluator)


@contextmanager
def opened(config: RunConfig, target: Target) -> Iterator[Env]:
    num_envs = DEFAULT_NUM_ENVS if config.num_envs == "auto" else config.num_envs
    with target.opened(config.env, num_envs, config.subprocesses) as env:
        if config.num_envs not in ("auto", env.spec.num_envs):
            raise ConfigError(
                f"num_envs={config.num_envs}, but the environment is already a batch of {env.spec.num_envs}."
            )
        yield env


def _workload(config: RunConfig, policy: Policy) -> hardware.Workload:
    algo = config.algo
    rows = algo.horizon * policy.spec.slots
    iterations = math.ceil(config.steps / rows)
    multiplies, activations = row_cost(policy)
    return hardware.Workload(
        acts=iterations * algo.horizon,
        updates=iterations * algo.epochs * algo.minibatches,
        rows=rows // algo.minibatches,
        multiplies=multiplies,
        activations=activations,
        unrolled=algo.segment_length * len(policy.memories),
    )


def _require_memory(config: RunConfig, spec: Spec, policy: Policy, device: str) -> None:
    """Refuse a rollout that can't fit, instead of being killed while filling it."""
    if device == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    groups = [spec.observations[name] for name in policy.groups]
    row_bytes = sum(math.prod(group.shape) * group.torch_dtype.itemsize for group in groups)
    row_bytes += 4 * (2 * policy.head.width + sum(config.model.hidden))
    needed = config.algo.horizon * spec.slots * row_bytes
    if needed > available:
        raise ConfigError(
            f"A rollout needs about {needed / 1e9:,.1f} GB, and the {device} has {available / 1e9:,.1f} GB. "
            "Lower num_envs or algo.horizon."
        )
