"""The built-in algorithms by name, and building any algorithm from its class."""

from typing import Any

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm
from hotlap.algos.bc import BC
from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.dqn import DQN
from hotlap.algos.iql import IQL
from hotlap.algos.plain import METHODS, PlainAlgorithm
from hotlap.algos.ppo import PPO
from hotlap.algos.pqn import PQN
from hotlap.algos.sac import SAC, FastSAC
from hotlap.algos.td3 import TD3
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy

DEFAULT, IMITATION = "ppo", "bc"
ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO, "sac": SAC, "fastsac": FastSAC, "td3": TD3, "dqn": DQN, "pqn": PQN, "bc": BC, "iql": IQL,
}  # fmt: skip
CONFIGS: dict[str, type[AlgorithmConfig]] = {name: kind.Config for name, kind in ALGORITHMS.items()}


def is_algorithm(code: object) -> bool:
    """Tell whether a user's class has what the loop calls."""
    return isinstance(code, type) and all(callable(getattr(code, name, None)) for name in METHODS)


def config_class(kind: type) -> type[AlgorithmConfig]:
    """Return the class of an algorithm's settings, or refuse what is no algorithm. A plain class has PPO's."""
    if not is_algorithm(kind):
        raise ConfigError(
            f"algo={getattr(kind, '__qualname__', kind)} is not an algorithm. It needs the methods "
            f"{', '.join(METHODS)}. Subclassing hotlap.PPO, hotlap.OffPolicy or hotlap.Algorithm gives them."
        )
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise ConfigError(
            f"algo={kind.__qualname__} lacks the methods that its base leaves to it: {', '.join(missing)}."
        )
    bases = [base for base in kind.__mro__ if issubclass(base, Algorithm) and base.__module__.startswith("hotlap.")]
    least = bases[0].Config if bases else AlgorithmConfig
    config = getattr(kind, "Config", CONFIGS[DEFAULT])
    if not (isinstance(config, type) and issubclass(config, least)):
        raise ConfigError(f"The `Config` of algo={kind.__qualname__} must be a subclass of hotlap.{least.__name__}.")
    return config


def family_of(kind: type) -> str | None:
    """Name the built-in algorithm whose settings this one's extend, so that a recipe's tuning for that applies."""
    names = {config: name for name, config in CONFIGS.items()}
    return next((names[base] for base in config_class(kind).__mro__ if base in names), None)


def allows_several_learners(kind: type) -> bool:
    return (kind if issubclass(kind, Algorithm) else PlainAlgorithm).several_learners


def build_algorithm(
    kind: type, policy: Policy, config: AlgorithmConfig, accel: Accelerator, seed: int, *needed: Any
) -> Algorithm:
    """Make the algorithm, from resolved settings. `needed` has what its `Needs` ask for, such as a teacher."""
    if issubclass(kind, Algorithm):
        return kind(policy, config, accel, seed, *needed)
    return PlainAlgorithm(kind, policy, config, accel, seed)
