"""Reinforcement learning in PyTorch, with whole training steps compiled.

The names in `__all__` and the module `hotlap.locomotion` are the public interface. Other submodules are private, and
change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hotlap.errors import ConfigError, GuardError, HotlapError, RunError
from hotlap.importing import quick_imports

if TYPE_CHECKING:
    from hotlap.accel.accelerator import Accelerator
    from hotlap.algos.base import Algorithm
    from hotlap.algos.bc import BCConfig
    from hotlap.algos.config import AlgorithmConfig, Needs
    from hotlap.algos.dqn import DQN
    from hotlap.algos.dqn_config import DQNConfig
    from hotlap.algos.iql import IQL, IQLConfig
    from hotlap.algos.off_policy import OffPolicy
    from hotlap.algos.off_policy_config import OffPolicyConfig
    from hotlap.algos.on_policy import OnPolicy, OnPolicyConfig
    from hotlap.algos.parts.adam import Adam
    from hotlap.algos.parts.anchor import ActionAnchor
    from hotlap.algos.parts.estimator import Outcomes
    from hotlap.algos.parts.target import TargetNetwork
    from hotlap.algos.parts.update import Update
    from hotlap.algos.ppo import PPO, Minibatch
    from hotlap.algos.ppo_config import PPOConfig
    from hotlap.algos.pqn import PQN, PQNConfig
    from hotlap.algos.sac import SAC
    from hotlap.algos.sac_config import FastSACConfig, SACConfig
    from hotlap.algos.schedule import Schedule
    from hotlap.algos.td3 import TD3, TD3Config
    from hotlap.analysis.checking import CheckReport, check
    from hotlap.analysis.profile_report import Profile
    from hotlap.analysis.profiling import profile
    from hotlap.analysis.reports.reporting import report
    from hotlap.config.recipes import ClosingScores, Recipe
    from hotlap.data.batch import Batch
    from hotlap.data.flat_rollout import Rows
    from hotlap.data.replay import Replay, Transitions
    from hotlap.deploy.agent import Agent, load
    from hotlap.deploy.exporting import export
    from hotlap.envs.mirror import Mirror, Reflection
    from hotlap.envs.protocol import Env, Step
    from hotlap.envs.spec import ContinuousAction, DiscreteAction, Group, MultiDiscreteAction, Spec
    from hotlap.envs.tensor.env import TensorEnv
    from hotlap.envs.tensor.noise import Noise
    from hotlap.evaluation.evaluating import compare, evaluate
    from hotlap.evaluation.playback import play
    from hotlap.experiments.sweeping import SweepResult, sweep
    from hotlap.experiments.training import resume, train
    from hotlap.nn.config import ModelConfig
    from hotlap.nn.critics import TwinCritic
    from hotlap.nn.heads.action_values import ActionValueHead
    from hotlap.nn.heads.bounded import DeterministicHead, SquashedHead
    from hotlap.nn.heads.stochastic import CategoricalHead, GaussianHead
    from hotlap.nn.networks import Networks
    from hotlap.nn.policy import Policy
    from hotlap.ops.randomness import RandomStream
    from hotlap.ops.returns import generalized_advantages
    from hotlap.training.callbacks import LiveRun

# Imported on first use, so that `hotlap --help` doesn't wait for PyTorch.
_LAZY = {
    "accel.accelerator": ("Accelerator",),
    "algos.base": ("Algorithm",),
    "algos.bc": ("BCConfig",),
    "algos.config": ("AlgorithmConfig", "Needs"),
    "algos.dqn": ("DQN",),
    "algos.dqn_config": ("DQNConfig",),
    "algos.iql": ("IQL", "IQLConfig"),
    "algos.off_policy": ("OffPolicy",),
    "algos.off_policy_config": ("OffPolicyConfig",),
    "algos.on_policy": ("OnPolicy", "OnPolicyConfig"),
    "algos.parts.adam": ("Adam",),
    "algos.parts.anchor": ("ActionAnchor",),
    "algos.parts.estimator": ("Outcomes",),
    "algos.parts.target": ("TargetNetwork",),
    "algos.parts.update": ("Update",),
    "algos.ppo": ("PPO", "Minibatch"),
    "algos.ppo_config": ("PPOConfig",),
    "algos.pqn": ("PQN", "PQNConfig"),
    "algos.sac": ("SAC",),
    "algos.sac_config": ("FastSACConfig", "SACConfig"),
    "algos.schedule": ("Schedule",),
    "algos.td3": ("TD3", "TD3Config"),
    "analysis.checking": ("CheckReport", "check"),
    "analysis.profile_report": ("Profile",),
    "analysis.profiling": ("profile",),
    "analysis.reports.reporting": ("report",),
    "config.recipes": ("ClosingScores", "Recipe"),
    "data.batch": ("Batch",),
    "data.flat_rollout": ("Rows",),
    "data.replay": ("Replay", "Transitions"),
    "deploy.agent": ("Agent", "load"),
    "deploy.exporting": ("export",),
    "envs.mirror": ("Mirror", "Reflection"),
    "envs.protocol": ("Env", "Step"),
    "envs.spec": ("ContinuousAction", "DiscreteAction", "Group", "MultiDiscreteAction", "Spec"),
    "envs.tensor.env": ("TensorEnv",),
    "envs.tensor.noise": ("Noise",),
    "evaluation.evaluating": ("compare", "evaluate"),
    "evaluation.playback": ("play",),
    "nn.config": ("ModelConfig",),
    "nn.critics": ("TwinCritic",),
    "nn.heads.action_values": ("ActionValueHead",),
    "nn.heads.bounded": ("DeterministicHead", "SquashedHead"),
    "nn.heads.stochastic": ("CategoricalHead", "GaussianHead"),
    "nn.networks": ("Networks",),
    "nn.policy": ("Policy",),
    "ops.randomness": ("RandomStream",),
    "ops.returns": ("generalized_advantages",),
    "training.callbacks": ("LiveRun",),
    "experiments.sweeping": ("SweepResult", "sweep"),
    "experiments.training": ("resume", "train"),
}

__all__ = [
    "DQN",
    "IQL",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "Accelerator",
    "ActionAnchor",
    "ActionValueHead",
    "Adam",
    "Agent",
    "Algorithm",
    "AlgorithmConfig",
    "BCConfig",
    "Batch",
    "CategoricalHead",
    "CheckReport",
    "ClosingScores",
    "ConfigError",
    "ContinuousAction",
    "DQNConfig",
    "DeterministicHead",
    "DiscreteAction",
    "Env",
    "FastSACConfig",
    "GaussianHead",
    "Group",
    "GuardError",
    "HotlapError",
    "IQLConfig",
    "LiveRun",
    "Minibatch",
    "Mirror",
    "ModelConfig",
    "MultiDiscreteAction",
    "Needs",
    "Networks",
    "Noise",
    "OffPolicy",
    "OffPolicyConfig",
    "OnPolicy",
    "OnPolicyConfig",
    "Outcomes",
    "PPOConfig",
    "PQNConfig",
    "Policy",
    "Profile",
    "RandomStream",
    "Recipe",
    "Reflection",
    "Replay",
    "Rows",
    "RunError",
    "SACConfig",
    "Schedule",
    "Spec",
    "SquashedHead",
    "Step",
    "SweepResult",
    "TD3Config",
    "TargetNetwork",
    "TensorEnv",
    "Transitions",
    "TwinCritic",
    "Update",
    "check",
    "compare",
    "evaluate",
    "export",
    "generalized_advantages",
    "load",
    "play",
    "profile",
    "report",
    "resume",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "locomotion":
        return importlib.import_module("hotlap.locomotion")
    for module, names in _LAZY.items():
        if name in names:
            with quick_imports():
                globals()[name] = getattr(importlib.import_module(f"hotlap.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'hotlap' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
