"""Who takes the other seats of a turn-based game."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hotlap.config.inputs import Inputs
from hotlap.deploy.agent import guarded_control, require_masks
from hotlap.envs.adapters.base import native_actions
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import require_same_spaces
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError, suggest
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.policy import Policy


@dataclass(frozen=True)
class Opponent:
    """The `opponent` setting, with what it takes to load it."""

    name: str | None  # self, a bot or a run. None is the game's first bot.
    encoder: EncoderSource | None = None  # for a run that has its own
    evaluated: Policy | None = None  # what `self` means in an evaluation; in training, every seat learns

    def seat(self, env: Env, inputs: Inputs | None = None) -> None:
        """Put the opponent in the game's other seats. `inputs` has the run's copy of one that is a run folder."""
        if not isinstance(env, Tables):
            if self.name not in (None, "self"):
                raise ConfigError(f"opponent={self.name} is for turn-based games, and this environment is not one.")
            return
        bots = env.tables[0].bots
        name = self.name or next(iter(bots), "self")
        if env.spec.recorded or (name == "self" and self.evaluated is None):
            return
        if name in bots:
            env.bot = bots[name]
        elif name == "self" and self.evaluated is not None:
            env.network = FrozenNetwork(self.evaluated, env)
        elif (inputs := inputs or Inputs()).find("opponent", name) or Path(name).expanduser().is_dir():
            policy = inputs.checkpoint("opponent", name).policy(self.encoder)
            env.network = FrozenNetwork(policy.eval().requires_grad_(False), env)
        else:
            raise ConfigError(f"opponent={name} is neither a bot nor a run folder. {suggest(name, ['self', *bots])}")


class FrozenNetwork:
    """Acts deterministically, on the CPU, at all the tables that wait for it at once. Each seat has its own memory."""

    def __init__(self, policy: Policy, env: Tables) -> None:
        require_same_spaces(policy.spec, env.spec, policy.actor_groups)
        self._policy, self._spec = policy, env.spec
        self._states = torch.zeros(env.spec.slots, env.tables[0].seats, sum(policy.state_widths[:1]))

    def moves(self, view: Step, slots: list[int], seats: list[int]) -> Any:
        """Return an action for each of the tables `slots`, at which the matching one of `seats` is to move."""
        rows = torch.tensor(slots)
        obs = {name: view.obs[name][rows] for name in self._policy.actor_groups}
        require_masks(self._policy.spec, view.action_mask is not None, "The opponent")
        mask = None if view.action_mask is None else view.action_mask[rows]
        state = self._states[rows, seats] if self._policy.memories else None
        control, state = guarded_control(self._policy, obs, state, mask=mask)
        if state is not None:
            self._states[rows, seats] = state
        return native_actions(self._spec, control)

    def forget(self, slot: int) -> None:
        """Clear the memory of a table's seats, as its game has ended."""
        if self._policy.memories:
            self._states[slot] = 0

    def state_dict(self) -> dict[str, Any]:
        return {"states": self._states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states.copy_(state["states"])
