"""From a config and a target to a loop that is ready to run, with every `auto` resolved."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.ppo import PPO
from hotlap.data.randomness import derive_seed
from hotlap.envs.protocol import Spec
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.run.config import RunConfig
from hotlap.run.loop import Loop
from hotlap.run.targets import Target
from hotlap.runtime.collector import Collector

DEFAULT_NUM_ENVS = 16


@contextmanager
def assemble(config: RunConfig, target: Target) -> Iterator[Loop]:
    """Writes nothing, so that a mistake found here leaves no folder behind."""
    device = hardware.choose_device(config.device)
    num_envs = DEFAULT_NUM_ENVS if config.num_envs == "auto" else config.num_envs
    with target.opened(config.env, num_envs) as env:
        if config.num_envs not in ("auto", env.spec.slots):
            raise ConfigError(
                f"num_envs={config.num_envs}, but the environment is already a batch of {env.spec.slots}."
            )
        with hardware.using_threads(1):  # orthogonal initialisation rounds differently at each thread count
            policy = Policy.seeded(env.spec, config.model, derive_seed(config.seed, "weights"))
        work = _workload(config, policy)
        _require_memory(config, env.spec, policy, device)
        threads = hardware.choose_threads(config.threads, work)
        resolved = {
            "target": target.name,
            "num_envs": env.spec.slots,
            "algo": config.algo.model_copy(update={"granularity": "transition"}),
            "model": policy.config,
            "env": target.complete(config.env),
            "device": device,
            "precision": hardware.choose_precision(config.precision, device, work),
            "compile": hardware.choose_compile_mode(config.compile, work),
            "threads": threads,
        }
        config = config.model_copy(update=resolved)

        hardware.keep_freed_memory()
        with hardware.using_threads(threads):
            accel = Accelerator(device, config.precision, config.compile)
            algorithm = PPO(policy.to(device), config.algo, accel, config.seed)
            source = Collector(env, policy, config.algo.horizon, accel, config.seed)
            yield Loop(config, source, algorithm, accel.compile)


def _workload(config: RunConfig, policy: Policy) -> hardware.Workload:
    algo = config.algo
    rows = algo.horizon * policy.spec.slots
    if algo.minibatches > rows:
        raise ConfigError(f"algo.minibatches={algo.minibatches} is more than a rollout's {rows} rows.")
    iterations = math.ceil(config.steps / rows)
    return hardware.Workload(
        acts=iterations * algo.horizon,
        updates=iterations * algo.epochs * algo.minibatches,
        rows=rows // algo.minibatches,
        weights=sum(parameter.numel() for parameter in policy.parameters()),
        activations=sum(config.model.hidden) * (1 if config.model.shared else 2),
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
