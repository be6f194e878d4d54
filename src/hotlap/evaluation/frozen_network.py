"""A policy that no longer learns, as an opponent in a turn-based game."""

from typing import Any

import torch
from torch import Tensor

from hotlap.deploy.agent import guarded_control, require_masks
from hotlap.envs.adapters.base import native_actions
from hotlap.envs.protocol import Step
from hotlap.envs.spec import require_same_spaces
from hotlap.envs.tables import Tables
from hotlap.nn.policy import Policy


class FrozenNetwork:
    """Acts on the CPU, at all the tables that wait for it at once. Each seat has its own memory."""

    def __init__(self, policy: Policy, env: Tables, generator: torch.Generator | None = None) -> None:
        """With a `generator` it draws its moves as the learner does, and otherwise it takes the likeliest."""
        self.policy, self._spec, self._generator = policy, env.spec, generator
        groups, self._planes = dict(env.spec.observations), {}
        for name in policy.actor_groups if env.tables[0].has_nested_planes else ():
            if name in groups and (own := policy.spec.observations[name].shape[:1]) < groups[name].shape[:1]:
                self._planes[name] = slice(own[0])
                groups[name] = groups[name].model_copy(update={"shape": own + groups[name].shape[1:]})
        require_same_spaces(policy.spec, env.spec.model_copy(update={"observations": groups}), policy.actor_groups)
        self._states = torch.zeros(env.spec.slots, env.tables[0].seats, sum(policy.state_widths[:1]))

    def moves(self, view: Step, slots: list[int], seats: list[int]) -> Any:
        """Return an action for each of the tables `slots`, at which the matching one of `seats` is to move."""
        rows = torch.tensor(slots)
        obs = {name: view.obs[name][rows] for name in self.policy.actor_groups}
        obs |= {name: obs[name][:, planes] for name, planes in self._planes.items()}
        require_masks(self.policy.spec, view.action_mask is not None, "The opponent")
        mask = None if view.action_mask is None else view.action_mask[rows]
        state = self._states[rows, seats] if self.policy.memories else None
        choose = None if self._generator is None else self._sample
        control, state = guarded_control(self.policy, obs, state, mask=mask, choose=choose)
        if state is not None:
            self._states[rows, seats] = state
        return native_actions(self._spec, control)

    def _sample(self, parameters: Tensor) -> Tensor:
        assert self._generator is not None
        noise = torch.zeros(len(parameters), self.policy.head.noise_width)
        self.policy.head.fill_noise(noise, self._generator)
        return self.policy.head.sample(parameters, noise)

    def forget(self, slot: int) -> None:
        """Clear the memory of a table's seats, as its game has ended."""
        if self.policy.memories:
            self._states[slot] = 0

    def state_dict(self) -> dict[str, Any]:
        return {"states": self._states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states.copy_(state["states"])
