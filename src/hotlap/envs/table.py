"""One turn-based game, in which one seat acts at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

import gymnasium


class Table(ABC):
    """All seats have the same spaces, and see the game from their own side."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    seats: int
    max_turns = 100_000  # of all seats in one game
    result_names: tuple[str, ...] = ()
    # Scripted players: each gives the move of the seat to act, or None if it has none. Evaluation takes the first.
    bots: Mapping[str, Callable[[Any, Random], Any]] = {}
    repeatable = False  # a seed and the moves so far give the same position again
    recorded = False  # it shows a recorded game, and makes `recorded_move` whatever `play` is given
    keeps_log = False

    over: bool
    seat: int | None  # to act. None in a game that is not over means a deadlock.

    @abstractmethod
    def start(self, seed: int) -> None:
        """Begin a new game."""

    @abstractmethod
    def observe(self) -> tuple[Any, Mapping[str, Any]]:
        """For the seat to act: an observation and an info, one of which may hold an `action_mask`."""

    @abstractmethod
    def play(self, move: Any) -> None:
        """Make a legal move for the seat to act."""

    @abstractmethod
    def returns(self) -> Sequence[float]:
        """Each seat's rewards since the game began."""

    @abstractmethod
    def results(self, seat: int) -> Sequence[float]:
        """Once the game is over: a number for each of `result_names`."""

    def forced_move(self) -> Any:
        """A move that is no decision, and is made without asking anyone; or None."""
        return None

    def recorded_move(self) -> int:
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release what the table holds."""


class NarratedTable(Table):
    """One that can tell a finished game, if `keeps_log` was set before it started."""

    @abstractmethod
    def narration(self, seat: int) -> str:
        """For people, from that seat's side."""

    @abstractmethod
    def log(self) -> str:
        """For programs, in the game's usual format."""
