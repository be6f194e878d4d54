"""The adapter from PettingZoo's parallel API."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotlap.envs.adapters.base import Adapter, native_actions
from hotlap.envs.adapters.infos import numbers_in
from hotlap.envs.adapters.mask_sources import MaskFinder
from hotlap.envs.layouts import row_of
from hotlap.envs.protocol import Control, Step
from hotlap.errors import ConfigError, RunError


def alike_agents(env: Any) -> list[Any]:
    """Return the names of all agents that may appear. They share a policy, so their spaces must be equal."""
    names = getattr(env, "possible_agents", None)
    if not names:
        raise ConfigError("The PettingZoo environment needs `possible_agents`: every agent that may appear.")
    for kind, space_of in (("observation", env.observation_space), ("action", env.action_space)):
        for name in names:
            if space_of(name) != space_of(names[0]):
                raise ConfigError(
                    f"Agents share one policy, but the {kind} space of '{names[0]}' is {space_of(names[0])} and "
                    f"that of '{name}' is {space_of(name)}. Pad them to one, as SuperSuit's wrappers do."
                )
    return list(names)


class ParallelEnvs(Adapter):
    """Copies of a `ParallelEnv`. Each possible agent of each has a slot, which is valid while it is in play."""

    def __init__(self, envs: Sequence[Any]) -> None:
        env, names = envs[0], alike_agents(envs[0])
        self._index = {name: index for index, name in enumerate(names)}
        spaces = (env.observation_space(names[0]), env.action_space(names[0]))
        super().__init__(envs, *spaces, slots=len(envs) * len(names), agents=len(names))
        self._masks = [MaskFinder(each, *spaces, self.spec.mask_width) for each in envs]
        limit = getattr(env.unwrapped, "max_cycles", None)
        self.agent_time_limit = limit if isinstance(limit, int) and limit > 0 else None

    def reset(self, seed: int) -> Step:
        for number, env in enumerate(self.wrapped):
            self._restart(number, *env.reset(seed=seed + number))
        return self._first_step()

    def step(self, action: Control) -> Step:
        actions, self._step.final_obs = native_actions(self.spec, action), None
        self._reward[:] = self._terminated[:] = self._truncated[:] = False
        for number, env in enumerate(self.wrapped):
            slots = self._slots(number, env.agents)
            obs, rewards, terminated, truncated, infos = env.step(
                {name: row_of(actions, slots[name]) for name in slots}
            )
            staying = dict.fromkeys(name for name in env.agents if not (terminated.get(name) or truncated.get(name)))
            for name, slot in slots.items():
                self._reward[slot], self._truncated[slot] = np.sum(rewards.get(name, 0)), truncated.get(name, False)
                # An agent that vanishes unannounced has ended too.
                self._terminated[slot] = terminated.get(name) or not (name in staying or self._truncated[slot])
                if (given := (infos or {}).get(name)) or name not in staying:
                    self._note_info(slot, numbers_in(given), ended=name not in staying)
                if self._truncated[slot]:
                    # An agent that has left may be unknown to the environment's mask method.
                    info = self._masks[number].as_info((infos or {}).get(name), name, ask=name in env.agents)
                    self._keep_final(slot, obs.get(name), info)
            if staying:
                self._seat(number, staying, obs, infos)
            else:
                self._restart(number, *env.reset())
        return self._step

    def _restart(self, number: int, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        if not self.wrapped[number].agents:
            raise RunError("The PettingZoo environment has no agents after a reset.")
        self._seat(number, self.wrapped[number].agents, obs, infos)

    def _seat(self, number: int, names: Any, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        """Store the observations of environment `number`, and make valid only the slots of the named agents."""
        self._valid.reshape(-1, self.spec.agents)[number] = False
        for name, slot in self._slots(number, names).items():
            if name not in obs:
                raise RunError(f"Agent '{name}' is in the environment's `agents`, but has no observation.")
            self._observe(slot, obs[name], self._masks[number].as_info((infos or {}).get(name), name))
            self._valid[slot] = True

    def _keep_final(self, slot: int, obs: Any, info: Mapping[str, Any]) -> None:
        """Store a truncated agent's last observation. If it got none, the one before stands in."""
        if obs is not None:
            self._observe_final(slot, obs, info)
            return
        for name, array in self._final_obs.arrays.items():
            array[slot] = self._obs.arrays[name][slot]
        self._step.final_obs, self._final_mask[slot] = self._final_obs.tensors, self._mask[slot]

    def _slots(self, number: int, names: Any) -> dict[Any, int]:
        try:
            return {name: number * self.spec.agents + self._index[name] for name in names}
        except KeyError as error:
            raise RunError(f"Agent {error} appeared, but is not among the environment's `possible_agents`.") from None
