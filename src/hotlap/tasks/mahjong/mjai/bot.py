"""A run's policy as an MJAI bot, which answers every line with one line."""

import json
from collections.abc import Callable
from functools import partial
from typing import IO

import numpy as np
import torch
from torch import Tensor

from hotlap.accel.hardware import using_threads
from hotlap.config.saved import read_config
from hotlap.deploy.agent import guarded_control, load
from hotlap.deploy.run_folders import open_one_run
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.store.folder import PathLike
from hotlap.tasks.mahjong.features import ACTIONS, CHANNELS, KINDS, PASS, SEATS, WIN, encode
from hotlap.tasks.mahjong.logs.settlement import DEPOSIT
from hotlap.tasks.mahjong.mjai.following import Decision, Event, FollowedHand
from hotlap.tasks.mahjong.mjai.messages import MAX_LINE_BYTES, ProtocolError, events_in

FIRST_SCORE = 25_000
MOST_STICKS = 255  # The engine counts them in a byte.
NO_MOVE: Event = {"type": "none"}
PLAIN_REPLIES: dict[int, Event] = {WIN: {"type": "hora"}, PASS: NO_MOVE}
JOIN: Event = {"type": "join", "name": "hotlap", "room": "default"}  # The original server opens with `hello`.


class Bot:
    """Plays the moves that `hotlap eval` would, knowing only what its seat is told."""

    _scores: list[int]
    _sticks: int  # These are the riichi deposits on the table.

    def __init__(self, policy: Policy, seat: int | None = None, remembers_games: bool = False) -> None:
        """Without a `seat`, each `start_game` must give one. Any memory lasts for a hand, or else for a game."""
        group = policy.spec.observations.get("obs")
        features = {(count, KINDS): name for name, count in CHANNELS.items()}
        if group is None or group.shape not in features or policy.spec.mask_width != ACTIONS:
            raise ConfigError("hotlap mjai needs a run of one of the mahjong recipes.")
        self._policy, self._features, self._remembers_games = policy, features[group.shape], remembers_games
        self._given_seat, self._seat = seat, seat
        self._hand: FollowedHand | None = None
        self._begin_game()
        self._choose(np.zeros(group.shape, np.uint8), bytes([1] * ACTIONS))  # The first pass is the slowest.
        self._begin_game()

    def reply(self, line: bytes) -> Event:
        """Return the answer to the last event of a line, or raise a `ProtocolError`.

        One event that can't be read changes nothing, as a later one shows if it is missed. After an array that can't
        be, or an event that the hand rules out, the position is not known, so there is no move until the next deal.
        """
        decision, problem = None, None
        try:
            events = events_in(line)
        except ProtocolError:
            self._hand = None if b"[" in line[:16].partition(b"{")[0] else self._hand
            raise
        for event in events:
            try:
                found = self._follow(event)
            except ProtocolError as error:
                self._hand, found, problem = None, None, problem or error
            # An indicator may be turned over between a draw and its discard. It asks for no move of its own.
            decision = decision and (found or decision) if event["type"] in ("dora", "none") else found
        if problem and self._hand is None:
            raise problem
        if decision is None or self._hand is None or not events[-1].get("can_act", True):
            return JOIN if events and events[-1]["type"] == "hello" else NO_MOVE
        view, mask = decision
        forced = mask.count(1) == 1  # The policy is not asked then, which matters to one with memory.
        move = mask.index(1) if forced else self._choose(encode(view, view.hand, mask, self._features), mask)
        return self._hand.completed(PLAIN_REPLIES.get(move) or json.loads(view.find_action(move).to_mjai()))

    def _follow(self, event: Event) -> Decision | None:
        kind = event["type"]
        if kind == "start_game":
            self._seat = event.get("id", self._given_seat)
            if self._given_seat not in (None, self._seat):
                self._seat = None
                raise ProtocolError(f"the server's seat is {event['id']}, but --seat says {self._given_seat}.")
            self._begin_game()
        if kind in ("start_game", "start_kyoku") and self._seat is None:
            raise ProtocolError("the seat is not known. Give start_game an 'id', or the command --seat N.")
        if kind == "start_kyoku":
            self._deal(event)
        elif kind in ("hora", "ryukyoku"):
            self._scores = event.get("scores") or np.add(self._scores, event.get("deltas", 0)).tolist()
            self._sticks, self._hand = self._sticks * (kind == "ryukyoku"), None
        elif kind in ("start_game", "end_kyoku", "end_game"):
            self._hand = None
        elif kind not in ("none", "hello"):
            if self._hand is None:
                raise ProtocolError(f"'{kind}' can't be followed before the next start_kyoku.")
            decision = self._hand.follow(event)
            if kind == "reach_accepted":
                self._scores[event["actor"]] -= DEPOSIT
                self._sticks = min(self._sticks + 1, MOST_STICKS)
            return decision
        return None

    def _begin_game(self) -> None:
        self._scores, self._sticks = [FIRST_SCORE] * SEATS, 0
        self._state: Tensor | None = self._policy.initial_state(1)

    def _deal(self, event: Event) -> None:
        """Begin a hand. The original server leaves out the scores, which then follow from the hands before."""
        assert self._seat is not None
        usual = {"scores": self._scores, "kyotaku": self._sticks, "honba": 0, "bakaze": "E", "kyoku": event["oya"] + 1}
        deal = usual | event
        self._hand, self._scores, self._sticks = FollowedHand(deal, self._seat), list(deal["scores"]), deal["kyotaku"]
        if not self._remembers_games:
            self._state = self._policy.initial_state(1)

    @torch.no_grad()
    def _choose(self, planes: np.ndarray, mask: bytes) -> int:
        legal = torch.tensor([list(mask)], dtype=torch.bool)
        move, self._state = guarded_control(
            self._policy, {"obs": torch.from_numpy(planes)[None]}, self._state, mask=legal
        )
        assert isinstance(move, Tensor)
        return int(move)


def serve(run: PathLike, seat: int | None, checkpoint: str, lines: IO[bytes], answer: Callable[[str], None]) -> None:
    """Answer each line until there are no more. A bad one gets an `error` event, and the first is raised at the end."""
    policy = load(run, checkpoint=checkpoint)._policy
    first_error, number = None, 0
    with using_threads(1):
        bot = Bot(policy, seat, read_config(open_one_run(run)).env.get("mode") != "single")
        for line in iter(partial(lines.readline, MAX_LINE_BYTES + 1), b""):
            number += 1
            try:
                if len(line) > MAX_LINE_BYTES:
                    rest = line
                    while rest and not rest.endswith(b"\n"):
                        rest = lines.readline(MAX_LINE_BYTES)
                if line.strip():
                    answer(json.dumps(bot.reply(line)))
            except ProtocolError as error:
                first_error = first_error or f"Line {number}: {error}"
                answer(json.dumps({"type": "error", "message": f"Line {number}: {error}"}))
    if first_error:
        raise ConfigError(first_error)
