"""From a config and a target to a loop that is ready to run, with every `auto` resolved."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.team import ALONE, Team
from hotlap.algos.bc import BCConfig
from hotlap.algos.config import AlgoConfig
from hotlap.algos.off_policy import OffPolicy
from hotlap.algos.off_policy_config import OffPolicyConfig
from hotlap.algos.ppo import PPO
from hotlap.algos.ppo_config import PPOConfig
from hotlap.algos.registry import CONFIGS
from hotlap.data.randomness import derive_seed
from hotlap.envs.global_generators import seeded_generators
from hotlap.envs.protocol import Env
from hotlap.envs.spec import require_same_spaces
from hotlap.errors import ConfigError
from hotlap.nn.cost import row_cost
from hotlap.nn.encoders import UserEncoder
from hotlap.nn.policies import build_policy
from hotlap.nn.policy import Policy
from hotlap.nn.transfer import copy_weights
from hotlap.run.agent import load
from hotlap.run.config import RunConfig
from hotlap.run.idle import require_learning_settings_used
from hotlap.run.loop import Loop
from hotlap.run.memory import Budget
from hotlap.run.modules import Modules
from hotlap.run.opponents import Opponent
from hotlap.run.periodic import Evaluator
from hotlap.run.signals import StopRequest
from hotlap.run.sources import Environments, opened_environments
from hotlap.run.targets import Target
from hotlap.run.teaching import find_teacher
from hotlap.runtime.cluster import Cluster
from hotlap.settings import validate


@contextmanager
def assemble(
    config: RunConfig,
    target: Target,
    modules: Modules,
    start: Policy | None = None,
    team: Team = ALONE,
    cluster: Cluster | None = None,
) -> Iterator[Loop]:
    """Writes nothing, so that a mistake found here leaves no folder behind. `start` has the first weights."""
    device, algorithm_class = hardware.choose_device(config.device), modules.algorithm(config.algo)
    given = config.algo.model_dump(exclude_unset=True, warnings=False)
    algo = validate(CONFIGS.get(config.algo.name) or getattr(algorithm_class, "Config", PPOConfig), given, "algo.")
    _require_divisible(algorithm_class, algo, team.size)
    hardware.require_capturable(config.compile, device)
    budget = Budget.of(config, algo, device, team)
    budget.require(None, 1 if config.num_envs == "auto" else config.num_envs)
    team.connect(device)
    stop, opponent = StopRequest(), Opponent(config.opponent, modules.encoder)
    opened = opened_environments(config, algo, target, opponent, team, cluster, budget, lambda: stop.signal is not None)
    with seeded_generators(derive_seed(config.seed, "globals", team.rank)), opened as envs:
        budget.require(envs.whole, envs.whole.num_envs)
        algo = _suited(algo, config, envs).knowing(config.changes)
        with hardware.using_threads(1):  # orthogonal initialisation rounds differently at each thread count
            seed = derive_seed(config.seed, "weights")
            policy = build_policy(envs.whole, config.model, algo.design, seed, modules.encoder)
        if start is not None:
            require_same_spaces(start.spec, envs.spec, start.actor_groups)
            copy_weights(start, policy)
        policy.load_state_dict(team.lead(policy.state_dict))
        algo = algo.resolved_for(policy, config.steps)  # for all slots, so that it is the same for any team
        require_learning_settings_used(config, algo, policy, start if config.init else None)
        own = [weights for each in policy.encoders if isinstance(each, UserEncoder) for weights in each.parameters()]
        trained = sum(weights.numel() for weights in own if weights.requires_grad)
        Budget.of(config, algo, device, team).require(envs.whole, envs.whole.num_envs, own_weights=trained)
        policy.spec = envs.spec
        work = _workload(algo, policy, envs.whole.slots, config.steps, team.size)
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
        config = config.model_copy(update=team.lead(lambda: resolved))
        inline = envs.own if isinstance(envs.own, Env) else None
        evaluator = Evaluator(config, target, policy, inline) if config.eval_every and not team.rank else None

        hardware.keep_freed_memory()
        with hardware.using_threads(int(config.threads)):
            accel = Accelerator(device, config.precision, config.compile, algo.offloads, team)
            source = envs.source(config, policy, accel, work)
            taught = [find_teacher(algo.teacher, target, modules, policy, accel)] if isinstance(algo, BCConfig) else []
            algorithm = algorithm_class(policy.to(device), algo, accel, envs.seed, *taught)
            yield Loop(config, source, algorithm, accel, envs.whole.slots, stop, evaluator)


def initial_policy(config: RunConfig, modules: Modules) -> Policy | None:
    return None if config.init is None else load(config.init, modules={"encoder": modules.encoder})._policy


def _require_divisible(algorithm_class: type, algo: AlgoConfig, learners: int) -> None:
    if learners > 1 and not issubclass(algorithm_class, PPO | OffPolicy):
        raise ConfigError("With several learners, your own algorithm must be a subclass of hotlap.PPO.")
    if isinstance(algo, OffPolicyConfig) and algo.batch_size < learners:
        raise ConfigError(
            f"algo.batch_size={algo.batch_size} is a total, and leaves some of {learners} learners no row."
        )


def _suited(algo: AlgoConfig, config: RunConfig, envs: Environments) -> AlgoConfig:
    """With the defaults that depend on the environments, after checking that those fit the settings."""
    given, spec = algo.model_fields_set, envs.whole
    if config.num_envs not in ("auto", spec.num_envs):
        count, kind = (envs.workers, "workers") if envs.workers else (envs.team.size * envs.divided, "learners")
        over = f" over {count} {kind}" * (count > 1)
        raise ConfigError(
            f"num_envs={config.num_envs}, but the environment is already a batch of {spec.num_envs}{over}."
        )
    if spec.recorded and isinstance(algo, PPOConfig) and not isinstance(algo, BCConfig):
        raise ConfigError(
            "PPO learns from its own moves, not from recorded games. Use algo=bc or algo=dqn, or give the games "
            "to the first stage alone, as imitate.env.KEY=VALUE."
        )
    if "gamma" not in given and envs.agent_time_limit:
        # A value that looks far past the time limit is mostly guesswork, which agents learn to exploit.
        algo = algo.model_copy(update={"gamma": min(algo.gamma, max(0.9, 1 - 2.5 / envs.agent_time_limit))})
    if isinstance(algo, OffPolicyConfig) and config.num_envs == "auto" and "updates_per_step" not in given:
        added = max(1, envs.workers / algo.default_num_envs)  # workers must not thin out the updates
        algo = algo.model_copy(update={"updates_per_step": added * algo.updates_per_step})
    return algo


def _workload(algo: AlgoConfig, policy: Policy, slots: int, steps: int, learners: int) -> hardware.Workload:
    """Of one learner. slots: of all."""
    acts = algo.rollout_steps * math.ceil(steps / (algo.rollout_steps * slots))
    updates_per_act, rows = algo.updates(slots)
    multiplies, activations = row_cost(policy)
    return hardware.Workload(
        acts=acts,
        updates=round(acts * updates_per_act),
        rows=rows // learners,
        multiplies=multiplies,
        activations=activations,
        unrolled=algo.segment_length * len(policy.memories),
    )
