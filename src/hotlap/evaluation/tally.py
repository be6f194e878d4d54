"""Adding up the episodes of an evaluation."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hotlap.envs.adapters.infos import PREFIX
from hotlap.envs.protocol import Env, Step
from hotlap.envs.tables import Tables
from hotlap.errors import RunError
from hotlap.evaluation.counting import EpisodeCounter
from hotlap.store.metrics import renamed

MAX_EPISODE_STEPS = 100_000


class Episode(NamedTuple):
    """The results of one episode. With several agents, each is the mean of theirs."""

    seed: int | None  # if it began from one of its own
    total: float  # the return
    length: float
    success: float
    metrics: dict[str, float]  # the mean of each over the steps that gave it


class Tally:
    """Sums returns, lengths and the environment's metrics over the episodes that count.

    With several agents, an episode's return is the mean of theirs, and lengths are those of single agents.

    Attributes:
        returns: Each episode's return, in the order in which they ended.
        judges_success: Whether the environment has said of any episode if it was a success.
        has_intervals: Whether the task's results, once they have been asked for, come with NAME_low and NAME_high.
    """

    def __init__(self) -> None:
        self.returns: list[float] = []
        self.judges_success = self.has_intervals = False
        self._by_env: list[list[Episode]] = []
        self._agent_episodes = self._steps = self._successes = 0.0
        self._of_learner = np.zeros(2)  # its rewards and episodes, where the task keeps a score of its own
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))  # count, total, total of squares

    def follow(self, env: Env, shares: list[int], seed: int | None = None) -> None:
        """Count the steps after a reset of `env`. `shares` has the number of episodes that count in each environment.

        `seed` is given if it alone starts the first environment's episode, and the next seeds those of the others.
        """
        self._seed = seed
        self._env, self._counter = env, EpisodeCounter(env.spec, np.array(shares))
        players = self._counter.players
        self._running = np.zeros((4, players))  # the return, agents' episodes, steps and successes of each player
        self._running_metrics: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, players)))  # count, total
        self._own: list[list[Episode]] = [[] for _ in shares]
        self._by_env += self._own

    @property
    def complete(self) -> bool:
        return self._counter.complete

    @property
    def episodes(self) -> list[Episode]:
        """The episodes of one environment after another, in an order that doesn't depend on how long they took."""
        return [episode for own in self._by_env for episode in own]

    def add(self, valid: np.ndarray, step: Step) -> None:
        """Count one step. `valid` [slots] marks the slots that really took it."""
        playing, done = episode_flags(valid, step)
        counted, ended = self._counter.advance(playing, done)
        success = np.zeros(len(valid))
        if step.success is not None:
            self.judges_success, success = True, np.where(done, step.success.numpy(force=True), 0)
        rewards, steps = step.reward.numpy(force=True), np.ones(len(valid))
        if step.episode_return is not None and step.episode_length is not None:
            self._of_learner += np.where(counted & valid, [rewards, _learner_done(step)], 0).sum(1, float)
            scores = [step.episode_return.numpy(force=True), step.episode_length.numpy(force=True)]
            rewards, steps = np.where(done, scores, 0)
        gains = np.where(counted, [rewards, done, steps, success], 0)
        self._running += gains.reshape(4, self._counter.players, -1).sum(2)
        self._add_metrics(step.metrics, counted & valid)
        if ended.any():
            self._finish(ended)
        ended[discarded(self._env)] = True  # the table's next game counts instead
        if ended.any():
            for running in (self._running, *self._running_metrics.values()):
                running[:, ended] = 0
        if self._counter.longest_wait > MAX_EPISODE_STEPS:
            raise RunError(
                f"An episode has not ended after {MAX_EPISODE_STEPS:,} steps. Give the environment a time limit."
            )

    def _add_metrics(self, metrics: Mapping[str, torch.Tensor], counted: np.ndarray) -> None:
        for name, tensor in metrics.items():
            if "/" not in name or name.startswith(PREFIX):  # Others are curves for training, such as reward terms.
                values = tensor.numpy(force=True).astype(float)
                given = counted & ~np.isnan(values)
                chosen = values[counted]
                self._sums[name] += np.count_nonzero(given), np.nansum(chosen), np.nansum(chosen**2)
                gains = np.array([given, np.where(given, values, 0)])
                self._running_metrics[name] += gains.reshape(2, self._counter.players, -1).sum(2)

    def _finish(self, ended: np.ndarray) -> None:
        """Keep the episodes of the players that `ended` [players] marks."""
        for player in np.flatnonzero(ended).tolist():
            total, agents, steps, successes = self._running[:, player].tolist()
            sums = {name: running[:, player].tolist() for name, running in self._running_metrics.items()}
            metrics = {name: summed / count for name, (count, summed) in sums.items() if count}
            number = player * len(self._own) // len(ended)  # of its environment
            seed = None if self._seed is None or self._own[number] else self._seed + number
            self._own[number].append(
                episode := Episode(seed, total / agents, steps / agents, successes / agents, metrics)
            )
            self.returns.append(episode.total)
            self._agent_episodes, self._steps = self._agent_episodes + agents, self._steps + steps
            self._successes += episode.success

    def results(self) -> dict[str, float]:
        own = {
            "episodes": len(self.returns),
            "return_mean": float(np.mean(self.returns)),
            "return_sem": standard_error(self.returns),
            "length_mean": self._steps / self._agent_episodes,
        }
        own |= {"success_rate": self._successes / len(self.returns)} if self.judges_success else {}
        rewards, episodes = self._of_learner.tolist()
        own |= {"learner_return_mean": rewards / episodes} if episodes else {}
        summary = self._env.summarize([[each.metrics for each in episodes] for episodes in self._by_env])
        if summary is not None:
            self.has_intervals = True
            return own | renamed(summary, own, "env/")
        return own | _task_results(self._sums, self._env, own)


def standard_error(values: Sequence[float] | np.ndarray) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def _task_results(sums: Mapping[str, np.ndarray], env: Env, own: Mapping[str, float]) -> dict[str, float]:
    """Return the means of the environment's metrics. One whose name hotlap uses too becomes `env/NAME`."""
    measured = {name: numbers for name, numbers in sums.items() if numbers[0]}
    if not isinstance(env, Tables):
        return {name: float(total / count) for name, (count, total, _) in renamed(measured, own, "env/").items()}
    results: dict[str, float] = {}
    taken = {*own, "deadlocks", *(f"{name.removesuffix('_mean')}_sem" for name in measured)}
    for name, (count, total, squares) in renamed(measured, taken, "env/").items():
        variance = max(squares - total**2 / count, 0) / max(count - 1, 1)  # each value is of one game, so independent
        error = {} if name.startswith(PREFIX) else {f"{name.removesuffix('_mean')}_sem": math.sqrt(variance / count)}
        results |= {name: float(total / count)} | renamed(error, own.keys() | results.keys(), "env/")
    return results | {"deadlocks": env.deadlocks}


def discarded(env: Env) -> list[int]:
    """Return the slots whose game was just abandoned, because the player to move had no legal action."""
    return [slot for slot, returns in env.endings if returns is None] if isinstance(env, Tables) else []


def episode_flags(valid: np.ndarray, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots for which the step belongs to an episode, and those whose episode it ended.

    Where the task keeps its own score, its episodes count, and one of those may end in the step that resets a slot.
    """
    if step.episode_length is None:
        return valid, _learner_done(step)
    done = step.episode_length.numpy(force=True) > 0
    return valid | done, done


def _learner_done(step: Step) -> np.ndarray:
    return (step.terminated | step.truncated).bool().numpy(force=True)
