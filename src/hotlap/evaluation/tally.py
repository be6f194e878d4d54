"""Adding up the episodes of an evaluation."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from hotlap.envs.protocol import Env, Step
from hotlap.envs.tables import Tables
from hotlap.errors import RunError
from hotlap.evaluation.counting import EpisodeCounter
from hotlap.store.metrics import renamed

MAX_EPISODE_STEPS = 100_000


class Tally:
    """Sums returns, lengths and the environment's metrics over the episodes that count.

    With several agents, an episode's return is the mean of theirs, and lengths are those of single agents.
    """

    def __init__(self, env: Env, shares: list[int]) -> None:
        """`shares` has the number of episodes that count in each environment."""
        self._env, self._counter, self._episodes = env, EpisodeCounter(env.spec, np.array(shares)), sum(shares)
        self._running = np.zeros((3, self._counter.players))  # the return, agents' episodes and steps of each player
        self._returns: list[float] = []
        self._agent_episodes = self._steps = 0.0
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))  # count, total, total of squares

    @property
    def complete(self) -> bool:
        return self._counter.complete

    def add(self, valid: np.ndarray, step: Step) -> None:
        """Count one step. `valid` [slots] marks the slots that really took it."""
        done = episode_ends(step)
        counted, ended = self._counter.advance(valid, done)
        gains = np.array([np.where(counted, step.reward.numpy(force=True), 0), counted & done, counted], float)
        self._running += gains.reshape(3, self._counter.players, -1).sum(2)
        _add_metrics(self._sums, step.metrics, counted)
        ended_returns, agent_episodes, steps = self._running[:, ended]
        self._returns += (ended_returns / agent_episodes).tolist()
        self._agent_episodes, self._steps = self._agent_episodes + agent_episodes.sum(), self._steps + steps.sum()
        ended[discarded(self._env)] = True  # the table's next game counts instead
        self._running[:, ended] = 0
        if self._counter.longest_wait > MAX_EPISODE_STEPS:
            raise RunError(
                f"An episode has not ended after {MAX_EPISODE_STEPS:,} steps. Give the environment a time limit."
            )

    def results(self) -> dict[str, float]:
        episodes = self._episodes
        own = {
            "episodes": episodes,
            "return_mean": float(np.mean(self._returns)),
            "return_sem": float(np.std(self._returns, ddof=1)) / math.sqrt(episodes) if episodes > 1 else 0.0,
            "length_mean": float(self._steps / self._agent_episodes),
        }
        return own | _task_results(self._sums, self._env, own)


def _task_results(sums: Mapping[str, np.ndarray], env: Env, own: Mapping[str, float]) -> dict[str, float]:
    """Return the means of the environment's metrics. One whose name hotlap uses too becomes `env/NAME`."""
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


def discarded(env: Env) -> list[int]:
    """Return the slots whose game was just abandoned, because the player to move had no legal action."""
    return [slot for slot, returns in env.endings if returns is None] if isinstance(env, Tables) else []


def episode_ends(step: Step) -> np.ndarray:
    return (step.terminated | step.truncated).bool().numpy(force=True)


def _add_metrics(sums: dict[str, np.ndarray], metrics: Mapping[str, torch.Tensor], counted: np.ndarray) -> None:
    for name, values in metrics.items():
        if "/" not in name:  # those are curves for training, such as the terms of a reward
            chosen = values.numpy(force=True)[counted].astype(float)
            sums[name] += np.count_nonzero(~np.isnan(chosen)), np.nansum(chosen), np.nansum(chosen**2)
