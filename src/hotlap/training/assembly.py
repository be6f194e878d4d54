"""Building one stage of a run: `assemble` is the list of what it is made of."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from hotlap.accel import hardware
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.gpus import gpu_switches
from hotlap.algos.registry import build_algorithm
from hotlap.config.idle import require_learning_settings_used
from hotlap.config.modules import Modules
from hotlap.config.run_config import PREVIOUS, RunConfig
from hotlap.config.targets import Target, evaluation_target
from hotlap.deploy.agent import load
from hotlap.distributed.cluster import Cluster
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.envs.goals.opening import opened_task
from hotlap.envs.spec import Spec, require_same_spaces
from hotlap.errors import ConfigError
from hotlap.evaluation.opponents import Opponent
from hotlap.evaluation.periodic import Evaluator
from hotlap.nn.policy import Policy, build_policy
from hotlap.nn.transfer import copy_weights
from hotlap.ops.global_generators import seeded_generators
from hotlap.ops.randomness import derive_seed
from hotlap.training.loop import Loop
from hotlap.training.memory import Budget, naming_what_to_lower, own_weights
from hotlap.training.recorded import RecordedLoop, Recording, measure_on_held_out_games, well_mixed
from hotlap.training.resolving import fit_algorithm, place, resolve
from hotlap.training.signals import StopRequest
from hotlap.training.sources import Environments, opened_environments, start_source
from hotlap.training.teaching import find_teacher


@contextmanager
def assemble(
    config: RunConfig,
    target: Target,
    modules: Modules,
    start: Policy | None = None,
    teacher: Policy | None = None,
    group: LearnerGroup = SINGLE_LEARNER,
    cluster: Cluster | None = None,
) -> Iterator[Loop]:
    """Build a loop that is ready to run. This writes nothing, so a mistake that it finds leaves no folder behind.

    Every learner calls this. `start` has the first weights, and `teacher` is what `algo.teacher=previous` names.
    """
    modules, stop = modules.of_stage(config), StopRequest()
    algorithm_class = modules.algorithm(config.algo)
    config = well_mixed(config.checked(algorithm_class))
    if config.data and config.algo.needs.goals:
        raise ConfigError(
            "algo.her relabels only episodes that the run plays itself, so it can't go with data. Train algo=bc on the "
            "data, and give that run to this one as init."
        )
    with ExitStack() as stack:
        stack.enter_context(naming_what_to_lower(config))

        # Where things go.
        placement = place(config, algorithm_class, group, cluster)
        budget = Budget.of(config, placement.device, group)
        budget.require(None, 1 if config.num_envs == "auto" else config.num_envs)
        group.connect(placement.device)
        stack.enter_context(seeded_generators(derive_seed(config.seed, "globals", group.rank)))

        # The environments, or the recorded data that takes their place.
        recording = (
            Recording(config, target) if config.data and (config.offline or config.algo.needs.uses_replay) else None
        )
        if recording and config.offline:
            envs = recording.as_environments(config, placement, target, group)
        else:
            opponent = Opponent(config.opponent, modules.encoder, league=config.league)
            envs = stack.enter_context(
                opened_environments(config, placement, target, opponent, group, cluster, budget, stop.is_requested)
            )
        budget.require(envs.whole, envs.whole.num_envs)
        config = fit_algorithm(config, placement, envs.whole, envs.agent_time_limit)

        # The policy, which is the last thing that any `auto` depends on.
        policy = _first_policy(config, modules, envs.whole, start, group)
        config = recording.fit(config, policy) if recording else config
        config = resolve(config, placement, target, policy, group, envs.inline)
        require_learning_settings_used(config, policy, start if config.init or config.branch else None)
        budget = Budget.of(config, config.device, group, recording.nbytes if recording else 0)
        budget.require(envs.whole, envs.whole.num_envs, own_weights=own_weights(policy))
        policy.spec = envs.spec

        # What evaluates, collects and learns.
        evaluator = _evaluator(config, target, modules, policy, envs) if config.eval_every and not group.rank else None
        hardware.keep_freed_memory()
        stack.enter_context(hardware.using_threads(int(config.threads)))
        if config.device == "cuda":
            stack.enter_context(gpu_switches(config.precision))
        accel = Accelerator(config.device, config.precision, config.compile, config.algo.needs.offloads, group)
        if recording and config.offline:
            source = recording.source(config, envs, policy, accel)
        else:
            source = start_source(config, placement, envs, policy, accel)
        needed = [find_teacher(config, target, modules, teacher, policy, accel)] if config.algo.needs.teacher else []
        algo = config.algo
        if algo.needs.goals:
            algo = algo.with_goals(stack.enter_context(opened_task(envs.inline, partial(target.opened, config.env))))
        algorithm = build_algorithm(algorithm_class, policy.to(config.device), algo, accel, envs.seed, *needed)
        loop = (RecordedLoop if recording or envs.whole.recorded else Loop)(
            config, source, algorithm, accel, envs.whole.slots, stop, evaluator
        )
        if recording and isinstance(loop, RecordedLoop):
            recording.attach(loop)
        elif isinstance(loop, RecordedLoop) and not group.rank:
            measure_on_held_out_games(loop, target)
        del recording  # Once replay has the data, nothing keeps a second copy.
        yield loop


def initial_policy(config: RunConfig, modules: Modules, previous: Policy | None = None) -> Policy | None:
    """Return the policy whose weights a stage starts from, if any. `previous` is of the stage before, or the origin."""
    if config.init == PREVIOUS or config.imitate or config.branch:
        return previous
    encoder = modules.of_stage(config).encoder
    return None if config.init is None else load(config.init, modules={"encoder": encoder})._policy


def untrained_teacher(config: RunConfig, target: Target, modules: Modules) -> Policy | None:
    """Return a policy of the shape that `algo.teacher=previous` would have, for timing a stage on its own."""
    previous = None
    for stage in config.earlier_stages().values() if config.teacher == PREVIOUS and not config.imitate else ():
        with assemble(stage.model_copy(update={"workers": 0}), target, modules, teacher=previous) as loop:
            previous = copy.deepcopy(loop.algorithm.policy)
    return previous


def _first_policy(config: RunConfig, modules: Modules, spec: Spec, start: Policy | None, group: LearnerGroup) -> Policy:
    with hardware.using_threads(1):  # Orthogonal initialisation rounds differently at each number of threads.
        seed = derive_seed(config.seed, "weights")
        policy = build_policy(spec, config.model, config.algo.networks, seed, modules.encoder)
    if start is not None:
        read_by_both = (name for name in start.groups if name in (*start.actor_groups, *policy.groups))
        require_same_spaces(start.spec, spec, read_by_both)
        copy_weights(start, policy, branching=config.branch is not None)
    policy.load_state_dict(group.broadcast(policy.state_dict))
    return policy


def _evaluator(config: RunConfig, trained: Target, modules: Modules, policy: Policy, envs: Environments) -> Evaluator:
    try:
        target, env = evaluation_target(config, trained, modules)
        # Another target may be of a kind that has no subprocesses.
        settings = {"env": env, "subprocesses": config.subprocesses and target is trained}
        return Evaluator(config.model_copy(update=settings), target, policy, envs.inline)
    except ConfigError as error:
        if config.eval_env is None:
            raise
        raise ConfigError(f"eval_env={config.eval_env}: {error}") from None
