"""The adapter from rsl_rl's `VecEnv`, which Isaac Lab and mjlab speak. Tensors stay on the environment's device."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.adapters.base import saved_state
from hotlap.envs.adapters.wrappers import layers
from hotlap.envs.calls import call_each
from hotlap.envs.layouts import Layout, parts_of
from hotlap.envs.protocol import Env, Observations, Step
from hotlap.envs.spaces import is_image
from hotlap.envs.spec import CLIPS, PRIVILEGED_NAME, Group, Spec, clipped_to
from hotlap.errors import ConfigError, RunError

INTERFACE = ("get_observations", "step", "num_envs", "num_actions")
ACTOR = ("actor", "policy")  # the groups that rsl_rl gives its actor by default, in order of preference
PRIVILEGED = ("critic", "privileged", "teacher", "rnd_state")
STEP_COUNTER = "common_step_counter"  # the curricula of Isaac Lab, mjlab and legged_gym follow it


class RslRlEnv(Env):
    """A `VecEnv`. As in rsl_rl's runner, it is never reset: it is made ready, and restarts its own episodes."""

    def __init__(self, env: Any) -> None:
        self.wrapped, self._device = [env], getattr(env, "device", "cpu")
        self._core = getattr(env, "unwrapped", env)
        given = env.get_observations()
        self._layout = _layout(given, "") if isinstance(given, Mapping) else "policy"
        obs = parts_of(self._layout, given)
        if not obs or not all(isinstance(values, Tensor) for values in obs.values()):
            raise ConfigError(
                "get_observations must return a TensorDict, or a dict of tensors, as in rsl_rl 3 or later."
            )
        actor = next((name for name in ACTOR if isinstance(self._layout, dict) and name in self._layout), None)
        self._layers = layers(env)
        if all(self._core is not each for each in self._layers):
            self._layers.append(self._core)
        limit, step_seconds = self._action_limit(), getattr(self._core, "step_dt", None)
        deployment: dict[str, Any] = {"control_hz": 1 / float(step_seconds)} if step_seconds else {}
        self.spec = Spec(
            slots=env.num_envs,
            observations={name: _group(name, values, actor) for name, values in obs.items()},
            action=clipped_to(-limit, limit),
            observation_layout=self._layout,
            deployment=deployment | ({CLIPS: True} if np.isfinite(limit).any() else {}),
        )
        self._obs: Observations = {}
        self.simulates_on = torch.device(self._device).type
        # For these groups, the observation before a time-out stands in for the final one, as it does in rsl_rl.
        self.stand_ins = set(obs)
        self._valid = torch.ones(env.num_envs, dtype=torch.bool, device=self._device)

    def _action_limit(self) -> np.ndarray:
        """Return the size [actions] that the environment clips each action to, or infinity."""
        limit = np.full(self.wrapped[0].num_actions, np.inf)
        for layer in self._layers:
            if (clip := getattr(layer, "clip_actions", None)) is not None and not isinstance(clip, bool):
                limit = np.minimum(limit, torch.as_tensor(clip, dtype=torch.float64).numpy(force=True).ravel())
        return limit

    def stagger(self, seed: int) -> Tensor | None:
        """Put each episode's clock forward at random, so that they don't all time out together.

        Returns which episodes [slots] that has shortened, or None if the environment has no such clock.
        """
        (env,) = self.wrapped
        clock, limit = getattr(env, "episode_length_buf", None), getattr(env, "max_episode_length", None)
        if not isinstance(clock, Tensor) or limit is None or not torch.as_tensor(limit).isfinite().all():
            return None
        share = torch.rand(clock.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        clock.copy_((share * torch.as_tensor(limit).cpu()).floor())
        with suppress(AttributeError):  # a wrapper's property may have given a copy, or may have no setter
            env.episode_length_buf = clock
        return clock.flatten() > 0

    def counters(self) -> dict[str, Any]:
        """Return the step counters that curricula and timed events follow. An inner layer's outrank a wrapper's."""
        return {
            name: value
            for layer in self._layers
            for name, value in _attributes(layer).items()
            if name.endswith("_counter") and (isinstance(value, int | np.integer) or getattr(value, "shape", 0) == ())
        }

    def restore_counters(self, saved: Mapping[str, Any] | None, steps: int) -> None:
        """Set the counters. If none were saved, as after a change of workers, the main one follows from `steps`."""
        now = self.counters()
        if saved is None:
            saved = {STEP_COUNTER: now[STEP_COUNTER] + steps} if STEP_COUNTER in now else {}
        for name in saved.keys() & now.keys():
            owner = next(layer for layer in reversed(self._layers) if name in _attributes(layer))
            setattr(owner, name, saved[name].to(now[name]) if isinstance(saved[name], Tensor) else saved[name])

    def reset(self, seed: int) -> Step:
        (env,) = self.wrapped
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        self._obs = self._groups(env.get_observations())
        return Step.first(self._obs)

    def step(self, action: Tensor) -> Step:
        final = {name: values.clone() if name in self.stand_ins else values for name, values in self._obs.items()}
        outcome = self.wrapped[0].step(action.to(self._device))
        if len(outcome) != 4:
            raise RunError(
                "A VecEnv's step must return four values, as in rsl_rl 3 or later: obs, rewards, dones, extras."
            )
        obs, reward, done, extras = outcome
        self._obs = self._groups(obs)
        if extras.get("final_obs") is not None:
            given = parts_of(self._layout, extras["final_obs"])
            # One that is the observation's own buffer has been overwritten by the reset.
            given = {name: each for name, each in given.items() if each.data_ptr() != self._obs[name].data_ptr()}
            final, self.stand_ins = final | given, self._obs.keys() - given.keys()
        done, time_outs = done.bool().flatten(), extras.get("time_outs")
        truncated = torch.zeros_like(done) if time_outs is None else done & time_outs.bool().flatten()
        terminated = done & ~truncated
        if isinstance(failed := getattr(self._core, "reset_terminated", None), Tensor):
            terminated = terminated | (done & failed.bool())  # time_outs alone hides a fall at the last step
        return Step(
            obs=self._obs,
            reward=reward.flatten(),
            terminated=terminated,
            truncated=truncated,
            valid=self._valid,
            final_obs=None if truncated.is_cpu and not truncated.any() else final,
            metrics=self._metrics({**(extras.get("episode") or {}), **(extras.get("log") or {})}),
        )

    def _groups(self, obs: Any) -> Observations:
        groups = parts_of(self._layout, obs)
        if missing := self.spec.observations.keys() - groups.keys():
            raise RunError(f"Observation '{min(missing)}' was in get_observations, but the environment left it out.")
        return groups

    def _metrics(self, log: Mapping[str, Any]) -> dict[str, Tensor]:
        numbers = {name: value for name, value in log.items() if isinstance(value, Tensor | np.number | int | float)}
        return {name: torch.as_tensor(value).float().mean().expand(self.spec.slots) for name, value in numbers.items()}

    def state_dict(self) -> dict[str, Any] | None:
        return saved_state(self.wrapped[0])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.wrapped[0].load_state_dict(state)
        self._obs = self._groups(self.wrapped[0].get_observations())

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return call_each(self.wrapped, name, args, kwargs)

    def close(self) -> None:
        if hasattr(self.wrapped[0], "close"):
            self.wrapped[0].close()


def _attributes(layer: Any) -> dict[str, Any]:
    """Return a layer's attributes with those of its class, where a counter may stand until the first step."""
    owners = [*reversed(type(layer).__mro__), layer]
    return {name: value for owner in owners for name, value in getattr(owner, "__dict__", {}).items()}


def _layout(obs: Any, prefix: str) -> Layout:
    return {
        key: _layout(values, f"{prefix}{key}/") if isinstance(values, Mapping) else prefix + key
        for key, values in obs.items()
    }


def _group(name: str, values: Tensor, actor: str | None) -> Group:
    """Describe one group. If there is a group named `actor`, every other one but a camera's is privileged.

    A policy must not come to depend on a group that the real robot lacks.
    """
    shape, top = tuple(values.shape[1:]), name.partition("/")[0]
    image = is_image(name, shape, pixels=values.dtype in (torch.uint8, torch.bool))
    privileged = top.lower().startswith(PRIVILEGED) or PRIVILEGED_NAME.search(name) is not None
    return Group(
        shape=shape,
        dtype="uint8" if values.dtype == torch.uint8 else "float32",
        image=image,
        privileged=privileged or (actor not in (None, top) and not image),
    )
