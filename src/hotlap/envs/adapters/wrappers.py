"""Looking through the wrappers of an environment, and into the copies that a vector environment holds."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

# Where the wrappers of Gymnasium, PettingZoo, SuperSuit, Stable-Baselines3 and Isaac Lab keep what they wrap.
INNER = ("env", "aec_env", "par_env", "venv", "_env")

Result = TypeVar("Result")


def layers(env: Any) -> list[Any]:
    """List the environment and all that it wraps, from the outside in."""
    found: list[Any] = []
    while env is not None and all(env is not each for each in found):
        found.append(env)
        own = getattr(env, "__dict__", {})  # some wrappers pass every other name inwards
        env = next((own[name] for name in INNER if hasattr(own.get(name), "step")), None)
    return found


def in_each_copy(env: Any, function: Callable[[gymnasium.Env], Result]) -> list[Result]:
    """Call `function` on each copy in a SyncVectorEnv or AsyncVectorEnv, in its own process. Others have no copies."""
    core = getattr(env, "unwrapped", env)
    if isinstance(core, SyncVectorEnv):
        return [function(each) for each in core.envs]
    if isinstance(core, AsyncVectorEnv):
        core.set_attr("hotlap_visit", _visit)
        return list(core.call("hotlap_visit", function))
    return []


def _visit(function: Callable[[gymnasium.Env], Result]) -> Result:
    """An AsyncVectorEnv's worker calls attributes without passing its environment, so that is read from its frame."""
    return function(next(each for each in sys._getframe(1).f_locals.values() if isinstance(each, gymnasium.Env)))


def flattened_spaces(env: Any) -> list[spaces.Space]:
    """Return the observation spaces that Gymnasium's FlattenObservation merges into one array."""
    found = next(iter(in_each_copy(env, flattened_spaces)), [])
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.FlattenObservation):
            found.append(layer.env.observation_space)
        elif isinstance(layer, gymnasium.wrappers.vector.FlattenObservation):
            found.append(layer.env.single_observation_space)
    return found


def clipping_bounds(env: Any) -> spaces.Box | None:
    """Return the bounds that Gymnasium's ClipAction clips to, which it hides behind an unbounded action space.

    They don't count if a wrapper outside it may change the action first.
    """
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.ClipAction):
            return clipping_bounds(layer.env) or layer.env.action_space  # type: ignore[return-value]
        if isinstance(layer, gymnasium.wrappers.vector.ClipAction):
            return clipping_bounds(layer.env) or layer.env.single_action_space  # type: ignore[return-value]
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            each = in_each_copy(layer, clipping_bounds)
            return each[0] if all(bounds == each[0] for bounds in each) else None
        changes_actions = isinstance(layer, gymnasium.ActionWrapper | gymnasium.vector.VectorActionWrapper)
        step_is_from = getattr(getattr(type(layer), "step", None), "__module__", "")
        if changes_actions or not step_is_from.startswith("gymnasium."):
            break
    return None
