"""Scoring an agent over whole episodes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pydantic import Field

from hotlap.accel.hardware import using_threads
from hotlap.accel.team import share_of
from hotlap.data.randomness import derive_seed
from hotlap.envs import guard
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import require_same_spaces
from hotlap.envs.tables import Tables
from hotlap.errors import RunError
from hotlap.nn.policy import Policy
from hotlap.run.agent import Agent, guarded_control, load, require_masks
from hotlap.run.folder import PathLike, RunFolder
from hotlap.run.metrics import renamed
from hotlap.run.modules import Modules
from hotlap.run.opponents import Opponent
from hotlap.run.overrides import as_tree, merge
from hotlap.run.quota import Quota
from hotlap.run.reopening import Reopening
from hotlap.settings import Count, Integer, Settings, validate

MAX_ENVS = 50
MAX_EPISODE_STEPS = 100_000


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
        reopening.inherited,
        target.evaluation,
        target.rendering(render_mode) if render_mode else {},
        trial.env,
    )
    opponent = Opponent(trial.opponent, agent._encoder, agent._policy)
    # One thread is plenty for a few rows, and leaves the cores to the simulator.
    with target.opened(settings, num_envs, opponent=opponent) as env, using_threads(1):
        require_same_spaces(agent._policy.spec, env.spec, agent._policy.actor_groups)
        yield env


def first_step(env: Env, trial: Trial) -> Step:
    return env.reset(derive_seed(trial.seed, "evaluation"))  # a stream apart from training's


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
        first[_discarded(env)] = True
        reward = {"reward": guard.blank_invalid(step.reward.cpu(), valid)}
        if not guard.verdict(reward):
            guard.explain(reward, count)
        yield valid.numpy(), step


def score(policy: Policy, env: Env, trial: Trial) -> dict[str, float]:
    """With several agents, an episode's return is the mean of theirs, and lengths are those of single agents."""
    steps, episodes = transitions(policy, env, first_step(env, trial)), trial.episodes
    # Each environment owes a fixed share. Taking whichever episodes end first would favour short ones.
    envs = env.spec.num_envs
    quota = Quota(env.spec, np.array([share_of(episodes, number, envs) for number in range(envs)]))
    running, lives, lengths = np.zeros(quota.players), np.zeros(quota.players, int), np.zeros(quota.players, int)
    returns: list[float] = []
    total_length = total_lives = 0
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))  # count, total, total of squares
    while not quota.met:
        valid, step = next(steps)
        done = episode_ends(step)
        counted, ended = quota.advance(valid, done)
        running += np.where(counted, step.reward.numpy(force=True), 0).reshape(quota.players, -1).sum(1, dtype=float)
        lives += (counted & done).reshape(quota.players, -1).sum(1)
        lengths += counted.reshape(quota.players, -1).sum(1)
        _add_metrics(sums, step.metrics, counted)
        returns += (running[ended] / lives[ended]).tolist()
        total_lives += int(lives[ended].sum())
        total_length += int(lengths[ended].sum())
        ended[_discarded(env)] = True  # the table's next game counts instead
        running[ended], lives[ended], lengths[ended] = 0, 0, 0
        if quota.longest_wait > MAX_EPISODE_STEPS:
            raise RunError(
                f"An episode has not ended after {MAX_EPISODE_STEPS:,} steps. Give the environment a time limit."
            )
    own = {
        "episodes": episodes,
        "return_mean": float(np.mean(returns)),
        "return_sem": float(np.std(returns, ddof=1)) / math.sqrt(episodes) if episodes > 1 else 0.0,
        "length_mean": total_length / total_lives,
    }
    return own | _task_results(sums, env, own)


def _task_results(sums: Mapping[str, np.ndarray], env: Env, own: Mapping[str, float]) -> dict[str, float]:
    """The means of the environment's metrics. One that has the name of a result of hotlap's becomes `env/NAME`."""
    measured = {name: numbers for name, numbers in sums.items() if numbers[0]}
    if not isinstance(env, Tables):
        return {name: float(total / count) for name, (count, total, _) in renamed(measured, own, "env/").items()}
    results: dict[str, float] = {}
    taken = {*own, "deadlocks", *(f"{name.removesuffix('_mean')}_sem" for name in measured)}
    for name, (count, total, squares) in renamed(measured, taken, "env/").items():
        variance = max(squares - total**2 / count, 0) / max(count - 1, 1)  # each value is of one game, so independent
        error = {f"{name.removesuffix('_mean')}_sem": math.sqrt(variance / count)}
        results |= {name: float(total / count)} | renamed(error, own.keys() | results.keys(), "env/")
    return results | {"deadlocks": env.deadlocks}


def _discarded(env: Env) -> list[int]:
    """The slots whose game has just deadlocked."""
    return [slot for slot, returns in env.endings if returns is None] if isinstance(env, Tables) else []


def episode_ends(step: Step) -> np.ndarray:
    return (step.terminated | step.truncated).bool().numpy(force=True)


def _add_metrics(sums: dict[str, np.ndarray], metrics: Mapping[str, torch.Tensor], counted: np.ndarray) -> None:
    for name, values in metrics.items():
        if "/" not in name:  # those are curves for training, such as the terms of a reward
            chosen = values.numpy(force=True)[counted].astype(float)
            sums[name] += np.count_nonzero(~np.isnan(chosen)), np.nansum(chosen), np.nansum(chosen**2)
