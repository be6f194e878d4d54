"""The adapter from EnvPool."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hotlap.envs.adapters.gym import GymVectorEnv
from hotlap.errors import ConfigError

BOOKKEEPING = ("env_id", "players", "elapsed_step")


class EnvPool(GymVectorEnv):
    """A pool that hotlap makes. It takes its seed only when it is made, so each reset makes a new one."""

    bookkeeping = BOOKKEEPING

    def __init__(self, make_pool: Callable[[int], Any]) -> None:
        self._make_pool = make_pool
        with _quietly():
            super().__init__(make_pool(0))

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        self.close()
        with _quietly():
            self.wrapped = [self._make_pool(seed % (2**31 - self.spec.slots))]  # it adds each slot's number, in 31 bits
            return self.wrapped[0].reset()


class SeededPool(GymVectorEnv):
    """A pool from a user's factory, which keeps the seed that it was made with."""

    bookkeeping = BOOKKEEPING

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        return self.wrapped[0].reset()


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the warning that each new pool gives about the precision of its own spaces."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        yield


def is_pool(env: Any) -> bool:
    return type(env.unwrapped).__name__.endswith("EnvPool") and hasattr(env.unwrapped, "config")


def require_lockstep(pool: Any) -> None:
    config = pool.config
    if config["batch_size"] != config["num_envs"] or config["max_num_players"] != 1:
        raise ConfigError("hotlap steps a whole EnvPool at once, with one player each. Leave batch_size unset.")
