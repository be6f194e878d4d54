"""Preparing the copies inside Gymnasium's SyncVectorEnv and AsyncVectorEnv."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from hotlap.envs.adapters.mask_sources import MaskFinder


def prepare_copy(mask_width: int, same_step: bool, env: Any) -> bool:
    """Make a copy give its mask in `info`, and keep its last observation from being overwritten by its reset.

    Under same-step autoreset, Gymnasium hands that observation on without copying it. The methods are replaced on the
    instance, because an AsyncVectorEnv's worker can't be given a wrapper once it runs.
    """
    if not isinstance(env.step, Replacement):
        masks = MaskFinder(env, env.observation_space, env.action_space, mask_width)
        env.reset = Replacement(_reset, env.reset, masks)
        env.step = Replacement(_step, env.step, masks, same_step, False)
    return True


def keep_terminal_obs_of_copy(env: Any) -> None:
    """Make a prepared copy treat the last observation and mask of a termination as it does those of a time limit."""
    env.step = Replacement(_step, *env.step.args[:-1], True)


class Replacement(partial):
    """A function that stands in for one of an environment's methods, which is its first argument."""

    def __reduce__(self) -> tuple[Any, ...]:
        """An environment that copies itself, as to look ahead, gets a copy with its own plain methods."""
        return partial, (self.args[0],)


def _reset(reset: Callable[..., Any], masks: MaskFinder, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
    obs, info = reset(*arguments, **keywords)
    return obs, {**info, **masks.as_info(info)}


def _step(
    step: Callable[..., Any], masks: MaskFinder, same_step: bool, terminal: bool, *arguments: Any
) -> tuple[Any, ...]:
    obs, reward, terminated, truncated, info = step(*arguments)
    mask = masks.as_info(info, ask=terminal or not terminated)
    if same_step and (truncated or (terminal and terminated)):
        obs, mask = copy.deepcopy((obs, mask))
    return obs, reward, terminated, truncated, {**info, **mask} if mask else info
