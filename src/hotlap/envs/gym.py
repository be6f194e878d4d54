"""Adapters from Gymnasium's `Env` and `VectorEnv`."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from hotlap.envs.protocol import ContinuousAction, Env, Observations, Spec, Step
from hotlap.envs.spaces import spec_from_spaces
from hotlap.errors import ConfigError, GuardError, RunError

logger = logging.getLogger(__name__)


class _ObservationBuffer:
    """Private copies of observations, since an environment may overwrite its own array when it steps or resets."""

    def __init__(self, spec: Spec, named: bool) -> None:
        self._named = named
        self._integer_ranges = {
            name: (group.start, group.start + (group.classes or 256) - 1)
            for name, group in spec.observations.items()
            if group.dtype != "float32"
        }
        self._arrays = {
            name: np.zeros((spec.slots, *group.shape), group.dtype) for name, group in spec.observations.items()
        }
        self.tensors: Observations = {name: torch.from_numpy(array) for name, array in self._arrays.items()}

    def write(self, rows: int | slice, obs: Any) -> None:
        for name, array in self._arrays.items():
            values = np.asarray(obs[name] if self._named else obs)
            expected = array.shape if isinstance(rows, slice) else array.shape[1:]
            if values.shape != expected:  # NumPy would broadcast some of these silently
                raise RunError(f"Observation '{name}' has shape {values.shape}, but its space says {expected}.")
            if name in self._integer_ranges and not values.dtype == array.dtype == np.uint8:
                self._require_in_range(name, values, rows)
            array[rows] = values

    def _require_in_range(self, name: str, values: np.ndarray, rows: int | slice) -> None:
        """Once stored as an integer, NaN would pass the guard, and an unknown class would read as none."""
        low, high = self._integer_ranges[name]
        outside = ~((values >= low) & (values <= high))
        if outside.any():
            slot = np.argwhere(outside)[0, 0] if isinstance(rows, slice) else rows
            raise GuardError(f"Observation '{name}' in slot {slot} is {values[outside][0]}, outside {low} to {high}.")


class _Adapter(Env):
    """What the two adapters share: buffers, action types, saved state and pictures."""

    def __init__(self, envs: Sequence[Any], observations: gymnasium.Space, actions: gymnasium.Space, slots: int):
        self.spec = spec_from_spaces(observations, actions, slots)
        self.frames_per_second = envs[0].metadata.get("render_fps") or Env.frames_per_second
        self._envs = envs
        self._action_dtype = self.spec.action.dtype if isinstance(self.spec.action, ContinuousAction) else "int64"
        named = isinstance(observations, gymnasium.spaces.Dict)
        self._obs, self._final_obs = _ObservationBuffer(self.spec, named), _ObservationBuffer(self.spec, named)
        self._reward = np.zeros(slots, np.float32)
        self._terminated, self._truncated = np.zeros(slots, bool), np.zeros(slots, bool)
        self._valid = np.ones(slots, bool)
        self._step = Step(
            obs=self._obs.tensors,
            reward=torch.from_numpy(self._reward),
            terminated=torch.from_numpy(self._terminated),
            truncated=torch.from_numpy(self._truncated),
            valid=torch.from_numpy(self._valid),
        )

    def _first_step(self, info: Mapping[str, Any]) -> Step:
        if "action_mask" in info or "action_mask" in self.spec.observations:
            logger.warning("This version doesn't apply the environment's action_mask, so it may get illegal actions.")
        return Step.first(self._obs.tensors)

    def _actions(self, action: Tensor) -> np.ndarray:
        return action.numpy(force=True).astype(self._action_dtype)  # a copy, which the environment may keep

    def state_dict(self) -> dict[str, Any] | None:
        # Only the outermost object counts: a wrapper such as TimeLimit has state that the inner one doesn't cover.
        if not all(hasattr(env, "state_dict") and hasattr(env, "load_state_dict") for env in self._envs):
            return None
        states = [env.state_dict() for env in self._envs]
        return None if any(state is None for state in states) else {"envs": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env, saved in zip(self._envs, state["envs"], strict=True):
            env.load_state_dict(saved)

    def render(self) -> np.ndarray:
        self._require_render_mode("rgb_array")
        frames = self._envs[0].render()
        return frames[0] if isinstance(self._envs[0], VectorEnv) else frames

    def show(self) -> bool:
        self._require_render_mode("human")  # in this mode Gymnasium draws by itself
        return True

    def _require_render_mode(self, mode: str) -> None:
        if self._envs[0].render_mode != mode:
            raise ConfigError(f"This needs an environment that was made with render_mode='{mode}'.")

    def close(self) -> None:
        for env in self._envs:
            env.close()


class GymEnvs(_Adapter):
    """Separate Gymnasium environments, stepped in turn and reset as soon as they end."""

    def __init__(self, envs: Sequence[gymnasium.Env]) -> None:
        super().__init__(envs, envs[0].observation_space, envs[0].action_space, len(envs))

    def reset(self, seed: int) -> Step:
        for slot, env in enumerate(self._envs):
            obs, info = env.reset(seed=seed + slot)
            self._obs.write(slot, obs)
        return self._first_step(info)

    def step(self, action: Tensor) -> Step:
        self._step.final_obs = None
        for slot, (env, row) in enumerate(zip(self._envs, self._actions(action), strict=True)):
            obs, reward, terminated, truncated, _ = env.step(row)
            self._reward[slot] = reward.item() if isinstance(reward, np.ndarray) else reward
            self._terminated[slot], self._truncated[slot] = terminated, truncated
            if truncated:
                self._final_obs.write(slot, obs)
                self._step.final_obs = self._final_obs.tensors
            if terminated or truncated:
                obs, _ = env.reset()
            self._obs.write(slot, obs)
        return self._step


class GymVectorEnv(_Adapter):
    """A Gymnasium `VectorEnv`, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__([env], env.single_observation_space, env.single_action_space, env.num_envs)
        self._env = env
        # The attribute comes first, because some Gymnasium releases share one metadata dict between instances.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))

    def reset(self, seed: int) -> Step:
        obs, info = self._env.reset(seed=seed)
        self._obs.write(slice(None), obs)
        return self._first_step(info)

    def step(self, action: Tensor) -> Step:
        obs, self._reward[:], self._terminated[:], self._truncated[:], info = self._env.step(self._actions(action))
        self._obs.write(slice(None), obs)
        done = self._terminated | self._truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            self._valid[:] = ~done  # the slot's next step only resets it
        self._step.final_obs = self._finish_episodes(obs, info, done) if np.count_nonzero(done) else None
        return self._step

    def _finish_episodes(self, obs: Any, info: Mapping[str, Any], done: np.ndarray) -> Observations:
        """Restart the slots that need it, and return the observations that ended their episodes."""
        if self._mode is AutoresetMode.NEXT_STEP:
            return self._obs.tensors
        if self._mode is AutoresetMode.DISABLED:
            self._final_obs.write(slice(None), obs)
            self._obs.write(slice(None), self._env.reset(options={"reset_mask": done})[0])
        elif self._truncated.any():
            self._read_final_obs(info)
        return self._final_obs.tensors

    def _read_final_obs(self, info: Mapping[str, Any]) -> None:
        if "final_obs" not in info:
            raise RunError("A same-step VectorEnv truncated an episode without giving info['final_obs'].")
        if isinstance(info["final_obs"], Mapping):
            self._final_obs.write(slice(None), info["final_obs"])
        else:
            for slot in np.flatnonzero(self._truncated).tolist():
                self._final_obs.write(slot, info["final_obs"][slot])
