"""The adapter from EnvPool."""

from collections.abc import Callable
from typing import Any

from hotlap.envs.gym import GymVectorEnv
from hotlap.errors import ConfigError


class EnvPool(GymVectorEnv):
    """A pool takes its seed only when it is made, so each reset makes a new one."""

    def __init__(self, make_pool: Callable[[int], Any]) -> None:
        self._make_pool = make_pool
        super().__init__(make_pool(0))

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        self.close()
        self.wrapped = [self._make_pool(seed // 2)]  # EnvPool adds each slot's number, within 31 bits
        return self.wrapped[0].reset()


def require_lockstep(pool: Any) -> None:
    config = pool.config
    if config["batch_size"] != config["num_envs"] or config["max_num_players"] != 1:
        raise ConfigError("hotlap steps a whole EnvPool at once, with one player each. Leave batch_size unset.")
