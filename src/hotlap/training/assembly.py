"""From a config and a target to a loop that is ready to run, with every `auto` resolved."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.registry import allows_several_learners, build_algorithm
from hotlap.config.idle import require_learning_settings_used
from hotlap.config.modules import Modules
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.deploy.agent import load
from hotlap.distributed.cluster import Cluster
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.envs.protocol import Env
from hotlap.envs.spec import require_same_spaces
from hotlap.errors import ConfigError
from hotlap.evaluation.opponents import Opponent
from hotlap.evaluation.periodic import Evaluator
from hotlap.nn.cost import row_cost
from hotlap.nn.encoders.base import UserEncoder
from hotlap.nn.policy import Policy, build_policy
from hotlap.nn.transfer import copy_weights
from hotlap.ops.global_generators import seeded_generators
from hotlap.ops.randomness import derive_seed
from hotlap.training.loop import Loop
from hotlap.training.memory import Budget
from hotlap.training.signals import StopRequest
from hotlap.training.sources import Environments, opened_environments
from hotlap.training.teaching import find_teacher


@contextmanager
def assemble(
    config: RunConfig,
    target: Target,
    modules: Modules,
    start: Policy | None = None,
    group: LearnerGroup = SINGLE_LEARNER,
    cluster: Cluster | None = None,
) -> Iterator[Loop]:
    """Writes nothing, so that a mistake found here leaves no folder behind. `start` has the first weights."""
    device, algorithm_class = hardware.choose_device(config.device), modules.algorithm(config.algo)
    algo = config.algo
    _require_divisible(algorithm_class, algo, group.world_size)
    hardware.require_capturable(config.compile, device)
    budget = Budget.of(config, algo, device, group)
    budget.require(None, 1 if config.num_envs == "auto" else config.num_envs)
    group.connect(device)
    stop, opponent = StopRequest(), Opponent(config.opponent, modules.encoder)
    opened = opened_environments(
        config, algo, target, opponent, group, cluster, budget, lambda: stop.signal is not None
    )
    with seeded_generators(derive_seed(config.seed, "globals", group.rank)), opened as envs:
        budget.require(envs.whole, envs.whole.num_envs)
        algo = _suited(algo, config, envs).knowing(config.changes)
        with hardware.using_threads(1):  # orthogonal initialisation rounds differently at each thread count
            seed = derive_seed(config.seed, "weights")
            policy = build_policy(envs.whole, config.model, algo.networks, seed, modules.encoder)
        if start is not None:
            require_same_spaces(start.spec, envs.spec, start.actor_groups)
            copy_weights(start, policy)
        policy.load_state_dict(group.broadcast(policy.state_dict))
        algo = algo.resolved_for(policy, config.steps)  # for all slots, so that it is the same for any group
        require_learning_settings_used(config, algo, policy, start if config.init else None)
        own = [weights for each in policy.encoders if isinstance(each, UserEncoder) for weights in each.parameters()]
        trained = sum(weights.numel() for weights in own if weights.requires_grad)
        Budget.of(config, algo, device, group).require(envs.whole, envs.whole.num_envs, own_weights=trained)
        policy.spec = envs.spec
        work = _workload(algo, policy, envs.whole.slots, config.steps, group.world_size)
        resolved = {
            "target": target.name,
            "num_envs": envs.whole.num_envs,
            "workers": envs.workers,
            "algo": algo,
            "model": policy.config,
            "env": target.complete(config.env),
            "device": device,
            "precision": hardware.choose_precision(config.precision, device, work),
            "compile": hardware.choose_compile_mode(config.compile, work),
            "threads": hardware.choose_threads(config.threads, work, envs.learner_cores),
        }
        config = config.model_copy(update=group.broadcast(lambda: resolved))
        inline = envs.own if isinstance(envs.own, Env) else None
        evaluator = Evaluator(config, target, policy, inline) if config.eval_every and not group.rank else None

        hardware.keep_freed_memory()
        with hardware.using_threads(int(config.threads)):
            accel = Accelerator(device, config.precision, config.compile, algo.needs.offloads, group)
            source = envs.source(config, policy, accel, work)
            taught = [find_teacher(config.teacher, target, modules, policy, accel)] if algo.needs.teacher else []
            algorithm = build_algorithm(algorithm_class, policy.to(device), algo, accel, envs.seed, *taught)
            yield Loop(config, source, algorithm, accel, envs.whole.slots, stop, evaluator)


def initial_policy(config: RunConfig, modules: Modules) -> Policy | None:
    return None if config.init is None else load(config.init, modules={"encoder": modules.encoder})._policy


def _require_divisible(algorithm_class: type, algo: AlgorithmConfig, learners: int) -> None:
    if learners > 1 and not allows_several_learners(algorithm_class):
        raise ConfigError(
            "With several learners, your own algorithm must be a subclass of hotlap.PPO or hotlap.Algorithm."
        )
    if 0 < (rows := algo.needs.batch_size) < learners:
        raise ConfigError(f"algo.batch_size={rows} is a total, and leaves some of {learners} learners no row.")


def _suited(algo: AlgorithmConfig, config: RunConfig, envs: Environments) -> AlgorithmConfig:
    """With the defaults that depend on the environments, after checking that those fit the settings."""
    given, spec = algo.model_fields_set, envs.whole
    if config.num_envs not in ("auto", spec.num_envs):
        count, kind = (envs.workers, "workers") if envs.workers else (envs.group.world_size * envs.divided, "learners")
        over = f" over {count} {kind}" * (count > 1)
        raise ConfigError(
            f"num_envs={config.num_envs}, but the environment is already a batch of {spec.num_envs}{over}."
        )
    if spec.recorded and algo.needs.own_actions:
        raise ConfigError(
            "This algorithm, like PPO, learns from its own moves, not from recorded games. Use algo=bc or "
            "algo=dqn, or give the games to the first stage alone, as imitate.env.KEY=VALUE."
        )
    if "gamma" not in given and envs.agent_time_limit:
        # A value that looks far past the time limit is mostly guesswork, which agents learn to exploit.
        algo = algo.model_copy(update={"gamma": min(algo.gamma, max(0.9, 1 - 2.5 / envs.agent_time_limit))})
    return algo.with_workers(envs.workers) if config.num_envs == "auto" else algo


def _workload(algo: AlgorithmConfig, policy: Policy, slots: int, steps: int, learners: int) -> hardware.Workload:
    """Of one learner. slots: of all."""
    acts = algo.needs.rollout_steps * math.ceil(steps / (algo.needs.rollout_steps * slots))
    updates_per_act, rows = algo.updates(slots)
    multiplies, activations = row_cost(policy)
    return hardware.Workload(
        acts=acts,
        updates=round(acts * updates_per_act),
        rows=rows // learners,
        multiplies=multiplies,
        activations=activations,
        unrolled=algo.needs.segment_length * len(policy.memories),
    )
