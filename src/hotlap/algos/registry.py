"""The built-in algorithms by name."""

from typing import Any

from hotlap.algos.bc import BC, BCConfig
from hotlap.algos.config import AlgoConfig
from hotlap.algos.dqn import DQN
from hotlap.algos.off_policy_config import DQNConfig, FastSACConfig, SACConfig
from hotlap.algos.ppo import PPO
from hotlap.algos.ppo_config import PPOConfig
from hotlap.algos.sac import SAC

ALGORITHMS: dict[str, Any] = {"ppo": PPO, "sac": SAC, "fastsac": SAC, "dqn": DQN, "bc": BC}
CONFIGS: dict[str, type[AlgoConfig]] = {
    "ppo": PPOConfig,
    "sac": SACConfig,
    "fastsac": FastSACConfig,
    "dqn": DQNConfig,
    "bc": BCConfig,
}
