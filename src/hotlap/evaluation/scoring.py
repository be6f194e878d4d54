"""Scoring an agent over whole episodes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pydantic import Field

from hotlap.accel.hardware import using_threads
from hotlap.config.modules import Modules, by_role, take_modules
from hotlap.config.overrides import as_tree, merge
from hotlap.config.trust.reopening import Reopening
from hotlap.deploy.agent import Agent, guarded_control, load, require_masks
from hotlap.distributed.group import shard_size_of
from hotlap.envs import guard
from hotlap.envs.adapters.gym import GymVectorEnv
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import require_same_spaces
from hotlap.errors import ConfigError
from hotlap.evaluation.opponents import Opponent
from hotlap.evaluation.tally import Tally, discarded
from hotlap.nn.policy import Policy
from hotlap.ops.global_generators import seed_generators, seeded_generators
from hotlap.ops.randomness import derive_seed
from hotlap.settings import Count, Integer, Settings, validate
from hotlap.store.folder import PathLike, RunFolder

MAX_ENVS = 50


class EvalSettings(Settings):
    """The settings that `eval` and `play` take."""

    episodes: Count
    seed: Integer = Field(default=0, ge=0)
    env: dict[str, Any] = Field(default_factory=dict)
    opponent: str | None = None
    target: str | None = None  # in place of the run's


def evaluate(
    agent: Agent | PathLike,
    make_env: str | Callable[..., object] | None = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    env: Any = None,
    modules: Any = None,
    opponent: PathLike | None = None,
    checkpoint: str = "last",
) -> dict[str, float]:
    """Play whole episodes with the deterministic policy, and return their mean results.

    Args:
        agent: An agent or a run folder.
        make_env: The environment, as any target but a YAML file. By default it is the run's own.
        episodes: How many episodes to play.
        seed: The seed of the environments.
        env: Settings that override the run's `env.*`.
        modules: A run folder's own encoder, as in `load`.
        opponent: In a turn-based game, a bot, a run folder or `self`. By default it is the game's first bot.
        checkpoint: Which checkpoint of a run folder to use, `last` or `best`.

    Returns:
        `episodes`, `return_mean`, its standard error `return_sem`, `length_mean`, and the task's own metrics.
    """
    values = {"episodes": episodes, "seed": seed, "env": env, "opponent": opponent}
    return evaluate_run(agent, make_env, values, checkpoint, modules)


def evaluate_run(
    run: Agent | PathLike, make_env: object, values: Mapping[str, Any], checkpoint: str, modules: Any = None
) -> dict[str, float]:
    """Do the work of `evaluate`, with the settings in a dict, as the command line has them."""
    agent, settings = agent_and_settings(run, make_env, values, checkpoint, modules)
    return score_agent(agent, make_env, settings)


def agent_and_settings(
    run: Agent | PathLike, make_env: object, values: Mapping[str, Any], checkpoint: str, modules: Any
) -> tuple[Agent, EvalSettings]:
    """Check the settings and load the agent.

    The encoder that a run folder names is imported only once both it and the run's target are known to be trusted.
    """
    tree = as_tree(values)
    modules = by_role(modules) | take_modules(tree)
    settings = validate(EvalSettings, tree)
    if make_env is not None and settings.target is not None:
        raise ConfigError("The environment is given twice, as make_env and as target. Give one of them.")
    if isinstance(run, Agent):
        if checkpoint != "last":
            raise ConfigError(f"checkpoint='{checkpoint}' needs a run folder, as an agent has its weights already.")
        return run, settings
    if make_env is not None:
        return load(run, checkpoint=checkpoint, modules=modules), settings
    reopening, given = Reopening(RunFolder.open(run), "eval"), Modules.given(modules)
    reopening.ask_target(settings.target, settings.env)
    reopening.ask_modules(given, ["encoder"])
    reopening.require_trust()
    encoder = given.or_named_in(reopening.saved, "encoder").encoder
    return load(run, checkpoint=checkpoint, modules={"encoder": encoder}), settings


def score_agent(agent: Agent, make_env: object, settings: EvalSettings) -> dict[str, float]:
    """Make the environments, and score the agent in them."""
    with evaluation_env(agent, make_env, settings, min(settings.episodes, MAX_ENVS)) as env:
        return score(agent._policy, env, settings)


@contextmanager
def evaluation_env(
    agent: Agent, make_env: object, settings: EvalSettings, num_envs: int, render_mode: str | None = None
) -> Iterator[Env]:
    """Open the environment that the agent is to play in, with the global random generators seeded meanwhile."""
    reopening = Reopening(RunFolder(agent.folder), "eval")
    reopening.ask_target(settings.target if make_env is None else make_env, settings.env)
    target = reopening.target
    target.inputs = target.inputs.without({"env": settings.env, "opponent": settings.opponent})
    env_settings = merge(
        target.for_evaluation(reopening.inherited),
        target.rendering(render_mode) if render_mode else {},
        settings.env,
    )
    opponent = Opponent(settings.opponent, agent._encoder, agent._policy)
    opened = target.opened(env_settings, num_envs, opponent=opponent, scoring=True)
    # One thread is plenty for a few rows, and leaves the cores to the simulator.
    with seeded_generators(settings.seed), opened as env, using_threads(1):
        require_same_spaces(agent._policy.spec, env.spec, agent._policy.actor_groups)
        yield env


def first_step(env: Env, settings: EvalSettings) -> Step:
    """Reset the environment from a seed that training never uses."""
    seed = derive_seed(settings.seed, "evaluation")
    seed_generators(seed)
    return env.reset(seed)


def transitions(policy: Policy, env: Env, step: Step) -> Iterator[tuple[np.ndarray, Step]]:
    """Act from `step` on, without end. Yield each next step, after the flags [slots] of the slots that really took it.

    A non-finite observation, action or reward raises a `GuardError`.
    """
    count, state, first = 0, policy.initial_state(env.spec.slots), None
    while True:
        valid = step.valid.to("cpu", copy=True)
        obs = {name: guard.blank_invalid(step.obs[name].cpu(), valid) for name in policy.actor_groups}
        require_masks(policy.spec, step.action_mask is not None)
        mask = None if step.action_mask is None else step.action_mask.cpu().bool()
        control, state = guarded_control(policy, obs, state, first, mask, valid, count)
        step = guard.step_env(env, control, count + 1)
        count, first = count + 1, (step.terminated | step.truncated).cpu().bool() | ~valid
        first[discarded(env)] = True
        reward = {"reward": guard.blank_invalid(step.reward.cpu(), valid)}
        if not guard.verdict(reward):
            guard.explain(reward, count)
        yield valid.numpy(), step


def score(policy: Policy, env: Env, settings: EvalSettings) -> dict[str, float]:
    """Play `settings.episodes` episodes, and return their mean results."""
    step, envs = first_step(env, settings), env.spec.num_envs
    # Each environment plays a fixed share. Taking whichever episodes end first would favour short ones.
    shared = Tally(env, [shard_size_of(settings.episodes, number, envs) for number in range(envs)])
    # Copies that have never differed are one environment played many times, so then the first plays every episode.
    alone = Tally(env, [settings.episodes] + [0] * (envs - 1))
    alike = isinstance(env, GymVectorEnv) and envs > 1 and _slots_are_alike(step)
    steps = transitions(policy, env, step)
    while not (alone if alike else shared).complete:
        valid, step = next(steps)
        shared.add(valid, step)
        if alike := alike and _slots_are_alike(step):
            alone.add(valid, step)
    return (alone if alike else shared).results()


def _slots_are_alike(step: Step) -> bool:
    return all(torch.equal(values[1:], values[:-1]) for values in (step.reward, *step.obs.values()))
