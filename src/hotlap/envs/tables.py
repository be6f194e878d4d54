"""Turn-based games as slots: each table has one, which shows the next decision of a seat that learns."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from hotlap.distributed.heartbeat import beat
from hotlap.distributed.messages import decode, encode_by_reference
from hotlap.envs.adapters.base import Adapter, native_actions
from hotlap.envs.adapters.infos import numbers_in
from hotlap.envs.calls import CallHistory, call_each, encode_call
from hotlap.envs.layouts import row_of
from hotlap.envs.protocol import Control, Step
from hotlap.envs.table import Table
from hotlap.errors import GuardError, RunError

logger = logging.getLogger(__name__)

RECENT_GAMES, MAX_RECENT_DEADLOCKS = 100, 30
MAX_GAMES_WITHOUT_A_TURN = 1000


class Network(Protocol):
    """An opponent that moves at many tables at once."""

    def moves(self, view: Step, slots: list[int], seats: list[int]) -> Any:
        """Return a batch of actions for those slots of `view`, at which the given seats are to act."""

    def forget(self, slot: int) -> None:
        """Clear the recurrent state at a table whose game starts anew."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class League(Network, Protocol):
    """Opponents of which each game draws its own, when `forget` is called."""

    def bot_at(self, slot: int) -> Callable[[Any, Random], Any] | None:
        """Return the table's opponent if that is a bot, and None if it is a network."""

    def rate(self, slot: int, standings: Sequence[float], learner: int) -> None:
        """Count a game that has ended."""

    def begin_batch(self, policy: Any) -> None:
        """Be shown the learner's policy before each batch."""

    def metrics(self) -> dict[str, float]: ...
    def save(self) -> dict[str, Any]:
        """Return its members and ratings, which outlast a restart of the games."""

    def restore(self, state: dict[str, Any], policy: Any) -> None: ...


class Ending(NamedTuple):
    """A game that ended in the last step."""

    slot: int
    returns: Sequence[float] | None  # each seat's, or None after a deadlock


class Tables(Adapter):
    """An environment whose slots are tables. One step makes a learning seat's move at each, and plays on to the next.

    With no opponent, every seat learns. Otherwise one does, and it moves round the table from game to game.
    With an opponent this is an ordinary environment, but for deadlocks; without one, a step's reward is only that of
    one of the seats. `seat` and `earned` describe the pending decisions, and `endings` the games just ended.
    """

    def __init__(self, tables: Sequence[Table], make_table: Callable[[], Table]) -> None:
        """`make_table` makes the replacement for a table that has deadlocked."""
        self.tables, self._make_table, first, slots = list(tables), make_table, tables[0], len(tables)
        super().__init__(self.tables, first.observation_space, first.action_space, slots)
        self.spec = self.spec.model_copy(update={"turn_based": True, "recorded": first.recorded})
        self.bot: Callable[[Any, Random], Any] | None = None
        self.network: Network | None = None
        self.league: League | None = None  # If there is one, it is the `network` too.
        self._on_duplicate: Callable[[int, int, Table, int], None] | None = None
        self.first_seat = 0  # where the learner sits in the first table's first game after a reset
        self._on_end: Callable[[Table, int], None] | None = None
        self.seat, self.earned = np.zeros(slots, np.int64), np.zeros(slots)
        self.endings: list[Ending] = []
        self.results = np.full((len(first.result_names), slots), np.nan, np.float32)
        self._step.metrics = dict(zip(first.result_names, torch.from_numpy(self.results), strict=True))
        self._history = CallHistory()
        self.deadlocks = self.decisions = 0
        self._recent: deque[bool] = deque(maxlen=RECENT_GAMES)

    def keep_logs(self, on_end: Callable[[Table, int], None]) -> None:
        """From the next reset on, `on_end` gets each finished game and the learner's seat in it."""
        self._on_end = on_end

    def play_duplicates(self, on_end: Callable[[int, int, Table, int], None]) -> None:
        """From the next reset on, each table plays each deal once with the learner in every seat.

        `on_end` gets the slot, the number of its deal, the table and the learner's seat, after each finished game.
        """
        self._on_duplicate = on_end

    def take_share(self, reader: int, readers: int, held_out: float) -> None:
        """If the games are recorded, replay only this reader's share of them, and none of the share `held_out`."""

    def held_out_tables(self) -> Iterator[Table]:
        """Yield a table at the start of each of some recorded games that are held out."""
        return iter(())

    def can_restore(self, state: dict[str, Any]) -> bool:
        """Tell whether the games of that state can go on. If not, all start anew."""
        return True

    def games_ended(self, slot: int) -> int:
        return self._games[slot] - 1

    def reset(self, seed: int) -> Step:
        self._seed, self.random, slots = seed, Random(seed), range(len(self.tables))
        self._games, self._unasked = [0 for _ in slots], [0 for _ in slots]  # games begun: in all, and since a decision
        self._moves: list[list[Any]] = [[] for _ in slots]
        self._paid, self._randoms = [0.0 for _ in slots], [self.random for _ in slots]  # the latter for the bots
        for slot in slots:
            self._start(slot)
        self._advance()
        return self._first_step()

    def step(self, action: Control) -> Step:
        actions, self.endings = native_actions(self.spec, action), []
        self._reward[:] = self._terminated[:] = False
        self.results[:] = np.nan
        if self._masked and isinstance(actions, np.ndarray) and actions.ndim == 1:
            self._require_legal(actions)
            actions = actions.tolist()
        for slot in range(len(self.tables)):
            self._play(slot, row_of(actions, slot))
        self._advance()
        return self._step

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        call = encode_call(name, args, kwargs, encode_by_reference)
        answers = call_each(map(self._callee, self.tables), name, args, kwargs)
        self._history.add(call)
        return answers

    def _callee(self, table: Any) -> Any:
        """Return the user's object, whose methods `call_envs` calls."""
        return table

    def _require_legal(self, actions: np.ndarray) -> None:
        """Refuse an illegal move here, since some engines answer one by stalling."""
        legal = self._mask[np.arange(len(actions)), actions - getattr(self.spec.action, "start", 0)]
        if not legal.all():
            raise GuardError(f"Action {actions[legal.argmin()]} is not legal at table {legal.argmin()}.")

    def _advance(self) -> None:
        """Play the opponents' moves until every table waits for a seat that learns."""
        waiting: Sequence[int] = range(len(self.tables))
        while waiting := [slot for slot in waiting if not self._learner_to_act(slot)]:
            assert self.network is not None
            moves = self.network.moves(self._first_step(), waiting, self.seat[waiting].tolist())
            for row, slot in enumerate(waiting):
                self._play(slot, row_of(moves, row))

    def _learner_to_act(self, slot: int) -> bool:
        """Play on until a network must decide, show it the position, and return whether it is the learner."""
        while True:
            table, learner = self.tables[slot], self._learner_seat(slot)
            bot = self.bot if self.league is None else self.league.bot_at(slot)
            self._play_unasked(slot, bot, learner)
            if table.over:
                self._finish(slot)
            elif len(self._moves[slot]) >= table.max_turns:
                self._rebuild(slot, f"passed its cap of {table.max_turns:,} turns")
            elif table.seat is None:
                self._rebuild(slot, "has no seat to act")
            elif (bot is not None and table.seat != learner) or not self._show(slot):
                self._rebuild(slot, "has no legal action")
            elif self.network is not None and table.seat != learner:
                return False
            else:
                returns = table.returns()
                if not self._unasked[slot]:  # what comes before a seat's first decision is paid after it
                    self._pay(slot, returns[learner])
                self.earned[slot], self._unasked[slot] = returns[table.seat], 0
                if info := table.info(table.seat):
                    self._note_info(slot, numbers_in(info), ended=False)
                return True

    def _play_unasked(self, slot: int, bot: Callable[[Any, Random], Any] | None, learner: int) -> None:
        """Make the forced moves and the bot's, until the game ends, stalls or needs a network. Most moves are these."""
        table, moves, random = self.tables[slot], self._moves[slot], self._randoms[slot]
        before = len(moves)
        while not table.over and table.seat is not None and len(moves) < table.max_turns:
            move = table.forced_move()
            if move is None and (bot is None or table.seat == learner or (move := bot(table, random)) is None):
                break
            table.play(move)
            moves.append(move)
        self.decisions += len(moves) - before

    def _show(self, slot: int) -> bool:
        """Write the table's position into its slot, and return whether there is a legal action."""
        table = self.tables[slot]
        self._observe(slot, *table.observe())
        self.seat[slot] = table.seat or 0
        return not self._masked or bool(np.count_nonzero(self._mask[slot]))

    def _play(self, slot: int, move: Any) -> None:
        self.tables[slot].play(move)
        self._moves[slot].append(move)
        self.decisions += 1

    def _pay(self, slot: int, earned: float) -> None:
        """Give the slot, as its reward, what the learner has earned since it was last paid."""
        self._reward[slot], self._paid[slot] = earned - self._paid[slot], earned

    def _learner_seat(self, slot: int) -> int:
        return (self.first_seat + slot + self.games_ended(slot)) % self.tables[slot].seats

    def _deal(self, slot: int) -> int:
        """Return the seed of the table's game. It is hashed, as some engines deal alike from neighbouring seeds."""
        number = self._games[slot] if self._on_duplicate is None else self.games_ended(slot) // self.tables[slot].seats
        return int(np.random.SeedSequence([self._seed, slot, number]).generate_state(1, np.uint64)[0])

    def _start(self, slot: int) -> None:
        self._games[slot], self._moves[slot], self._paid[slot] = self._games[slot] + 1, [], 0.0
        self._unasked[slot] += 1
        if self._unasked[slot] > MAX_GAMES_WITHOUT_A_TURN:
            raise RunError(f"{MAX_GAMES_WITHOUT_A_TURN} games in a row ended before the learner had a turn.")
        if self.network is not None:
            self.network.forget(slot)
        self.tables[slot].keeps_log = self._on_end is not None
        deal = self._deal(slot)
        if self._on_duplicate is not None:  # The bots' luck is repeated too.
            self.tables[slot].is_duplicate, self._randoms[slot] = True, Random(deal)
        self.tables[slot].start(deal)
        beat()

    def _finish(self, slot: int) -> None:
        table, learner = self.tables[slot], self._learner_seat(slot)
        if not self._unasked[slot]:
            returns, alone = list(table.returns()), self.bot is not None or self.network is not None
            self._pay(slot, returns[learner])
            self._terminated[slot] = True
            seats, successes = [learner] if alone else range(table.seats), 0.0
            self.results[:, slot] = np.mean([table.results(each) for each in seats], 0)
            for seat in seats:
                self._note_info(slot, numbers_in(table.info(seat)), ended=True)
                successes += self._success[slot]
            self._success[slot] = successes / len(seats)
            self.endings.append(Ending(slot, returns))
            if self._on_end is not None:
                self._on_end(table, learner)
        if self.league is not None:
            self.league.rate(slot, table.standings(), learner)
        if self._on_duplicate is not None:
            self._on_duplicate(slot, self.games_ended(slot) // table.seats, table, learner)
        self._recent.append(False)
        self._start(slot)

    def _rebuild(self, slot: int, fault: str) -> None:
        """Discard a deadlocked game, and replace its table."""
        self.deadlocks += 1
        self._recent.append(True)
        event = f"Table {slot} {fault} after {len(self._moves[slot]):,} turns"
        if sum(self._recent) >= MAX_RECENT_DEADLOCKS:
            raise RunError(
                f"{event}. That makes {sum(self._recent)} deadlocks in the last {len(self._recent)} games, "
                "which is too many to go on."
            )
        if self.deadlocks.bit_count() == 1:  # the first, second, fourth and so on
            logger.warning("%s, so its game is discarded and it is rebuilt (deadlock %d).", event, self.deadlocks)
        if not self._unasked[slot]:
            self.endings.append(Ending(slot, None))
        broken, self.tables[slot] = self.tables[slot], self._make_table()
        if self.tables[slot] is not broken:
            broken.close()
            for call in self._history.calls():
                call_each([self._callee(self.tables[slot])], *decode(call))
        self._start(slot)

    def state_dict(self) -> dict[str, Any] | None:
        """Return the seeds and the moves so far, from which repeatable games are played again on loading."""
        if not self.tables[0].repeatable:
            return None
        return {
            "seed": self._seed,
            "random": np.array(self.random.getstate()[1]),
            "games": list(self._games),
            "moves": [np.array(moves, np.int64) for moves in self._moves],
            "paid": list(self._paid),
            "earned": self.earned.copy(),
            "network": self.network and self.network.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.random.setstate((Random.VERSION, tuple(state["random"].tolist()), None))
        self._seed, self._games, self._paid = state["seed"], state["games"], state["paid"]
        self._moves = [moves.tolist() for moves in state["moves"]]
        if self.network is not None:
            self.network.load_state_dict(state["network"])
        for slot, table in enumerate(self.tables):
            table.start(self._deal(slot))
            for move in self._moves[slot]:
                table.play(move)
            self._show(slot)
            # Formats 1 to 3 did not save this, and their rewards followed from the moves alone.
            self.earned[slot] = state["earned"][slot] if "earned" in state else table.returns()[self.seat[slot]]
            beat()
