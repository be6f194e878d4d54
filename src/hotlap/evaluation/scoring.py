"""Scoring an agent over whole episodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pydantic import Field

from hotlap.accel.hardware import using_threads
from hotlap.config.modules import Modules
from hotlap.config.overrides import as_tree, merge
from hotlap.config.trust.reopening import Reopening
from hotlap.deploy.agent import Agent, guarded_control, load, require_masks
from hotlap.distributed.group import shard_size_of
from hotlap.envs import guard
from hotlap.envs.adapters.gym import GymVectorEnv
from hotlap.envs.global_generators import seed_generators, seeded_generators
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import require_same_spaces
from hotlap.evaluation.opponents import Opponent
from hotlap.evaluation.tally import Tally, discarded
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import derive_seed
from hotlap.settings import Count, Integer, Settings, validate
from hotlap.store.folder import PathLike, RunFolder

MAX_ENVS = 50


class Trial(Settings):
    """The settings that evaluation and play take."""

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
) -> dict[str, float]:
    """Mean results of the deterministic policy: `episodes`, `return_mean`, `return_sem`, `length_mean`, and the task's.

    `make_env` is any target but a YAML file, and defaults to the run's own. `env` overrides its `env.*` settings.
    `modules` is for a run folder with its own encoder, as in `load`. In a turn-based game, `opponent` is a bot, a run
    or `self`; by default it is the game's first bot.
    """
    trial = validate(Trial, as_tree({"episodes": episodes, "seed": seed, "env": env, "opponent": opponent}))
    if not isinstance(agent, Agent):
        agent = load_for_trial(agent, "last", modules, trial) if make_env is None else load(agent, modules=modules)
    return run_trial(agent, make_env, trial)


def load_for_trial(run: PathLike, checkpoint: str, modules: Any, trial: Trial) -> Agent:
    """Load a run with the encoder that it names, once both that and its target are known to be trusted."""
    reopening, given = Reopening(RunFolder.open(run), "eval"), Modules.given(modules)
    reopening.ask_target(trial.target, trial.env)
    reopening.ask_modules(given, ["encoder"])
    reopening.require_trust()
    return load(run, checkpoint=checkpoint, modules={"encoder": given.or_named_in(reopening.saved, "encoder").encoder})


def run_trial(agent: Agent, make_env: object, trial: Trial) -> dict[str, float]:
    with trial_env(agent, make_env, trial, min(trial.episodes, MAX_ENVS)) as env:
        return score(agent._policy, env, trial)


@contextmanager
def trial_env(
    agent: Agent, make_env: object, trial: Trial, num_envs: int, render_mode: str | None = None
) -> Iterator[Env]:
    reopening = Reopening(RunFolder(agent.folder), "eval")
    reopening.ask_target(trial.target if make_env is None else make_env, trial.env)
    target = reopening.target
    target.inputs = target.inputs.without({"env": trial.env, "opponent": trial.opponent})
    settings = merge(
        target.for_evaluation(reopening.inherited),
        target.rendering(render_mode) if render_mode else {},
        trial.env,
    )
    opponent = Opponent(trial.opponent, agent._encoder, agent._policy)
    opened = target.opened(settings, num_envs, opponent=opponent, scoring=True)
    # One thread is plenty for a few rows, and leaves the cores to the simulator.
    with seeded_generators(trial.seed), opened as env, using_threads(1):
        require_same_spaces(agent._policy.spec, env.spec, agent._policy.actor_groups)
        yield env


def first_step(env: Env, trial: Trial) -> Step:
    seed = derive_seed(trial.seed, "evaluation")  # a stream apart from training's
    seed_generators(seed)
    return env.reset(seed)


def transitions(policy: Policy, env: Env, step: Step) -> Iterator[tuple[np.ndarray, Step]]:
    """Act on from `step` without end, behind the guard. Yields which slots took a real step, and what came of it."""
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


def score(policy: Policy, env: Env, trial: Trial) -> dict[str, float]:
    """Play `trial.episodes` episodes, and return their mean results."""
    step, envs = first_step(env, trial), env.spec.num_envs
    # Each environment owes a fixed share. Taking whichever episodes end first would favour short ones.
    shared = Tally(env, [shard_size_of(trial.episodes, number, envs) for number in range(envs)])
    # Copies that have never differed are one environment played many times, so then the first owes every episode.
    alone = Tally(env, [trial.episodes] + [0] * (envs - 1))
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
