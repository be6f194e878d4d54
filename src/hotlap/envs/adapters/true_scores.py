"""The task's own returns, from a `RecordEpisodeStatistics` that lies beneath wrappers which change rewards or episodes.

The recorder is read directly, as a wrapper above it may drop its entry in `info`. Such a wrapper may also end the
learner's episode early. If the reset that follows reaches the recorder, as after a time limit, the task's episode has
ended too. If it doesn't, as after a lost life, the task's episode goes on.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from hotlap.envs.adapters.vector_copies import Replacement
from hotlap.envs.adapters.wrappers import in_each_copy

SCORE = "hotlap_score"  # the key of `info` for the return and length of the task's episode that has just ended
RUNNING = ("episode_returns", "episode_lengths", "prev_dones")
RECORDERS = (gymnasium.wrappers.RecordEpisodeStatistics, gymnasium.wrappers.vector.RecordEpisodeStatistics)


def recorders_in(env: Any) -> list[Any]:
    """List the `RecordEpisodeStatistics` among an environment's wrappers, from the outside in."""
    found = []
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        found += [env] if isinstance(env, RECORDERS) else []
        env = env.env
    return found


def recorded_keys(env: Any) -> set[str]:
    """Return the keys of `info` that recorders write. They are not logged a second time."""
    return {recorder._stats_key for recorder in recorders_in(env)}


def running_totals(env: Any) -> list[Any]:
    """Return what the recorders have summed of the episodes in progress, which a user's `state_dict` may leave out."""
    own = [{name: vars(each)[name] for name in RUNNING if name in vars(each)} for each in recorders_in(env)]
    return [own, in_each_copy(env, running_totals)]


def restore_totals(env: Any, totals: list[Any]) -> None:
    own, of_copies = totals
    for recorder, saved in zip(recorders_in(env), own, strict=False):  # The factory may have changed since.
        vars(recorder).update(saved)
    if any(each[0] for each in of_copies):
        env.unwrapped.set_attr("hotlap_totals", of_copies)
        in_each_copy(env, _restore_copy)


def _restore_copy(env: gymnasium.Env) -> None:
    restore_totals(env, env.get_wrapper_attr("hotlap_totals"))


class Scorekeeper:
    """Calls the `step` and `reset` of one environment, and adds SCORE to `info` when its innermost recorder has one."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.recorder, self._reported = recorders_in(env)[-1], False

    def step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        episodes = self.recorder.episode_count
        outcome = step(*arguments)
        if self.recorder.episode_count == episodes:
            self._reported = False
            return outcome
        self._reported = True
        return _with_score(outcome, self._last_score())

    def reset(self, reset: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        recorder, reported = self.recorder, self._reported
        episodes, started, so_far = recorder.episode_count, recorder.episode_start_time, self._score_so_far()
        outcome, self._reported = reset(*arguments, **keywords), False
        if reported:
            return outcome
        if recorder.episode_count != episodes:  # a wrapper's reset took a step, which was the episode's last
            return _with_score(outcome, self._last_score())
        return _with_score(outcome, so_far) if recorder.episode_start_time != started else outcome

    def _score_so_far(self) -> np.ndarray:
        return np.array([np.sum(self.recorder.episode_returns), self.recorder.episode_lengths], float)

    def _last_score(self) -> np.ndarray:
        if not self.recorder.return_queue:  # its buffer_length is 0
            return self._score_so_far()
        return np.array([np.sum(self.recorder.return_queue[-1]), self.recorder.length_queue[-1]], float)


def _with_score(outcome: Any, score: np.ndarray) -> Any:
    return (*outcome[:-1], {**(outcome[-1] or {}), SCORE: score}) if score[1] else outcome


class _Watched(Replacement):
    """Marks a method that keeps scores already, as a factory may return the same environment again."""


def keep_scores_of_copy(env: Any) -> None:
    """Make a copy within a SyncVectorEnv or AsyncVectorEnv give SCORE in its `info`."""
    if not isinstance(env.step, _Watched):
        keeper = Scorekeeper(env)
        env.step, env.reset = _Watched(keeper.step, env.step), _Watched(keeper.reset, env.reset)


def watch_vector_recorder(recorder: Any, scores: np.ndarray) -> None:
    """Have a vector recorder write into `scores` [2, slots] the return and length of each episode that it ends."""
    step, reset = (each.args[0] if isinstance(each, _Watched) else each for each in (recorder.step, recorder.reset))
    recorder.step = _Watched(_vector_step, step, recorder, scores)
    recorder.reset = _Watched(_vector_reset, reset, recorder, scores)


def _vector_step(step: Callable[..., Any], recorder: Any, scores: np.ndarray, actions: Any) -> Any:
    outcome = step(actions)
    if np.count_nonzero(ended := recorder.prev_dones):
        recorded = outcome[-1][recorder._stats_key]
        np.copyto(scores, [recorded["r"], recorded["l"]], where=ended)
    return outcome


def _vector_reset(
    reset: Callable[..., Any], recorder: Any, scores: np.ndarray, *arguments: Any, **keywords: Any
) -> Any:
    so_far, reported = np.array([recorder.episode_returns, recorder.episode_lengths]), recorder.prev_dones.copy()
    outcome = reset(*arguments, **keywords)
    if so_far.shape == scores.shape:  # Older releases of Gymnasium make these arrays at the first reset.
        np.copyto(scores, so_far, where=~reported & (recorder.episode_lengths < so_far[1]))
    return outcome
