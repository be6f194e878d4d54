"""Refuses a setting that the user changed and that would have no effect. Each algorithm lists its own such settings."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from hotlap.config.changes import changed_keys
from hotlap.config.imports import with_functions_named
from hotlap.config.overrides import merge
from hotlap.config.run_config import LEAGUE, RunConfig
from hotlap.config.targets import RecipeTarget, Target
from hotlap.distributed.learners import torchrun_world_size
from hotlap.envs.spec import ContinuousAction
from hotlap.errors import ConfigError
from hotlap.nn.encoders.cnn import CNN
from hotlap.nn.encoders.resnet import ResNet
from hotlap.nn.encoders.sets import SetEncoder
from hotlap.nn.heads.bounded import FIRST_LOG_STD_RANGE
from hotlap.nn.inputs import ImageInput
from hotlap.nn.policy import Policy
from hotlap.settings import Idle, idle_unless, validate


def require_run_settings_used(config: RunConfig) -> None:
    """Refuse the idle settings that can be judged before there is an environment."""
    group = config.learners > 1 or torchrun_world_size() > 1
    # A cluster has a collector unless it is there for the learners.
    collectors = config.workers or (config.cluster and not (config.cluster_learners and group))
    _refuse(
        config,
        idle_unless(config.eval_every or config.eval_env, "eval_episodes", "it needs eval_every")
        | idle_unless(config.workers or config.cluster, "worker_cores", "it needs workers")
        | idle_unless(collectors, "worker_gpus worker_device worker_timeout max_restarts", "it needs workers")
        | idle_unless(group, "learner_timeout cluster_learners", "it needs learners above 1")
        | idle_unless(config.cluster, "cluster_learners cluster_timeout max_restarts", "it needs cluster")
        | idle_unless(config.has_start, "algo.anchor", "it needs the first weights of init or imitate, or of branch")
        | idle_unless(config.opponent == LEAGUE, "league.every league.size", "it needs opponent=league")
        | idle_unless(config.branch, "keep_replay", "it needs branch"),
    )


def require_task_settings_used(
    kind: type[BaseModel], config: RunConfig, given: Mapping[str, Any], beneath: Mapping[str, Any]
) -> None:
    """Refuse the `env.*` settings that the `idle` method of a recipe's config class, `kind`, calls idle.

    `given` has those that the user named, and `beneath` those of the recipe and of a saved run.
    """
    if not hasattr(kind, "idle"):
        return
    task: Any = validate(kind, config.env, "env.")
    if changes := {key: f"env.{key}" for key in changed_keys(task, given, beneath)}:
        _refuse(config.with_changes(changes), task.idle() | _unread(task, config))


def require_evaluation_settings_used(target: Target, given: Mapping[str, Any], beneath: Mapping[str, Any]) -> None:
    """Refuse the idle `env.*` settings that an evaluation is `given`, or it would score another task than asked."""
    if isinstance(target, RecipeTarget) and hasattr(target.env_config, "idle"):
        given = with_functions_named(dict(given))
        task: Any = validate(target.env_config, merge(beneath, given), "env.")
        _refuse_changes({key: f"env.{key}" for key in changed_keys(task, given, beneath)}, task.idle())


def _unread(task: Any, config: RunConfig) -> Idle:
    """Return the task's settings that only add to groups which no network reads. Its `idle_given` method knows them."""
    actor, critic = config.model.actor_groups, config.model.critic_groups
    others_read = config.stage or config.imitate or config.algo.needs.teacher  # A teacher or another stage may.
    if others_read or not (actor and critic and hasattr(task, "idle_given")):
        return {}
    return task.idle_given({*actor, *critic})


def require_learning_settings_used(config: RunConfig, policy: Policy, start: Policy | None) -> None:
    """Refuse the idle settings of a resolved config that depend on its spaces. `start` is what `init` names."""
    idle = {f"algo.{key}": reason for key, reason in config.algo.idle(policy, start).items()}
    idle |= {f"model.{key}": reason for key, reason in (_layers(policy, start) | _encoders(policy)).items()}
    idle |= idle_unless(not config.algo.needs.own_actions, "keep_replay", "the algorithm learns from no replay buffer")
    if config.offline:
        acting = "workers worker_cores worker_gpus worker_device worker_timeout max_restarts opponent algo.warmup_steps"
        acting += " cluster cluster_timeout" * (not config.cluster_learners)
        _refuse(config, idle_unless(False, acting, "the run learns only from data, and never acts"))
    holds_out = config.offline or config.imitates_data or policy.spec.recorded or config.imitation_env.get("logs")
    idle |= idle_unless(holds_out, "held_out", "it needs data, and algo=bc or algo=iql")
    _refuse(config, idle | idle_unless(not policy.spec.recorded, "opponent", "recorded games fill every seat"))


def _refuse(config: RunConfig, idle: Idle) -> None:
    _refuse_changes(config.changes, idle)


def _refuse_changes(changes: Mapping[str, str], idle: Idle) -> None:
    if problems := [f"{typed} has no effect, as {idle[key]}." for key, typed in changes.items() if key in idle]:
        raise ConfigError("\n".join(problems))


def _layers(policy: Policy, start: Policy | None) -> Idle:
    model, networks = policy.config, policy.networks
    layers = model.hidden or model.critic_widths
    pools = any(isinstance(encoder, SetEncoder) for encoder in policy.encoders)
    continuous = any(isinstance(part, ContinuousAction) for part in policy.spec.action_parts.values())
    low, high = map(math.exp, FIRST_LOG_STD_RANGE)
    return (
        idle_unless(layers or pools, "activation", "model.hidden has no layer")
        | idle_unless(layers, "layer_norm", "model.hidden has no layer")
        | idle_unless(model.memory != "none", "memory_size", "it needs model.memory")
        | idle_unless(networks.critic != "none", "shared", "the algorithm has only one network")
        | idle_unless(networks.head != "deterministic", "initial_std", "the algorithm sets the noise itself")
        | idle_unless(
            networks.head != "squashed" or low <= model.initial_std <= high,
            "initial_std",
            f"SAC starts with a spread from {low:.4f} to {high:.2f}",
        )
        | idle_unless(start is None, "initial_std", "branch or init copies the spread of that run")
        # Settings that are carried over from other libraries state their default of 1 for every kind of action.
        | idle_unless(continuous or model.initial_std == 1, "initial_std", "it needs continuous actions")
    )


def _encoders(policy: Policy) -> Idle:
    model, read = policy.config, set(policy.groups)
    kinds = set(map(type, policy.encoders))
    images, sets = set(model.cnn.groups or ()), set(model.sets.groups or ())
    own, both = set(model.encoder_groups or ()), set(policy.actor_groups) & set(policy.critic_groups)
    shareable = (own and own <= both) or (both - own) & {*images, *sets, *model.resnet.groups}
    channels = any(isinstance(each, ImageInput) and len(each.shape) > 2 for each in policy.inputs)
    unread = "it names a group that neither actor nor critic reads"
    return (
        idle_unless(shareable, "share_encoders", "actor and critic read no group through the same kind of encoder")
        | idle_unless(not model.shared, "share_encoders", "actor and critic are one network")
        | idle_unless(CNN in kinds, "cnn.layers cnn.features cnn.activation cnn.layer_norm", "no CNN reads an image")
        | idle_unless(channels, "cnn.channels", "no image with channels is read")
        | idle_unless(images.isdisjoint(model.resnet.groups), "cnn.groups", "model.resnet.groups has the same group")
        | idle_unless(images <= read, "cnn.groups", unread)
        | idle_unless(model.sets.hidden, "sets.activation sets.layer_norm", "model.sets.hidden has no layer")
        | idle_unless(
            SetEncoder in kinds,
            "sets.hidden sets.features sets.activation sets.layer_norm",
            "no set encoder reads a group",
        )
        | idle_unless(sets <= read, "sets.groups", unread)
        | idle_unless(model.sets.types.keys() <= read, "sets.types", unread)
        | idle_unless(model.sets.dropout.keys() <= read, "sets.dropout", unread)
        | idle_unless(
            ResNet in kinds,
            "resnet.groups resnet.blocks resnet.channels resnet.features",
            "no residual network reads a group",
        )
        | idle_unless(set(model.resnet.groups) <= read, "resnet.groups", unread)
    )
