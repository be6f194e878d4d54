"""Reinforcement learning in PyTorch, with whole training steps compiled.

The names in `__all__` are the public interface. Submodules are private, and change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hotlap.errors import ConfigError, GuardError, HotlapError, RunError

if TYPE_CHECKING:
    from hotlap.algos.bc import BCConfig
    from hotlap.algos.off_policy_config import DQNConfig, FastSACConfig, SACConfig
    from hotlap.algos.ppo import PPO, Minibatch
    from hotlap.algos.ppo_config import PPOConfig
    from hotlap.config.recipes import Recipe
    from hotlap.deploy.agent import Agent, load
    from hotlap.deploy.exporting import export
    from hotlap.envs.protocol import Env, Step
    from hotlap.envs.spec import ContinuousAction, DiscreteAction, Group, MultiDiscreteAction, Spec
    from hotlap.evaluation.scoring import evaluate
    from hotlap.nn.config import ModelConfig
    from hotlap.training.running import resume, train

# Imported on first use, so that `hotlap --help` doesn't wait for PyTorch.
_LAZY = {
    "algos.bc": ("BCConfig",),
    "algos.off_policy_config": ("DQNConfig", "FastSACConfig", "SACConfig"),
    "algos.ppo": ("PPO", "Minibatch"),
    "algos.ppo_config": ("PPOConfig",),
    "envs.protocol": ("Env", "Step"),
    "envs.spec": ("ContinuousAction", "DiscreteAction", "Group", "MultiDiscreteAction", "Spec"),
    "nn.config": ("ModelConfig",),
    "deploy.agent": ("Agent", "load"),
    "evaluation.scoring": ("evaluate",),
    "deploy.exporting": ("export",),
    "config.recipes": ("Recipe",),
    "training.running": ("resume", "train"),
}

__all__ = [
    "PPO",
    "Agent",
    "BCConfig",
    "ConfigError",
    "ContinuousAction",
    "DQNConfig",
    "DiscreteAction",
    "Env",
    "FastSACConfig",
    "Group",
    "GuardError",
    "HotlapError",
    "Minibatch",
    "ModelConfig",
    "MultiDiscreteAction",
    "PPOConfig",
    "Recipe",
    "RunError",
    "SACConfig",
    "Spec",
    "Step",
    "evaluate",
    "export",
    "load",
    "resume",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"hotlap.{module}"), name)
    raise AttributeError(f"module 'hotlap' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
