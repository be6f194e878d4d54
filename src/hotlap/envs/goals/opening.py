"""Opening goal environments: those that collect, and the one whose methods a learner calls."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from hotlap.envs.adapters.gym import GymEnvs, GymVectorEnv
from hotlap.envs.adapters.subprocesses import SubprocessEnvs
from hotlap.envs.adapters.wrappers import layers
from hotlap.envs.calls import find_method
from hotlap.envs.goals.groups import ACHIEVED, DESIRED, WITHOUT, goal_groups
from hotlap.envs.goals.task import GoalTask
from hotlap.envs.protocol import Env
from hotlap.errors import ConfigError

Opener = Callable[[int], AbstractContextManager[Env]]  # It takes the number of copies.


@contextmanager
def opened_for_goals(open_some: Opener, num_envs: int) -> Iterator[Env]:
    """Open environments whose steps carry all that relabelling needs, or refuse them."""
    with open_some(num_envs) as env:
        groups = goal_groups(env.spec)
        if not isinstance(env, GymEnvs | GymVectorEnv):
            raise ConfigError(f"algo.her needs a Gymnasium Env or VectorEnv. {WITHOUT}")
        with _holder_of_methods(env) as holder:
            task = GoalTask(holder, env.observation_space)
            _require_neutral_wrappers(holder, task)
        env.keep_for_hindsight((*groups, *groups.values()), task.info_names)
        yield env


@contextmanager
def opened_task(inline: Env | None, open_some: Opener) -> Iterator[GoalTask]:
    """Give a learner the methods of its `inline` environment. If that is in other processes, it gets a spare one."""
    with ExitStack() as stack:
        env: Any = inline
        if env is None or isinstance(env, SubprocessEnvs):
            env = stack.enter_context(open_some(1))
            env.reset(0)  # The methods may read what the first reset sets.
        yield GoalTask(stack.enter_context(_holder_of_methods(env)), env.observation_space)


@contextmanager
def _holder_of_methods(env: GymEnvs | GymVectorEnv) -> Iterator[Any]:
    """Yield what has `compute_reward` in this process: the first copy, a VectorEnv itself, or a spare copy."""
    outer = env.wrapped[0]
    core = outer.unwrapped if find_method(outer, "compute_reward") is None else None
    if isinstance(core, AsyncVectorEnv):
        with closing(core.env_fns[0]()) as spare:
            spare.reset(seed=0)
            yield spare
    else:
        yield core.envs[0] if isinstance(core, SyncVectorEnv) else outer


def _require_neutral_wrappers(env: Any, task: GoalTask) -> None:
    """Try the wrappers above `compute_reward`, as a sparse task's steps would show a change only at a first success."""
    for layer in layers(env):
        if hasattr(type(layer), "compute_reward"):
            return
        changed = None
        with suppress(Exception):  # One that can't be tried on random values is left to the check of every step.
            if isinstance(layer, gymnasium.RewardWrapper):
                rewards = task.reward(*task.example_goals(), {}).tolist()
                changed = None if np.allclose([float(layer.reward(each)) for each in rewards], rewards) else "rewards"
            elif isinstance(layer, gymnasium.ObservationWrapper):
                changed = "goals" if _changes_goals(layer) else None
        if changed:
            raise ConfigError(
                f"algo.her would learn another task, as the wrapper {type(layer).__name__} changes the {changed} and "
                "compute_reward beneath it doesn't know. Leave it out, or give it a compute_reward of its own. hotlap "
                "normalises observations itself, and rewards with algo.normalize_reward."
            )


def _changes_goals(wrapper: gymnasium.ObservationWrapper) -> bool:
    space: Any = copy.deepcopy(wrapper.env.observation_space)
    space.seed(0)
    before = space.sample()
    after = wrapper.observation(copy.deepcopy(before))
    flat: Any = (
        [gymnasium.spaces.flatten(space[key], each[key]) for each in (before, after)] for key in (ACHIEVED, DESIRED)
    )
    return not all(np.allclose(*pair) for pair in flat)
