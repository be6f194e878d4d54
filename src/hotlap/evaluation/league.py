"""A league of opponents for a turn-based game: its bots, and past checkpoints of the learner.

Those that the learner loses to are drawn more often, as in AlphaStar's prioritised fictitious self-play (Vinyals et
al., 2019). Each collector keeps a league of its own, whose checkpoints are the same as the others'.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch

from hotlap.config.run_config import LeagueConfig
from hotlap.envs.layouts import row_of
from hotlap.envs.protocol import Step
from hotlap.envs.tables import Tables
from hotlap.evaluation.frozen_network import FrozenNetwork
from hotlap.nn.policy import Policy

LEAST_WEIGHT = 0.01  # An opponent that the learner always beats is still met now and then.
REMEMBERED_GAMES = 100  # The learner's score against an opponent is a moving mean over about this many games.
ELO_STEP, ELO_SCALE = 8.0, 400.0


@dataclass(eq=False)
class Member:
    name: str
    rating: float = 0.0
    score: float = 0.5  # This is the share of its seats that the learner ends above, with a tie as a half.
    games: int = 0
    retired: bool = False  # It is drawn no more, and leaves when its last game has ended.
    network: FrozenNetwork | None = None

    @property
    def weight(self) -> float:
        return 0.0 if self.retired else (1 - self.score) ** 2 + LEAST_WEIGHT


class League:
    """Gives all the other seats of each game to one member."""

    def __init__(self, config: LeagueConfig, env: Tables) -> None:
        self._config, self._env, self._bots = config, env, env.tables[0].bots
        self.members = [Member(name) for name in self._bots]
        self.rating, self._batches = 0.0, 0
        self._seated: list[Member] = [self.members[0]] * env.spec.slots
        # All the games that begin in one batch and draw a checkpoint get this one, as each network takes a pass.
        self._featured: Member | None = None
        self._generator = torch.Generator()

    def begin_batch(self, policy: Policy) -> None:
        if self._batches % self._config.every == 0:
            kept = [each for each in self.members if each.network and not each.retired]
            if len(kept) >= self._config.size:
                max(kept, key=lambda each: each.score).retired = True
            self.members.append(Member(f"checkpoint-{self._batches}", self.rating, network=self._frozen(policy)))
        self._batches += 1
        self.members = [each for each in self.members if not each.retired or each in self._seated]
        past = [each for each in self.members if each.network]
        self._featured = self._env.random.choices(past, [each.weight for each in past])[0]
        self._generator.manual_seed(self._env.random.getrandbits(63))

    def forget(self, slot: int) -> None:
        drawn = self._env.random.choices(self.members, [each.weight for each in self.members])[0]
        self._seated[slot] = member = (self._featured or drawn) if drawn.network else drawn
        if member.network is not None:
            member.network.forget(slot)

    def bot_at(self, slot: int) -> Callable[[Any, Random], Any] | None:
        return self._bots.get(self._seated[slot].name)

    def moves(self, view: Step, slots: list[int], seats: list[int]) -> Any:
        rows: dict[Any, list[int]] = defaultdict(list)
        for row, slot in enumerate(slots):
            rows[self._seated[slot].network].append(row)
        moves = np.empty(len(slots), object)
        for network, own in rows.items():
            made = network.moves(view, [slots[row] for row in own], [seats[row] for row in own])
            for number, row in enumerate(own):
                moves[row] = row_of(made, number)
        return moves

    def rate(self, slot: int, standings: Sequence[float], learner: int) -> None:
        member, own = self._seated[slot], standings[learner]
        others = [each for seat, each in enumerate(standings) if seat != learner]
        score = sum(1.0 if own > each else 0.5 * (own == each) for each in others) / max(len(others), 1)
        member.games += 1
        member.score += (score - member.score) / min(member.games + 2, REMEMBERED_GAMES)
        gain = ELO_STEP * (score - 1 / (1 + 10 ** ((member.rating - self.rating) / ELO_SCALE)))
        self.rating, member.rating = self.rating + gain, member.rating - gain

    def metrics(self) -> dict[str, float]:
        """Return the Elo ratings, on the scale that puts the first bot at 0, and the learner's scores."""
        zero, active = self.members[0].rating, [each for each in self.members if not each.retired]
        ratings = {f"league/rating/{each.name}": each.rating - zero for each in active}
        return (
            {"league/rating": self.rating - zero}
            | ratings
            | {f"league/score/{each.name}": each.score for each in active}
        )

    def save(self) -> dict[str, Any]:
        members = [
            vars(each) | {"network": each.network and [each.network.policy.state_dict(), each.network.state_dict()]}
            for each in self.members
        ]
        seated = [self.members.index(each) for each in self._seated]
        return {"members": members, "seated": seated, "rating": self.rating, "batches": self._batches}

    def restore(self, state: dict[str, Any], policy: Policy) -> None:
        """The games that were under way keep their opponents, if there are as many tables as there were."""
        same_tables, self.members = len(state["seated"]) == len(self._seated), []
        for saved in state["members"]:
            self.members.append(member := Member(**saved | {"network": None}))
            if saved["network"]:
                member.network = self._frozen(policy)
                member.network.policy.load_state_dict(saved["network"][0])
                if same_tables:
                    member.network.load_state_dict(saved["network"][1])
        self._seated = [self.members[each] for each in (state["seated"] if same_tables else [0] * len(self._seated))]
        self.rating, self._batches, self._featured = state["rating"], state["batches"], None

    def state_dict(self) -> dict[str, Any]:
        return {}  # `save` has it all.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _frozen(self, policy: Policy) -> FrozenNetwork:
        return FrozenNetwork(copy.deepcopy(policy).cpu().eval().requires_grad_(False), self._env, self._generator)
