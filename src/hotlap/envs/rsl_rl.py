"""The adapter from rsl_rl's `VecEnv`, which Isaac Lab and mjlab speak. Tensors stay on the environment's device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.adapter import saved_state
from hotlap.envs.layouts import Layout, parts_of
from hotlap.envs.protocol import Env, Observations, Step
from hotlap.envs.spaces import is_image_shape
from hotlap.envs.spec import ContinuousAction, Group, Spec
from hotlap.errors import ConfigError

INTERFACE = ("get_observations", "step", "num_envs", "num_actions")
PRIVILEGED = ("critic", "privileged", "teacher", "rnd_state")


class RslRlEnv(Env):
    """Like rsl_rl's runner, it never resets: a `VecEnv` is made ready, and restarts its own episodes."""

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
        unbounded = np.full(env.num_actions, np.inf)
        step_seconds = getattr(self._core, "step_dt", None)
        self.spec = Spec(
            slots=env.num_envs,
            observations={name: _group(name, values) for name, values in obs.items()},
            action=ContinuousAction.between(-unbounded, unbounded),
            observation_layout=self._layout,
            deployment={"control_hz": 1 / float(step_seconds)} if step_seconds else {},
        )
        self._obs: Observations = {}
        self._gives_final_obs = False
        self._valid = torch.ones(env.num_envs, dtype=torch.bool, device=self._device)

    def reset(self, seed: int) -> Step:
        (env,) = self.wrapped
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        self._obs = parts_of(self._layout, env.get_observations())
        return Step.first(self._obs)

    def step(self, action: Tensor) -> Step:
        # Without final_obs, a time-out bootstraps from the observation before the step, as in rsl_rl.
        final = self._obs if self._gives_final_obs else {name: values.clone() for name, values in self._obs.items()}
        obs, reward, done, extras = self.wrapped[0].step(action.to(self._device))
        self._obs = parts_of(self._layout, obs)
        if extras.get("final_obs") is not None:
            final, self._gives_final_obs = final | parts_of(self._layout, extras["final_obs"]), True
        done = done.bool().flatten()
        truncated = done & extras["time_outs"].bool().flatten() if "time_outs" in extras else torch.zeros_like(done)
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
            metrics=self._metrics(extras.get("log") or extras.get("episode") or {}),
        )

    def _metrics(self, log: Mapping[str, Any]) -> dict[str, Tensor]:
        numbers = {name: value for name, value in log.items() if isinstance(value, Tensor | np.number | int | float)}
        return {name: torch.as_tensor(value).float().mean().expand(self.spec.slots) for name, value in numbers.items()}

    def state_dict(self) -> dict[str, Any] | None:
        return saved_state(self.wrapped[0])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.wrapped[0].load_state_dict(state)
        self._obs = parts_of(self._layout, self.wrapped[0].get_observations())

    def close(self) -> None:
        if hasattr(self.wrapped[0], "close"):
            self.wrapped[0].close()


def _layout(obs: Any, prefix: str) -> Layout:
    return {
        key: _layout(values, f"{prefix}{key}/") if isinstance(values, Mapping) else prefix + key
        for key, values in obs.items()
    }


def _group(name: str, values: Tensor) -> Group:
    shape = tuple(values.shape[1:])
    return Group(
        shape=shape,
        dtype="uint8" if values.dtype == torch.uint8 else "float32",
        image=is_image_shape(shape),
        privileged=name.partition("/")[0] in PRIVILEGED,
    )
