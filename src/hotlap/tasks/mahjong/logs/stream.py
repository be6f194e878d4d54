"""Logs of any size as an endless stream of episodes, in bounded memory."""

import hashlib
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from hotlap.errors import ConfigError, RunError
from hotlap.tasks.mahjong.files import SUFFIXES, few_log_files, log_files
from hotlap.tasks.mahjong.logs import games_in, require_no_hand_missing, require_whole_games
from hotlap.tasks.mahjong.logs.replay import Hand, Start

Episode = list[Hand]

# The first games are read at once. Logs that have no more are too few to hold any out, or to divide by file.
FIRST_GAMES = 20
MIXED_HANDS = 2000  # Episodes are drawn at random from a buffer that grows to this many hands.
MEASURED_HANDS, SEARCHED_GAMES = 120, 2000  # Accuracy is measured on this many held-out hands, among so many games.


class LogStream:
    """Reads the files in a new random order on each pass. An episode is a hand, or with `mode` a whole game."""

    def __init__(self, path: Path, mode: str) -> None:
        self._path, self._mode, self._files = path, mode, list(log_files(path))
        self._hashes = np.zeros(len(self._files), np.int64)  # A file that has not been read yet has a zero.
        self._numbers = {file: number for number, file in enumerate(self._files)}
        self._reader, self._readers, self._held_out = 0, 1, 0.0
        first = list(islice(games := self._in_order(), FIRST_GAMES))
        if few_log_files(path):  # A run keeps a copy of these, in which a mistake could not be mended.
            deque(games, 0)
        if not first:
            raise ConfigError(f"{path} holds no hand. In a folder, logs end in {', '.join(SUFFIXES)}.")
        if mode != "single":
            require_whole_games(first, mode)
        self._has_many = len(first) == FIRST_GAMES
        self.restart(0)

    def take_share(self, reader: int, readers: int, held_out: float) -> None:
        """Read only this reader's share of the games, and leave the share `held_out` to `held_out_episodes`."""
        if self._has_many:
            self._reader, self._readers, self._held_out = reader, readers, held_out

    def restart(self, seed: int) -> None:
        self._seed, self._buffer, self._buffered = seed, list[Episode](), 0
        # This is the pass, the place in its order of files, and the games read of that file.
        self._position = [0, 0, 0]
        self._games = self._endless(*self._position)

    def draw(self, seed: int) -> Episode:
        """Take an episode from the buffer. It takes in two for each until it is full, so training starts at once."""
        wanted = len(self._buffer) + 2
        while self._buffered < MIXED_HANDS and len(self._buffer) < wanted:
            self._buffer += self._episodes(game := next(self._games))
            self._buffered += len(game)
        episode = self._buffer.pop(Random(seed).randrange(len(self._buffer)))
        self._buffered -= len(episode)
        return episode

    def held_out_episodes(self) -> list[Episode]:
        """Return some episodes that no reader learns from. They don't depend on the run's seed."""
        episodes: list[Episode] = []
        for game in islice(self._in_order(), SEARCHED_GAMES if self._held_out else 0):
            episodes += self._episodes(game) if self._is_held_out(game) else []
            if sum(map(len, episodes)) >= MEASURED_HANDS:
                break
        return episodes

    def _episodes(self, game: Episode) -> list[Episode]:
        return [[hand] for hand in game] if self._mode == "single" else [game]

    def _is_held_out(self, game: Episode) -> bool:
        """It goes by the first deal, so that a game which is in two files is held out of both."""
        return zlib.crc32(game[0].wall) < self._held_out * 2**32

    def _in_order(self) -> Iterator[Episode]:
        return (game for number in range(len(self._files)) for game in self._read(number))

    def _endless(self, first_pass: int, first_place: int, skipped: int) -> Iterator[Episode]:
        """Yield this reader's games from that position on. With few files, each reader takes every so-manyth game."""
        by_file, readers = len(self._files) >= FIRST_GAMES * self._readers, self._readers
        while True:
            own = np.arange(self._reader, len(self._files), readers) if by_file else np.arange(len(self._files))
            order = np.random.default_rng([self._seed, first_pass]).permutation(own).tolist()
            found = bool(first_place or skipped)
            for place in range(first_place, len(order)):
                for count, game in islice(enumerate(self._read(order[place]), 1), skipped, None):
                    is_own = by_file or (order[place] + count - self._reader) % readers == 0
                    if is_own and not self._is_held_out(game):
                        self._position, found = [first_pass, place, count], True
                        yield game
                skipped = 0
            if not found and readers == 1:
                raise ConfigError(f"held_out={self._held_out:g} leaves no game of {self._path} to learn from.")
            if not found:  # Its share is empty, so it reads them all.
                by_file, readers = False, 1
            first_pass, first_place = first_pass + 1, 0

    def _read(self, number: int) -> Iterator[Episode]:
        file = self._files[number]
        try:
            with file.open("rb") as opened:
                digest = int.from_bytes(hashlib.file_digest(opened, "sha256").digest()[:7]) + 1
        except OSError as error:
            raise ConfigError(f"Can't read {file}: {error.strerror}.") from None
        if self._hashes[number] not in (0, digest):
            raise RunError(f"{file} has changed since this run first read it.")
        self._hashes[number] = digest
        for game in games_in(file):
            if self._mode != "single":
                require_no_hand_missing(game, self._mode)
            yield game

    def names_checksum(self) -> int:
        """Return a number that stays the same when the folder is moved, but not when it gains or loses a file."""
        return zlib.crc32("\n".join(str(file.relative_to(self._path)) for file in self._files).encode(errors="replace"))

    def state_dict(self) -> dict[str, Any]:
        buffer = [self.as_values(episode) for episode in self._buffer]
        return {"seed": self._seed, "position": list(self._position), "hashes": self._hashes.copy(), "buffer": buffer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._position, self._hashes = state["seed"], state["position"], np.array(state["hashes"])
        self._buffer, self._games = list(map(self.from_values, state["buffer"])), self._endless(*self._position)
        self._buffered = sum(map(len, self._buffer))

    def as_values(self, episode: Episode) -> list[Any]:
        """Return an episode in JSON's types."""
        return [
            [self._numbers[hand.file], hand.place, [*hand.start[:-1], *hand.start.scores], hand.wall.hex(),
             hand.moves.hex(), [list(win) for win in hand.wins], list(hand.last_scores), hand.sticks_left]
            for hand in episode
        ]  # fmt: skip

    def from_values(self, values: list[Any]) -> Episode:
        return [
            Hand(
                self._files[file], place, Start._make([*start[:5], tuple(start[5:])]), bytes.fromhex(wall),
                bytes.fromhex(moves), tuple((winner, loser) for winner, loser in wins), tuple(scores), sticks,
            )
            for file, place, start, wall, moves, wins, scores, sticks in values
        ]  # fmt: skip
