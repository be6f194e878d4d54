"""Turn whatever a user's factory returns into an `Env`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from hotlap.envs.adapters import rsl_rl
from hotlap.envs.adapters.aec import AECTables
from hotlap.envs.adapters.envpool import SeededPool, is_pool, require_lockstep
from hotlap.envs.adapters.gym import GymEnvs, GymVectorEnv
from hotlap.envs.adapters.pettingzoo import ParallelEnvs
from hotlap.envs.adapters.scoring_copies import is_from_a_library, were_made_alike
from hotlap.envs.adapters.statistics import refuse_learned_statistics
from hotlap.envs.adapters.subprocesses import SubprocessEnvs
from hotlap.envs.copies import describe_copy, further_copies
from hotlap.envs.protocol import Env
from hotlap.envs.tensor.env import TensorEnv, give_size
from hotlap.errors import ConfigError

ONLY_GYMNASIUM = "subprocesses=true is for a target that makes one Gymnasium Env, which this one does not."


def adapt(make_env: Callable[[], Any], copies: int, subprocesses: bool = False, scoring: bool = False) -> Env:
    """Call the factory, and return its environments as one `Env`.

    A single Gymnasium or PettingZoo environment is made `copies` times, a `TensorEnv` is given that size, and any other
    batch keeps its own. For `scoring`, only one copy of a user's own environment is kept, unless they differ.
    `scoring_copies` says why.
    """
    made = make_env()
    opened = [made]
    try:
        if isinstance(made, TensorEnv):
            give_size(made, copies)
        refuse_learned_statistics(made)
        single = isinstance(made, gymnasium.Env) and not isinstance(made, VectorEnv)
        if all(hasattr(made, name) for name in rsl_rl.INTERFACE):
            single = False
        elif not (single or isinstance(made, Env | VectorEnv) or _is_pettingzoo(made)):
            raise ConfigError(_not_an_environment(made))
        if single and getattr(_core(made), "num_envs", 1) != 1 and hasattr(_core(made), "single_action_space"):
            raise ConfigError(  # copies of a whole simulator would fill the device before failing
                "The factory returned a Gymnasium Env that is a batch itself. For Isaac Lab or mjlab, wrap it in their "
                "RslRlVecEnvWrapper; otherwise make it a gymnasium.vector.VectorEnv."
            )
        in_doubt = scoring and copies > 1 and (single or _is_pettingzoo(made)) and not is_from_a_library(made)
        if in_doubt and _core(second := make_env()) is not _core(made):
            opened.append(second)
            copies = 1 if were_made_alike(made, second) else copies
            if copies == 1 or subprocesses:
                opened.pop().close()
        if subprocesses:
            if not single:
                raise ConfigError(ONLY_GYMNASIUM)
            describe_copy(lambda: GymEnvs([made]).spec)
            opened.pop().close()  # first, as it may hold a port or a device
            return SubprocessEnvs(make_env, made, copies)
        if not (single or _is_pettingzoo(made)):
            return _batched(made)
        for _ in further_copies(copies + 1 - len(opened), lambda: _together([made], make_env).spec):
            if _core(another := make_env()) is _core(made):
                if not single:
                    break  # its agents are a batch already
                raise ConfigError("The factory returned the same environment twice. It must make a new one each time.")
            opened.append(another)
        return _together(opened, make_env)
    except BaseException:
        for env in opened:
            with suppress(Exception):  # it would hide the cause
                env.close()
        raise


def share_an_environment(first: Env, second: Env) -> bool:
    return _core(getattr(first, "wrapped", [first])[0]) is _core(getattr(second, "wrapped", [second])[0])


def _together(copies: list[Any], make_env: Callable[[], Any]) -> Env:
    if isinstance(copies[0], gymnasium.Env):
        return GymEnvs(copies)
    return AECTables(copies, make_env) if _is_pettingzoo(copies[0], ("AECEnv",)) else ParallelEnvs(copies)


def _batched(made: Any) -> Env:
    if isinstance(made, Env):
        return made
    if not isinstance(made, VectorEnv):
        return rsl_rl.RslRlEnv(made)
    if is_pool(made):
        require_lockstep(made.unwrapped)
        return SeededPool(made)
    return GymVectorEnv(made)


def _core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _is_pettingzoo(made: object, apis: tuple[str, ...] = ("ParallelEnv", "AECEnv")) -> bool:
    """Tell without importing PettingZoo, since whoever made one of its environments has imported it already."""
    return "pettingzoo" in sys.modules and any(
        isinstance(made, getattr(sys.modules["pettingzoo"], api)) for api in apis
    )


def _not_an_environment(made: object) -> str:
    return (
        f"The factory returned a {type(made).__name__}. It must return a Gymnasium Env or VectorEnv, "
        "a PettingZoo ParallelEnv or AECEnv, an rsl_rl VecEnv, a hotlap.TensorEnv or a hotlap.Env."
    )
