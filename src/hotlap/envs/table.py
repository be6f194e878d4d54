"""One turn-based game, in which one seat acts at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

import gymnasium


class Table(ABC):
    """A game for several seats, which all have the same spaces and see the game from their own side."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    seats: int
    max_turns = 100_000  # the most moves of all seats in one game, after which it counts as deadlocked
    result_names: tuple[str, ...] = ()  # the names under which `results` are logged
    # Scripted players: each gives the move of the seat to act, or None if it has none. Evaluation takes the first.
    bots: Mapping[str, Callable[[Any, Random], Any]] = {}
    repeatable = False  # whether a seed and the moves so far give the same position again
    recorded = False  # whether it replays a recorded game, and so makes `recorded_move` whatever `play` is given
    keeps_log = False  # set before a game whose narration or log will be asked for
    is_duplicate = False  # set before a game whose chance events should depend on the play as little as they can
    has_nested_planes = False  # whether a policy that was trained on fewer planes of the observation reads the first

    over: bool
    seat: int | None  # the seat to act; None in a game that is not over means a deadlock

    @abstractmethod
    def start(self, seed: int) -> None:
        """Begin a new game."""

    @abstractmethod
    def observe(self) -> tuple[Any, Mapping[str, Any]]:
        """Return an observation and an info for the seat to act. Either may hold an `action_mask`."""

    @abstractmethod
    def play(self, move: Any) -> None:
        """Make a legal move for the seat to act."""

    @abstractmethod
    def returns(self) -> Sequence[float]:
        """Return the sum of each seat's rewards since the game began."""

    @abstractmethod
    def results(self, seat: int) -> Sequence[float]:
        """Return a seat's number for each of `result_names`, once the game is over."""

    def standings(self) -> Sequence[float]:
        """Return the numbers that rank the seats, with the highest first, once the game is over."""
        return self.returns()

    def info(self, seat: int) -> Mapping[str, Any] | None:
        """Return a seat's latest info. Its numbers are logged at the seat's decisions, and at the game's end."""
        return None

    def forced_move(self) -> Any:
        """Return a move that is no decision, and is made without asking anyone, or None if there is a choice."""
        return None

    def recorded_move(self) -> int:
        """Return the move that the seat to act made in the recorded game."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release what the table holds."""


class NarratedTable(Table):
    """A table that can retell a finished game, if `keeps_log` was set before it started."""

    @abstractmethod
    def narration(self, seat: int) -> str:
        """Return the game as text for people, from that seat's side."""

    @abstractmethod
    def log(self) -> str:
        """Return the game as text for programs, in its usual format."""
