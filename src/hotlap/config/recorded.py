"""The settings of a new run that follow from its `data`, and the refusal of an algorithm that can't use that."""

from collections.abc import Mapping
from typing import Any

from hotlap.config.inputs import value_at
from hotlap.config.run_config import EVALUATIONS, NO_TARGET, RunConfig
from hotlap.config.targets import Target
from hotlap.errors import ConfigError

# A run that has first weights and a full replay buffer has nothing to gain from playing at random.
WARM_START = {"warmup_steps": 0, "epsilon_start": 0.1}


def with_data_settled(config: RunConfig, target: Target, given: Mapping[str, Any]) -> RunConfig:
    """Check one stage's use of `data`, and fill in the defaults that it changes. `given` has the user's settings."""
    if problem := _why_unused(config):
        if given.get("data") is not None:
            raise ConfigError(problem)
        config = config.model_copy(update={"data": None})  # It was a recipe's, or the old run's of a branch.
    if config.algo.needs.offline and config.data is None:
        raise ConfigError(
            f"algo={config.algo.name} learns only from recorded episodes. Give them as data=FILE.npz or "
            "data=minari:ID, or use algo=sac to learn by acting."
        )
    if target.name == NO_TARGET:
        _require_no_simulator(config)
    elif config.offline and config.eval_every is None and "eval_every" not in given:
        config = config.model_copy(update={"eval_every": max(1, config.steps // EVALUATIONS)})
    if config.offline or (config.data and (config.init or config.imitate)):
        keys = [key for key in WARM_START if hasattr(config.algo, key) and value_at(given, f"algo.{key}") is None]
        algo = config.algo.model_copy(update={key: WARM_START[key] for key in keys})
        config = config.model_copy(update={"algo": algo})
    return config


def _why_unused(config: RunConfig) -> str | None:
    if config.data is None or config.imitates_data:
        return None
    if config.offline and config.algo.needs.teacher and config.teacher is not None:
        return "Imitation takes its labels from data or from algo.teacher. Give one of them."
    if config.offline or config.algo.needs.uses_replay:
        return None
    return (
        f"algo={config.algo.name} learns from its own actions, so it can't use data. algo=bc and algo=iql learn from "
        "data alone, sac, td3 and dqn fill their replay with it, and imitate=on with no teacher first clones it."
    )


def _require_no_simulator(config: RunConfig) -> None:
    if config.data is None:
        raise ConfigError(
            "Give a target, such as gym:CartPole-v1, or recorded episodes, as in algo=bc data=FILE.npz. "
            "`hotlap list` shows the recipes."
        )
    if not config.offline:
        raise ConfigError(
            f"algo={config.algo.name} acts in an environment, so it needs a target. algo=iql and algo=bc learn from "
            "data alone."
        )
    if config.env or config.subprocesses:
        raise ConfigError(f"{'env.*' if config.env else 'subprocesses'} has no effect, as the run has no target.")
    if config.eval_every and not config.eval_env:
        raise ConfigError("Evaluating, as eval_every and a sweep do, needs an environment. Give a target or eval_env.")
