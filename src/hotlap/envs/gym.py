"""Adapters from Gymnasium's `Env` and `VectorEnv`."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from hotlap.envs.adapter import Adapter, native_actions
from hotlap.envs.layouts import row_of
from hotlap.envs.masks import flat_masks
from hotlap.envs.protocol import Control, Observations, Step
from hotlap.envs.spec import MASK
from hotlap.errors import RunError


class GymEnvs(Adapter):
    """Separate Gymnasium environments, stepped in turn and reset as soon as they end."""

    def __init__(self, envs: Sequence[gymnasium.Env]) -> None:
        super().__init__(envs, envs[0].observation_space, envs[0].action_space, len(envs))

    def reset(self, seed: int) -> Step:
        for slot, env in enumerate(self.wrapped):
            self._observe(slot, *env.reset(seed=seed + slot))
        return self._first_step()

    def step(self, action: Control) -> Step:
        self._step.final_obs = None
        actions = native_actions(self.spec, action)
        if isinstance(action, dict):
            actions = [row_of(actions, slot) for slot in range(self.spec.slots)]
        for slot, (env, row) in enumerate(zip(self.wrapped, actions, strict=True)):
            obs, reward, terminated, truncated, info = env.step(row)
            self._reward[slot] = reward.item() if isinstance(reward, np.ndarray) else reward
            self._terminated[slot], self._truncated[slot] = terminated, truncated
            if truncated:
                self._final_obs.write(slot, obs)
                self._step.final_obs = self._final_obs.tensors
            if terminated or truncated:
                obs, info = env.reset()
            self._observe(slot, obs, info)
        return self._step


class GymVectorEnv(Adapter):
    """A Gymnasium `VectorEnv`, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__([env], env.single_observation_space, env.single_action_space, env.num_envs)
        # The attribute comes first, because some Gymnasium releases share one metadata dict between instances.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))

    def reset(self, seed: int) -> Step:
        self._valid[:] = True
        self._observe_all(*self._reset_all(seed))
        return self._first_step()

    def step(self, action: Control) -> Step:
        outcome = self._step_all(native_actions(self.spec, action))
        obs, self._reward[:], self._terminated[:], self._truncated[:], info = outcome
        self._observe_all(obs, info)
        done = self._terminated | self._truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            self._valid[:] = ~done  # the slot's next step only resets it
        self._step.final_obs = self._finish_episodes(obs, info, done) if np.count_nonzero(done) else None
        return self._step

    def render(self) -> np.ndarray:
        return super().render()[0]

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        return self.wrapped[0].reset(seed=seed)

    def _step_all(self, actions: Any) -> tuple[Any, ...]:
        return self.wrapped[0].step(actions)

    def _observe_all(self, obs: Any, info: Mapping[str, Any], rows: np.ndarray | slice = slice(None)) -> None:
        """`rows` are the slots that `info` speaks for."""
        self._obs.write(slice(None), obs)
        if (given := self._mask_in(obs, info)) is not None:
            masks = flat_masks(self.spec, given, self.spec.slots)
            if not self._mask_is_observed and f"_{MASK}" in info:
                masks[~info[f"_{MASK}"]] = True
            self._mask[rows] = masks[rows]
        elif self._masked:
            self._mask[rows] = True

    def _finish_episodes(self, obs: Any, info: Mapping[str, Any], done: np.ndarray) -> Observations:
        """Restart the slots that need it, and return the observations that ended their episodes."""
        if self._mode is AutoresetMode.NEXT_STEP:
            return self._obs.tensors
        if self._mode is AutoresetMode.DISABLED:
            self._final_obs.write(slice(None), obs)
            obs, info = self.wrapped[0].reset(options={"reset_mask": done})
            self._observe_all(obs, info, rows=done)
        elif self._truncated.any():
            self._read_final_obs(info)
        return self._final_obs.tensors

    def _read_final_obs(self, info: Mapping[str, Any]) -> None:
        if "final_obs" not in info:
            raise RunError("A same-step VectorEnv truncated an episode without giving info['final_obs'].")
        final = info["final_obs"]
        if isinstance(final, Mapping) or (isinstance(final, tuple) and isinstance(self.spec.observation_layout, list)):
            self._final_obs.write(slice(None), final)
        else:
            for slot in np.flatnonzero(self._truncated).tolist():
                self._final_obs.write(slot, final[slot])
