"""Turn whatever a user's factory returns into an `Env`."""

from collections.abc import Callable

import gymnasium
from gymnasium.vector import VectorEnv

from hotlap.envs.gym import GymEnvs, GymVectorEnv
from hotlap.envs.protocol import Env
from hotlap.errors import ConfigError


def adapt(make_env: Callable[[], object], copies: int) -> Env:
    """A single Gymnasium environment is made `copies` times; a batched one keeps its own size."""
    made = make_env()
    if isinstance(made, Env):
        return made
    if not isinstance(made, gymnasium.Env | VectorEnv):
        raise ConfigError(
            f"The factory returned a {type(made).__name__}. It must return a Gymnasium Env or VectorEnv, "
            "or a hotlap.Env."
        )
    opened: list = [made]
    try:
        if isinstance(made, VectorEnv):
            return GymVectorEnv(made)
        for _ in range(copies - 1):
            opened.append(make_env())
            if opened[-1].unwrapped is made.unwrapped:
                raise ConfigError("The factory returned the same environment twice. It must make a new one each time.")
        return GymEnvs(opened)
    except BaseException:
        for env in opened:
            env.close()
        raise
