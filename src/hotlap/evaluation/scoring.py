"""Playing whole episodes, to score them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from hotlap.accel.hardware import using_threads
from hotlap.config.idle import require_evaluation_settings_used
from hotlap.config.overrides import merge
from hotlap.config.targets import resolve_target
from hotlap.config.trust.reopening import Reopening
from hotlap.deploy.agent import Agent
from hotlap.distributed.group import shard_size_of
from hotlap.envs import guard
from hotlap.envs.adapters.base import Adapter
from hotlap.envs.adapters.chosen_episodes import ChosenEpisodes
from hotlap.envs.adapters.gym import GymEnvs, GymVectorEnv
from hotlap.envs.adapters.pettingzoo import ParallelEnvs
from hotlap.envs.adapters.slot_infos import SlotInfos
from hotlap.envs.protocol import Env, Step
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError, RunError
from hotlap.evaluation.entrants import Entrant
from hotlap.evaluation.opponents import Opponent
from hotlap.evaluation.players import Player
from hotlap.evaluation.scenarios import Scenario
from hotlap.evaluation.settings import EvalSettings
from hotlap.evaluation.tally import Tally, discarded
from hotlap.ops.global_generators import seed_generators, seeded_generators
from hotlap.ops.randomness import derive_seed
from hotlap.store.folder import RunFolder

MAX_ENVS = 50


def score_agent(agent: Agent, make_env: object, settings: EvalSettings) -> dict[str, float]:
    """Make the environments, and return the agent's mean results in them."""
    return score_entrant(Entrant.of(agent), make_env, settings).results()


def score_entrant(
    entrant: Entrant, make_env: object, settings: EvalSettings, scenarios: Sequence[Scenario] | None = None
) -> Tally:
    """Make the environments, and play the scenarios in them, or else `settings.episodes` episodes."""
    num_envs = min(settings.episodes, MAX_ENVS) if scenarios is None else 1
    with evaluation_env(entrant, make_env, settings, num_envs) as env:
        return score(entrant.player, env, settings) if scenarios is None else score_each(entrant.player, env, scenarios)


@contextmanager
def evaluation_env(
    entrant: Entrant, make_env: object, settings: EvalSettings, num_envs: int, render_mode: str | None = None
) -> Iterator[Env]:
    """Open the environment that the entrant is to play in, with the global random generators seeded meanwhile."""
    given = settings.target if make_env is None else make_env
    if entrant.folder is not None:
        reopening = Reopening(RunFolder(entrant.folder), "eval")
        reopening.ask_target(given, settings.env)
        target, inherited = reopening.target, reopening.inherited
    elif given is not None:
        target = resolve_target(given)
        inherited = target.settings.get("env", {})
    else:
        raise ConfigError(
            "A baseline, or a file outside its run folder, has no environment of its own. Give one: make_env in "
            "Python, or such as target=gym:CartPole-v1 on the command line."
        )
    target.inputs = target.inputs.without({"env": settings.env, "opponent": settings.opponent})
    require_evaluation_settings_used(target, settings.env, usual := target.for_evaluation(inherited))
    env_settings = merge(usual, target.rendering(render_mode) if render_mode else {}, settings.env)
    if settings.opponent == "self" and entrant.player.policy is None:
        raise ConfigError("opponent=self needs a run. Give a baseline or an exported file a bot or a run to play.")
    opponent = Opponent(settings.opponent, entrant.encoder, entrant.player.policy)
    opened = target.opened(env_settings, num_envs, opponent=opponent, scoring=True)
    # One thread is plenty for a few rows, and leaves the cores to the simulator.
    with seeded_generators(settings.seed), opened as env, using_threads(1):
        entrant.player.join(env)
        yield env


def first_seed(settings: EvalSettings) -> int:
    """Return the seed of the first environment, which training never uses. Each further copy takes the next."""
    return derive_seed(settings.seed, "evaluation")


def first_step(env: Env, seed: int) -> Step:
    seed_generators(seed)
    return env.reset(seed)


def transitions(player: Player, env: Env, step: Step) -> Iterator[tuple[np.ndarray, Step]]:
    """Act from `step` on, without end. Yield each next step, after the flags [slots] of the slots that really took it.

    A non-finite observation, action or reward raises a `GuardError`.
    """
    count, first, infos = 0, None, _slot_infos(env)
    while True:
        valid = step.valid.to("cpu", copy=True)
        step = guard.step_env(env, player.act(step, valid, first, count), count + 1)
        count, first = count + 1, (step.terminated | step.truncated).cpu().bool() | ~valid
        first[discarded(env)] = True
        reward = {"reward": guard.blank_invalid(step.reward.cpu(), valid)}
        if step.episode_return is not None and step.episode_length is not None:  # A wrapper may have hidden a NaN.
            reward["recorded return"] = guard.blank_invalid(step.episode_return, step.episode_length > 0).cpu()
        if not guard.verdict(reward):
            guard.explain(reward, count)
        numbers = {} if infos is None else infos.take()
        yield valid.numpy(), replace(step, metrics={**step.metrics, **numbers}) if numbers else step


def _slot_infos(env: Env) -> SlotInfos | None:
    """Have an adapter keep the numbers in each slot's `info`, from the next step on."""
    if not isinstance(env, Adapter):
        return None
    env.slot_infos = env.slot_infos or SlotInfos(env.spec.slots)
    env.slot_infos.take()
    return env.slot_infos


def score(player: Player, env: Env, settings: EvalSettings) -> Tally:
    """Play `settings.episodes` episodes, of which only each environment's first has a seed of its own."""
    envs, seed = env.spec.num_envs, first_seed(settings)
    # Each environment plays a fixed share. Taking whichever episodes end first would favour short ones.
    shares = [shard_size_of(settings.episodes, number, envs) for number in range(envs)]
    shared, alone = Tally(), Tally()
    if player.one_copy_at_a_time and envs > 1 and type(env) in (GymEnvs, ParallelEnvs):
        assert isinstance(env, GymEnvs | ParallelEnvs)
        for number, share in enumerate(shares):
            player.join(one := type(env)([env.wrapped[number]]))
            _play(player, one, first_step(one, seed + number), shared, [share], seed + number)
        return shared
    step = first_step(env, seed)
    shared.follow(env, shares, seed if isinstance(env, GymEnvs | ParallelEnvs) else None)
    # Copies that have never differed are one environment played many times, so then the first plays every episode.
    alone.follow(env, [settings.episodes] + [0] * (envs - 1))
    alike = isinstance(env, GymVectorEnv) and envs > 1 and _slots_are_alike(step)
    steps = transitions(player, env, step)
    while not (alone if alike else shared).complete:
        valid, step = next(steps)
        shared.add(valid, step)
        if alike := alike and _slots_are_alike(step):
            alone.add(valid, step)
    return alone if alike else shared


def score_each(player: Player, env: Env, scenarios: Sequence[Scenario]) -> Tally:
    """Play one episode from each scenario, in order. A batch is reset whole, and its first environment counts."""
    episodes, tally = ChosenEpisodes(env, any(each.options is not None for each in scenarios)), Tally()
    for number, scenario in enumerate(scenarios):
        _play(player, env, episodes.start(*scenario), tally, [1] + [0] * (env.spec.num_envs - 1), scenario.seed)
        if isinstance(env, Tables) and env.deadlocks:
            raise RunError(f"Episode {number}, with seed {scenario.seed}, met a deadlock, so it has no result.")
    return tally


def _play(player: Player, env: Env, step: Step, tally: Tally, shares: list[int], seed: int) -> None:
    tally.follow(env, shares, seed)
    steps = transitions(player, env, step)
    while not tally.complete:
        tally.add(*next(steps))


def _slots_are_alike(step: Step) -> bool:
    return all(torch.equal(values[1:], values[:-1]) for values in (step.reward, *step.obs.values()))
