"""The adapter from PettingZoo's turn-based API."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.envs.adapters.mask_sources import MaskFinder, observed_mask
from hotlap.envs.adapters.pettingzoo import alike_agents
from hotlap.envs.spaces import spec_from_spaces
from hotlap.envs.spec import MASK
from hotlap.envs.table import Table
from hotlap.envs.tables import Tables
from hotlap.errors import RunError

MAX_TURNS = 10_000  # unless the environment's max_cycles allows more


def _random_move(table: "AECTable", random: Random) -> Any:
    obs, info = table.observe()
    space, mask = table.action_space, obs[table.mask_key] if table.mask_key else info.get(MASK)
    if isinstance(space, spaces.Discrete):
        legal = range(space.n) if mask is None else np.flatnonzero(mask).tolist()
        return int(space.start) + random.choice(legal) if legal else None
    space.seed(random.getrandbits(31))
    return space.sample(mask)


class AECTable(Table):
    """One PettingZoo `AECEnv`, with a seat for each of its possible agents."""

    result_names = ("win_rate",)
    bots = {"random": _random_move}  # noqa: RUF012

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped, names = env, env.unwrapped, alike_agents(env)
        self._seat_of, self.seats = {name: seat for seat, name in enumerate(names)}, len(names)
        self._names = names
        self.observation_space, self.action_space = env.observation_space(names[0]), env.action_space(names[0])
        width = spec_from_spaces(self.observation_space, self.action_space, 1).mask_width
        self.mask_key = observed_mask(self.observation_space, width)
        self._masks = MaskFinder(env, self.observation_space, self.action_space, width)
        cycles = getattr(env.unwrapped, "max_cycles", None)
        self.max_turns = max(MAX_TURNS, (cycles + 1) * self.seats if isinstance(cycles, int) else 0)
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env.unwrapped, "render_mode", None)

    def start(self, seed: int) -> None:
        self.env.reset(seed=seed >> 33)  # NumPy's old generator takes 32 bits
        self._returns = [0.0] * self.seats
        self._infos_of_ended: dict[int, Any] = {}  # PettingZoo forgets an agent that leaves.
        self._find_seat()

    def observe(self) -> tuple[Any, Mapping[str, Any]]:
        name = self.env.agent_selection
        return self.env.observe(name), self._masks.as_info(self.env.infos.get(name), name)

    def play(self, move: Any) -> None:
        self.env.step(move)
        for name, reward in self.env.rewards.items():
            self._returns[self._seat(name)] += float(np.sum(reward))
        self._find_seat()

    def returns(self) -> Sequence[float]:
        return self._returns

    def results(self, seat: int) -> Sequence[float]:
        """Return whether the seat won, which takes a return above all others'."""
        return [all(self._returns[seat] > other for each, other in enumerate(self._returns) if each != seat)]

    def info(self, seat: int) -> Mapping[str, Any] | None:
        return self._infos_of_ended.get(seat) or self.env.infos.get(self._names[seat])

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _find_seat(self) -> None:
        """Set `seat` and `over`, after stepping past agents that have ended, which leave by a step with no action."""
        env = self.env
        for _ in range(self.seats + 1):
            playing = [name for name in env.agents if not (env.terminations.get(name) or env.truncations.get(name))]
            if not playing or env.agent_selection in playing or env.agent_selection not in env.agents:
                break
            self._infos_of_ended[self._seat(env.agent_selection)] = env.infos.get(env.agent_selection)
            env.step(None)
        self.over = not playing
        self.seat = self._seat(env.agent_selection) if playing and env.agent_selection in playing else None

    def _seat(self, name: Any) -> int:
        if name not in self._seat_of:
            raise RunError(f"Agent {name!r} appeared, but is not among the environment's `possible_agents`.")
        return self._seat_of[name]


class AECTables(Tables):
    """Copies of a PettingZoo `AECEnv`, each at a table."""

    def __init__(self, envs: Sequence[Any], make_env: Callable[[], Any]) -> None:
        super().__init__([AECTable(env) for env in envs], lambda: AECTable(make_env()))

    def _callee(self, table: AECTable) -> Any:
        return table.env
